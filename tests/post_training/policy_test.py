"""Reinforcement learning through the driver, against one process of `transformers`."""

import pathlib
import subprocess
import sys

import peft
import pytest
import torch

import sluice
from tests import harness, oracle
from tests.post_training import jobs


def log_probabilities(model, inputs, targets):
    return -torch.nn.functional.cross_entropy(model(inputs).logits.mT, targets, reduction="none")


def rollouts():
    torch.manual_seed(1)
    tokens = torch.randint(harness.VOCABULARY, (7, 13))
    return tokens[:, :-1], tokens[:, 1:].masked_fill(torch.arange(12) < torch.arange(7)[:, None], -100)


@pytest.mark.parametrize(
    "layout",
    [
        [],
        ["parallel.pipeline=2", "parallel.data=2", "schedule.kind=zbv", "schedule.recompute=true"],
        ["parallel.tensor=2"],
    ],
    ids=["alone", "replicas", "tensor"],
)
def test_the_clipped_loss_and_its_gradients(tmp_path, layout):
    job = oracle.make_job(tmp_path, model=jobs.MODELS["mistral"])
    model = oracle.load(tmp_path / "gpt")
    inputs, targets = rollouts()
    counted, own = targets != -100, log_probabilities(model, inputs, targets)
    advantages, weights = torch.randn(own.shape), torch.rand(own.shape)
    old, reference = ((own.detach() + 0.3 * torch.randn(own.shape)).masked_fill(~counted, -500) for _ in range(2))
    ratio, gap = (own - old)[counted].exp(), (reference - own)[counted]
    plain, clipped = ratio * advantages[counted], ratio.clamp(0.9, 1.3) * advantages[counted]
    kl = gap.exp() - gap - 1
    loss = ((0.5 * kl - torch.min(plain, clipped)) * weights[counted]).sum() / weights[counted].sum()
    loss.backward()
    with jobs.driving(job, tmp_path / "out", *layout) as driver:
        more = {"old_log_probabilities": old, "reference_log_probabilities": reference, "clip": (0.1, 0.3), "kl": 0.5}
        driver.forward_backward(inputs, targets, weights, advantages=advantages, microbatches=3, **more)
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(driver.gradient(name), parameter.grad, rtol=1e-4, atol=1e-6)
        driver.set_learning_rate(0)
        driver.step({"reward": torch.tensor(0.25)})
        # Without old log-probabilities, it is the plain policy gradient.
        driver.forward_backward(inputs, targets, advantages=advantages[:, 0], reduction="sum")
        first = driver.gradient("model.norm.weight")
        driver.zero_grad()
        driver.forward_backward(inputs, targets, advantages[:, :1].expand_as(targets), reduction="sum")
        torch.testing.assert_close(driver.gradient("model.norm.weight"), first, rtol=1e-4, atol=1e-5)
        assert driver.step().metrics == {}
    line = harness.metrics(tmp_path / "out")[0]
    assert line["loss"] == pytest.approx(loss.item(), abs=1e-5)
    expected = {"reward": 0.25, "kl": kl.mean().item(), "clip_fraction": (clipped < plain).float().mean().item()}
    assert 0.1 < expected["clip_fraction"] < 0.9
    assert line["metrics"] == pytest.approx(expected, abs=1e-5)


def test_the_adapter_can_be_left_out_and_bad_calls_are_refused(tmp_path):
    job = oracle.make_job(tmp_path, model=jobs.MODELS["mistral"])
    inputs, targets = rollouts()
    ones = torch.ones(targets.shape)
    with jobs.driving(
        job,
        tmp_path / "out",
        "lora.rank=2",
        "lora.targets=[v_proj, down_proj, embed_tokens, lm_head]",
        "parallel.pipeline=2",
    ) as driver:
        before = driver.generate([[1, 2]], seed=1, max_tokens=8)
        driver.set_learning_rate(0.1)
        for message, options in {
            "advantages must be finite": {"advantages": ones[:, 1:]},
            "old log-probabilities must be finite": {"advantages": ones, "old_log_probabilities": ones / 0},
            "needs the reference": {"advantages": ones, "kl": 0.1},
            "range must not be negative": {"advantages": ones, "clip": -1},
            "needs advantages": {"old_log_probabilities": ones},
        }.items():
            with pytest.raises(sluice.InputError, match=message):
                driver.forward_backward(inputs, targets, **options)
        driver.forward_backward(inputs, targets, advantages=ones)
        with pytest.raises(sluice.InputError, match="a metric named kl already"):
            driver.step({"kl": 1})
        assert driver.step().step == 1
        adapted, plain = (driver.forward(inputs, targets, adapters=each).output for each in (True, False))
        assert (
            driver.generate([[1, 2]], seed=1, max_tokens=8, adapters=False)
            == before
            != driver.generate([[1, 2]], seed=1, max_tokens=8)
        )
    base = oracle.load(tmp_path / "gpt")
    torch.testing.assert_close(plain, log_probabilities(base, inputs, targets), rtol=0, atol=1e-4)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "out/model")
    torch.testing.assert_close(adapted, log_probabilities(model, inputs, targets), rtol=0, atol=1e-4)
    assert (adapted - plain).abs().max() > 0.1


def test_the_grpo_example_runs(tmp_path):
    """A random model earns no reward. docs/preferences.md has the curve of a real one."""
    jobs.with_tokenizer(tmp_path, "mistral")
    script = pathlib.Path("examples/python/grpo.py")
    assert len(script.read_text().splitlines()) < 100
    serve = [
        harness.SLUICE,
        "run",
        "--serve",
        "examples/grpo.yaml",
        f"model.path={tmp_path}/gpt",
        f"output={tmp_path}/out",
    ]
    with harness.started(serve) as job:
        command = [sys.executable, script, tmp_path / "out", f"--tokenizer={tmp_path}/gpt", "--steps=2"]
        subprocess.run(command, check=True, timeout=harness.TIMEOUT)
        assert harness.finish(job) == (0, "")
    assert [sorted(line["metrics"]) for line in harness.metrics(tmp_path / "out")] == [
        ["clip_fraction", "kl", "reward"]
    ] * 2
