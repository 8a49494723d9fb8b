"""A script under each launcher, and the ways in which it can end."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests import harness

SCRIPT = "tests/python/endless.py"
SLUICE = [sys.executable, "-m", "sluice"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]


def printed_by(*command):
    with harness.started(command, stdout=subprocess.PIPE, GLOO_SOCKET_IFNAME="lo") as process:
        output, error = process.communicate(timeout=harness.TIMEOUT)
    assert process.returncode == 0, error
    return output.splitlines()


@pytest.fixture(scope="module")
def loss(tmp_path_factory):
    first, second = printed_by(sys.executable, SCRIPT, "plain", tmp_path_factory.mktemp("alone"))
    assert first == second
    return first.removeprefix("1 ranks, 1f1b, ")


def test_torchrun_beside_the_scripts_own_process_group(tmp_path, loss):
    launch = [*TORCHRUN, "--master-addr=127.0.0.1", f"--master-port={harness.free_port()}"]
    assert printed_by(*launch, SCRIPT, "group", tmp_path) == [f"3 ranks, 1f1b, {loss}"] * 2


def test_mpirun(tmp_path, loss, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    launch = ["../sluice_openmpi/bin/mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]
    assert printed_by(*launch, sys.executable, SCRIPT, "plain", tmp_path) == [f"2 ranks, 1f1b, {loss}"] * 2


def test_sluice_run_passes_settings_to_the_pipeline_and_the_rest_to_the_script(tmp_path, loss):
    arguments = ["parallel.pipeline=2", "group", tmp_path, "schedule.kind=gpipe", "--lr=3", "--", "data.x=1"]
    assert printed_by(*SLUICE, "run", SCRIPT, *arguments) == [f"2 ranks, gpipe, {loss} --lr=3 data.x=1"] * 2


def test_a_script_that_asks_for_snapshots_goes_on_from_the_newest(tmp_path):
    script = "tests/python/recovering.py"
    [calm] = printed_by(sys.executable, script, "lives", tmp_path)
    torchrun = [
        *TORCHRUN,
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
        f"--master-port={harness.free_port()}",
        script,
    ]
    for launch in ([*SLUICE, "run", script, "parallel.pipeline=2", "failure.max_restarts=1"], torchrun):
        assert printed_by(*launch, "dies", tmp_path) == ["6" + calm.removeprefix("0")]
        assert not list(tmp_path.iterdir())


def test_a_script_restarts_after_a_fault_of_its_gpu_and_its_count_of_restarts_starts_again(tmp_path):
    command = [*SLUICE, "run", "tests/python/recovering.py", "parallel.pipeline=2", "failure.max_restarts=1"]
    with harness.started([*command, "twice", tmp_path]) as process:
        code, error = harness.finish(process)
    causes = re.findall(r"^sluice: .*(ECC|died).*; restart 1 of 1$", error, re.MULTILINE)
    assert (code, causes) == (0, ["ECC", "died"]), error


def test_the_plain_binary_points_to_the_package():
    result = harness.sluice("run", SCRIPT)
    assert (result.returncode, "needs `sluice run` from the Python package" in result.stderr) == (2, True)


@contextlib.contextmanager
def supervised(how, folder):
    with harness.started([*SLUICE, "run", SCRIPT, "parallel.pipeline=3", how, folder]) as process:
        yield process
    pids = [int(file.read_text()) for file in folder.glob("pid *")]
    assert len(pids) == 3
    harness.wait_until(lambda: not any(map(harness.alive, pids)))


def one_message(process):
    code, error = harness.finish(process)
    assert code == 1, error
    [message] = re.findall(r"^sluice: (.*)", error, re.MULTILINE)
    return message, error


@pytest.mark.parametrize(
    ("how", "cause", "frame"),
    [
        ("forward", r"forward .*KeyError at endless.py:\d+, in 1: 'no such gate'", "in forward"),
        ("backward", "backward .*no such gate", "in backward"),
        ("between", "KeyError at endless.py", "in <module>"),
    ],
)
def test_an_exception_has_one_traceback_and_one_message(tmp_path, how, cause, frame):
    with supervised(how, tmp_path) as process:
        message, error = one_message(process)
    assert re.match(f"rank 1 .*{cause}", message), message
    assert error.count("Traceback") == 1, error
    assert re.search(rf'endless.py", line \d+, {frame}\n +raise KeyError', error), error


def test_a_rank_that_stops_early_is_named(tmp_path):
    with supervised("early", tmp_path) as process:
        message, error = one_message(process)
    assert re.match("rank 1 .* has finished, but rank . .* went on to step 6", message), error
    assert "Traceback" not in error


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_is_named_by_the_others_without_a_supervisor(tmp_path, victim):
    with harness.workers([sys.executable, SCRIPT, "endless", tmp_path], 3, harness.free_port()) as processes:
        harness.wait_until((tmp_path / "training").exists)
        processes.pop(victim).kill()
        start = time.monotonic()
        for process in processes:
            message, error = one_message(process)
            assert re.match(f"rank {victim} .* died", message)
            assert error == f"sluice: {message}\n"
        print(f"ended after {time.monotonic() - start:.1f} s")


def test_ctrl_c_under_sluice_run(tmp_path):
    with supervised("endless", tmp_path) as process:
        harness.wait_until((tmp_path / "training").exists)
        process.send_signal(signal.SIGINT)
        start = time.monotonic()
        assert one_message(process)[1] == "sluice: interrupted by Ctrl-C\n"
        print(f"ended after {time.monotonic() - start:.1f} s")


def test_ctrl_c_ends_a_wait_in_the_engine(tmp_path):
    with harness.workers([sys.executable, SCRIPT, "waiting", tmp_path], 3, harness.free_port()) as processes:
        harness.wait_until((tmp_path / "waiting").exists)
        processes[2].send_signal(signal.SIGINT)
        for process in (processes[2], processes[0], processes[1]):
            code, error = harness.finish(process)
            assert code != 0
            assert re.fullmatch("sluice: rank 2 .*interrupted by Ctrl-C\n", error), error


def test_ctrl_c_ends_the_wait_for_ranks_that_never_start(tmp_path):
    variables = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "TMPDIR": tmp_path}
    with harness.started([sys.executable, SCRIPT, "plain", tmp_path], **variables) as process:
        harness.wait_until(lambda: list(tmp_path.glob(".sluice-*/job.json")))
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in harness.finish(process)[1]


def test_a_script_that_handles_ctrl_c_itself_goes_on(tmp_path):
    with supervised("graceful", tmp_path) as process:
        harness.wait_until((tmp_path / "training").exists)
        os.kill(process.pid, signal.SIGINT)
        harness.wait_until((tmp_path / "asked").exists)
        time.sleep(0.5)
        for file in tmp_path.glob("seen *"):
            file.unlink()
        harness.wait_until(lambda: len(list(tmp_path.glob("seen *"))) == 3)
        os.kill(process.pid, signal.SIGINT)
        assert one_message(process)[0] == "interrupted by Ctrl-C"
