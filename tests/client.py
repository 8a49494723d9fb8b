"""A driver that speaks proto/driver.proto with none of Sluice's own code."""

import contextlib
import itertools
import json
import sys

import grpc
import torch

from tests import harness

sys.path.append("proto")
import driver_pb2 as pb
import driver_pb2_grpc


def described(tensor):
    return pb.Tensor(dtype=str(tensor.dtype).removeprefix("torch."), shape=tensor.shape)


def bytes_of(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


def tensor_of(pieces):
    pieces = list(pieces)
    tensor = pieces[0].values[0].tensor
    data = bytearray(b"".join(piece.data for piece in pieces))
    return torch.frombuffer(data, dtype=getattr(torch, tensor.dtype)).view(*tensor.shape)


class Client:
    def __init__(self, output):
        harness.wait_until((output / "job.json").exists)
        job = json.loads((output / "job.json").read_text())
        self.token = [("sluice-token", job["token"])]
        self.channel = grpc.insecure_channel(job["address"], [("grpc.enable_http_proxy", 0)])
        self.stub = driver_pb2_grpc.DriverStub(self.channel)
        self.connect()

    def connect(self):
        self.welcome = self.send("Connect", pb.ConnectRequest())
        self.calls = (pb.Call(lease=self.welcome.lease, sequence=number) for number in itertools.count(1))

    def send(self, method, request, timeout=harness.TIMEOUT):
        request = iter(request) if isinstance(request, list) else request
        reply = getattr(self.stub, method)(request, metadata=self.token, timeout=timeout)
        return list(reply) if method.startswith("Fetch") or method == "Forward" else reply

    def call(self, method, kind=pb.Request, /, **fields):
        return self.send(method, kind(call=next(self.calls), **fields))

    def fetch(self, method, name):
        return tensor_of(self.call(method, pb.FetchRequest, name=name))

    def pieces(self, inputs, targets, weights=None, piece_bytes=99, **fields):
        """The cuts fall inside elements and across tensors."""
        samples = pb.Samples(input=pb.Value(tensor=described(inputs)), target=pb.Value(tensor=described(targets)))
        data = bytes_of(inputs) + bytes_of(targets)
        if weights is not None:
            samples.weights.CopyFrom(described(weights))
            data += bytes_of(weights)
        rest = [pb.BatchPiece(data=data[start : start + piece_bytes]) for start in range(0, len(data), piece_bytes)]
        return [pb.BatchPiece(batch=pb.Batch(call=next(self.calls), samples=[samples], **fields)), *rest]


@contextlib.contextmanager
def serving(job, output, *settings, program=harness.SLUICE):
    """Yields a connected client, and the job's process."""
    with harness.started([program, "run", "--serve", job, f"output={output}", *settings]) as process:
        harness.wait_until(lambda: (output / "job.json").exists() or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()
        yield Client(output), process
