"""The scripts in examples/python, on small models. tests/package runs the README's on a real one."""

import pathlib
import re
import subprocess
import sys

import diffusers
import peft
import transformers

from tests import harness, texts
from tests.python.small_models import build

EXAMPLES = pathlib.Path("examples/python").absolute()


def run(name, folder, *arguments, ranks=2):
    """Returns what the example printed, and its losses."""
    command = [sys.executable, "-m", "sluice", "run", EXAMPLES / name, f"parallel.pipeline={ranks}", *arguments]
    with harness.started(command, cwd=folder, stdout=subprocess.PIPE) as process:
        printed, error = process.communicate(timeout=3 * harness.TIMEOUT)
    assert process.returncode == 0, error
    return printed, [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


def test_lora(tmp_path):
    base = build("llama", vocab_size=texts.VOCABULARY, max_position_embeddings=512)
    base.save_pretrained(tmp_path / "base")
    tokenizer = texts.save_tokenizer("smollm", tmp_path / "base")
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path / "base")
    _, losses = run("lora.py", tmp_path, "base")
    assert losses[-1] < losses[3] - 0.02
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "runs/adapter")
    assert all(each.any() for name, each in adapted.named_parameters() if "lora_" in name)


def test_vision(tmp_path):
    build("vit", transformers.AutoModelForImageClassification, image_size=32, patch_size=8).save_pretrained(
        tmp_path / "vit"
    )
    assert run("vision.py", tmp_path, "vit")[0].endswith("accuracy 1.00\n")


def test_t5_resumes_on_another_number_of_ranks(tmp_path):
    build("t5", transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0).save_pretrained(tmp_path / "t5")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "t5")
    printed, first = run("t5.py", tmp_path, "t5")
    assert "Stage 0 sends" in printed
    printed, second = run("t5.py", tmp_path, "t5", ranks=1)
    assert "step 40 " in printed
    assert second[-1] < second[0] < first[0] - 0.5
    assert not any(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "runs/t5", output_loading_info=True)[1].values()
    )


def test_diffusion(tmp_path):
    _, losses = run("diffusion.py", tmp_path)
    assert losses[-1] < losses[0] / 2
    assert diffusers.UNet2DModel.from_pretrained(tmp_path / "runs/unet").config.sample_size == 16


def test_the_driver(tmp_path):
    with harness.started([harness.SLUICE, "run", "--serve", "examples/tiny_gpt.yaml", f"output={tmp_path}"]) as job:
        printed = subprocess.check_output(
            [sys.executable, EXAMPLES / "driver.py", tmp_path], text=True, timeout=harness.TIMEOUT
        )
        assert harness.finish(job) == (0, "")
    aye, nay = map(float, printed.split()[1::2])
    assert nay + 3 < aye < 0
