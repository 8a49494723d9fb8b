"""Seeded jobs of many kinds, for comparing the planner's predicted memory with that of real runs."""

import itertools
import json
import os
import random

from tests import harness

# SLUICE_MEMORY_JOBS=30 runs the whole sweep.
SEEDS = range(int(os.environ.get("SLUICE_MEMORY_JOBS", "6")))


def write_job(folder, model, length, *, microbatches=4, rows=1):
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(model | {"max_position_embeddings": length}))
    (folder / "tokens.bin").write_bytes(harness.llmc(harness.random_tokens(2 * microbatches * rows * length + 1)))
    job = {
        "model": {"path": "model", "init": "random", "dropout": 0},
        "data": {"path": "tokens.bin", "sequence_length": length},
        "schedule": {"microbatches": microbatches},
        "train": {"steps": 2, "batch_size": microbatches * rows, "threads": 1, "device": "cpu"},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def llama(hidden, blocks, vocabulary=harness.VOCABULARY, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": blocks}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": hidden // 4}
    return {"model_type": "llama", "vocab_size": vocabulary} | sizes | heads | more


def draw(seed, folder, hidden, length, precisions):
    """Returns a job, its number of ranks and its settings."""
    dice = random.Random(seed)
    ranks, layout = dice.choice(
        [
            (1, []),
            (2, []),
            (2, []),
            (3, []),
            (2, ["parallel.data=2", "optimizer.shard=true"]),
            (2, ["parallel.tensor=2"]),
        ]
    )
    blocks, vocabulary = 2 * (1 if layout else ranks) + dice.randint(0, 2), dice.choice([2, 8]) * hidden
    model = dice.choice(
        [
            llama(hidden, blocks, vocabulary),
            llama(hidden, blocks, vocabulary, model_type="qwen3", tie_word_embeddings=True),
            llama(hidden, blocks, vocabulary, model_type="mistral", sliding_window=length // 2),
            {"model_type": "gpt2", "vocab_size": vocabulary, "n_embd": hidden, "n_layer": blocks, "n_head": 4},
        ]
    )
    job = write_job(folder, model, length, microbatches=dice.randint(2, 6), rows=dice.randint(1, 2))
    # A small model's attention has only one block of NF4 in a row, which tensor parallelism cannot cut.
    quantize = "none" if "parallel.tensor=2" in layout else "nf4"
    settings = [
        *layout,
        f"train.precision={dice.choice(precisions)}",
        f"schedule.kind={dice.choice(['1f1b', 'gpipe', 'interleaved', 'zero_bubble', 'zbv', 'auto'])}",
        *dice.choice([[], [], ["lora.rank=8"], ["lora.rank=4", f"model.quantize={quantize}"]]),
        *(
            f"{key}=true"
            for key in ("schedule.recompute", "schedule.offload", "optimizer.offload")
            if dice.random() < 0.3
        ),
    ]
    return job, ranks, settings


def run(program, job, output, ranks, settings, **variables):
    """Returns each pipeline rank's predicted and measured peak, or None if the job was refused for its memory."""
    command = [*program, job, f"output={output}", *settings]
    with harness.workers(command, ranks, variables_of=lambda rank: variables) as processes:
        endings = [harness.finish(process) for process in processes]
    if any("no layout fits" in error for _, error in endings):
        return None
    assert [code for code, _ in endings] == [0] * ranks, endings
    predicted = json.loads((output / "plan.json").read_text())["peak_memory_bytes_by_rank"]
    measured = harness.metrics(output)[-1]["peak_memory_bytes"]
    # A replica with fewer microbatches than another needs less.
    return predicted, [max(copies) for copies in itertools.batched(measured, ranks // len(predicted), strict=True)]


def results(output):
    return [path.read_bytes() for path in (output / "model").glob("*.safetensors")]


def check_prediction(program, job, ranks, settings, tolerance, limit_of):
    """Runs the job freely, and then with `limit_of(bytes)`, the settings and variables of a limit that is too low."""
    free, tight = job.parent / "free", job.parent / "tight"
    predicted, measured = run(program, job, free, ranks, settings)
    errors = [ours / real - 1 for ours, real in zip(predicted, measured, strict=True)]
    limit = int(0.93 * max(measured))
    more, variables = limit_of(limit)
    if limited := run(program, job, tight, ranks, [*settings, *more], **variables):
        errors += [ours / real - 1 for ours, real in zip(*limited, strict=True)]
    print(" ".join(f"{error:+.1%}" for error in errors), "" if limited else "refused", *settings)
    assert max(map(abs, errors)) <= tolerance
    assert not limited or (max(limited[1]) <= limit and results(tight) == results(free) != [])
