"""Compiles CUDA device code into a fat binary, and that into a C++ source that defines it as an array."""

# A kernel that spills registers, or keeps an array in local memory, fails the build.
_FLAGS = ["-std=c++20", "-fatbin", "--threads=0", "-Werror=all-warnings", "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage"]

_EMBED = r"""set -eu
{ echo "extern \"C\" { alignas(16) extern const unsigned char $1[] ="; od -An -v -tx1 "$2" | sed 's/ /\\x/g; s/.*/"&"/'; echo "; }"; } >"$3"
"""

def _cuda_module_impl(ctx):
    context = cc_common.merge_cc_infos(cc_infos = [dep[CcInfo] for dep in ctx.attr.deps]).compilation_context
    fatbin = ctx.actions.declare_file(ctx.label.name + ".fatbin")
    arguments = ctx.actions.args().add_all(_FLAGS).add("-ccbin", ctx.file._gcc)
    for ptx, targets in ctx.attr.architectures.items():
        arguments.add("-gencode=arch=%s,code=[%s]" % (ptx, ",".join(targets)))
    arguments.add_all(context.includes, format_each = "-I%s").add(ctx.file.src).add("-o", fatbin)
    ctx.actions.run(
        executable = ctx.file._nvcc,
        arguments = [arguments],
        inputs = depset([ctx.file.src, ctx.file._gcc], transitive = [context.headers]),
        outputs = [fatbin],
        use_default_shell_env = True,
        mnemonic = "CudaCompile",
        progress_message = "Compiling %{label} with nvcc",
    )
    source = ctx.actions.declare_file(ctx.label.name + ".cc")
    ctx.actions.run_shell(
        command = _EMBED,
        arguments = [ctx.attr.symbol, fatbin.path, source.path],
        inputs = [fatbin],
        outputs = [source],
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([source]))]

cuda_module = rule(
    implementation = _cuda_module_impl,
    attrs = {
        "architectures": attr.string_list_dict(doc = "From a virtual architecture to what is built of its PTX."),
        "deps": attr.label_list(providers = [CcInfo]),
        "src": attr.label(allow_single_file = [".cu"]),
        "symbol": attr.string(doc = "The array's name, with C linkage."),
        "_gcc": attr.label(default = "@sluice_cxx//:bin/x86_64-conda-linux-gnu-g++", allow_single_file = True),
        "_nvcc": attr.label(default = Label("//third_party:nvcc"), allow_single_file = True),
    },
)
