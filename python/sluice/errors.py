"""The package's exceptions, and their translation to and from the engine's status codes."""

import enum
import pathlib
import traceback

import torch


class Code(enum.IntEnum):
    """The values of absl::StatusCode that the package tells apart."""

    CANCELLED = 1
    INVALID_ARGUMENT = 3
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    INTERNAL = 13


class Error(RuntimeError):
    """A failure of the job, on this rank or another. The message is the same on all ranks."""

    code: int = Code.INTERNAL


class InputError(Error, ValueError):
    """An argument, a file or a model that Sluice refuses."""

    code = Code.INVALID_ARGUMENT


def status_of(error: BaseException) -> tuple[int, str]:
    """The code and the message under which the other ranks hear of an exception on this one."""
    if isinstance(error, KeyboardInterrupt):
        return Code.CANCELLED, "interrupted by Ctrl-C"
    if isinstance(error, Error):
        return error.code, str(error)
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {pathlib.Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    notes = "".join(f", {note}" for note in getattr(error, "__notes__", []))
    code = Code.RESOURCE_EXHAUSTED if isinstance(error, torch.OutOfMemoryError | MemoryError) else Code.INTERNAL
    return code, f"{type(error).__name__}{place}{notes}: {error}"


def exception_for(code: int, message: bytes, cause: BaseException | None) -> BaseException:
    """What to raise for a status of the engine. A user's own exception is raised as it was, with its traceback."""
    if cause is not None and not isinstance(cause, Error):
        return cause
    kind = InputError if code in (Code.INVALID_ARGUMENT, Code.NOT_FOUND) else Error
    error = kind(message.decode(errors="replace"))
    error.code = code
    return error
