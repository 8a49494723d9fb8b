"""What a package shows of the library."""

# Strong definitions come from a unit's own source. Virtual tables and type information are weak, and a program needs
# those of the classes in the headers. comm/ucx/worker.cc says why one of UCX's functions is there.
_SCRIPT = r"""set -eu
nm=$1 out=$2 headers=$3
shift 3
symbols=$("$nm" --defined-only --extern-only "$@")
classes=$(sed -nE 's/^(class|struct) (\w+).*\{.*/\2/p' $headers | paste -sd'|')
{
  echo '{ global: ucm_set_global_opts;'
  echo "$symbols" | sed -nE "s/^\w+ ([TDBR] (_Z.*)|V (_ZT[ISV]N6sluice[0-9]+($classes)E))$/\2\3;/p" | sort -u
  echo 'local: *; };'
} >"$out"
"""

def _public_api_impl(ctx):
    headers = list(ctx.files.hdrs)
    objects = []
    for unit in ctx.attr.units:
        headers += [header for header in unit[CcInfo].compilation_context.direct_public_headers if header.is_source]
        for linked in unit[CcInfo].linking_context.linker_inputs.to_list():
            if linked.owner == unit.label:
                objects += [file for library in linked.libraries for file in library.pic_objects or library.objects]
    ctx.actions.run_shell(
        command = _SCRIPT,
        arguments = [ctx.file._nm.path, ctx.outputs.version_script.path, " ".join([file.path for file in headers])] +
                    [file.path for file in objects],
        inputs = objects + headers + [ctx.file._nm],
        outputs = [ctx.outputs.version_script],
    )
    return [DefaultInfo(files = depset(headers))]

public_api = rule(
    implementation = _public_api_impl,
    doc = "Stands for the units' headers, and writes a linker script that exports what the units define.",
    attrs = {
        "hdrs": attr.label_list(allow_files = True),
        "units": attr.label_list(providers = [CcInfo]),
        "version_script": attr.output(),
        "_nm": attr.label(default = "@sluice_cxx//:bin/x86_64-conda-linux-gnu-nm", allow_single_file = True),
    },
)
