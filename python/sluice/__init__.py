"""Pipeline-parallel training of any PyTorch model, without changing it."""

from sluice.batches import Microbatches
from sluice.driver import Driver
from sluice.errors import Error, InputError
from sluice.extension import native as _native_module
from sluice.generation import Completion, Prompt, as_batch
from sluice.optimizers import AdamW, Parameters
from sluice.pipeline import Pipeline
from sluice.results import Evaluation, Plan, StepResult, Verification

__version__ = _native_module.VERSION
__all__ = [
    "AdamW",
    "Completion",
    "Driver",
    "Error",
    "Evaluation",
    "InputError",
    "Microbatches",
    "Parameters",
    "Pipeline",
    "Plan",
    "Prompt",
    "StepResult",
    "Verification",
    "as_batch",
]
