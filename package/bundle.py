"""Gives an installation its own copy of every library that it needs but the C library and the GPU driver."""

import json
import os
import pathlib
import re
import shutil
from collections.abc import Iterable

from package import elf

SYSTEM = re.compile(r"(ld-linux-x86-64|lib(c|cuda|dl|m|pthread|resolv|rt|util))\.so")
# A program with a newer compiler must be able to load its own in their place, so they have a folder to themselves.
RUNTIME = re.compile(r"lib(stdc\+\+|gcc_s)\.so")
OF_TORCH = re.compile(r"lib(torch|c10|nccl|cudart)")
# A process must have only one of each of these, or they look their own parts up by name. Abseil is part of our
# interface, and has its version in its names. All other libraries are made private.
SHARED = re.compile(r"lib(stdc\+\+|gcc_s|torch|c10|absl_|mkl_|g?omp|sleef|uc[mpst])")
# Inline functions and templates of the private libraries, which those that use them define too.
PRIVATE_NAMESPACES = re.compile(r"6google8protobuf|google_2fprotobuf|\dgrpc|3re2|3upb|4YAML|\dicu_")
# What is loaded only when it is needed.
MKL_KERNELS = re.compile(r"libmkl_(vml_)?(def|cmpt|mc3|avx\d+)\.so\.\d+$")
UCX_MODULES = ["cma", "ib", "ib_efa", "ib_mlx5", "rdmacm"]
TORCH_HEADERS = ["ATen", "c10", "fmt", "torch"]


def conda_prefix(file: pathlib.Path) -> pathlib.Path:
    return next(folder for folder in file.parents if (folder / "conda-meta").is_dir())


def forget(prefix: pathlib.Path, file: pathlib.Path) -> None:
    """conda writes an environment's path into libraries, which would go on loading modules and settings from there."""
    path, content = bytes(prefix), file.read_bytes()
    if path in content:
        file.write_bytes(content.replace(path, b"/dev/null".ljust(len(path), b"/")))


