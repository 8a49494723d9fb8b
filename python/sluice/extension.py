"""Loads the C++ engine, which works only with the minor release of torch that it was built against."""

import pathlib

import torch

_BUILT_FOR = pathlib.Path(__file__).with_name("torch_version.txt").read_text().strip()

if torch.__version__.split(".")[:2] != _BUILT_FOR.split("."):
    raise ImportError(
        f"this Sluice was built for torch {_BUILT_FOR}, but torch {torch.__version__} is installed. Install "
        f'"torch=={_BUILT_FOR}.*", or build Sluice again: pip install --no-build-isolation --no-cache-dir '
        "--force-reinstall --no-deps FOLDER_OR_GIT_URL"
    )

from sluice import _native as native  # noqa: E402

__all__ = ["native"]
