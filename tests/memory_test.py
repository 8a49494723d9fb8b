"""Fitting a job into memory on the CPU, and planning for GPUs that are not here."""

import json
import re

import pytest

from tests import harness, memory_jobs

WORKER = [harness.SLUICE, "worker"]
LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SIZES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70b": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
QLORA_70B = ["model.path=./70b", "lora.rank=16", "model.quantize=nf4"]
USES = ["weight_bytes", "gradient_bytes", "optimizer_bytes", "activation_bytes", "workspace_bytes"]


@pytest.fixture
def plan(tmp_path):
    for name, sizes in SIZES.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(LLAMA_3 | sizes))
    (tmp_path / "job.yaml").write_text("model: {path: 8b}\ndata: {sequence_length: 2048}\n")
    return lambda *arguments: harness.sluice("plan", "job.yaml", *arguments, cwd=tmp_path)


def answer(result):
    parsed = json.loads(result.stdout)
    assert result.returncode == (0 if parsed["fits"] else 2), result.stderr
    return parsed


@pytest.mark.parametrize("seed", memory_jobs.SEEDS)
def test_memory_is_as_predicted_and_within_a_limit(tmp_path, seed):
    job, ranks, settings = memory_jobs.draw(seed, tmp_path, hidden=384, length=512, precisions=["fp32", "bf16"])
    memory_jobs.check_prediction(
        WORKER, job, ranks, settings, 0.1, lambda limit: ([f"schedule.memory_limit={limit}"], {})
    )


def test_one_stage_of_24_blocks_trains_in_two_fifths_of_its_memory(tmp_path):
    job = memory_jobs.write_job(tmp_path, memory_jobs.llama(64, 24), 128, microbatches=1, rows=64)
    _, [free] = memory_jobs.run(WORKER, job, tmp_path / "free", 1, [])
    _, [tight] = memory_jobs.run(WORKER, job, tmp_path / "tight", 1, [f"schedule.memory_limit={int(0.4 * free)}"])
    print(f"{free >> 20} MiB, and {tight >> 20} MiB")
    assert tight <= 0.4 * free
    assert harness.weights(tmp_path / "tight") == harness.weights(tmp_path / "free")


def test_memory_is_linear_in_the_length(tmp_path):
    model = memory_jobs.llama(64, 1, num_attention_heads=1, num_key_value_heads=1)
    job = memory_jobs.write_job(tmp_path, model, 32768, microbatches=1)
    peaks = [
        memory_jobs.run(WORKER, job, tmp_path / str(n), 1, [f"data.sequence_length={n}", "train.steps=1"])[1][0]
        for n in (8192, 16384, 32768)
    ]
    print([peak >> 20 for peak in peaks])
    # Growth with the square would give 4.
    assert (peaks[2] - peaks[1]) / (peaks[1] - peaks[0]) < 2.5


def test_a_checkpoint_keeps_to_the_limit_too(tmp_path):
    job = memory_jobs.write_job(tmp_path, memory_jobs.llama(512, 6), 8)
    settings = ["train.precision=bf16", "train.steps=3", "checkpoint.every=1"]
    [predicted], [copied] = memory_jobs.run(WORKER, job, tmp_path / "free", 1, settings)
    limit = int(1.15 * predicted)
    _, [peak] = memory_jobs.run(WORKER, job, tmp_path / "tight", 1, [*settings, f"schedule.memory_limit={limit}"])
    assert peak <= limit < copied
    saved = [
        next((tmp_path / name).glob("checkpoints/*2/rank-0.safetensors")).read_bytes() for name in ("free", "tight")
    ]
    assert saved[0] == saved[1]


