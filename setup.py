"""Builds the Python package against the installed torch. Bazel does the work, with the compiler that it installs."""

import os
import pathlib
import re
import shutil
import subprocess
import sys
import sysconfig

import setuptools
from setuptools.command.build_ext import build_ext

try:
    import torch
except ModuleNotFoundError:
    sys.exit("Sluice is built against your torch. Install torch, and then use: pip install --no-build-isolation")

ROOT = pathlib.Path(__file__).resolve().parent
TORCH_RELEASE = ".".join(torch.__version__.split(".")[:2])
DEVICE = os.environ.get("SLUICE_DEVICE") or ("cuda" if torch.version.cuda else "cpu")
VERSION = re.findall(r'kVersion\[\] = "(.*)"', (ROOT / "base/version.h").read_text())[0]

if DEVICE not in ("cpu", "cuda"):
    sys.exit(f"SLUICE_DEVICE must be cpu or cuda, not {DEVICE}")
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit("Sluice does not support free-threaded Python")


class BuildWithBazel(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        output = pathlib.Path(self.build_lib).resolve()
        shutil.rmtree(output / "sluice", ignore_errors=True)
        prefix = subprocess.check_output([ROOT / "tools/install-env", "bazel"], text=True).strip()
        environment = os.environ | {
            # In a conda environment, the package `torch` has only links to the libraries, and no headers.
            "SLUICE_LIBTORCH": str(
                pathlib.Path(torch.__file__).with_name("lib").joinpath("libc10.so").resolve().parents[1]
            ),
            "SLUICE_PYTHON_RELEASE": sysconfig.get_python_version(),
            # A server of its own, which leaves nothing behind but the shared cache.
            "SLUICE_OUTPUT_BASE": f"{prefix}/share/bazel/pip-{os.getpid()}",
        }
        bazel = str(ROOT / "tools/bazel")
        try:
            build = [bazel, "run", f"--config={DEVICE}", "--symlink_prefix=/", "//package:python", "--", str(output)]
            subprocess.run(build, cwd=ROOT, env=environment, check=True)
        finally:
            subprocess.run([bazel, "clean", "--expunge", "--symlink_prefix=/"], cwd=ROOT, env=environment, check=False)


setuptools.setup(
    version=f"{VERSION}+torch{TORCH_RELEASE}.{DEVICE}",
    install_requires=[f"torch=={TORCH_RELEASE}.*"],
    packages=[],
    ext_modules=[setuptools.Extension("sluice._native", [])],
    cmdclass={"build_ext": BuildWithBazel},
)
