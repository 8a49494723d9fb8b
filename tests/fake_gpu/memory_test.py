"""Predicted memory, the default limit, offload and NF4, in whole jobs on the double."""

import json

import pytest
import torch

from tests import harness, memory_jobs, oracle

WORKER = ["tests/fake_gpu/worker", "train"]


@pytest.mark.parametrize("seed", memory_jobs.SEEDS)
def test_memory_is_as_predicted_and_within_the_devices(tmp_path, seed):
    job, ranks, settings = memory_jobs.draw(seed, tmp_path, hidden=64, length=32, precisions=["bf16"])
    settings.append("train.deterministic=true")
    memory_jobs.check_prediction(WORKER, job, ranks, settings, 0.05, lambda limit: ([], {"FAKE_GPU_BYTES": limit}))


EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


@pytest.mark.parametrize(
    ("model", "ranks", "settings"),
    [
        (EXPERTS, 1, ["schedule.kind=gpipe"]),
        (
            EXPERTS | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 64},
            2,
            ["schedule.kind=zbv", "lora.rank=4"],
        ),
        (EXPERTS, 2, ["schedule.kind=gpipe", "parallel.expert=2"]),
        ({"model_type": "gemma2"}, 1, ["schedule.kind=gpipe"]),
    ],
    ids=["experts", "shared and frozen", "spread", "gemma2"],
)
def test_the_memory_of_other_families_is_as_predicted(tmp_path, model, ranks, settings):
    job = memory_jobs.write_job(tmp_path, memory_jobs.llama(64, 4, **model), 32, rows=2)
    predicted, measured = memory_jobs.run(WORKER, job, tmp_path / "out", ranks, ["train.precision=bf16", *settings])
    print(predicted, measured)
    # Under expert parallelism the prediction allows for an imbalance, which random weights hardly have.
    assert all(
        0.95 <= ours / real <= (1.15 if "parallel.expert=2" in settings else 1.05)
        for ours, real in zip(predicted, measured, strict=True)
    )


def test_offload_saves_memory_and_resumes_to_the_same_bits(tmp_path):
    job = memory_jobs.write_job(tmp_path, memory_jobs.llama(64, 2), 32, microbatches=6)
    settings = ["train.precision=bf16", "schedule.kind=gpipe", "train.steps=3"]
    _, [plain] = memory_jobs.run(WORKER, job, tmp_path / "plain", 1, settings)
    settings += ["schedule.offload=true", "optimizer.offload=true", "checkpoint.every=2"]
    _, [offloaded] = memory_jobs.run(WORKER, job, tmp_path / "out", 1, [*settings, "train.steps=2"])
    assert offloaded < 0.5 * plain
    memory_jobs.run(WORKER, job, tmp_path / "out", 2, settings)
    assert json.loads((tmp_path / "out/plan.json").read_text())["offload_optimizer"] == [True, True]
    assert harness.weights(tmp_path / "out") == harness.weights(tmp_path / "plain")


def test_qlora_gives_the_gradients_of_the_cpu(tmp_path):
    job = oracle.make_job(tmp_path, dtype=torch.bfloat16, model=memory_jobs.llama(64, 1))
    settings = ["lora.rank=4", "model.quantize=nf4", "train.precision=bf16"]
    ours = oracle.our_gradients(job, tmp_path / "gpu", 2, settings, [WORKER[0], "gradients"])
    for name, expected in oracle.our_gradients(job, tmp_path / "cpu", 1, settings).items():
        assert (ours[name] - expected).norm() <= 0.05 * expected.norm(), name
