"""The project's build rules. Targets carry their own flags, since another workspace does not read our .bazelrc."""

load(":layers.bzl", "prelude_group")
load(":precompiled_header.bzl", "flags_to_use")

# Abseil and protobuf are built with NDEBUG, and their headers ask for other functions and layouts without it.
_LIKE_THE_LIBRARIES = select({
    Label("//third_party:optimised"): [],
    "//conditions:default": ["-DNDEBUG"],
})
COPTS = ["-std=c++20", "-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Wno-sign-compare"] + _LIKE_THE_LIBRARIES

# The tests' own code takes much longer to optimise than to run.
_UNOPTIMISED = ["-O0", "-U_FORTIFY_SOURCE"]
TEST_COPTS = COPTS + _UNOPTIMISED

# For the code that is built on LibTorch.
TORCH_COPTS = COPTS + select({
    Label("//third_party:quick"): _UNOPTIMISED + ["-w"],
    "//conditions:default": [],
})
_PYTHON = "@sluice_oracle//:bin/python"

# For target_compatible_with: leaves a target out of //... unless the build has --config=cuda.
CUDA_ONLY = select({
    Label("//third_party:cuda"): [],
    "//conditions:default": [Label("//third_party:needs_config_cuda")],
})

def _compiling(name, srcs, for_tests, kwargs):
    """The arguments of a rule that compiles NAME.cc, unless told otherwise."""
    srcs = [name + ".cc"] if srcs == None else srcs
    group = prelude_group()
    uses_torch = group in ("torch", "trainer")
    copts = (TEST_COPTS if for_tests else TORCH_COPTS if uses_torch else COPTS) + kwargs.get("copts", [])
    if srcs and group:
        if for_tests:
            group = "torch_test" if uses_torch else "standard_test"
        header = Label("//third_party:%s_prelude" % group)
        copts = copts + flags_to_use(header)
        kwargs = kwargs | {"deps": kwargs.get("deps", []) + [header]}
    return kwargs | {"copts": copts, "name": name, "srcs": srcs}

def sluice_library(name, srcs = None, hdrs = None, **kwargs):
    """A library of NAME.cc and NAME.h, unless told otherwise. Its headers are included as sluice/PACKAGE/NAME.h."""
    native.cc_library(
        hdrs = [name + ".h"] if hdrs == None else hdrs,
        # Spares a shared library for each unit.
        linkstatic = True,
        include_prefix = "sluice/" + native.package_name(),
        strip_include_prefix = "/" + native.package_name(),
        **_compiling(name, srcs, kwargs.get("testonly"), kwargs)
    )

def sluice_binary(name, srcs = None, **kwargs):
    native.cc_binary(**_compiling(name, srcs, kwargs.get("testonly"), kwargs))

def sluice_test(name, deps, srcs = None, size = "small", main = "//third_party:gtest_main", **kwargs):
    native.cc_test(size = size, **_compiling(name, srcs, True, kwargs | {"deps": deps + [main]}))

def sluice_proto(name, grpc = False, **kwargs):
    """The C++ library for NAME.proto, included as sluice/proto/NAME.pb.h and, with `grpc`, NAME.grpc.pb.h.

    Args:
      name: The file's stem.
      grpc: Whether it has services.
      **kwargs: For the cc_library.
    """
    stems = [name + ".pb"] + ([name + ".grpc.pb"] if grpc else [])
    plugin = "--plugin=protoc-gen-grpc=$(location @sluice_cxx//:bin/grpc_cpp_plugin) --grpc_out=$(RULEDIR)"
    native.genrule(
        name = name + "_generate",
        srcs = [name + ".proto"],
        outs = ["sluice/proto/" + stem + suffix for stem in stems for suffix in (".cc", ".h")],
        cmd = "$(location @sluice_cxx//:bin/protoc) -Isluice/proto=$$(dirname $<) --cpp_out=$(RULEDIR) %s $<" %
              (plugin if grpc else ""),
        tools = ["@sluice_cxx//:bin/grpc_cpp_plugin", "@sluice_cxx//:bin/protoc"],
    )
    native.cc_library(
        name = name,
        srcs = ["sluice/proto/" + stem + ".cc" for stem in stems],
        hdrs = ["sluice/proto/" + stem + ".h" for stem in stems],
        copts = ["-std=c++20", "-O1"] + _LIKE_THE_LIBRARIES,
        includes = ["."],
        deps = ["//third_party:grpc" if grpc else "//third_party:protobuf"],
        **kwargs
    )

def python_stubs(name, schema):
    """The Python modules for the messages and services of SCHEMA.proto."""
    native.genrule(
        name = name,
        srcs = [schema + ".proto"],
        outs = [schema + "_pb2.py", schema + "_pb2_grpc.py"],
        cmd = "$(location @sluice_cxx//:bin/protoc) -I$$(dirname $<) --python_out=$(RULEDIR) --grpc_out=$(RULEDIR) " +
              "--plugin=protoc-gen-grpc=$(location @sluice_cxx//:bin/grpc_python_plugin) $<",
        tools = ["@sluice_cxx//:bin/grpc_python_plugin", "@sluice_cxx//:bin/protoc"],
    )

def python_test(name, data, size = "medium", **kwargs):
    """Runs NAME.py under pytest in the oracle environment."""
    native.sh_test(
        name = name,
        size = size,
        # CI compiles beside its tests.
        timeout = "long",
        srcs = ["//tools:run-python"],
        args = ["$(rootpath %s)" % _PYTHON, "-m", "pytest", "-q", "-pno:cacheprovider", "$(rootpath %s.py)" % name],
        data = data + [name + ".py", _PYTHON],
        **kwargs
    )

def python_binary(name, data, **kwargs):
    """Runs NAME.py in the oracle environment."""
    native.sh_binary(
        name = name,
        srcs = ["//tools:run-python"],
        args = ["$(rootpath %s)" % _PYTHON, "$(rootpath %s.py)" % name],
        data = data + [name + ".py", _PYTHON],
        **kwargs
    )
