"""The order of the folders. Each may use only those before it."""

_ORDER = [
    "proto",
    "base",
    "engine/schedule",
    "rpc",
    "text",
    "comm",
    "nn",
    "optimizer",
    "checkpoint",
    "engine",
    "driver",
    "models",
    "trainer",
    "cli",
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
    if package in ("checkpoint", "driver", "models", "trainer", "cli"):
        return "trainer"
    return "torch" if _own_place() >= _ORDER.index("comm") else "grpc" if package == "rpc" else "standard"

def later_folders():
    """Returns the visibility that opens this package to its own folder and to those after it."""
    own = _own_place()

    # engine/schedule lies inside engine but comes earlier.
    later = ["//%s:%s" % (folder, "__pkg__" if folder == "engine" else "__subpackages__") for folder in _ORDER[own:]]

    # The root gathers the public headers.
    return later + ["//:__pkg__"]
