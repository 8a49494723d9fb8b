"""Checkpoints of the built-in loop: resuming on any layout, damage, a full disk, and `sluice export`."""

import json
import pathlib
import shutil
import subprocess

import pytest
import safetensors.torch
import torch

from tests import harness, oracle

SETTINGS = ["data.shuffle=true", "optimizer.lr=0.01", "optimizer.weight_decay=0.1", "optimizer.warmup_steps=7"]
GRID = ["parallel.data=2", "parallel.tensor=2"]
VERSION_1 = pathlib.Path("tests/checkpoint_v1").absolute()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return oracle.make_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def whole(job):
    """Ten steps without a break, with dropout."""
    harness.train(job, job.parent / "whole", *SETTINGS)
    return job.parent / "whole"


@pytest.fixture(scope="module")
def halfway(job):
    harness.train(job, job.parent / "half", *SETTINGS, "parallel.pipeline=2", "train.steps=5", "checkpoint.every=2")
    return job.parent / "half"


@pytest.fixture
def out(halfway, tmp_path):
    return shutil.copytree(halfway, tmp_path / "out")


def results(output):
    return [(line["step"], line["loss"], line["grad_norm"], line["lr"]) for line in harness.metrics(output)]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_checkpoint_that_was_being_replaced_comes_back_only_if_its_replacement_is_missing(job, out):
    series = out / "checkpoints"
    shutil.copytree(series / "step-4", series / "step-4.replaced")
    (series / "step-5").rename(series / "step-5.replaced")
    result = harness.sluice("run", job, f"output={out}", *SETTINGS, "train.steps=5")
    assert (result.returncode, harness.checkpoints(out)) == (0, ["step-2", "step-4", "step-5"]), result.stderr


@pytest.mark.parametrize("layout", [[], ["parallel.pipeline=3", "schedule.kind=zbv", "schedule.recompute=true"]])
def test_a_resume_on_another_pipeline_is_exact(job, whole, out, layout):
    assert harness.checkpoints(out) == ["step-2", "step-4", "step-5"]
    result = harness.sluice("run", job, f"output={out}", *SETTINGS, *layout, "checkpoint.every=3", "checkpoint.keep=2")
    assert (result.returncode, result.stderr) == (0, "")
    assert "Resuming after step 5" in result.stdout
    assert "changed train.steps: 5 -> 10" in result.stdout
    assert (harness.weights(out), results(out)) == (harness.weights(whole), results(whole))
    assert harness.checkpoints(out) == ["step-10", "step-9"]
    assert (out / "earlier/1/model/model.safetensors").exists()


def test_replicas_and_tensor_groups_resume_exactly_with_or_without_zero(job, tmp_path):
    harness.train(job, tmp_path / "whole", *SETTINGS, *GRID)
    out = tmp_path / "out"
    harness.train(job, out, *SETTINGS, *GRID, "train.steps=3", "checkpoint.every=3", "optimizer.shard=true")
    assert len(list((out / "checkpoints/step-3").glob("rank-*"))) > 2, "the ranks write in parallel"
    harness.train(job, out, *SETTINGS, *GRID, "train.steps=6", "parallel.pipeline=2")
    harness.train(job, out, *SETTINGS, *GRID, "optimizer.shard=true", "parallel.bucket_size=4KiB")
    assert (harness.weights(out), results(out)) == (harness.weights(tmp_path / "whole"), results(tmp_path / "whole"))


def test_any_degrees_take_over_from_any_others(job, tmp_path):
    """Other degrees sum in another order, so this is close and not exact."""
    settings = [oracle.NO_DROPOUT, *oracle.ADAMW, "checkpoint.every=100"]
    layouts = [
        ["parallel.tensor=3"],
        ["parallel.data=3", "optimizer.shard=true"],
        [*GRID, "optimizer.shard=true"],
        ["parallel.tensor=3"],
        ["parallel.pipeline=2"],
    ]
    for turn, layout in enumerate(layouts, start=1):
        metrics = harness.train(job, tmp_path, *settings, *layout, f"train.steps={2 * turn}")
    oracle.check_metrics(metrics, *oracle.train_with_adamw(job))


