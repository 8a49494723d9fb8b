"""Safetensors files of fp32 or bf16, with nothing but PyTorch, which is all that tools/gpu-check can count on."""

import ctypes
import json
import pathlib

import torch

DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16"}


def write(tensors: dict[str, torch.Tensor], path: pathlib.Path) -> None:
    header, offset = {}, 0
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": DTYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            dense = tensor.contiguous()
            file.write(ctypes.string_at(dense.data_ptr(), dense.nbytes))


def read(path: pathlib.Path) -> dict[str, torch.Tensor]:
    """Maps the file, so only the tensors that are used are read."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    dtypes = {name: dtype for dtype, name in DTYPES.items()}
    data = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)[8 + size :]
    return {
        name: data[slice(*entry["data_offsets"])].view(dtypes[entry["dtype"]]).view(entry["shape"])
        for name, entry in header.items()
    }
