"""Small models with a tokenizer, and a served job with its driver."""

import contextlib

import sluice
from tests import harness, oracle, texts
from tests.families import configs

MODELS = {
    "gpt2": harness.MODEL | {"n_positions": 128},
    "mistral": oracle.LLAMA | {"model_type": "mistral", "sliding_window": 5},
} | {name: oracle.LLAMA | configs.ALL[name] for name in ("gemma2", "qwen3_moe")}
MODELS["qwen3_moe"]["router_aux_loss_coef"] = 0.0


def with_tokenizer(folder, family, kind="smollm"):
    job = oracle.make_job(folder, model=MODELS[family], vocab_size=texts.VOCABULARY)
    return job, texts.save_tokenizer(kind, folder / "gpt")


@contextlib.contextmanager
def driving(job, output, *settings):
    """Yields a driver. The job must then finish without a word on its standard error."""
    with harness.started(
        [harness.SLUICE, "run", "--serve", job, f"output={output}", oracle.NO_DROPOUT, *settings]
    ) as process:
        harness.wait_until(lambda: (output / "job.json").exists() or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()
        driver = sluice.Driver(output)
        yield driver
        driver.finish()
        assert harness.finish(process) == (0, "")
