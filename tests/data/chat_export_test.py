"""An export has every template and end token that a server will look for, and none that is stale."""

import json

import pytest
import transformers

from tests import harness, texts
from tests.data import jobs


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


@pytest.fixture
def job(tmp_path):
    job = jobs.Job(tmp_path)
    edit(tmp_path / "model/config.json", eos_token_id=job.tokenizer.eos_token_id, n_positions=64)
    texts.write_lines(tmp_path / "data.jsonl", [{"messages": jobs.turns("a", "b")}])
    return job


def exports(job, *settings):
    """Returns the folder that the run writes, and the one that is made from its checkpoint."""
    harness.train(job.file, job.folder / "out", "checkpoint.every=1", *settings)
    assert harness.sluice("export", job.folder / "out", job.folder / "again").returncode == 0
    return job.folder / "out/model", job.folder / "again"


def test_a_base_model_that_learns_to_chat_stops_at_both_tokens(job):
    old, new = job.tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    for folder in exports(job):
        assert set(transformers.GenerationConfig.from_pretrained(folder).eos_token_id) == {old, new}
        assert transformers.AutoConfig.from_pretrained(folder).eos_token_id == new
        assert transformers.AutoTokenizer.from_pretrained(folder).eos_token_id == new


def test_a_replaced_template_is_in_no_file(job):
    job.set_template("OLD" + jobs.CHATML)
    edit(job.folder / "model/tokenizer_config.json", chat_template="OLD" + jobs.CHATML)
    (job.folder / "model/additional_chat_templates").mkdir()
    (job.folder / "model/additional_chat_templates/tool_use.jinja").write_text("OLD")
    (job.folder / "new.jinja").write_text(jobs.CHATML)
    for folder in exports(job, f"data.chat_template={job.folder}/new.jinja"):
        assert not [file for file in folder.rglob("*.j*") if "OLD" in file.read_text()]
        assert json.loads((folder / "tokenizer_config.json").read_text())["chat_template"] == jobs.CHATML
        assert (folder / "chat_template.jinja").read_text() == jobs.CHATML


def test_all_of_a_models_templates_are_kept(job):
    edit(job.folder / "model/tokenizer_config.json", chat_template="OLD")
    (job.folder / "model/additional_chat_templates").mkdir()
    (job.folder / "model/additional_chat_templates/tool_use.jinja").write_text(jobs.WITH_TOOLS)
    for folder in exports(job):
        expected = {"default": jobs.CHATML, "tool_use": jobs.WITH_TOOLS}
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == expected
        listed = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
        assert {each["name"]: each["template"] for each in listed} == expected