@pytest.mark.parametrize(
    ("settings", "cards", "weights"), [(["lora.rank=16"], 1, 16.1e9), (QLORA_70B, 4, 43.1e9), ([], 4, 16.1e9)]
)
def test_large_models_are_planned_from_their_configs(plan, settings, cards, weights):
    result = answer(plan(*settings, "--json", f"--devices={cards}xrtx4090"))
    assert result["fits"]
    assert result["tokens_per_s"] > 0
    assert [sum(rank[use] for use in USES) for rank in result["ranks"]] == pytest.approx(result["peak_memory_bytes"])
    assert max(result["peak_memory_bytes"]) < 22 << 30
    assert sum(rank["weight_bytes"] for rank in result["ranks"]) == pytest.approx(weights, rel=0.01)
    assert (result["host_memory_bytes"] > 80e9) == (not settings)


@pytest.mark.parametrize("settings", [QLORA_70B, ["optimizer.offload=false"]])
def test_each_suggested_change_does_fit(plan, settings):
    refused = plan(*settings, "--devices=2xrtx4090")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    changes = answer(plan(*settings, "--devices=2xrtx4090", "--json"))["changes_that_fit"]
    assert len(changes) >= 2
    for change in changes:
        assert change in refused.stdout
        cards = 2 + sum(map(int, re.findall(r"add (\d+) more", change)))
        more = re.findall(r"[\w.]+=\w+", change) + [f"{key}=null" for key in re.findall(r"leave (\S+) unset", change)]
        assert answer(plan(*settings, *more, f"--devices={cards}xrtx4090", "--json"))["fits"], change


def test_faster_and_larger_cards_get_more_layers(plan, tmp_path):
    def split(devices, *settings):
        return answer(plan("schedule.kind=1f1b", "parallel.pipeline=2", *settings, "--json", "--devices", devices))[
            "split"
        ]

    slow, fast = split("RTX 3090, rtx-4090", "lora.rank=16")
    assert fast > 1.6 * slow
    (tmp_path / "cards.yaml").write_text(
        "- {name: rtx4090, memory: 16GiB}\n- {Name: mine, memory: 48GB, tflops: 165}\n"
    )
    small, large = split("cards.yaml", *QLORA_70B)
    assert large > 2 * small


def test_open_degrees_are_chosen_and_given_ones_kept(plan):
    small = ["lora.rank=16", "train.batch_size=64", "--json", "--devices=8xh100"]
    assert answer(plan(*small))["parallel"] == {"pipeline": 1, "data": 8, "tensor": 1}
    assert answer(plan(*small, "parallel.data=1", "parallel.tensor=2"))["parallel"]["pipeline"] == 4


def test_data_gives_the_time_and_missing_data_a_warning(plan, tmp_path):
    settings = ["lora.rank=16", "data.path=tokens.bin", "--json", "--devices=h100"]
    assert "planning without the data" in plan(*settings).stderr
    (tmp_path / "tokens.bin").write_bytes(harness.llmc(harness.random_tokens(16 * 2048 + 1)))
    result = answer(plan(*settings))
    assert result["run_seconds"] == pytest.approx(16 * 2048 / result["tokens_per_s"])


def test_a_model_that_this_host_cannot_hold_is_refused_before_it_is_built(plan):
    result = plan("model.path=./70b", "train.device=cpu", "schedule.memory_limit=64GiB")
    assert result.returncode == 2
    assert "model.quantize=nf4" in result.stdout or "No single small change" in result.stdout


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ("4xrtx4091", 'did you mean "rtx4090"'),
        ("0xh100", "1 to 4096 cards"),
        ("", "needs cards"),
        ("- {name: mine}", 'cards.yaml:1: "mine" is no listed card'),
        ("- {name: h100, memory: 24}", "a size such as 20GiB"),
        ("- {name: h100, memroy: 24GB}", 'did you mean "memory"'),
        ("- [", "cards.yaml:"),
    ],
)
def test_bad_devices_are_named(plan, tmp_path, devices, message):
    (tmp_path / "cards.yaml").write_text(devices)
    result = plan("--devices", "cards.yaml" if devices.startswith("-") else devices + " ")
    assert result.returncode == 2
    assert message in result.stderr
