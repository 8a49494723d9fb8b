"""The order of the folders. Each may use only those before it."""

_ORDER = [
    "proto",
    "base",
    "engine/schedule",
    "rpc",
    "comm",
    "nn",
    "optimizer",
    "checkpoint",
    "engine",
    "models",
    "trainer",
    "cli",
    "examples",
    "benchmarks",
    "tests",
]

def later_folders():
    """Returns the visibility that opens this package to its own folder and to those after it."""
    package = native.package_name()
    own = [i for i, folder in enumerate(_ORDER) if (package + "/").startswith(folder + "/")][0]

    # engine/schedule lies inside engine but comes earlier.
    return ["//%s:%s" % (folder, "__pkg__" if folder == "engine" else "__subpackages__") for folder in _ORDER[own:]]