def test_another_batch_size_goes_on_with_the_next_sample(job, tmp_path):
    settings = [oracle.NO_DROPOUT, "optimizer.lr=0", "checkpoint.every=9"]
    harness.train(job, tmp_path, *settings, "train.steps=2", "train.batch_size=6")
    metrics = harness.train(job, tmp_path, *settings, "train.steps=null", "train.batch_size=4")
    # Of 62 samples, 50 were left.
    assert len(metrics) == 2 + 13
    expected = oracle.loss_of(oracle.load(job.parent / "gpt"), oracle.TOKENS, 3, batch_size=4, length=16)
    assert metrics[2]["loss"] == pytest.approx(expected.item(), abs=1e-5)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a flipped weight": ("rank-1.safetensors", lambda path: flip(path, -5)),
    "a flipped header": ("rank-0.safetensors", lambda path: flip(path, 60)),
    "a short shard": ("rank-0.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-1])),
    "no shard": ("rank-1.safetensors", pathlib.Path.unlink),
    "another step": ("manifest.json", lambda path: path.write_text(path.read_text().replace('"steps":5', '"steps":4'))),
    "no manifest": ("manifest.json", pathlib.Path.unlink),
    "a flipped position": ("files/trainer.json", lambda path: flip(path, 9)),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(job, whole, out, kind):
    name, harm = DAMAGE[kind]
    harm(out / "checkpoints/step-5" / name)
    result = harness.sluice("run", job, f"output={out}", *SETTINGS, "parallel.pipeline=2")
    assert result.returncode == 0
    assert f"a checkpoint is damaged: {out}/checkpoints/step-5/{name}" in result.stderr
    assert "Resuming after step 4" in result.stdout
    assert (harness.weights(out), results(out)) == (harness.weights(whole), results(whole))
    assert "step-5.damaged" in harness.checkpoints(out)


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def rewrite_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    text = json.dumps(manifest).encode()
    (folder / "manifest.json").write_bytes(text)
    (folder / "manifest.crc32c").write_text(f"{crc32c(text):08x}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(version=2, pieces="anything"), "has format version 2"),
        (lambda manifest: manifest["pieces"][0].update(file="../step-4/rank-0.safetensors"), "not the name of a file"),
        (lambda manifest: manifest["files"][0].update(name="/etc/hostname"), "not the name of a file"),
        (lambda manifest: manifest["pieces"].pop(0), "do not cover it"),
        (lambda manifest: manifest["tensors"][0].update(shape=[2**62, 2**62]), "malformed"),
    ],
)
def test_a_manifest_is_checked_even_with_a_good_checksum(out, tmp_path, change, message):
    rewrite_manifest(out / "checkpoints/step-5", change)
    result = harness.sluice("export", out / "checkpoints/step-5", tmp_path / "model")
    assert result.returncode == 2
    assert message in result.stderr
    assert not list(tmp_path.glob("model*"))


def test_refusals_leave_the_folder_as_it_was(job, out, tmp_path):
    # The same size, the same start and the same config, but not the same.
    (tmp_path / "other.bin").write_bytes(harness.llmc([*oracle.TOKENS[:-1], 100 - oracle.TOKENS[-1]]))
    other = shutil.copytree(out / "model", tmp_path / "other")
    shutil.copy(job.parent / "gpt/config.json", other)
    before = contents(out)
    for settings, message in [
        ([f"data.path={tmp_path}/other.bin"], "belongs to another job: the data was"),
        ([f"model.path={other}"], "belongs to another job: the model's initialisation was"),
        (["train.steps=4"], "has a checkpoint of step 5"),
        (["optimizer.kind=sgd", "optimizer.momentum=0.9"], "was saved with another optimizer"),
    ]:
        result = harness.sluice("run", job, f"output={out}", "parallel.pipeline=2", *settings)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
        assert message in result.stderr
    again = harness.sluice("run", job, f"output={out}", "train.steps=5")
    assert (again.returncode, "has finished its 5 steps" in again.stdout) == (0, True)
    assert contents(out) == before

    # A file that cannot be opened may yet be sound.
    shard = out / "checkpoints/step-5/rank-1.safetensors"
    shard.unlink()
    shard.symlink_to(shard.name)
    result = harness.sluice("run", job, f"output={out}")
    assert (result.returncode, "damaged" in result.stderr, "step-5" in harness.checkpoints(out)) == (2, False, True)

    for manifest in out.glob("checkpoints/*/manifest.json"):
        flip(manifest, 3)
    before = contents(out)
    result = harness.sluice("run", job, f"output={out}")
    assert (result.returncode, "every checkpoint is damaged" in result.stderr) == (2, True)
    assert contents(out) == before


def test_a_full_disk_is_one_clear_error_and_harms_nothing(job, whole, out, tmp_path):
    room = sum(map(len, contents(out).values())) + 400_000
    (tmp_path / "disk").mkdir()
    script = f"""mount -t tmpfs -o size={room} none disk || exit 99
        cp -r out disk && "$@" output=disk/out
        code=$? && cp -r disk/out after && exit $code"""
    run = [harness.SLUICE, "run", job, *SETTINGS, "parallel.pipeline=2", "checkpoint.every=2", "failure.max_restarts=2"]
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, "sh", *run]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=harness.TIMEOUT, check=False)
    if not (tmp_path / "after").exists():
        pytest.skip("this machine does not allow new namespaces")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "the checkpoint of step 6 was not saved" in result.stderr
    assert "No space left on device" in result.stderr
    assert contents(tmp_path / "after/checkpoints") == contents(out / "checkpoints")
    harness.train(job, tmp_path / "after", *SETTINGS)
    assert (harness.weights(tmp_path / "after"), results(tmp_path / "after")) == (
        harness.weights(whole),
        results(whole),
    )


