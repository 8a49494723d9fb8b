"""Runs the `sluice` binary as a user would."""

import array
import contextlib
import json
import os
import pathlib
import random
import socket
import struct
import subprocess
import time

SLUICE = str(pathlib.Path("cli/sluice").absolute())
# The same, with the models of registered_models.cc.
REGISTERED = str(pathlib.Path("tests/programs/registered_models").absolute())
VOCABULARY = 101
MODEL = {"model_type": "gpt2", "vocab_size": VOCABULARY, "n_positions": 32, "n_embd": 24, "n_layer": 4, "n_head": 3}
TIMEOUT = 120


def random_tokens(count, vocabulary=VOCABULARY):
    return random.Random(0).choices(range(vocabulary), k=count)


def uint16(tokens):
    return array.array("H", tokens).tobytes()


def llmc(tokens, wide=False):
    header = struct.pack("<3i", *((20240801, 7) if wide else (20240520, 1)), len(tokens))
    return header.ljust(1024, b"\0") + array.array("I" if wide else "H", tokens).tobytes()


def write_job(folder, init="random", tokens=None):
    """Writes a small job that has a ragged batch: 7 sequences in 5 microbatches."""
    if init == "random":
        (folder / "gpt").mkdir()
        (folder / "gpt/config.json").write_text(json.dumps(MODEL))
    (folder / "tokens.bin").write_bytes(llmc(tokens or random_tokens(2000)))
    (folder / "job.yaml").write_text(
        f"model: {{path: gpt, init: {init}}}\n"
        "data: {path: tokens.bin, sequence_length: 16, shuffle: false}\n"
        "schedule: {kind: 1f1b, microbatches: 5}\n"
        "train: {steps: 10, batch_size: 7, threads: 1, device: cpu}\n"
        "output: out\n"
    )
    return folder / "job.yaml"


def sluice(*arguments, program=SLUICE, **options):
    command = [program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False, **options)


def train(job, output, *overrides):
    """Returns the metrics of a run that must succeed."""
    result = sluice("run", job, f"output={output}", *overrides)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return metrics(output)


def metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def weights(output):
    return (output / "model/model.safetensors").read_bytes()


@contextlib.contextmanager
def started(command, cwd=None, stdout=subprocess.DEVNULL, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": stdout, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def workers(command, ranks, port=0, variables_of=lambda rank: {}, **options):
    """Starts `command` for each rank, with the variables of a launcher."""
    with contextlib.ExitStack() as stack:
        variables = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        yield [
            stack.enter_context(started(command, **options, **variables | {"RANK": rank} | variables_of(rank)))
            for rank in range(ranks)
        ]


def finish(process):
    error = process.communicate(timeout=TIMEOUT)[1]
    return process.returncode, error


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def steps_logged(output):
    path = output / "metrics.jsonl"
    with contextlib.suppress(FileNotFoundError):
        return path.read_text().count("\n")
    return 0


def wait_for_step(output, step):
    wait_until(lambda: steps_logged(output) >= step)


def checkpoints(output):
    return sorted(path.name for path in (output / "checkpoints").glob("*"))


def children(pid):
    """From the oldest, which for `sluice run` is by rank."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return [int(word) for word in pathlib.Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    return []


def alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return pathlib.Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    return False
