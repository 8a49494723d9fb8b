"""A small random GPT-2 against `transformers`, in fp32."""

import json
import math

import pytest
import torch

from tests import harness, oracle
from tests.oracle import ADAMW, NO_DROPOUT, SHAPE, TOKENS, check_gradients, check_metrics, make_job

LAYOUTS = [(ranks, kind) for ranks in (1, 2, 4) for kind in ("gpipe", "1f1b", "interleaved")]
LAYOUTS += [(2, "zero_bubble"), (4, "zbv"), (3, "v_half"), (2, "dualpipev"), (3, "auto")]


def layout(ranks, kind):
    return [f"parallel.pipeline={ranks}", f"schedule.kind={kind}"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def expected(job):
    return oracle.train_with_adamw(job)


@pytest.fixture(scope="module")
def one_process(job):
    """The final weights without dropout and with it."""
    harness.train(job, job.parent / "plain", *ADAMW, NO_DROPOUT)
    harness.train(job, job.parent / "dropout", *ADAMW)
    plain, dropout = (harness.weights(job.parent / name) for name in ("plain", "dropout"))
    assert plain != dropout
    return plain, dropout


@pytest.mark.parametrize(("ranks", "kind"), LAYOUTS)
def test_every_gradient_matches(job, tmp_path, ranks, kind):
    check_gradients(job, tmp_path, ranks, layout(ranks, kind))


@pytest.mark.parametrize(("ranks", "kind"), LAYOUTS)
def test_losses_match_and_weights_are_bit_identical(job, expected, one_process, tmp_path, ranks, kind):
    check_metrics(harness.train(job, tmp_path, *ADAMW, NO_DROPOUT, *layout(ranks, kind)), *expected)
    assert harness.weights(tmp_path) == one_process[0]


@pytest.mark.parametrize(
    "overrides",
    [
        *(layout(*each) for each in LAYOUTS),
        [*layout(2, "gpipe"), "schedule.recompute=true", "parallel.split=[1,9]"],
        [*layout(3, "interleaved"), "schedule.recompute=true", "schedule.chunks=3", "schedule.max_outstanding=2"],
        [*layout(4, "1f1b"), "schedule.max_outstanding=1"],
    ],
    ids=" ".join,
)
def test_weights_are_bit_identical_with_dropout(job, one_process, tmp_path, overrides):
    harness.train(job, tmp_path, *ADAMW, *overrides)
    assert harness.weights(tmp_path) == one_process[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": False, "n_inner": 40, "activation_function": "relu"},
        {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu", "layer_norm_epsilon": 1e-2},
        {"scale_attn_weights": False, "activation_function": "silu", "shard_size": "20KB"},
    ],
)
def test_other_models_match(tmp_path, settings):
    check_gradients(make_job(tmp_path, **settings), tmp_path / "out", 2, layout(2, "1f1b"))


@pytest.mark.parametrize(("decay", "momentum"), [("linear", 0.0), ("cosine", 0.9)])
def test_sgd_with_warm_up_and_decay_exports_the_same_weights(job, tmp_path, decay, momentum):
    left = {"linear": lambda x: 1 - x, "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2}[decay]
    rates = [0.05, 0.1, *(0.1 * left(step / 8) for step in range(8))]
    model = oracle.load(job.parent / "gpt")
    expected = oracle.train(
        model, TOKENS, rates, **SHAPE, kind=torch.optim.SGD, weight_decay=0.05, clip=math.inf, momentum=momentum
    )
    settings = {
        "kind": "sgd",
        "lr": 0.1,
        "warmup_steps": 2,
        "lr_schedule": decay,
        "momentum": momentum,
        "weight_decay": 0.05,
        "clip_norm": 0,
    }
    overrides = [f"optimizer.{key}={value}" for key, value in settings.items()]
    metrics = harness.train(job, tmp_path, NO_DROPOUT, *layout(3, "1f1b"), *overrides)
    check_metrics(metrics, *expected)
    assert [line["lr"] for line in metrics] == pytest.approx(rates)
    torch.testing.assert_close(oracle.load(tmp_path / "model").state_dict(), model.state_dict(), rtol=1e-4, atol=1e-6)


def test_the_export_keeps_the_dtype_and_the_tokenizer(tmp_path):
    job = make_job(tmp_path, dtype=torch.bfloat16)
    (tmp_path / "gpt/merges.txt").write_text("a b\n")
    harness.train(job, tmp_path / "same", "optimizer.lr=0", "parallel.pipeline=2")
    torch.testing.assert_close(
        oracle.load(tmp_path / "same/model").state_dict(), oracle.load(tmp_path / "gpt").state_dict(), rtol=0, atol=0
    )
    assert (tmp_path / "same/model/merges.txt").read_text() == "a b\n"
    harness.train(job, tmp_path / "wide", "model.export_dtype=fp32")
    assert oracle.load(tmp_path / "wide/model").dtype == torch.float32


def test_random_weights_follow_the_gpt2_paper(tmp_path):
    harness.train(harness.write_job(tmp_path), tmp_path / "out", "optimizer.lr=0", "train.steps=1")
    for name, tensor in oracle.load(tmp_path / "out/model").state_dict().items():
        if tensor.dim() == 1:
            assert tensor.eq(1 if name.endswith("weight") else 0).all(), name
        else:
            residual_layers = 2 * harness.MODEL["n_layer"] if "c_proj" in name else 1
            assert tensor.std().item() == pytest.approx(0.02 / math.sqrt(residual_layers), rel=0.15), name


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        ({"n_layer": 5}, 2, "model.safetensors: lacks transformer.h.4.ln_1.weight"),
        ({"n_positions": 64}, 2, "transformer.wpe.weight has shape [32, 24], but config.json makes it [64, 24]"),
        ({"n_layer": 3}, 0, "warning: config.json has no place for 12 tensors"),
    ],
)
def test_weights_that_do_not_fit_the_config(tmp_path, change, code, message):
    job = make_job(tmp_path)
    config = tmp_path / "gpt/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    result = harness.sluice("run", job)
    assert result.returncode == code
    assert message in result.stderr