def test_ranks_that_share_no_folder_are_told(job, tmp_path):
    command = [harness.SLUICE, "worker", job, "checkpoint.every=2", "output=out"]
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": harness.free_port(), "SLUICE_TOKEN": "t"}
    (tmp_path / "other").mkdir()
    with (
        harness.started(command, cwd=tmp_path, RANK=0, **variables) as first,
        harness.started(command, cwd=tmp_path / "other", RANK=1, **variables) as second,
    ):
        for code, error in map(harness.finish, (first, second)):
            assert (code, "checkpoints need a folder that all ranks share" in error) == (1, True)
    assert harness.checkpoints(tmp_path / "out") == []


def test_an_export_needs_only_the_checkpoint(tmp_path):
    job = oracle.make_job(tmp_path, dtype=torch.bfloat16)
    (tmp_path / "gpt/merges.txt").write_text("a b\n")
    out = tmp_path / "out"
    harness.train(job, out, *GRID, "optimizer.shard=true", "train.steps=3", "checkpoint.every=2")
    shutil.rmtree(tmp_path / "gpt")
    for number, source in enumerate([job, out, out / "checkpoints", out / "checkpoints/step-3"]):
        assert harness.sluice("export", source, tmp_path / f"deep/{number}").returncode == 0
        assert contents(tmp_path / f"deep/{number}") == contents(out / "model")
    assert harness.sluice("export", out, "--dtype=fp32", "-o", tmp_path / "wide").returncode == 0
    assert oracle.load(tmp_path / "wide").dtype == torch.float32
    assert (tmp_path / "wide/merges.txt").exists()

    taken = harness.sluice("export", out, tmp_path / "wide")
    assert (taken.returncode, "exists; name a new folder" in taken.stderr) == (2, True)
    flip(out / "checkpoints/step-3/rank-0.safetensors", -1)
    older = harness.sluice("export", out, tmp_path / "older")
    assert ("step 2" in older.stdout, "step-3/rank-0.safetensors" in older.stderr) == (True, True)


def test_a_version_1_checkpoint_always_opens(tmp_path):
    """The folder must never change. Its job ran on data 2 and tensor 2 with ZeRO, and stopped after 3 of 6 steps."""
    folder = shutil.copytree(VERSION_1, tmp_path / "v1")
    metrics = harness.train(folder / "job.yaml", folder)
    expected = json.loads((folder / "losses.json").read_text())
    assert [line["step"] for line in metrics] == [4, 5, 6]
    assert [line["loss"] for line in metrics] == pytest.approx(expected[3:], abs=1e-5)
    assert harness.sluice("export", folder / "checkpoints/step-3", tmp_path / "model").returncode == 0
    assert safetensors.torch.load_file(tmp_path / "model/model.safetensors")["transformer.wte.weight"].shape == (256, 2)


def test_ten_steps_equal_five_and_five_with_a_decaying_rate(job, tmp_path):
    settings = ["optimizer.lr=0.01", "optimizer.lr_schedule=cosine", "parallel.pipeline=3", "checkpoint.every=5"]
    harness.train(job, tmp_path, *settings)
    expected = harness.weights(tmp_path), results(tmp_path)
    # Stopping at train.steps=5 would change the decay.
    shutil.rmtree(tmp_path / "checkpoints/step-10")
    assert "Resuming after step 5" in harness.sluice("run", job, f"output={tmp_path}", *settings).stdout
    assert (harness.weights(tmp_path), results(tmp_path)) == expected


def test_a_finished_job_has_its_model_in_the_form_last_asked_for(job, tmp_path):
    for dtype, finished in (("fp32", False), ("bf16", False), ("bf16", True), ("fp32", False)):
        result = harness.sluice("run", job, f"output={tmp_path}", "checkpoint.every=5", f"model.export_dtype={dtype}")
        assert (result.returncode, "has finished" in result.stdout) == (0, finished)
        dtypes = {tensor.dtype for tensor in safetensors.torch.load(harness.weights(tmp_path)).values()}
        assert dtypes == {torch.float32 if dtype == "fp32" else torch.bfloat16}


def test_a_job_of_epochs_that_resumes_with_another_batch_names_only_that(job, tmp_path):
    settings = ["train.steps=null", "checkpoint.every=5", "checkpoint.keep=100", f"output={tmp_path}"]
    assert harness.sluice("run", job, *settings).returncode == 0
    for name in set(harness.checkpoints(tmp_path)) - {"step-5"}:
        shutil.rmtree(tmp_path / "checkpoints" / name)
    printed = harness.sluice("run", job, *settings, "train.batch_size=9").stdout
    assert [line.split()[1] for line in printed.splitlines() if "changed" in line] == ["train.batch_size:"]
