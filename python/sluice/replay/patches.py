"""The temporary changes to a model and to PyTorch under which its `forward` runs."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.utils.checkpoint
from torch import nn

Forward = Callable[..., Any]


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def attributes(changes: Mapping[Any, Mapping[str, object]]) -> Iterator[None]:
    """Sets attributes of objects themselves, such as a module's `forward`. Its hooks and its class stay as they are."""
    before = {module: {key: vars(module)[key] for key in new if key in vars(module)} for module, new in changes.items()}
    for module, new in changes.items():
        vars(module).update(new)
    try:
        yield
    finally:
        for module, new in changes.items():
            for key in new:
                del vars(module)[key]
            vars(module).update(before[module])


def intercept(module: nn.Module, forward: Forward, handle: Callable[[nn.Module, Forward, Any, Any], Any]) -> Forward:
    """A `forward` for `module` that leaves each call to `handle`."""

    @functools.wraps(module.forward)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return handle(module, forward, args, kwargs)

    return intercepted


def are_plain(*values: object) -> bool:
    """Whether the engine's operations may have these: they are tensors of no subclass, and no compiler traces them."""
    return all(type(each) is torch.Tensor for each in values) and not torch.compiler.is_compiling()


# torch.utils.checkpoint.checkpoint looks these up at each call, so replacing them works however it was imported.
_CHECKPOINT_STEPS = [name for name in vars(torch.utils.checkpoint) if name.startswith("_checkpoint_without_reentrant")]


class NoCheckpointing:
    """Makes torch.utils.checkpoint call its function plainly. It would otherwise run units outside any pass."""

    def __init__(self) -> None:
        self.was_asked_for = False

    def apply(self, function: Forward, _preserve_rng_state: bool, *args: Any) -> Any:
        self.was_asked_for = True
        return function(*args)

    def _steps(self, *_args: object, **_kwargs: object) -> Iterator[None]:
        self.was_asked_for = True
        yield

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(torch.utils.checkpoint, "CheckpointFunction", self))
            for name in _CHECKPOINT_STEPS:
                stack.enter_context(replaced(torch.utils.checkpoint, name, self._steps))
            yield


class HostRandom:
    """The global generators of `random` and NumPy, which some models draw masks from."""

    def __init__(self) -> None:
        self._numpy = sys.modules.get("numpy.random")

    def snapshot(self) -> object:
        """Compares equal to a later one if nothing has been drawn or seeded in between."""
        of_numpy = self._numpy.get_state() if self._numpy else None
        return random.getstate(), of_numpy and (of_numpy[1].tobytes(), *of_numpy[2:])

    def seed(self, key: int) -> None:
        random.seed(key)
        if self._numpy:
            self._numpy.seed(key % 2**32)

    @contextlib.contextmanager
    def forked(self) -> Iterator[None]:
        own, of_numpy = random.getstate(), self._numpy.get_state() if self._numpy else None
        try:
            yield
        finally:
            random.setstate(own)
            if self._numpy:
                self._numpy.set_state(of_numpy)
