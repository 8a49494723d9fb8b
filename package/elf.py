"""Reads and edits shared libraries, with binutils and patchelf."""

import pathlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from typing import Literal

PROGRAMS = pathlib.Path(sys.prefix) / "bin"


def _output(*command: str | pathlib.Path) -> str:
    return subprocess.check_output(command, text=True, env={"PATH": f"{PROGRAMS}:/usr/bin:/bin"})


def needed(file: pathlib.Path) -> list[str]:
    return _output("patchelf", "--print-needed", file).split()


def resolve(file: pathlib.Path) -> dict[str, pathlib.Path]:
    """Where the loader finds each library that `file` needs, directly or not."""
    return {name: pathlib.Path(path) for name, path in re.findall(r"(\S+) => (/.*) \(0x", _output("ldd", file))}


def unresolved(file: pathlib.Path) -> list[str]:
    """The loader's complaints about missing libraries and symbols."""
    lines = _output("ldd", "--function-relocs", file).splitlines()
    return [line.strip() for line in lines if "not found" in line or "undefined symbol" in line]


def symbols(file: pathlib.Path) -> dict[str, str]:
    """The letter by which `nm` classes each dynamic symbol."""
    lines = _output("nm", "--dynamic", "--portability", "--without-symbol-versions", file).splitlines()
    return {name: kind for name, kind, *_ in map(str.split, lines)}


def set_search_path(file: pathlib.Path, folders: Iterable[str]) -> None:
    """The folders are relative to the file's own. They come before LD_LIBRARY_PATH, which may hold another LibTorch."""
    _output("patchelf", "--force-rpath", "--set-rpath", ":".join(f"$ORIGIN/{folder}" for folder in folders), file)


def change_needs(file: pathlib.Path, action: Literal["add", "remove"], libraries: Iterable[str]) -> None:
    """An added library comes first."""
    for name in libraries:
        _output("patchelf", f"--{action}-needed", name, file)


def rename(file: pathlib.Path, libraries: Mapping[str, str], names: Mapping[str, str]) -> None:
    """Changes the names of the libraries that `file` is or needs, and of the symbols that it defines or uses."""
    if own := [f"{name} {names[name]}\n" for name in symbols(file) if name in names]:
        with tempfile.NamedTemporaryFile("w") as listing:
            listing.writelines(own)
            listing.flush()
            _output("patchelf", "--rename-dynamic-symbols", listing.name, file)
    options = [word for old in needed(file) if old in libraries for word in ("--replace-needed", old, libraries[old])]
    if file.name in libraries:
        options += ["--set-soname", libraries[file.name]]
    if options:
        _output("patchelf", *options, file)
    file.rename(file.with_name(libraries.get(file.name, file.name)))
