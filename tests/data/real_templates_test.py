"""Real models' chat templates against `transformers`. SLUICE_CHAT_TEMPLATES names a folder with those of TRL."""

import os
import pathlib
import re

import jinja2
import pytest

from tests.data import jobs

FOLDER = os.environ.get("SLUICE_CHAT_TEMPLATES")
FILES = sorted(pathlib.Path(FOLDER).glob("*.jinja")) if FOLDER else []
CHATS = {
    "chat": {"messages": jobs.turns("Is it open?", "Not yet.", "And now?", "Two.")},
    "call": {"messages": jobs.with_call(), "tools": [jobs.TOOL]},
    "words and a call": {"messages": jobs.with_call(content="Let me see."), "tools": [jobs.TOOL]},
}
# Markers such as <|im_end|>, <end_of_turn> and [/INST] are tokens of the real tokenizers.
MARKER = re.compile(r"<[^\s<>'\"{}%=]{2,40}>|\[/?[A-Z_]{4,}\]")


def in_parts(record):
    messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in record["messages"]]
    return record | {"messages": messages}


def reference(job, record, template):
    """Returns the text, the ids and the assistant's mask, or None if the template refuses the record."""
    options = {"tools": record.get("tools"), "chat_template": template}
    try:
        text = job.tokenizer.apply_chat_template(record["messages"], tokenize=False, **options)
    except (jinja2.TemplateError, TypeError):
        return None
    tagged = "endgeneration" in template
    encoded = job.tokenizer.apply_chat_template(record["messages"], return_assistant_tokens_mask=tagged, **options)
    return text, encoded["input_ids"], encoded.get("assistant_masks")


def check_template(job, template, record):
    """Returns the trained stretches, or None if a refusal is the right result."""
    job.set_template(template)
    expected = reference(job, record, template)
    if expected is None:
        pytest.skip("transformers cannot render it")
    text, ids, mask = expected
    said = [m["content"] if isinstance(m["content"], str) else m["content"][0]["text"] for m in record["messages"]]
    needed = [*said, "Foxton", "Reads the depth"] if "tools" in record else said
    if missing := [part for part in needed if part not in text]:
        # Words beside a call are a smaller loss than a whole message.
        if missing == ["Let me see."]:
            job.examples([record], warning="drops the content of an assistant message")
        else:
            assert "the chat template drops" in job.refusal([record])
        return None
    [example] = job.examples([record], warning="")
    assert example["input_ids"] in (ids, ids[:-1])
    if mask is not None:
        labels = [token if kept else -100 for token, kept in zip(ids, mask, strict=True)]
        assert example["labels"][1:] == labels[1 : len(example["labels"])]
        assert len(example["labels"]) == len(ids) or labels[-1] == -100
    parts = job.trained_parts(example)
    trained = "".join(parts)
    assert all(
        (part in trained) == (m["role"] == "assistant")
        for m, part in zip(record["messages"], said, strict=True)
        if part
    )
    assert ("Foxton" in trained) == ("tools" in record)
    return parts


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = jobs.Job(tmp_path_factory.mktemp("job"))
    job.tokenizer.add_tokens(sorted({marker for file in FILES for marker in MARKER.findall(file.read_text())}), True)
    job.tokenizer.save_pretrained(job.folder / "model")
    return job


@pytest.mark.skipif(not FILES, reason="SLUICE_CHAT_TEMPLATES names no folder of templates")
@pytest.mark.parametrize("name", CHATS)
@pytest.mark.parametrize("file", FILES or [None], ids=lambda file: file and file.stem)
def test_a_real_template(job, file, name):
    template = file.read_text()
    # Some templates take only lists of parts.
    record = in_parts(CHATS[name]) if file.stem.startswith(("idefics", "llava")) else CHATS[name]
    parts = check_template(job, template, record)
    twin = file.with_stem(file.stem + "_training")
    tagged = reference(job, record, twin.read_text()) if twin.exists() else None
    if parts is None or tagged is None or tagged[0] != reference(job, record, template)[0]:
        return
    # The twin's tags show the right turns. Some also cover the header before a turn, or what follows its end token.
    labels = [token if kept else -100 for token, kept in zip(*tagged[1:], strict=True)]
    for ours, theirs in zip(parts, job.trained_parts({"labels": labels}), strict=True):
        before, found, after = theirs.partition(ours.strip())
        assert found
        assert after.strip() in ("", job.tokenizer.eos_token)
        assert not before.strip() or job.tokenizer.apply_chat_template(
            record["messages"][:1], tokenize=False, add_generation_prompt=True
        ).count(before.strip())
