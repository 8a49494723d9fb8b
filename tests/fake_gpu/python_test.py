"""The Python package on the double, in the Python of PyTorch's CUDA wheel."""

import pathlib
import re
import shutil
import subprocess

from tests import harness


def test_gradients_offload_and_resuming_pass_the_doubles_checks(tmp_path):
    shutil.copytree("python/sluice", tmp_path / "sluice")
    (tmp_path / "sluice/_native.so").symlink_to(pathlib.Path("tests/fake_gpu/python_extension.so").absolute())
    command = ["../sluice_cuda/bin/python", "tests/python/device_cases.py", "fake", tmp_path]
    # This Python would otherwise load the system's C++ runtime, which is older than that of the double's libraries.
    libraries = subprocess.check_output(["ldd", tmp_path / "sluice/_native.so"], text=True)
    variables = {"PYTHONPATH": tmp_path, "LD_PRELOAD": re.search(r"libstdc\+\+\S* => (\S+)", libraries)[1]}
    with harness.workers(command, 2, harness.free_port(), rank_variables, **variables) as ranks:
        endings = [(process.communicate(timeout=5 * harness.TIMEOUT)[1], process.returncode) for process in ranks]
    assert endings == [("", 0)] * 2, endings[0][0] + endings[1][0]


def rank_variables(rank):
    return {"SLUICE_TEST_RANK": rank}
