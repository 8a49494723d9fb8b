"""Runs clang-tidy on each C++ source as a build action, so that results are cached. tools/lint applies it."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")

_ParsedInfo = provider("A precompiled_header, parsed again by clang. That more than halves a source's time.", fields = ["file"])

# So that the paths inside a parsed header hold in any checkout.
_ENVIRONMENT = {"PWD": "/proc/self/cwd"}

def _flags(ctx, context):
    toolchain = find_cpp_toolchain(ctx)
    flags = ctx.actions.args()

    # GCC's precompiled header and its scheduler are of no use to clang.
    flags.add_all([flag for flag in ctx.rule.attr.copts if not flag.startswith(("-fpch", "-fschedule", "-include"))])

    # The pinned compiler's standard library, whatever else the machine has.
    prefix = toolchain.compiler_executable.rsplit("/", 2)[0]
    flags.add("--target=x86_64-conda-linux-gnu")
    flags.add("--gcc-toolchain=" + prefix)
    flags.add("--sysroot=%s/x86_64-conda-linux-gnu/sysroot" % prefix)
    flags.add_all(context.defines, format_each = "-D%s")
    flags.add_all(getattr(ctx.rule.attr, "local_defines", []), format_each = "-D%s")
    flags.add_all(context.includes, format_each = "-I%s")
    flags.add("-iquote", ".")
    flags.add_all(context.system_includes, before_each = "-isystem")
    return flags

def _parse(ctx, header, context):
    parsed = ctx.actions.declare_file(ctx.label.name + ".pch")
    options = ["-x", "c++-header", "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"]
    ctx.actions.run(
        executable = ctx.file._clang,
        arguments = [_flags(ctx, context)] + options + [header.path, "-o", parsed.path],
        inputs = context.headers,
        outputs = [parsed],
        env = _ENVIRONMENT,
        mnemonic = "ClangTidy",
    )
    return [_ParsedInfo(file = parsed)]

def _clang_tidy_impl(target, ctx):
    if CcInfo not in target:
        return []
    context = target[CcInfo].compilation_context
    if ctx.rule.kind == "precompiled_header":
        return _parse(ctx, target.files.to_list()[0], context)
    if not hasattr(ctx.rule.attr, "srcs") or "no-lint" in ctx.rule.attr.tags:
        return []
    flags = _flags(ctx, context)
    parsed = [dep[_ParsedInfo].file for dep in ctx.rule.attr.deps if _ParsedInfo in dep]
    flags.add_all(parsed, before_each = "-include-pch")

    stamps = []
    for source in ctx.rule.files.srcs:
        if not source.is_source or source.extension != "cc":
            continue
        stamp = ctx.actions.declare_file("%s.%s.tidy" % (ctx.label.name, source.basename))
        ctx.actions.run_shell(
            command = 'stamp=$1; shift; "$@" >"$stamp" 2>&1 || { /bin/cat "$stamp"; exit 1; }',
            arguments = [stamp.path, ctx.file._tidy.path, "--quiet", "--config-file", ctx.file._config.path, source.path, "--", flags],
            inputs = depset([source, ctx.file._config, ctx.file._tidy] + parsed, transitive = [context.headers]),
            outputs = [stamp],
            env = _ENVIRONMENT,
            mnemonic = "ClangTidy",
            progress_message = "Linting %s" % source.short_path,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attr_aspects = ["deps"],
    attrs = {
        "_clang": attr.label(default = "@sluice_lint//:bin/clang++-22", allow_single_file = True),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_tidy": attr.label(default = "@sluice_lint//:bin/clang-tidy", allow_single_file = True),
    },
    toolchains = use_cpp_toolchain(),
)
