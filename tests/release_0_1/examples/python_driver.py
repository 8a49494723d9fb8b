"""Makes a served model of bytes prefer one answer to another, by policy gradient. It needs only grpcio and protobuf.

tools/bazel build //proto:driver_python
sluice run --serve examples/tiny_gpt.yaml &
PYTHONPATH=bazel-bin/proto python examples/python_driver.py runs/tiny_gpt
"""

import array
import itertools
import json
import pathlib
import sys
import time
from collections.abc import Iterator

import driver_pb2 as pb
import driver_pb2_grpc
import grpc

QUESTION = b"Is the gate open? "
REWARDS = {b"Aye": 1.0, b"Nay": -1.0}
PIECE_BYTES = 1 << 20


def pieces(call: pb.Call) -> Iterator[pb.BatchPiece]:
    """The description of the batch, and then its tensors' bytes."""
    rows = [QUESTION + answer for answer in REWARDS]
    inputs = array.array("q", [token for row in rows for token in row[:-1]])
    targets = array.array("q", [token for row in rows for token in row[1:]])
    weights = array.array("f")
    for answer, reward in REWARDS.items():
        weights.extend([0.0] * (len(QUESTION) - 1) + [reward] * len(answer))
    shape = [len(rows), len(rows[0]) - 1]
    tokens = pb.Value(tensor=pb.Tensor(dtype="int64", shape=shape))
    samples = pb.Samples(input=tokens, target=tokens, weights=pb.Tensor(dtype="float32", shape=shape))
    yield pb.BatchPiece(batch=pb.Batch(call=call, samples=[samples], reduction=pb.Batch.SUM))
    data = inputs.tobytes() + targets.tobytes() + weights.tobytes()
    for start in range(0, len(data), PIECE_BYTES):
        yield pb.BatchPiece(data=data[start : start + PIECE_BYTES])


def read_job(folder: pathlib.Path) -> dict[str, str]:
    deadline = time.monotonic() + 60
    while not (folder / "job.json").exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    return dict(json.loads((folder / "job.json").read_text()))


def main() -> None:
    job = read_job(pathlib.Path(sys.argv[1]))
    token = [("sluice-token", job["token"])]
    driver = driver_pb2_grpc.DriverStub(grpc.insecure_channel(job["address"], [("grpc.enable_http_proxy", 0)]))
    lease = driver.Connect(pb.ConnectRequest(), metadata=token).lease
    calls = (pb.Call(lease=lease, sequence=number) for number in itertools.count(1))

    driver.InitOptimizer(pb.InitOptimizerRequest(call=next(calls), lr=1e-3), metadata=token)
    for _ in range(10):
        driver.ForwardBackward(pieces(next(calls)), metadata=token)
        driver.Step(pb.Request(call=next(calls)), metadata=token)

    result = list(driver.Forward(pieces(next(calls)), metadata=token))
    length = result[0].values[0].tensor.shape[1]
    log_probabilities = array.array("f", b"".join(piece.data for piece in result))
    for row, answer in enumerate(REWARDS, 1):
        print(answer.decode(), sum(log_probabilities[row * length - len(answer) : row * length]))
    driver.Finish(pb.Request(call=next(calls)), metadata=token)


if __name__ == "__main__":
    main()
