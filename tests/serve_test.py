"""`--serve`, through the protocol itself."""

import os
import signal
import subprocess
import time

import grpc
import pytest
import torch

from tests import client, harness, oracle
from tests.client import pb

Code = grpc.StatusCode
ROWS = torch.tensor(harness.random_tokens(7 * 12)).view(7, 12)
INPUTS, TARGETS = ROWS[:, :-1], ROWS[:, 1:]
TWO_RANKS = ["parallel.pipeline=2", "data.path=null", oracle.NO_DROPOUT]
TABLE = "transformer.wte.weight"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return oracle.make_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def shared(job):
    """One job for the tests that change nothing, which shows that it outlives them all."""
    with client.serving(job, job.parent / "shared", *TWO_RANKS) as (driver, process):
        yield driver
        driver.call("Finish")
        assert harness.finish(process) == (0, "")
    torch.testing.assert_close(
        oracle.load(job.parent / "shared/model").state_dict(), oracle.load(job.parent / "gpt").state_dict()
    )


def refusal(action):
    with pytest.raises(grpc.RpcError) as caught:
        action()
    return caught.value.code(), caught.value.details()


def log_probabilities(model):
    return model(INPUTS).logits.log_softmax(-1).gather(-1, TARGETS[..., None]).squeeze(-1)


def test_forward_gives_the_targets_log_probabilities(job, shared):
    expected = log_probabilities(oracle.load(job.parent / "gpt")).masked_fill(TARGETS < 20, 0)
    result = shared.send("Forward", shared.pieces(INPUTS, TARGETS.masked_fill(TARGETS < 20, -100)))
    torch.testing.assert_close(client.tensor_of(result), expected, rtol=1e-5, atol=1e-5)
    assert result[0].losses.total.loss.weight == (TARGETS >= 20).sum()


@pytest.mark.parametrize("reduction", ["MEAN", "SUM"])
def test_weighted_gradients_match_transformers(job, shared, reduction):
    weights = torch.randn(INPUTS.shape, generator=torch.Generator().manual_seed(0)) / 10
    weights = weights.relu() if reduction == "MEAN" else weights
    model = oracle.load(job.parent / "gpt")
    (-(log_probabilities(model) * weights).sum() / (weights.sum() if reduction == "MEAN" else 1)).backward()
    shared.connect()
    for rows in (slice(0, 1), slice(1, 7)):
        shared.send("ForwardBackward", shared.pieces(INPUTS[rows], TARGETS[rows], weights[rows], reduction=reduction))
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(shared.fetch("FetchGradient", name), parameter.grad, rtol=1e-4, atol=1e-6)


def reshaped(pieces, **fields):
    pieces[0].batch.samples[0].input.tensor.CopyFrom(pb.Tensor(**fields))
    return pieces


def nested(pieces, kind, depth):
    value = pieces[0].batch.samples[0].input
    for _ in range(depth):
        value = getattr(value, kind).items.add()
    return pieces


