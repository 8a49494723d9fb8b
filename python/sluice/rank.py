"""Joins this process to its job under any launcher, and makes sure that however it ends, the other ranks hear of it."""

import atexit
import concurrent.futures
import contextlib
import hashlib
import itertools
import os
import pathlib
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from types import TracebackType
from typing import TypeVar

import torch

from sluice import errors
from sluice.errors import InputError
from sluice.extension import native

_Result = TypeVar("_Result")

# The variables in which launchers name a job, so that two jobs on one host do not meet.
_JOB_VARIABLES = [
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
]
_REPORT_VARIABLE = "SLUICE_REPORT_FD"

_ordinals = itertools.count()
_open: list["Rank"] = []
# The first failure of a job in this process, as all ranks have it.
_failure: tuple[int, str] | None = None


def interruptibly(function: Callable[[], _Result]) -> _Result:
    """Runs a call that blocks in C++ on another thread, so that Ctrl-C still reaches this one."""
    future: concurrent.futures.Future[_Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result()


class Rank:
    def __init__(self, settings: list[str], device_type: str) -> None:
        launch = native.Launch()
        self.rank, self.world_size = launch.rank, launch.world_size
        self._folder = _meeting_place(launch, next(_ordinals))
        self._process = os.getpid()
        self._cores, self._threads = os.sched_getaffinity(0), torch.get_num_threads()
        _install_hooks()
        try:
            self.job = interruptibly(lambda: native.Job(settings, launch, str(self._folder or ""), device_type))
        except BaseException:
            self._remove_folder()
            raise
        _open.append(self)
        self.listen()
        self.job.take_device()

    @property
    def is_open(self) -> bool:
        return self in _open

    def listen(self) -> None:
        """A program that handles Ctrl-C itself, such as to save after the step, is not interrupted."""
        self.job.interruptible = signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def fail(self, error: BaseException) -> None:
        """Ends the job on all ranks, unless it has failed already."""
        global _failure
        if self.is_open:
            _failure = self.job.fail(*errors.status_of(error))

    def close(self) -> None:
        """Waits for the other ranks to close too, unless the job has failed."""
        if not self.is_open or os.getpid() != self._process:
            return
        try:
            if not self.job.failed:
                self.listen()
                self.job.leave()
        finally:
            _open.remove(self)
            self.job.destroy()
            self._remove_folder()
            os.sched_setaffinity(0, self._cores)
            torch.set_num_threads(self._threads)

    def _remove_folder(self) -> None:
        if self._folder is not None and self.rank == 0:
            with contextlib.suppress(OSError):
                self._folder.rmdir()


def _meeting_place(launch: native.Launch, ordinal: int) -> pathlib.Path | None:
    """Chooses the coordinator's port, and returns the folder for job.json if the ranks need one.

    MASTER_PORT is left to the program's own process group.
    """
    launch.set_ordinal(ordinal)
    host, _, port = launch.coordinator.rpartition(":")
    launch.coordinator = f"{host}:0" if host else ""
    one_host = launch.local_size == launch.world_size or host in ("127.0.0.1", "localhost", "[::1]")
    if launch.world_size == 1:
        return None
    if "SLUICE_TOKEN" in os.environ and not one_host and (launch.has_store or port not in ("", "0")):
        launch.coordinator = launch.coordinator if launch.has_store else f"{host}:{int(port) + 1}"
        return None
    job = [os.environ.get(name, "") for name in _JOB_VARIABLES]
    digest = hashlib.sha256(
        repr(job if (any(job) and port != "0") or launch.has_store else (job, sys.argv)).encode()
    ).hexdigest()[:16]
    parent = pathlib.Path(tempfile.gettempdir()) if one_host else pathlib.Path.cwd()
    folder = parent / f".sluice-{os.getuid()}-{digest}-{ordinal}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise InputError(f"{folder}: belongs to another user, so the ranks cannot meet there")
    return folder


def _install_hooks() -> None:
    if not isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = _ExceptHook(sys.excepthook)
        atexit.register(_close_all)


def _close_all() -> None:
    try:
        for rank in reversed(list(_open)):
            rank.close()
    except errors.Error as error:
        _exit(native.conclude(error.code, str(error)))


def _exit(code: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


class _ExceptHook:
    """Only the rank on which an exception was raised prints its traceback. The others print the job's one line."""

    def __init__(self, previous: Callable[[type[BaseException], BaseException, TracebackType | None], object]) -> None:
        self._previous = previous

    def __call__(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        for rank in _open:
            rank.fail(error)
        supervised = _REPORT_VARIABLE in os.environ
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        reported = isinstance(error, errors.Error | KeyboardInterrupt) and not interactive
        if not reported or (not supervised and _failure is None):
            self._previous(kind, error, traceback)
        if (reported and _failure is not None) or supervised:
            sys.stdout.flush()
            native.conclude(
                *(_failure if _failure and not isinstance(error, errors.Error) else errors.status_of(error))
            )
