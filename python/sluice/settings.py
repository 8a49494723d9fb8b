"""Turns keyword arguments into the keys of a config, which the engine checks as it does a command line's."""

import json
import os
from collections.abc import Mapping

from sluice.errors import InputError

# `sluice run SCRIPT` passes its KEY=VALUE arguments in this variable, as a JSON list.
OVERRIDES_VARIABLE = "SLUICE_SETTINGS"


def as_arguments(settings: Mapping[str, object]) -> list[str]:
    """KEY=VALUE for each setting that is not None."""
    return [
        f"{key}={value if isinstance(value, str | os.PathLike) else json.dumps(value)}"
        for key, value in settings.items()
        if value is not None
    ]


def overrides() -> list[str]:
    return list(json.loads(os.environ.get(OVERRIDES_VARIABLE, "[]")))


def value_of(key: str, arguments: list[str]) -> str | None:
    """The text that the last of `arguments` for `key` gives it, in lower case."""
    values = [each.partition("=")[2] for each in arguments if each.startswith(key + "=")]
    return values[-1].strip().lower() if values else None


def reworded(error: InputError) -> InputError:
    """The engine takes all settings for a command line's."""
    return InputError(
        str(error).removeprefix("command line: ").replace("train.steps must", "total_steps (train.steps) must")
    )