ONES = torch.ones(INPUTS.shape)
MALFORMED = {
    "the first piece must describe": lambda c: c.pieces(INPUTS, TARGETS)[1:],
    "only the first piece": lambda c: c.pieces(INPUTS, TARGETS)[:1] * 2,
    "the data ends": lambda c: c.pieces(INPUTS, TARGETS)[:-1],
    "more data than": lambda c: [*c.pieces(INPUTS, TARGETS), pb.BatchPiece(data=b"x")],
    "has no samples": lambda c: [pb.BatchPiece(batch=pb.Batch(call=next(c.calls)))],
    "needs the lease": lambda c: [pb.BatchPiece(batch=pb.Batch())],
    'did you mean "int64"': lambda c: reshaped(c.pieces(INPUTS, TARGETS), dtype="int65"),
    "[-1] is impossible": lambda c: reshaped(c.pieces(INPUTS, TARGETS), dtype="int64", shape=[-1]),
    "too large": lambda c: reshaped(c.pieces(INPUTS, TARGETS), dtype="int64", shape=[2**40, 2**40]),
    "other than 0 and 1": lambda c: reshaped(c.pieces(INPUTS, TARGETS), dtype="bool", shape=[7, 88]),
    "nested at most": lambda c: nested(c.pieces(INPUTS, TARGETS), "tuple", 20),
    "keys and values in turn": lambda c: nested(c.pieces(INPUTS, TARGETS), "dict", 1),
    "must be int64 tokens [batch": lambda c: c.pieces(ONES, TARGETS),
    "in the input's shape, [7, 11]": lambda c: c.pieces(INPUTS, TARGETS[1:]),
    "input holds the token -": lambda c: c.pieces(-1 - INPUTS, TARGETS),
    "target holds the token 101": lambda c: c.pieces(INPUTS, TARGETS * 0 + 101),
    "takes 1 to 32": lambda c: c.pieces(INPUTS.repeat(1, 3), TARGETS.repeat(1, 3)),
    "at least one sample": lambda c: c.pieces(INPUTS[:0], TARGETS[:0], microbatches=1),
    "must be finite": lambda c: c.pieces(INPUTS, TARGETS, ONES / 0),
    "the weights must be floating-point": lambda c: c.pieces(INPUTS, TARGETS, ONES[0]),
    "negative weights": lambda c: c.pieces(INPUTS, TARGETS, -ONES),
    "must not be negative": lambda c: c.pieces(INPUTS, TARGETS, microbatches=-1),
    "reduction is unknown": lambda c: c.pieces(INPUTS, TARGETS, reduction=7),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_batch_is_refused_and_adds_nothing(shared, message):
    shared.connect()
    code, details = refusal(lambda: shared.send("ForwardBackward", MALFORMED[message](shared)))
    assert code == Code.INVALID_ARGUMENT
    assert message in details
    assert not shared.fetch("FetchGradient", TABLE).any()


def test_other_wrong_calls_are_refused(shared):
    shared.connect()
    assert refusal(lambda: shared.call("Step"))[0] == Code.FAILED_PRECONDITION
    assert refusal(lambda: shared.fetch("FetchParameter", "x" * 100_000))[0] == Code.NOT_FOUND
    assert f'did you mean "{TABLE}"' in refusal(lambda: shared.fetch("FetchParameter", TABLE + "s"))[1]
    for fields in ({"lr": -1}, {"kind": 9}, {"decay": "COSINE"}, {"groups": [{"patterns": ["nothing.*"]}]}):
        request = pb.InitOptimizerRequest(call=next(shared.calls), **fields)
        assert refusal(lambda request=request: shared.send("InitOptimizer", request))[0] == Code.INVALID_ARGUMENT
    superseded = pb.Request(call=next(shared.calls))
    shared.connect()
    assert "another driver" in refusal(lambda: shared.send("ZeroGradients", superseded))[1]


def test_health_is_open_and_the_rest_needs_the_token(shared):
    # The messages are written out: an empty request, the status SERVING, and a request to list the services.
    assert shared.channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
    for version in ("v1", "v1alpha"):
        reflect = shared.channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
        assert b"sluice.v1.Driver" in next(reflect(iter([b"\x3a\x00"]), metadata=shared.token))
        assert refusal(lambda reflect=reflect: next(reflect(iter([b"\x3a\x00"]))))[0] == Code.CANCELLED
    status = shared.channel.unary_unary("/sluice.proto.Coordinator/Status")
    assert refusal(lambda: status(b""))[0] == Code.UNAUTHENTICATED
    for method in pb.DESCRIPTOR.services_by_name["Driver"].methods:
        call = shared.channel.stream_stream(f"/sluice.v1.Driver/{method.name}")
        wrong = [("sluice-token", "wrong")]
        assert (
            refusal(lambda call=call, wrong=wrong: next(call(iter([b""]), metadata=wrong)))[0] == Code.UNAUTHENTICATED
        )


def test_a_driver_that_repeats_every_call_trains_as_the_loop_does(job, tmp_path):
    settings = ["parallel.pipeline=2", "schedule.kind=zbv", "train.steps=3"]
    looped = harness.train(job, tmp_path / "loop", *settings, "optimizer.lr=0.01", "optimizer.weight_decay=0.1")
    rows = torch.tensor(oracle.TOKENS).unfold(0, 17, 16)
    with client.serving(job, tmp_path / "served", *settings) as (driver, process):
        driver.call("InitOptimizer", pb.InitOptimizerRequest, lr=0.01, weight_decay=0.1)
        for step, batch in enumerate(rows[:21].split(7), 1):
            pieces = driver.pieces(batch[:, :-1], batch[:, 1:])
            assert driver.send("ForwardBackward", pieces) == driver.send("ForwardBackward", pieces)
            request = pb.Request(call=next(driver.calls))
            assert [driver.send("Step", request).step for _ in range(2)] == [step] * 2
        assert "neither after" in refusal(lambda: driver.send("ForwardBackward", pieces))[1]
        assert "nor the same" in refusal(lambda: driver.send("ZeroGradients", request))[1]
        driver.call("Finish")
        assert harness.finish(process) == (0, "")
    assert harness.weights(tmp_path / "served") == harness.weights(tmp_path / "loop")
    assert [line["loss"] for line in harness.metrics(tmp_path / "served")] == [line["loss"] for line in looped]


def test_a_call_that_timed_out_is_not_run_again(job, tmp_path):
    gate = tmp_path / "gate"
    settings = ["model.name=gated", "model.init=random", f"model.path={gate}", "parallel.pipeline=2"]
    with client.serving(job, tmp_path / "out", *settings, program=harness.REGISTERED) as (driver, _):
        gate.touch()
        pieces = driver.pieces(INPUTS, TARGETS, reduction="SUM")
        assert refusal(lambda: driver.send("ForwardBackward", pieces, timeout=1))[0] == Code.DEADLINE_EXCEEDED
        gate.unlink()
        losses = driver.send("ForwardBackward", pieces)
        assert driver.call("Step").loss == pytest.approx(losses.total.loss.sum)


def test_an_idle_server_outlasts_its_timeouts_and_serves_large_tensors(tmp_path):
    job = harness.write_job(tmp_path)
    config = tmp_path / "gpt/config.json"
    config.write_text(config.read_text().replace('"vocab_size": 101', '"vocab_size": 60000'))
    with client.serving(job, tmp_path / "out", *TWO_RANKS, "failure.action_timeout=5s") as (driver, process):
        time.sleep(7)
        table = driver.fetch("FetchParameter", TABLE)
        assert table.nbytes > 4 << 20, "more than gRPC takes in a message"
        driver.call("Finish")
        assert harness.finish(process) == (0, "")
    assert oracle.load(tmp_path / "out/model").get_input_embeddings().weight.equal(table)


def test_a_failed_export_leaves_the_weights_with_the_job(job, tmp_path):
    with client.serving(job, tmp_path, *TWO_RANKS) as (driver, process):
        (tmp_path / "model").touch()
        assert str(tmp_path / "model") in refusal(lambda: driver.call("Finish"))[1]
        (tmp_path / "model").unlink()
        driver.call("Finish")
        assert harness.finish(process) == (0, "")
    oracle.load(tmp_path / "model")


def test_a_driver_is_told_of_a_restart(job, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    settings = [f"output={tmp_path}/out", "model.name=gated", "model.init=random", f"model.path={gate}"]
    serve = [harness.REGISTERED, "run", "--serve", job, *settings]
    with harness.started(serve) as first, harness.started(["examples/cpp_driver", tmp_path / "out"]) as driver:
        harness.wait_until(lambda: "forward of microbatch 0" in harness.sluice("status", tmp_path / "out").stdout)
        first.kill()
        harness.finish(first)
        with harness.started(serve):
            code, error = harness.finish(driver)
    assert code == 1
    assert "the job was restarted, and its weights are back at those after 0 steps" in error


def test_a_driver_learns_which_snapshot_the_job_is_back_at(job, tmp_path):
    def step():
        driver.send("ForwardBackward", driver.pieces(INPUTS, TARGETS))
        driver.call("Step")
        return driver.fetch("FetchParameter", TABLE).tolist()

    with client.serving(job, tmp_path, *TWO_RANKS, "failure.snapshot_every=2") as (driver, process):
        third = [step() for _ in range(3)][-1]
        before, calls = (tmp_path / "job.json").read_text(), driver.calls
        os.kill(harness.children(process.pid)[1], signal.SIGKILL)
        assert refusal(lambda: driver.call("Save"))[0] == Code.UNAVAILABLE
        assert process.stderr.readline().endswith("; restart 1 of 3\n")
        harness.wait_until(lambda: harness.sluice("status", tmp_path).returncode == 0)
        assert (tmp_path / "job.json").read_text() != before
        driver = client.Client(tmp_path)
        code, message = refusal(lambda: driver.send("Step", pb.Request(call=next(calls))))
        assert (code, "back at those after 2 steps" in message, driver.welcome.steps) == (Code.DATA_LOSS, True, 2)
        assert step() == third


def test_a_registered_model_refuses_what_is_unlike_its_samples(tmp_path):
    program = os.path.abspath("examples/rings")
    points, rings = torch.ones(5, 2), torch.ones(5, dtype=torch.long)
    with client.serving("examples/rings.yaml", tmp_path, program=program) as (driver, _):
        for message, pieces in {
            "the input must be Float[*, 2], not Float[*, 1]": driver.pieces(points[:, :1], rings),
            "the target must be Long[*], not Float[*]": driver.pieces(points, rings.float()),
            "a batch of 5 samples holds a tensor of shape [4]": driver.pieces(points, rings[1:], microbatches=1),
        }.items():
            assert refusal(lambda pieces=pieces: driver.send("ForwardBackward", pieces))[1] == message
        assert driver.send("ForwardBackward", driver.pieces(points, rings)).total.metrics["accuracy"].weight == 5
        assert client.tensor_of(driver.send("Forward", driver.pieces(points, rings))).shape == (5, 3)


def test_a_registered_language_model_refuses_weights_that_its_loss_cannot_take(job, tmp_path):
    settings = ["model.name=planted", "model.init=random"]
    with client.serving(job, tmp_path, *settings, program=harness.REGISTERED) as (driver, _):
        assert "no weights" in refusal(lambda: driver.send("ForwardBackward", driver.pieces(INPUTS, TARGETS, ONES)))[1]
        assert driver.send("ForwardBackward", driver.pieces(INPUTS, TARGETS)).total.loss.weight == len(INPUTS)


def test_a_driver_is_told_if_the_job_does_not_serve(job, tmp_path):
    with harness.started([harness.SLUICE, "run", job, f"output={tmp_path}", "train.steps=1000000"]):
        result = subprocess.run(["examples/cpp_driver", tmp_path], capture_output=True, text=True, check=False)
    assert "was not started with --serve" in result.stderr


def test_going_back_does_not_cost_the_checkpoint_that_was_gone_back_to(job, tmp_path):
    def step():
        driver.send("ForwardBackward", driver.pieces(INPUTS, TARGETS))
        return driver.call("Step").skipped

    with client.serving(job, tmp_path, *TWO_RANKS, "checkpoint.every=2", "checkpoint.keep=1") as (driver, _):
        assert [step(), step(), step()] == [False] * 3
        driver.call("SetLearningRate", pb.SetLearningRateRequest, lr=1e39)
        assert [step(), step()] == [False, True]
        assert driver.call("Load", pb.LoadRequest, step=2).steps == 2
        assert not step()
        assert driver.call("Load", pb.LoadRequest, step=2).steps == 2


def test_a_driver_saves_and_loads_and_a_restarted_job_has_its_optimizer(job, tmp_path):
    def step(driver):
        driver.send("ForwardBackward", driver.pieces(INPUTS, TARGETS))
        return driver.call("Step").step, driver.fetch("FetchParameter", TABLE).tolist()

    with client.serving(job, tmp_path, *TWO_RANKS) as (driver, process):
        assert refusal(lambda: driver.call("Load", pb.LoadRequest)) == (Code.NOT_FOUND, "the job has no checkpoint")
        driver.call("InitOptimizer", pb.InitOptimizerRequest, kind=pb.InitOptimizerRequest.SGD, lr=0.1, momentum=0.9)
        step(driver)
        assert driver.call("Save").steps == 1
        second = step(driver)
        driver.send("ForwardBackward", driver.pieces(INPUTS, TARGETS))
        assert refusal(lambda: driver.call("Save"))[0] == Code.FAILED_PRECONDITION
        driver.call("Step")
        driver.call("Save")
        fourth = step(driver)

        driver.call("InitOptimizer", pb.InitOptimizerRequest)
        assert driver.call("Load", pb.LoadRequest).steps == 3
        assert step(driver) == fourth
        assert refusal(lambda: driver.call("Load", pb.LoadRequest, step=2))[0] == Code.INVALID_ARGUMENT
        assert driver.call("Load", pb.LoadRequest, step=1).steps == 1
        assert step(driver) == second
        assert harness.sluice("stop", tmp_path).returncode == 0
        assert harness.finish(process)[0] == 75
    assert harness.checkpoints(tmp_path) == ["step-1", "step-2", "step-3.superseded"]

    with client.serving(job, tmp_path, "data.path=null", oracle.NO_DROPOUT, "parallel.pipeline=3") as (driver, _):
        assert driver.welcome.steps == 2
        step(driver)
        assert step(driver) == fourth
    assert [line["step"] for line in harness.metrics(tmp_path)] == [1, 2, 3, 4]
    own_loop = harness.sluice("run", job, f"output={tmp_path}", "optimizer.kind=sgd", "optimizer.momentum=0.5")
    assert "changed optimizer: a driver's -> the config's" in own_loop.stdout
