"""Writes a pipeline's model as a folder, one tensor at a time."""

import os
import pathlib
import secrets
import shutil
from collections.abc import Callable

import torch

from sluice.errors import InputError
from sluice.hf.export import layout_of
from sluice.rank import Rank
from sluice.replay.program import Program


def export(rank: Rank, program: Program, folder: pathlib.Path, dtype: torch.dtype | None) -> None:
    """Other files in `folder`, such as a tokenizer's, stay. The new ones are moved in once all are complete."""
    layout = layout_of(program.model)
    names = {id(entry.bound()): entry for entry in program.entries}
    tensors = []
    for key, tensor in layout.tensors.items():
        if id(tensor) not in names:
            raise InputError(f"the state_dict has {key}, which is no parameter or buffer; save state_dict() yourself")
        like = names[id(tensor)].absent
        tensors.append((key, names[id(tensor)].name, like.to(dtype) if dtype and like.is_floating_point() else like))
    partial = folder / f".partial-{secrets.token_hex(4)}"

    def begin() -> None:
        partial.mkdir(parents=True)
        layout.write_others(partial)

    def finish() -> None:
        for file in partial.iterdir():
            os.replace(file, folder / file.name)

    try:
        _on_rank_zero(rank, folder, begin)
        rank.job.write_tensors(str(partial / layout.weights_file), tensors)
        _on_rank_zero(rank, folder, finish)
    finally:
        if rank.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)


def _on_rank_zero(rank: Rank, folder: pathlib.Path, action: Callable[[], None]) -> None:
    """A failure to write is raised on all ranks, and leaves the job running."""
    problem = ""
    try:
        if rank.rank == 0:
            action()
    except OSError as error:
        problem = f"cannot write {folder}: {error.strerror}"
    if problem := rank.job.all_gather(problem)[0]:
        raise InputError(problem)
