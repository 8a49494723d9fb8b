"""Runs clang-tidy on each C++ source as a build action, so that results are cached. tools/lint applies it."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
load(":precompiled_header.bzl", "PrecompiledInfo", "compile_flags")

def _flags(ctx, context):
    # Only the compiler's own driver finds the precompiled form of an included header.
    copts = [flag for flag in ctx.rule.attr.copts if not flag.startswith(("-Xclang=-fdepfile", "-include"))]
    flags = ctx.actions.args().add_all(compile_flags(ctx, context, copts))
    flags.add_all([dep[PrecompiledInfo].file for dep in ctx.rule.attr.deps if PrecompiledInfo in dep], before_each = "-include-pch")
    flags.add_all(getattr(ctx.rule.attr, "local_defines", []), format_each = "-D%s")

    # The pinned compiler's own headers, whatever else the machine has.
    prefix = find_cpp_toolchain(ctx).compiler_executable.rsplit("/", 2)[0]
    flags.add("--target=x86_64-conda-linux-gnu")
    flags.add("--gcc-toolchain=" + prefix)
    flags.add("--sysroot=%s/x86_64-conda-linux-gnu/sysroot" % prefix)
    flags.add("-resource-dir=%s/lib/clang/22" % prefix)
    return flags

def _clang_tidy_impl(target, ctx):
    if CcInfo not in target or not hasattr(ctx.rule.attr, "srcs") or "no-lint" in ctx.rule.attr.tags:
        return []
    context = target[CcInfo].compilation_context
    flags = _flags(ctx, context)
    stamps = []
    for source in ctx.rule.files.srcs:
        if not source.is_source or source.extension != "cc":
            continue
        stamp = ctx.actions.declare_file("%s.%s.tidy" % (ctx.label.name, source.basename))
        ctx.actions.run_shell(
            command = 'stamp=$1; shift; "$@" >"$stamp" 2>&1 || { /bin/cat "$stamp"; exit 1; }',
            arguments = [stamp.path, ctx.file._tidy.path, "--quiet", "--config-file", ctx.file._config.path, source.path, "--", flags],
            inputs = depset([source, ctx.file._config, ctx.file._tidy], transitive = [context.headers]),
            outputs = [stamp],
            mnemonic = "ClangTidy",
            progress_message = "Linting %s" % source.short_path,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attr_aspects = ["deps"],
    attrs = {
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_tidy": attr.label(default = "@sluice_lint//:bin/clang-tidy", allow_single_file = True),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)
