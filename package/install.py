"""Installs what Bazel has built into a folder, or into an archive. tools/package is the way to run it."""

import argparse
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable

from package import bundle, elf

LIBRARY = "libsluice.so.0"


def copy(sources: Iterable[pathlib.Path], folder: pathlib.Path, within: str = "") -> None:
    for source in sources:
        target = folder / source.relative_to(within)
        if source.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)


def version() -> str:
    return str(re.findall(r'kVersion\[\] = "(.*)"', pathlib.Path("base/version.h").read_text())[0])


def device() -> str:
    return "cuda" if "libtorch_cuda.so" in elf.needed(pathlib.Path("package", LIBRARY)) else "cpu"


def describe(prefix: pathlib.Path, bundled: bool) -> None:
    """Writes the files for CMake and pkg-config. Their paths start at the prefix, wherever it is moved to."""
    others, torch = ("lib/sluice", "lib/sluice/torch") if bundled else ("lib", ".")
    includes = [f"{torch}/include", f"{torch}/include/torch/csrc/api/include", *[f"{others}/include"] * bundled]
    libraries = [f"lib/{LIBRARY}", f"{torch}/lib/libtorch_cpu.so", f"{torch}/lib/libc10.so"]
    libraries += [f"{others}/{name}" for name in elf.needed(prefix / "lib" / LIBRARY) if name.startswith("libabsl_")]
    runtime = f"{others}/runtime/libstdc++.so.6" if bundled else "lib/libstdc++.so.6"
    linked = [pathlib.PurePath("${prefix}", path) for path in (*libraries, runtime)]
    folders = dict.fromkeys(path.parent for path in linked)
    values = {
        "VERSION": version(),
        "DEVICE": device(),
        "INCLUDES": " ".join(["include", *includes]),
        "LIBRARIES": " ".join(libraries),
        "RUNTIME": runtime,
        "CFLAGS": " ".join(f"-isystem ${{prefix}}/{path}" for path in includes),
        "LIBS": " ".join([*(f"-L{f} -Wl,-rpath,{f}" for f in folders), *(f"-l:{path.name}" for path in linked)]),
    }
    for template in pathlib.Path("package").glob("*.in"):
        folder = prefix / ("lib/pkgconfig" if template.stem.endswith(".pc") else "lib/cmake/Sluice")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / template.stem).write_text(re.sub(r"@(\w+)@", lambda key: values[key[1]], template.read_text()))


def install(prefix: pathlib.Path, headers: list[pathlib.Path], bundled: bool) -> None:
    binary, library, share = prefix / "bin/sluice", prefix / "lib" / LIBRARY, prefix / "share/sluice"
    for file in (binary, library):
        copy([pathlib.Path("package", file.name)], file.parent, "package")
        file.chmod(0o755)
    library.with_suffix("").symlink_to(LIBRARY)
    for header in headers:
        copy([header], prefix / "include/sluice", "compat" if header.is_relative_to("compat") else "")
    copy([*pathlib.Path("proto").glob("*.proto"), *pathlib.Path("examples").rglob("*"), pathlib.Path("LICENSE")], share)
    if bundled:
        bundle.Bundle(library).fill(share / "licences", own_torch=not os.environ.get("SLUICE_LIBTORCH"))
    else:
        elf.set_search_path(library, ["."])
    elf.set_search_path(binary, ["../lib", *["../lib/sluice/runtime"] * bundled])
    describe(prefix, bundled)
    if missing := elf.unresolved(binary):
        sys.exit("\n".join([f"{binary} cannot be loaded:", *missing[:10]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--headers", nargs="+", type=pathlib.Path, required=True)
    parser.add_argument("--output", type=pathlib.Path, required=True)
    parser.add_argument("--form", choices=["archive", "bundled", "bare"], required=True)
    arguments = parser.parse_args()
    if arguments.form != "archive":
        install(arguments.output, arguments.headers, bundled=arguments.form == "bundled")
        return
    name = f"sluice-{version()}-{device()}"
    archive = arguments.output / f"{name}.tar.gz"
    arguments.output.mkdir(parents=True, exist_ok=True)
    # Beside the result, since a temporary folder may be too small.
    with tempfile.TemporaryDirectory(dir=arguments.output) as work:
        install(pathlib.Path(work, name), arguments.headers, bundled=True)
        options = ["--owner=0", "--group=0", f"--use-compress-program='{elf.PROGRAMS}/pigz' -3"]
        subprocess.run(["tar", "--create", *options, "--file", archive.name, name], cwd=work, check=True)
        pathlib.Path(work, archive.name).replace(archive)
    print(f"Wrote {archive} ({archive.stat().st_size >> 20} MiB)")


if __name__ == "__main__":
    main()
