"""Runs a test's function in real processes, one for each rank, and compares a pipeline with plain autograd."""

import copy
import functools
import importlib
import inspect
import json
import os
import pathlib
import pickle
import sys
import tempfile
import traceback
import warnings

import pytest
import torch

import sluice
from sluice import batches
from tests import harness

RANK = int(os.environ.get("RANK", "0"))


def command_for(function, *arguments):
    module = pathlib.Path(inspect.getfile(function)).stem
    return [sys.executable, "-m", "tests.python.ranks", module, function.__name__, pickle.dumps(arguments, 0).hex()]


def on_ranks(count, function, *arguments, timeout=600):
    """Calls `function` on each rank, and returns rank 0's result. Any rank's failure fails the test."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"RESULT": f"{folder}/result", "OMP_NUM_THREADS": 1}
        command = command_for(function, *arguments)
        with harness.workers(command, count, harness.free_port(), stdout=None, **variables) as processes:
            errors = [process.communicate(timeout=timeout)[1] for process in processes]
            assert [process.returncode for process in processes] == [0] * count, "\n".join(errors)
        return torch.load(f"{folder}/result", weights_only=False)


def _run_cases(module, names):
    warnings.simplefilter("ignore")
    failures = {}
    for name in names:
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name)()
            failures[name] = ""
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    pathlib.Path(f"{os.environ['RESULT']}.{RANK}").write_text(json.dumps(failures))
    with sluice.Pipeline(
        torch.nn.Sequential(*map(torch.nn.LayerNorm, [1] * 8)), torch.ones(1, 1), loss=lambda y, _: y.sum()
    ):
        return [json.loads(file.read_text()) for file in pathlib.Path(os.environ["RESULT"]).parent.glob("result.*")]


def cases_on(count, namespace):
    """A test for each function `case_*` of a module. They share one launch, since starting Python takes seconds.

    SLUICE_CASES, if set, selects those whose names contain it.
    """
    names = [name for name in namespace if name.startswith("case_") and os.environ.get("SLUICE_CASES", "") in name]
    module = "tests.python." + pathlib.Path(namespace["__file__"]).stem
    run = functools.cache(lambda: on_ranks(count, _run_cases, module, names))

    @pytest.mark.parametrize("name", names)
    def test(name):
        assert len(run()) == count
        if failures := [each[name] for each in run() if each[name]]:
            pytest.fail("\n".join(dict.fromkeys(failures)), pytrace=False)

    return test


def shared_folder(name):
    """The same on all ranks of a launch."""
    return pathlib.Path(os.environ["RESULT"]).with_name(name)


def own_loss(output, _):
    return output["loss"]


def reference(model, batch, microbatches, loss=own_loss):
    """The loss and gradients of one process that accumulates the microbatches, each weighted by its samples."""
    model = copy.deepcopy(model)
    parts = batches.cut(batch, microbatches)
    total, samples = 0.0, sum(map(batches.count_samples, parts))
    for part in parts:
        taken = inspect.signature(model.forward).parameters
        if isinstance(part, dict):
            output = model(**{key: value for key, value in part.items() if key != "target" or key in taken})
        else:
            output = model(*part[: len(taken)])
        share = loss(output, part) * batches.count_samples(part) / samples
        share.backward()
        total += share.item()
    return total, {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_gradients(pipe, expected, tolerance=1e-4):
    """Collective. `expected` has a gradient or None for every parameter."""
    actual = {name: pipe.gradient(name) for name in expected}
    if pipe.rank != 0:
        assert all(gradient is None for gradient in actual.values())
        return
    largest = max(each.abs().max().item() for each in expected.values() if each is not None and each.numel())
    assert 0 < largest < float("inf")
    for name, gradient in expected.items():
        assert (actual[name] is None) == (gradient is None), f"only one side has a gradient for {name}"
        if gradient is not None and gradient.numel():
            allowed = tolerance * (gradient.abs().max().item() + largest / 100)
            error = (actual[name] - gradient).abs().max().item()
            assert error <= allowed, f"the gradient of {name} is off by {error:.3g}, and {allowed:.3g} is allowed"


def check(model, batch, loss=None, microbatches=3, sample=None, tolerance=1e-4, **options):
    """Collective. Asserts that the loss and every gradient are plain autograd's, and returns the plan."""
    count = microbatches * options.get("data", 1)
    expected_loss, expected = reference(model, batch, count, loss or own_loss)
    options = {"schedule": "zero_bubble"} | options
    with sluice.Pipeline(
        model, batch if sample is None else sample, loss=loss, microbatches=microbatches, **options
    ) as pipe:
        pipe.forward_backward(batch)
        assert_gradients(pipe, expected, tolerance)
        actual = pipe.step().loss
        assert abs(actual - expected_loss) <= tolerance * abs(expected_loss), (
            f"the loss is {actual}, not {expected_loss}"
        )
        return pipe.plan


if __name__ == "__main__":
    function = getattr(importlib.import_module(f"tests.python.{sys.argv[1]}"), sys.argv[2])
    result = function(*pickle.loads(bytes.fromhex(sys.argv[3])))
    if RANK == 0 and "RESULT" in os.environ:
        torch.save(result, os.environ["RESULT"])
