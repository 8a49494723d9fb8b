"""Compares three ranks with plain autograd on every causal language model of `transformers` that can be built small.

Usage: tools/bazel run //tests/python:sweep [-- MODEL_TYPE...]
"""

import collections
import sys
import warnings

import torch
import transformers

import sluice
from tests.python import ranks, small_models

RANKS = 3
MATCHES, NOT_BUILT, REFUSED, WRONG = "matches", "cannot be built small", "is refused", "IS WRONG"


def runnable(model_type, batch):
    """The model, if it trains in plain PyTorch. One that still draws random numbers is put in eval mode."""
    model = small_models.build(model_type)
    first, gradients = ranks.reference(model, batch, 3)
    if not all(each.isfinite().all() for each in gradients.values() if each is not None):
        raise ValueError("its own gradients are not finite")
    return model if ranks.reference(model, batch, 3)[0] == first else model.eval()


def outcome_of(model_type, padded=True):
    # Moshi shifts its labels twice, and so has one fewer in each microbatch. The reference weighs microbatches by their
    # samples, which is then right only if they are equal.
    batch = small_models.token_batch(6 if model_type == "moshi" else 5, padded=padded)
    try:
        model = runnable(model_type, batch)
    except Exception as error:
        return NOT_BUILT, f"{type(error).__name__}: {error}"
    try:
        ranks.check(model, batch)
    except sluice.InputError as error:
        return REFUSED, str(error)
    except Exception as error:
        return WRONG, f"{type(error).__name__}: {error}"
    return MATCHES, ""


def sweep(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    outcomes = {}
    for model_type in model_types:
        # Without padding there is no mask, and attention then goes to the engine's kernel.
        both = [outcome_of(model_type, padded) for padded in (True, False)]
        outcomes[model_type] = outcome, detail = max(both, key=lambda each: each[0] != MATCHES)
        if ranks.RANK == 0:
            print(
                f"{model_type} {outcome}" + (f": {detail.strip().splitlines()[0][:300]}" if detail else ""), flush=True
            )
    return outcomes


def main():
    outcomes = ranks.on_ranks(RANKS, sweep, sys.argv[1:] or small_models.CAUSAL, timeout=3600)
    counts = collections.Counter(outcome for outcome, _ in outcomes.values())
    built = len(outcomes) - counts[NOT_BUILT]
    print(f"Of {len(outcomes)} architectures, {built} can be built small. Of those, {counts[MATCHES]} match, ", end="")
    print(f"{counts[REFUSED]} are refused and {counts[WRONG]} are wrong.")
    sys.exit(counts[WRONG] > 0 or counts[MATCHES] < 0.95 * built)


if __name__ == "__main__":
    main()
