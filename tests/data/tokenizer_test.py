"""Our ids against those of `tokenizers` and of apply_chat_template(), through `sluice tokenize`."""

import json

import pytest

from tests import harness, texts

CHAT = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "Is the gate open?\n"},
    {"role": "assistant", "content": "It is. 水門 👩\u200d👧\u2003"},
    {"role": "user", "content": "And  now?"},
    {"role": "assistant", "content": "Shut."},
]


def make_job(folder, kind):
    tokenizer = texts.save_tokenizer(kind, folder / "model")
    config = harness.MODEL | {"vocab_size": texts.VOCABULARY, "n_positions": 1 << 24}
    (folder / "model/config.json").write_text(json.dumps(config))
    (folder / "job.yaml").write_text("model: {path: model}\ndata: {path: data.jsonl, cache: cache}\n")
    return folder / "job.yaml", tokenizer


def refusal(job, *overrides):
    result = harness.sluice("tokenize", job, *overrides)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    return result.stderr


@pytest.mark.parametrize("kind", texts.KINDS)
def test_lines_and_long_text(tmp_path, kind):
    job, tokenizer = make_job(tmp_path, kind)
    encode = tokenizer.backend_tokenizer.encode
    texts.write_lines(tmp_path / "data.jsonl", [{"text": text} for text in texts.SAMPLES])
    for text, line in zip(texts.SAMPLES, texts.tokenized(job), strict=True):
        assert line["input_ids"] == [*encode(text).ids, tokenizer.eos_token_id], ascii(text)

    # Several blocks, of which some have no space to cut at.
    long = (
        "\n".join(texts.SAMPLES) * 10
        + "水門を開けて\n" * 30_000
        + "\u3000水門を開けてください。\n\n" * 15_000
        + texts.PROSE
        + "1234567" * 80_000
        + "thegate" * 80_000
    ).replace("\r", "")
    (tmp_path / "long.txt").write_text(long)
    expected = encode(long).ids
    [line] = texts.tokenized(job, f"data.path={tmp_path}/long.txt", f"data.sequence_length={len(expected) - 1}")
    assert len(line["input_ids"]) == len(expected)
    texts.write_lines(tmp_path / "data.jsonl", [{"text": long}])
    assert texts.tokenized(job)[0]["input_ids"][:-1] == line["input_ids"]
    assert next((place for place, token in enumerate(expected) if token != line["input_ids"][place]), None) is None


@pytest.mark.parametrize("kind", texts.TEMPLATES)
def test_chats(tmp_path, kind):
    job, tokenizer = make_job(tmp_path, kind)
    records = [{"messages": CHAT}, {"messages": CHAT[1:3]}, {"prompt": CHAT[:4], "completion": CHAT[4:]}]
    whole, short, last = texts.tokenized(job, f"data.path={texts.write_lines(tmp_path / 'data.jsonl', records)}")
    for line, chat in ((whole, CHAT), (short, CHAT[1:3])):
        expected = texts.chat_example(tokenizer, chat)
        # What follows the last end token is neither an input nor a target of anything trained.
        assert line in (expected, {key: value[:-1] for key, value in expected.items()})
    assert last["input_ids"] == whole["input_ids"]
    shown = harness.sluice("tokenize", job, "--show=3").stdout
    assert shown.rsplit("«", 1)[1].split("»")[0].strip() in ("Shut.<|im_end|>", "Shut.<|eot_id|>", "Shut.</s>")
    assert shown.count("«") == 2


def test_tools_and_thoughts(tmp_path):
    job, tokenizer = make_job(tmp_path, "qwen")
    tools = [{"type": "function", "function": {"name": "é\n", "z": [1, 2.5, None], "a": {}, "b": True}}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "open", "arguments": {"to": [1], "by": "é"}}]}
    chat = [CHAT[1], call, {"role": "tool", "content": "done"}, {"role": "assistant", "content": "hm</think>\n\nOpen."}]
    texts.write_lines(tmp_path / "data.jsonl", [{"messages": chat, "tools": tools}])
    assert texts.tokenized(job) == [
        {key: value[:-1] for key, value in texts.chat_example(tokenizer, chat, tools=tools).items()}
    ]


def test_tokens_that_only_the_config_lists_and_the_end_of_a_turn(tmp_path):
    job, tokenizer = make_job(tmp_path, "smollm")
    file = tmp_path / "model/tokenizer_config.json"
    more = {"added_tokens_decoder": {"999": {"content": "<think>", "normalized": False}}}
    file.write_text(json.dumps(json.loads(file.read_text()) | more))
    texts.write_lines(tmp_path / "data.jsonl", [{"text": "<think>"}])
    assert texts.tokenized(job)[0]["input_ids"] == [999, tokenizer.eos_token_id]

    (tmp_path / "model/config.json").write_text(json.dumps(harness.MODEL | {"vocab_size": 1000, "n_positions": 200}))
    texts.write_lines(tmp_path / "data.jsonl", [{"messages": CHAT}])
    harness.train(job, tmp_path / "out", "model.init=random")
    ends = json.loads((tmp_path / "out/model/generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in ends


def test_a_prompt_is_not_trained_on_unless_a_token_spans_both(tmp_path):
    job, tokenizer = make_job(tmp_path, "llama3")
    texts.write_lines(
        tmp_path / "data.jsonl",
        [{"prompt": "Open", "completion": " the gate"}, {"prompt": "Open ", "completion": "the gate"}],
    )
    ids = [*tokenizer("Open the gate")["input_ids"], tokenizer.eos_token_id]
    untrained = len(tokenizer("Open")["input_ids"])
    assert texts.tokenized(job) == [{"input_ids": ids, "labels": [-100] * untrained + ids[untrained:]}] * 2


@pytest.mark.parametrize(
    ("template", "chat", "message"),
    [
        (texts.TEMPLATES["mistral"], CHAT[2:], "roles must take turns"),
        (texts.TEMPLATES["smollm"], CHAT[:2], "no assistant message"),
    ],
    ids=range(2),
)
def test_chats_that_cannot_be_trained_on(tmp_path, template, chat, message):
    job, _ = make_job(tmp_path, "gpt2")
    (tmp_path / "own.jinja").write_text(template)
    texts.write_lines(tmp_path / "data.jsonl", [{"text": "fine"}, {"messages": chat}])
    assert "the model has no chat template" in refusal(job)
    error = refusal(job, f"data.chat_template={tmp_path}/own.jinja")
    assert "data.jsonl:2: " in error
    assert message in error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"type": "Unigram", "vocab": []}}, "its model is Unigram"),
        ({"normalizer": {"type": "BertNormalizer"}}, "its normalizer BertNormalizer is not supported"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "its pre-tokenizer Whitespace is not supported"),
        ({"added_tokens": [3]}, "malformed"),
    ],
)
def test_other_tokenizers_are_refused_with_the_way_round(tmp_path, change, message):
    job, _ = make_job(tmp_path, "gpt2")
    file = tmp_path / "model/tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    texts.write_lines(tmp_path / "data.jsonl", [{"text": "a b"}])
    error = refusal(job)
    assert message in error
    assert "JSONL with input_ids" in error
    texts.write_lines(tmp_path / "data.jsonl", [{"input_ids": [1, 2]}])
    assert texts.tokenized(job) == [{"input_ids": [1, 2], "labels": [-100, 2]}]
