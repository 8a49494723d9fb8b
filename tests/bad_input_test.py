"""Bad input ends with exit code 2 and one message, and leaves earlier output as it was."""

import json
import shutil

import pytest

from tests import harness

TOKENS = harness.random_tokens(500)


def model(**changes):
    return {"gpt/config.json": json.dumps(harness.MODEL | changes).encode()}


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with a job, its output, and that output's model as pretrained weights."""
    folder = tmp_path_factory.mktemp("finished")
    harness.train(harness.write_job(folder, tokens=TOKENS), folder / "out")
    shutil.copytree(folder / "out/model", folder / "pretrained")
    return folder


PRETRAINED = ["model.path=pretrained", "model.init=pretrained"]
FILE = ["schedule.kind=file", "schedule.file=s.csv"]
CASES = [
    ({"job.yaml": b"schedule:\n  microbatchs: 2"}, [], 'job.yaml:2: unknown key "microbatchs" in schedule'),
    ({"job.yaml": b""}, [], "job.yaml: model.path is required"),
    ({}, ["train.steps=ten"], "command line: train.steps must be a whole number"),
    ({}, ["schedule.max_outstanding=0"], "schedule.max_outstanding must be at least 1"),
    ({}, ["data.sequence_length=33"], "gpt/config.json allows at most 32"),
    ({}, ["parallel.pipeline=11"], "more stages than layers: 11 stages for 10 layers"),
    ({}, ["parallel.pipeline=4", "schedule.kind=interleaved", "schedule.chunks=3"], "12 stages for 10 layers"),
    ({}, ["parallel.split=[4,4]"], "the split covers 8 layers, but the model has 10"),
    ({}, ["parallel.tensor=4"], "parallel.tensor is too large for transformer.h.0.attn.c_attn.weight: it has only 3"),
    ({}, ["parallel.bucket_size=big"], "parallel.bucket_size must be a size"),
    ({}, ["schedule.kind=file"], "needs schedule.file"),
    ({"s.csv": b"0F0,0Q0"}, FILE, 's.csv: line 1, cell 2: "0Q0" is not an action'),
    ({"s.csv": b"0F0,0F1,0B1,0B0"}, FILE, "s.csv: in the schedule of rank 0, 0B1 is out of order"),
    ({"s.csv": b"0F0,0B0"}, FILE, "s.csv has 1 microbatch"),
    (
        {"s.csv": b"0F0,0B0"},
        [*FILE, "schedule.microbatches=1", "parallel.pipeline=2"],
        "is for 1 rank, but the pipeline has 2",
    ),
    ({}, ["schedule.memory_limit=20MiB"], "no layout fits the memory limit of 20.0 MiB; a limit of "),
    ({}, ["network.tls_key=job.yaml"], "needs a certificate, a private key and a CA certificate"),
    ({}, ["lora.alpha=8"], "lora.rank is needed"),
    ({}, ["lora.rank=8", "lora.export=merged"], "lora.export needs pretrained weights"),
    ({}, ["eval.every=8"], "eval.every needs eval.path or eval.fraction"),
    ({}, ["eval.fraction=0.99"], "leaves none of 31 samples to train on"),
    ({}, ["train.device=cuda"], "train.device is cuda, but"),
    ({}, ["network.interface=nowhere9"], 'no network interface "nowhere9"'),
    ({}, ["model.path=out/model"], "would write its own model"),
    ({}, ["data.path=."], "lies inside data.path"),
    ({}, ["output=tokens.bin/../job.yaml/out"], "cannot create this folder"),
    ({}, ["model.path=absent"], "absent: No such folder"),
    ({}, ["model.init=pretrained"], "gpt/model.safetensors: No such file"),
    ({"pretrained/model.safetensors": -1}, PRETRAINED, "pretrained/model.safetensors: truncated"),
    ({"gpt/config.json": -1}, [], "gpt/config.json: not valid JSON"),
    (model(model_type="bert"), [], 'config.json: the model_type "bert" is not supported'),
    (model(n_head=5), [], "config.json: n_embd (24) is not a multiple of n_head (5)"),
    (model(vocab_size=None), [], "config.json: vocab_size must be a whole number from 1 to 268435456, not null"),
    (model(n_layer="4"), [], "config.json: n_layer must be a whole number"),
    (model(activation_function="mish"), [], 'activation_function "mish" is not supported'),
    (model(add_cross_attention=True), [], "add_cross_attention is not supported"),
    ({}, ["data.path=absent.bin"], "absent.bin: No such file"),
    ({}, ["data.path=*.npy"], "*.npy: no file matches"),
    ({"tokens.bin": -2}, [], "tokens.bin: truncated: its header promises 500 tokens"),
    (
        {"tokens.bin": harness.llmc([*TOKENS, 101])},
        [],
        "tokens.bin: token 101 at position 500 is outside the model's vocabulary of 101",
    ),
    (
        {"tokens.bin": harness.llmc(TOKENS[:16])},
        [],
        "tokens.bin: holds 16 tokens, but one sequence of length 16 needs 17",
    ),
    ({"tokens.bin": harness.uint16(TOKENS)}, [], "set data.format to uint16"),
    ({"tokens.bin": harness.uint16(TOKENS)[:-1]}, ["data.format=uint16"], "tokens.bin: truncated"),
    ({}, ["data.format=uint16"], "an llm.c shard, but data.format is uint16"),
    ({"a.txt": b"some text"}, ["data.path=a.txt"], "tokenizer.json: No such file or directory; give data as tokens"),
    ({"a.csv": b"some text"}, ["data.path=a.csv"], "a.csv: no row names the columns"),
    ({"a.xlsx": b"some text"}, ["data.path=a.xlsx"], "a.xlsx: .xlsx files are not read"),
    ({"a.txt": b""}, ["data.path=a.txt", "data.tokenizer=bytes"], "a.txt: holds 0 tokens"),
]


