"""DPO with TRL's own trainer, as the oracle of the tests and the peer of the benchmark."""

import itertools
import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import transformers
from trl.trainer.dpo_config import DPOConfig
from trl.trainer.dpo_trainer import DPOTrainer


def train(
    model: Any,
    tokenizer: Any,
    pairs: list[dict[str, Any]],
    before_update: Callable[[], None] = lambda: None,
    **settings: Any,
) -> list[dict[str, float]]:
    """One epoch in order, with Sluice's default optimizer. Returns each step's log, with its time as `step_ms`.

    `settings` are those of DPOConfig. `before_update` is called while the model has a step's gradients.
    """
    times = []

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *_args: Any, **_kwargs: Any) -> None:
            times.append(time.perf_counter())

        def on_pre_optimizer_step(self, *_args: Any, **_kwargs: Any) -> None:
            before_update()

        def on_step_end(self, *_args: Any, **_kwargs: Any) -> None:
            times.append(time.perf_counter())

    datasets.disable_progress_bars()
    defaults: dict[str, Any] = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
    }
    defaults |= {"precompute_ref_log_probs": True, "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        # TRL keeps the reference log-probabilities beside the data set's own files.
        datasets.Dataset.from_list(pairs).save_to_disk(pathlib.Path(folder) / "pairs")
        config = DPOConfig(
            output_dir=folder,
            num_train_epochs=1,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **defaults | settings,
        )
        data = datasets.load_from_disk(pathlib.Path(folder) / "pairs")
        trainer = DPOTrainer(model, args=config, train_dataset=data, processing_class=tokenizer, callbacks=[Watch()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    logs = [each for each in trainer.state.log_history if "loss" in each]
    spans = list(itertools.pairwise(times))[::2]
    return [log | {"step_ms": 1000 * (end - start)} for log, (start, end) in zip(logs, spans, strict=True)]