class Bundle:
    """Fills the folder `name` beside `library`, which still finds its libraries where it was built."""

    def __init__(self, library: pathlib.Path, name: str = "sluice") -> None:
        self.library = library
        self.folder = library.parent / name
        self.found = elf.resolve(library)
        self.torch = self.found["libtorch_cpu.so"].parent.parent
        # Each library's copy, by its source.
        self.copies: dict[pathlib.Path, pathlib.Path] = {}

    def _copy(self, source: pathlib.Path, folder: pathlib.Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        target = folder / source.name
        first = self.copies.setdefault(source.resolve(), target)
        if first != target:
            target.symlink_to(os.path.relpath(first, folder))
        else:
            shutil.copyfile(source, target)

    def _copy_with_needs(self, names: Iterable[str], folder: pathlib.Path, beside: pathlib.Path) -> None:
        for name in names:
            if SYSTEM.match(name) or any(self.folder.glob(f"**/{name}")):
                continue
            # The loader lists a file under only one of its names.
            source = self.found.get(name, beside / name)
            self._copy(source, self.folder / "runtime" if RUNTIME.match(name) else folder)
            self._copy_with_needs(elf.needed(source), folder, source.parent)

    def _copy_wheel(self, licences: pathlib.Path) -> None:
        """Unchanged, since its libraries find one another by relative paths."""
        site = self.torch.parent
        for source in [*site.glob("torch/lib/*.so*"), *site.glob("nvidia/*/lib/*.so*")]:
            if source.name != "libtorch_python.so":
                target = self.folder / source.relative_to(site)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
        for record in [*site.glob("torch-*.dist-info"), *site.glob("nvidia_*.dist-info")]:
            for text in record.glob("**/[LN][IO][CT][EI]*", case_sensitive=False):
                if text.is_file():
                    (licences / record.stem).mkdir(parents=True, exist_ok=True)
                    shutil.copy(text, licences / record.stem)

    def _copy_licences(self, licences: pathlib.Path) -> None:
        """Those of the conda packages that the copies come from."""
        for prefix in set(map(conda_prefix, self.copies)):
            for file in prefix.glob("conda-meta/*.json"):
                record = json.loads(file.read_text())
                if any(prefix / name in self.copies for name in record["files"]):
                    folder = licences / f"{record['name']}-{record['version']}"
                    folder.mkdir(parents=True, exist_ok=True)
                    (folder / "SPDX").write_text(record["license"] + "\n")
                    texts = pathlib.Path(record["extracted_package_dir"], "info/licenses")
                    if texts.is_dir():
                        shutil.copytree(texts, folder, dirs_exist_ok=True)

    def _copy_own_needs(self) -> list[str]:
        """Copies all but LibTorch's libraries, and returns the names of those."""
        direct = elf.needed(self.library)
        of_torch = [name for name in direct if OF_TORCH.match(name)]
        self._copy_with_needs([name for name in direct if name not in of_torch], self.folder, self.folder)
        for module in UCX_MODULES:
            self._copy(self.found["libucp.so.0"].with_name("ucx") / f"libuct_{module}.so.0", self.folder / "ucx")
        return of_torch

    def _relocate_copies(self) -> None:
        for source, file in self.copies.items():
            # MKL already looks beside itself.
            if not file.name.startswith("libmkl"):
                forget(conda_prefix(source), file)
                up = os.path.relpath(self.folder, file.parent)
                elf.set_search_path(file, dict.fromkeys([".", up, f"{up}/runtime"]))

    def _make_private(self, in_python: bool = False) -> None:
        """The loader takes a symbol from the first library that has it, which may be a program's own protobuf.

        In Python, Abseil is private too, and so is the C++ runtime's file. Its symbols keep their names.
        """
        files = [self.library, *(file for file in self.copies.values() if not file.name.startswith("libmkl"))]
        private = [file for file in self.copies.values() if not SHARED.match(file.name)]
        private += [file for file in self.copies.values() if in_python and file.name.startswith("libabsl_")]
        runtime = [file for file in self.copies.values() if in_python and RUNTIME.match(file.name)]
        names = {name for file in private for name, kind in elf.symbols(file).items() if kind in "TDBRi"}
        names |= {name for file in files for name in elf.symbols(file) if PRIVATE_NAMESPACES.search(name)}
        names |= {name for file in files for name in elf.symbols(file) if in_python and "4absl" in name}
        # Our own interface may mention them.
        names -= {name for name, kind in elf.symbols(self.library).items() if kind not in "Uwv"}
        libraries = {file.name: file.name.replace("lib", "libsluice_", 1) for file in private + runtime}
        renamed = {name: f"{name}.sluice" for name in names}
        for file in files:
            elf.rename(file, libraries, renamed)

    def fill(self, licences: pathlib.Path, own_torch: bool) -> None:
        """Without `own_torch`, lib/sluice/torch is a link to the LibTorch that the library was built against."""
        of_torch = self._copy_own_needs()
        abseil = next(path for name, path in self.found.items() if name.startswith("libabsl_")).parent.parent
        shutil.copytree(abseil / "include/absl", self.folder / "include/absl")

        torch = self.folder / "torch"
        if not own_torch:
            torch.symlink_to(self.torch)
        elif "libtorch_cuda.so" in of_torch:
            self._copy_wheel(licences)
        else:
            kernels = [file.name for file in (self.torch / "lib").iterdir() if MKL_KERNELS.match(file.name)]
            self._copy_with_needs(of_torch, torch / "lib", self.torch / "lib")
            for name in kernels:
                self._copy(self.torch / "lib" / name, torch / "lib")
        for name in TORCH_HEADERS if own_torch else []:
            shutil.copytree(self.torch / "include" / name, torch / "include" / name)
        self._copy_licences(licences)

        self._relocate_copies()
        folders = (f"sluice/torch/{os.path.relpath(self.found[name].parent, self.torch)}" for name in of_torch)
        elf.set_search_path(self.library, dict.fromkeys(["sluice", "sluice/runtime", *folders]))
        self._make_private()

    def fill_for_python(self, licences: pathlib.Path) -> None:
        """For an extension module. `import torch` has loaded LibTorch before it, and a C++ runtime that may be old.

        That runtime comes first in the search for symbols, so the process keeps one set of streams, locales and
        exception state. Our newer copy supplies only what it lacks.
        """
        elf.change_needs(self.library, "remove", [name for name in elf.needed(self.library) if "nvrtc" in name])
        self._copy_own_needs()
        self._copy_licences(licences)
        self._relocate_copies()
        elf.set_search_path(self.library, [self.folder.name, f"{self.folder.name}/runtime"])
        self._make_private(in_python=True)
        elf.change_needs(self.library, "add", ["libgcc_s.so.1", "libstdc++.so.6"])
