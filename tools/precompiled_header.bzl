"""Parses a header once for many sources. LibTorch's headers otherwise take half of each file's compile time."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")

PrecompiledInfo = provider("What the compiler made of a precompiled_header.", fields = ["file"])

# With -MD GCC remembers what it included, which -fpch-deps then reports to Bazel for each source.
_GCC_FLAGS = ["-MD", "-MF", "/dev/null"]

_CLANG_FLAGS = ["-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"]

# Clang stores absolute paths, and under this name they hold in any checkout. Bazel cannot track them, so .bazelrc has
# it pass over them, and each source depends on the precompiled file in their place.
_HERE = "/proc/self/cwd"

def flags_to_use(header):
    """The copts of a source that starts with a precompiled_header."""
    return ["-include$(execpath %s)" % header] + select({
        Label("//third_party:clang"): ["-Xclang=-fdepfile-entry=$(execpath %s).gch" % header],
        "//conditions:default": ["-fpch-deps"],
    })

def compile_flags(ctx, context, copts):
    """What Bazel would give the compiler for a source of a C++ rule, apart from the names of the files.

    Args:
      ctx: Of a rule or an aspect that has the C++ toolchain.
      context: The CompilationContext of the source.
      copts: The rule's own flags.

    Returns:
      A list of strings.
    """
    toolchain = find_cpp_toolchain(ctx)
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain, requested_features = ctx.features)
    variables = cc_common.create_compile_variables(
        feature_configuration = features,
        cc_toolchain = toolchain,
        user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + copts,
        include_directories = context.includes,
        quote_include_directories = context.quote_includes,
        system_include_directories = context.system_includes,
        preprocessor_defines = context.defines,
        use_pic = True,
    )
    return cc_common.get_memory_inefficient_command_line(
        feature_configuration = features,
        action_name = "c++-compile",
        variables = variables,
    )

def _precompiled_header_impl(ctx):
    toolchain = find_cpp_toolchain(ctx)
    context = cc_common.merge_cc_infos(cc_infos = [dep[CcInfo] for dep in ctx.attr.deps]).compilation_context

    # Both compilers look for NAME.gch beside NAME.
    header = ctx.actions.declare_file(ctx.label.name + ".h")
    ctx.actions.write(header, "".join(["#include <%s>\n" % name for name in ctx.attr.includes]))
    compiled = ctx.actions.declare_file(header.basename + ".gch")
    flags = _CLANG_FLAGS if toolchain.compiler == "clang" else _GCC_FLAGS
    ctx.actions.run(
        executable = toolchain.compiler_executable,
        arguments = compile_flags(ctx, context, ctx.attr.copts + flags) + ["-x", "c++-header", header.path, "-o", compiled.path],
        inputs = depset([header], transitive = [context.headers, toolchain.all_files]),
        outputs = [compiled],
        env = {"PWD": _HERE},
        mnemonic = "CppPrecompile",
        progress_message = "Precompiling %{label}",
    )
    own = cc_common.create_compilation_context(headers = depset([header, compiled]))
    return [
        DefaultInfo(files = depset([header])),
        PrecompiledInfo(file = compiled),
        CcInfo(compilation_context = cc_common.merge_compilation_contexts(compilation_contexts = [own, context])),
    ]

precompiled_header = rule(
    implementation = _precompiled_header_impl,
    attrs = {
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "includes": attr.string_list(),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)
