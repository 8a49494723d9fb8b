"""Every field that would change what is trained is used, or refused by name."""

import pytest

from tests import harness
from tests.data import jobs
from tests.data.jobs import turns

IDS = [11, 12, 13, 14]
CHAT = {"messages": turns("a", "b")}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return jobs.Job(tmp_path_factory.mktemp("job"))


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_masks_apply_to_the_labels(job, name):
    record = {"input_ids": IDS, name: [0, 0, True, 1], "position_ids": [0, 1, 2, 3], "text": "their source"}
    examples = job.examples([record, record | {"labels": [1, 2, -100, 4]}])
    assert [each["labels"] for each in examples] == [[-100, -100, 13, 14], [-100, -100, -100, 4]]


def test_segments_say_what_is_trained_on(job):
    segments = [{"label": False, "text": "<s>Open?\n"}, {"label": True, "text": "Yes.</s>"}]
    assert job.trained({"segments": segments}) == ["Yes.</s>"]


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, "label"),
        (CHAT | {"Rejected": "c"}, "Rejected"),
        (CHAT | {"sample_weight": 0.5}, "sample_weight"),
        (CHAT | {"images": ["a.png"]}, "images"),
        (CHAT | {"assistant_masks": [0, 1]}, "assistant_masks"),
        (CHAT | {"conversations": turns("c", "d")}, "conversations"),
        ({"system": "x", "messages": [{"role": "system", "content": "y"}, *turns("a", "b")]}, "system"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "system"),
        ({"text": "a b", "tools": [jobs.TOOL]}, "tools"),
        ({"input_ids": IDS, "position_ids": [0, 1, 0, 1]}, "position_ids"),
        ({"input_ids": IDS, "seq_lengths": [2, 2]}, "seq_lengths"),
        ({"input_ids": IDS, "loss_weights": [1, 1, 2, 1]}, "loss_weights"),
        ({"messages": turns("a", "b", weight=0.5)}, "weight"),
        ({"messages": turns("a", "b", train_detail=[{"begin_offset": 0}])}, "train_detail"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_cannot_be_used_is_named(job, record, name):
    assert f'data.jsonl:2: cannot use the field "{name}"' in job.refusal([CHAT, record])
    assert job.examples([record], f"data.ignore=[{name}]") == job.examples([record], "data.strict=false", warning=name)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, '"chosen"'),
        ({"messages": turns([{"type": "image_url", "image_url": {"url": "x"}}], "b")}, "image_url"),
        ({"messages": [turns("a", train=True)[0], turns("a", "b")[1]]}, "set data.train_on to all"),
        ({"messages": [{"role": "critic", "content": "a"}]}, 'message 1 has the role "critic"'),
        ({"messages": [{"speaker": "user", "content": "a"}]}, "data.columns.role"),
        ({"messages": "[{'role': 'user'}]"}, "messages is a string, which must then hold JSON"),
        ({"input_ids": IDS, "completion_mask": [0, 1]}, "4 input_ids, but 2 in completion_mask"),
        ({"question": "a", "answer": "b"}, "question (string), answer (string); map other names with data.columns"),
    ],
    ids=range(8),
)
def test_other_records_that_are_refused(job, record, message):
    assert message in job.refusal([record])


def test_columns_are_mapped_and_a_choice_is_reported(job):
    pair = job.examples([{"prompt": "a", "completion": " b"}])
    record = {"Question": "a", "answer": " b", "text": "c d"}
    columns = "data.columns={prompt: question, completion: answer}"
    assert job.examples([record], columns, warning='"text" is not used') == pair
    assert (
        job.examples([record], columns, "data.columns.system=typo", warning='no example has the column "typo"') == pair
    )
    talk = {"talk": [{"who": m["role"], "said": m["content"]} for m in CHAT["messages"]]}
    assert job.examples([talk], "data.columns={messages: talk, role: who, content: said}") == job.examples([CHAT])


def test_escape_sequences_do_not_reach_the_terminal(job):
    escape = "\x1b[2J\x9b\x07"
    job.examples([{"text": f"a{escape}b"}])
    printed = [
        harness.sluice("tokenize", job.file, "--show=1").stdout,
        harness.sluice("tokenize", job.file, f"{escape}=1").stderr,
        job.refusal([{escape: "a"}]),
        job.tokenize([{"messages": turns("a", "b", **{escape: "c"})}]).stderr,
    ]
    assert all("\\x1b[2J" in text and not set(text) & set("\x1b\x9b\x07") for text in printed), printed
