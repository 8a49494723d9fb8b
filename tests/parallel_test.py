"""Pipeline, data and tensor parallelism together, against `transformers` on one process."""

import json
import re

import pytest
import torch

from tests import harness, oracle
from tests.oracle import ADAMW, NO_DROPOUT


def mesh(pipeline, data, tensor, zero=False):
    return [
        f"parallel.pipeline={pipeline}",
        f"parallel.data={data}",
        f"parallel.tensor={tensor}",
        f"optimizer.shard={zero}",
    ]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its head is tied, and neither its 3 heads, its vocabulary of 101 nor its batch of 7 divides by 2."""
    return oracle.make_job(tmp_path_factory.mktemp("job"))


@pytest.mark.parametrize("zero", [False, True])
def test_two_of_each_match_one_process(job, tmp_path, zero):
    settings = [*mesh(2, 2, 2, zero), "parallel.bucket_size=10KiB"]
    oracle.check_gradients(job, tmp_path / "gradients", 8, settings)
    oracle.check_metrics(harness.train(job, tmp_path, *ADAMW, NO_DROPOUT, *settings), *oracle.train_with_adamw(job))


def test_three_tensor_ranks_with_an_untied_head_export_the_same_weights(tmp_path):
    job = oracle.make_job(tmp_path, tie_word_embeddings=False, n_inner=41)
    oracle.check_gradients(job, tmp_path / "gradients", 3, mesh(1, 1, 3))
    model = oracle.load(tmp_path / "gpt")
    expected = oracle.train(model, oracle.TOKENS, [0.1] * 10, **oracle.SHAPE, kind=torch.optim.SGD)
    metrics = harness.train(job, tmp_path / "out", NO_DROPOUT, *mesh(1, 1, 3), "optimizer.kind=sgd", "optimizer.lr=0.1")
    oracle.check_metrics(metrics, *expected)
    torch.testing.assert_close(
        oracle.load(tmp_path / "out/model").state_dict(), model.state_dict(), rtol=1e-4, atol=1e-6
    )


def test_three_replicas_are_bit_identical_with_dropout(job, tmp_path):
    results = set()
    for pipeline in (1, 2):
        for bucket in ("4KiB", "25MiB"):
            for zero in (False, True):
                metrics = harness.train(
                    job, tmp_path, *ADAMW, *mesh(pipeline, 3, 1, zero), f"parallel.bucket_size={bucket}"
                )
                results.add(
                    (harness.weights(tmp_path), json.dumps([(line["loss"], line["grad_norm"]) for line in metrics]))
                )
    assert len(results) == 1


def test_tensor_ranks_are_bit_identical_across_pipelines_with_dropout(job, tmp_path):
    harness.train(job, tmp_path / "flat", *ADAMW, *mesh(1, 1, 2))
    harness.train(
        job, tmp_path / "deep", *ADAMW, *mesh(2, 1, 2), "schedule.kind=interleaved", "schedule.recompute=true"
    )
    assert harness.weights(tmp_path / "deep") == harness.weights(tmp_path / "flat")


def test_replicas_take_the_microbatches_and_masks_of_one(job, tmp_path):
    """The last batch of the epoch has 2 samples for the 3 replicas."""
    epoch = ["train.steps=null", "train.batch_size=6", *ADAMW]
    one = harness.train(job, tmp_path, *epoch, "schedule.microbatches=6")
    three = harness.train(job, tmp_path, *epoch, *mesh(1, 3, 1), "schedule.microbatches=2")
    assert round(three[-1]["tokens_per_s"] * three[-1]["step_ms"] / 1000) == 2 * 16
    oracle.check_metrics(three, [line["loss"] for line in one], [line["grad_norm"] for line in one])


def test_zero_halves_the_optimizers_state_and_the_profile_shows_its_collectives(tmp_path):
    job = harness.write_job(tmp_path)
    (tmp_path / "gpt/config.json").write_text(json.dumps(harness.MODEL | {"n_embd": 768}))
    peaks = []
    for zero in (False, True):
        result = harness.sluice("run", job, *mesh(1, 2, 1, zero), "train.steps=2", "network.profile=true")
        of_gradients = re.findall(r"^(\S+) \(sum\) +float32", result.stdout, re.MULTILINE)
        assert set(of_gradients) == {"reduce-scatter" if zero else "all-reduce"}
        peaks.append(harness.metrics(tmp_path / "out")[-1]["peak_memory_bytes"][0])
    # AdamW keeps two numbers for each weight.
    assert peaks[0] - peaks[1] == pytest.approx(len(harness.weights(tmp_path / "out")), rel=0.2)


def test_plan_prints_the_groups(job):
    result = harness.sluice("plan", job, *mesh(2, 2, 2))
    assert "tensor groups: {0,1} {2,3} {4,5} {6,7}\ndata groups: {0,2} {1,3} {4,6} {5,7}\n" in result.stdout
    assert "pipeline groups: {0,4} {1,5} {2,6} {3,7}\n" in result.stdout
