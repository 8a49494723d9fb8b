"""Writes the Python package `sluice` into a folder, with copies of the libraries that it needs, for setup.py."""

import pathlib
import sys

from package import bundle, install


def main() -> None:
    output = pathlib.Path(sys.argv[1])
    install.copy(pathlib.Path("python/sluice").rglob("*"), output, "python")
    extension = output / "sluice/_native.so"
    extension.chmod(0o755)
    bundle.Bundle(extension, "libraries").fill_for_python(output / "sluice/licences")
    # A wheel cannot hold links. Nothing needs a library by its second name once the first has been made private.
    for link in [each for each in output.rglob("*") if each.is_symlink()]:
        link.unlink()


if __name__ == "__main__":
    main()
