"""The order of the folders. Each may use only those before it."""

_ORDER = [
    "proto",
    "base",
    "config",
    "engine/schedule",
    "engine/planner",
    "rpc",
    "text",
    "runtime",
    "comm",
    "nn",
    "optimizer",
    "checkpoint",
    "engine",
    "driver",
    "models",
    "data",
    "trainer",
    "cli",
    "python",
    "examples",
    "package",
    "benchmarks",
    "tests",
]

def _own_place():
    package = native.package_name()
    return [i for i, folder in enumerate(_ORDER) if (package + "/").startswith(folder + "/")][0]

def prelude_group():
    """Chooses one of the precompiled headers in //third_party.

    Returns:
      The group of this package, or None if it needs no such header.
    """
    package = native.package_name()
    if package.startswith("nn/kernels"):
        return None
    folder = _ORDER[_own_place()]
    if folder in ("checkpoint", "driver", "models", "data", "trainer", "cli", "python"):
        return "trainer"
    if _own_place() >= _ORDER.index("runtime") and package != "runtime/allocator":
        return "torch"
    return "grpc" if folder == "rpc" else "standard"

def later_folders():
    """Opens this package to its own folder and to those after it.

    Returns:
      A value for `visibility`.
    """
    own = _own_place()

    # engine/schedule and engine/planner lie inside engine, but come earlier.
    later = ["//%s:%s" % (folder, "__pkg__" if folder == "engine" else "__subpackages__") for folder in _ORDER[own:]]
    if own <= _ORDER.index("engine"):
        later += ["//engine/execution:__pkg__", "//engine/generation:__pkg__", "//engine/verify:__pkg__"]

    # These two gather the public headers.
    return later + ["//:__pkg__", "//compat:__pkg__"]
