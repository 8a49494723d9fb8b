"""What a user may pass to a Pipeline of one rank, rightly and wrongly."""

import collections
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import sluice
from sluice import batches

X, Y = torch.randn(5, 3), torch.randn(5, 3)


def loss(output, microbatch):
    return (output - microbatch[1]).square().mean()


def model():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))


def test_a_batch_is_cut_unevenly_and_keeps_what_is_not_per_sample():
    whole = {"x": torch.arange(5), "shared": torch.ones(1, 2), "scale": torch.tensor(2), "names": list("abcde")}
    parts = batches.cut(collections.UserDict(whole | {"more": {"y": (torch.arange(5), 7)}, "size": [1, 2]}), 3)
    assert [part["x"].tolist() for part in parts] == [[0, 1], [2, 3], [4]]
    assert [part["more"]["y"][0].tolist() for part in parts] == [[0, 1], [2, 3], [4]]
    assert [part["names"] for part in parts] == [["a", "b"], ["c", "d"], ["e"]]
    assert all(part["shared"].shape == (1, 2) and part["scale"] == 2 and part["size"] == [1, 2] for part in parts)
    assert len(batches.cut([X, Y], 8)) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "1f2b"}, 'did you mean "1f1b"'),
        ({"microbatches": 0}, "microbatches"),
        ({"data": 2}, "does not fit"),
        ({"split": [1, 5]}, "split"),
        ({"precision": "bfloat8"}, "precision"),
        ({"cut_inside": ["blocks.*"]}, "matches no module"),
        ({"settings": {"lora.rank": 8}}, "does not apply to a script"),
        ({"settings": {"parallel.tensor": 2}}, "does not apply to a script"),
        ({"optimizer": torch.optim.SGD(model().parameters())}, "a function from a rank's parameters"),
        ({"optimizer": lambda _: torch.optim.SGD(model().parameters())}, "the parameters that it is given"),
        ({"optimizer": torch.optim.SGD, "settings": {"optimizer.lr": 1}}, "optimizer.lr is for sluice.AdamW"),
        ({"optimizer": sluice.AdamW(lr_schedule="cosine")}, "total_steps"),
        ({"scheduler": torch.optim.lr_scheduler.ConstantLR}, "needs a torch.optim optimizer"),
        ({"loss": None, "sample": X}, "has no scalar `loss`"),
        ({"loss": lambda output, _: output}, "must return a scalar"),
        ({"sample": (X, Y[:3])}, r"the batch\[1\] has 3 rows, but the batch has 5 samples"),
        ({"sample": (X[:0], Y[:0])}, "no samples"),
        ({"sample": "text"}, "not a str"),
        ({"weights": "/no/such/folder"}, "No such folder"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_model(options, message):
    given = model()
    before = list(given.parameters())
    with pytest.raises(sluice.InputError, match=message):
        sluice.Pipeline(given, **{"sample": (X, Y), "loss": loss} | options)
    assert all(a is b for a, b in zip(given.parameters(), before, strict=True))


def test_a_refused_call_leaves_the_pipeline_running(tmp_path):
    with sluice.Pipeline(model(), (X, Y), loss=loss) as pipe:
        for call, message in [
            (pipe.step, "needs a forward_backward"),
            (lambda: pipe.forward_backward((X, Y[:2])), "has 2 rows"),
            (lambda: pipe.load(tmp_path / "none"), "No such folder"),
            (lambda: pipe.save(tmp_path / "saved", extra=object()), "may hold only"),
            (torch.autocast("cpu")(lambda: pipe.forward_backward((X, Y))), "outside torch.autocast"),
        ]:
            with pytest.raises(sluice.InputError, match=message):
                call()
        pipe.forward_backward((X, Y))
        assert pipe.step().step == 1
    with pytest.raises(sluice.InputError, match="closed"):
        pipe.step()


def test_a_sum_and_its_weight():
    given, mask = model(), torch.tensor([1.0, 0, 0, 1, 1])
    expected = ((given(X) - Y).square().sum(1) * mask).sum() / 3
    with sluice.Pipeline(
        given, (X, Y, mask), loss=lambda y, b: (((y - b[1]).square().sum(1) * b[2]).sum(), b[2].sum())
    ) as pipe:
        assert pipe.evaluate((X, Y, mask)).loss == pytest.approx(expected.item())


def test_on_one_rank_the_model_is_whole_and_trained_afterwards():
    given = model()
    start, state = given[0].weight.clone(), torch.get_rng_state()
    for _ in range(2):
        with sluice.Pipeline(given, (X, Y), loss=loss, optimizer=sluice.AdamW(0.1)) as pipe:
            pipe.forward_backward((X, Y))
            pipe.step()
            final = pipe.evaluate((X, Y)).loss
    assert torch.equal(torch.get_rng_state(), state)
    assert type(given[0].weight) is nn.Parameter
    assert not torch.equal(given[0].weight, start)
    assert loss(given(X), (X, Y)).item() == pytest.approx(final)


def test_a_model_without_submodules_and_a_gradient_that_is_not_finite():
    with sluice.Pipeline(nn.Linear(3, 3), (X, Y), loss=loss, optimizer=torch.optim.SGD) as pipe:
        before = pipe.state_dict()
        pipe.forward_backward((X, Y * torch.inf))
        assert pipe.step().skipped
        torch.testing.assert_close(pipe.state_dict(), before, rtol=0, atol=0)
        pipe.forward_backward((X, Y))
        assert not pipe.step().skipped


def test_compiled_units_give_the_same_gradient(monkeypatch):
    compile_, graphs = torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda f: compile_(f, backend=lambda graph, _: graphs.append(graph) or graph))
    given = nn.ModuleList(nn.TransformerEncoderLayer(3, 1, 4, 0.0) for _ in range(2))
    given = nn.Sequential(*given)
    with sluice.Pipeline(given, (X[:, None], Y[:, None]), loss=loss, microbatches=5, compile=True) as pipe:
        assert pipe.verify((X[:, None], Y[:, None]))
    assert graphs


def test_another_torch_is_refused_at_import(tmp_path):
    shutil.copytree(sluice.__path__[0], tmp_path / "sluice", ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / "sluice/torch_version.txt").chmod(0o644)
    (tmp_path / "sluice/torch_version.txt").write_text("2.3\n")
    result = subprocess.run([sys.executable, "-c", "import sluice"], cwd=tmp_path, capture_output=True, text=True)
    assert "this Sluice was built for torch 2.3" in result.stderr
    assert "pip install --no-build-isolation" in result.stderr