def check_refusal(result, message):
    assert result.returncode == 2
    assert result.stderr.startswith("sluice: ")
    assert result.stderr.count("\n") == 1
    assert message in result.stderr


@pytest.mark.parametrize(("files", "overrides", "message"), CASES, ids=[case[2] for case in CASES])
def test_a_bad_job(finished, tmp_path, monkeypatch, files, overrides, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("SLUICE_CACHE", str(tmp_path.parent / "cache"))
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    for name, change in files.items():
        # A number cuts that many bytes off the end.
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:change] if isinstance(change, int) else change)
    before = snapshot(tmp_path)
    check_refusal(harness.sluice("run", "job.yaml", *overrides, cwd=tmp_path), message)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a command"),
        (["rum"], 'did you mean "run"?'),
        (["run"], "config is required"),
        (["run", "absent.yaml"], "absent.yaml: No such file"),
        (["worker", "job.yaml", "--rank=2", "--world-size=2"], "rank 2 is outside a world of size 2"),
        (["worker", "job.yaml", "parallel.pipeline=2"], "parallel.pipeline is 2, but the world size is 1"),
        (["worker", "job.yaml", "parallel.data=2"], "a world size of 1 is not a multiple of data 2 x tensor 1 = 2"),
        (["bench", "comm", "--device=cpu", "--sizes=1XB"], "--sizes takes sizes"),
        (["bench", "comm", "--device=cpu", "--operations=allreduce"], 'did you mean "all-reduce"?'),
        (["plan"], "needs a config file, or --ranks"),
        (["plan", "--ranks=2", "--microbatches=2", "--kind=2f2b"], "is not available"),
        (["plan", "--ranks=2", "--microbatches=2", "--costs=1,2"], "--costs takes four numbers"),
        (["plan", "--ranks=2", "--microbatches=2", "--memory=0.5"], "a limit of 1 would do"),
        (["plan", "--ranks=4096", "--microbatches=65536"], "too many"),
    ],
)
def test_a_bad_command(finished, arguments, message):
    check_refusal(harness.sluice(*arguments, cwd=finished), message)
