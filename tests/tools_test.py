"""The scripts that set up a build, against stand-ins for the programs and packages that they look for."""

import hashlib
import json
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

# Makes the prefix that it is asked for, with a Bazel in it that prints its generated settings.
INSTALLER = """#!/bin/sh
while [ "$1" != --prefix ]; do shift; done
mkdir -p "$2/bin"
printf '#!/bin/sh\\ncat "${2#*=}"' >"$2/bin/bazel-real"
chmod +x "$2/bin/bazel-real"
"""
UTILITIES = "bash basename cat chmod cp cut dirname flock grep mkdir mv readlink rm sed sha256sum touch uname"


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def run(tmp_path):
    """Runs a script of a copy of the checkout, on a machine that has only what is in bin/."""
    for folder in ("tools", "third_party"):
        shutil.copytree(folder, tmp_path / folder)
    (tmp_path / "bin").mkdir()
    for name in UTILITIES.split():
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    environment = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path / "a home")}
    return lambda *command: subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)


def test_micromamba_is_fetched_and_runs_only_with_the_pinned_checksum(run, tmp_path):
    assert "could not download micromamba" in run("tools/install-env", "cxx").stderr
    (tmp_path / "download").write_text(INSTALLER)
    write_program(tmp_path / "bin/curl", '#!/bin/sh\nwhile [ "$1" != --output ]; do shift; done\ncp download "$2"')
    refused = run("tools/install-env", "cxx")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "does not have the pinned checksum" in refused.stderr

    script = tmp_path / "tools/install-env"
    script.chmod(0o755)
    script.write_text(re.sub("[0-9a-f]{64}", hashlib.sha256(INSTALLER.encode()).hexdigest(), script.read_text()))
    first, second = run("tools/install-env", "cxx"), run("tools/install-env", "cxx")
    assert pathlib.Path(first.stdout.strip(), "bin/bazel-real").exists()
    assert (second.stdout, second.stderr) == (first.stdout, "")


def test_a_driver_selects_the_cuda_build(run, tmp_path):
    write_program(tmp_path / "bin/conda", INSTALLER)
    without = "cuda" if pathlib.Path("/proc/driver/nvidia/version").exists() else "cpu"
    assert f"sluice_device={without}\n" in run("tools/bazel").stdout
    write_program(tmp_path / "bin/nvidia-smi", "#!/bin/sh\n")
    assert "sluice_device=cuda\n" in run("tools/bazel").stdout


def find_torch(packages, version, cuda, cuda_home="toolkit"):
    (packages / "torch/version.py").write_text(f"__version__ = '{version}'\ncuda: Optional[str] = {cuda!r}\n")
    environment = {"CUDA_HOME": str(packages / cuda_home)}
    command = [sys.executable, "-S", "third_party/find_torch.py", packages / "pinned", packages / "torch"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_users_wheel_is_found_or_refused_with_the_cause(tmp_path):
    def create(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()

    create("torch/__init__.py", "torch/lib/libtorch_cuda.so", "nvidia/nvtx/include/nvtx3/nvToolsExt.h")
    create("nvidia/nccl/lib/libnccl.so.2", "nvidia/nccl/include/nccl.h")
    create("nvidia/cuda_runtime/lib/libcudart.so.12", "nvidia/cuda_runtime/include/cuda_runtime.h")
    create("nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "nvidia/cuda_nvrtc/lib/libnvrtc-builtins.so.12.8")
    assert "not one of PyTorch's official CUDA wheels" in find_torch(tmp_path, "2.12.0+cpu", None).stderr
    assert "set CUDA_HOME to a CUDA 12 Toolkit" in find_torch(tmp_path, "2.12.0", "12.8").stderr
    create(*(f"toolkit/include/{name}" for name in ("crt/host_config.h", "nv/target", "cuda_runtime.h", "nccl.h")))
    found = json.loads(find_torch(tmp_path, "2.12.0", "12.8").stdout)
    assert found["cudart"] == "libcudart.so.12"
    assert found["links"]["toolkit/cuda_runtime.h"] == f"{tmp_path}/nvidia/cuda_runtime/include/cuda_runtime.h"
    assert found["links"]["toolkit/crt"] == f"{tmp_path}/toolkit/include/crt"
    assert "toolkit/nccl.h" not in found["links"]
    assert found["builtins"] == "libnvrtc-builtins.so.12.8"
    # Without a Toolkit of the user's own, the headers come with the pinned compiler.
    create("pinned/include/crt/host_config.h", "pinned/include/cccl/nv/target")
    found = json.loads(find_torch(tmp_path, "2.12.0", "12.8", cuda_home="absent").stdout)
    assert found["links"]["toolkit/crt"] == f"{tmp_path}/pinned/include/crt"
