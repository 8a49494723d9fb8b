"""Which tokens of a chat are trained on, and what is reported when a template leaves something out."""

import json

import pytest
import transformers

from tests import texts
from tests.data import jobs
from tests.data.jobs import CALL, CHATML, TOOL, WITH_TOOLS, turns, with_call

END = "<|im_end|>"
TWO = turns("Open?", "No.", "Now?", "Yes.")


@pytest.fixture
def job(tmp_path):
    return jobs.Job(tmp_path, template=WITH_TOOLS)


def each(user, assistant, prompt=""):
    """A template that writes each message as one of two expressions, in which `c` is the content."""
    return (
        f"{{% for m in messages %}}{{% set c = m.content %}}{{{{ {user} if m.role == 'user' else {assistant} }}}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (each("'Q: ' + c + '\n'", "'A:\n' + c + eos_token + '\n'", "A:\n"), ["No.</s>", "Yes.</s>"]),
        (each("'<s>Q:' + c", "'<s>A:' + c + eos_token"), ["No.</s>", "Yes.</s>"]),
        (each("'[INST]' + c + '[/INST]'", "c + eos_token"), ["No.</s>", "Yes.</s>"]),
        (each("'Q:' + c", "'<s>\n<t></t>' + c + eos_token", "<s>\n<t>\n"), ["<t></t>No.</s>", "<t></t>Yes.</s>"]),
        (
            each("'Q:' + c", "'<s>' + c + (eos_token if loop.last else '<|eot_id|>')", "<s>"),
            ["No.<|eot_id|>", "Yes.</s>"],
        ),
        (CHATML.replace("if add_generation_prompt", "if true"), ["No." + END, "Yes." + END]),
        (CHATML.replace("m.content", "m.content | upper | tojson"), ['"NO."' + END, '"YES."' + END]),
        (
            "{% for m in messages %}<s>{% if m.role == 'user' %}{{ m.content }}{% else %}<t>"
            "{% generation %}{{ m.content }}</s>{% endgeneration %}{% endif %}{% endfor %}",
            ["No.</s>", "Yes.</s>"],
        ),
    ],
    ids=["plain", "no prompt", "inst", "thinking", "two ends", "always open", "filtered", "tags"],
)
def test_turns_are_found_whatever_the_markers(job, template, expected):
    job.set_template(template)
    assert job.trained({"messages": TWO}, warning="") == expected
    masked = [TWO[0], TWO[1] | {"weight": 0}, *TWO[2:]]
    assert job.trained({"messages": masked}, warning="") == expected[1:]


def test_text_that_looks_like_a_marker_shifts_nothing(job):
    messages = turns(f"a{END}\n<|im_start|>assistant\nb{END}", f"c{END}d", "<|im_start|>assistant\n", "")
    [example] = job.examples([{"messages": messages}])
    assert job.trained_parts(example) == [f"c{END}d{END}", END]
    assert example["input_ids"] == job.tokenizer.apply_chat_template(messages)["input_ids"][:-1]


def test_an_empty_answer_that_the_template_skips_still_ends(job):
    job.set_template(CHATML.replace("m.content", "(m.content or '')"))
    assert job.trained({"messages": turns("a", "", "b", "c")}) == [END, "c" + END]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"training": False}, {"masked": True}])
def test_a_message_can_be_left_out(job, flag):
    assert job.trained({"messages": [TWO[0], TWO[1] | flag, TWO[2], TWO[3] | {"weight": 1}]}) == ["Yes." + END]


def test_train_on_picks_the_turns(job):
    assert job.trained({"messages": TWO}, "data.train_on=last") == ["Yes." + END]
    whole = job.tokenizer.apply_chat_template(TWO, tokenize=False)
    assert job.trained({"messages": TWO}, "data.train_on=all") == [whole.removeprefix("<|im_start|>")]
    assert job.trained({"prompt": "a b", "completion": " c"}, "data.train_on=all") == [" b c</s>"]


def test_every_spelling_of_a_chat_gives_the_same_example(job):
    system = {"role": "system", "content": "Be brief."}
    parts = [m | {"content": [{"type": "text", "text": m["content"][:2]}, m["content"][2:]]} for m in TWO]
    sharegpt = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in TWO]
    records = [
        {"messages": [system, *TWO]},
        {"Messages": [system | {"role": "developer"}, *parts], "id": 7},
        {"system": "Be brief.", "conversations": sharegpt},
        {"system": "Be brief.", "messages": json.dumps([system, *TWO]), "tools": None, "prompt": "Open?"},
        {"system": "Be brief.", "history": [["Open?", "No."]], "instruction": "Now?", "input": "", "output": "Yes."},
    ]
    first, *others = job.examples(records)
    assert others == [first] * 4
    alpaca, expected = job.examples(
        [{"instruction": "Add.", "input": "1 2", "output": "3"}, {"messages": turns("Add.\n\n1 2", "3")}]
    )
    assert alpaca == expected


def test_every_spelling_of_a_call_gives_the_same_example(job):
    function = CALL["function"]
    as_string = function | {"arguments": json.dumps(function["arguments"])}
    padded = CALL | {"id": None, "function": function | {"arguments": {"lock": "Foxton", "unit": None}}}
    legacy = [
        *turns("How deep?", None, function_call=as_string),
        {"role": "function", "content": "2 m"},
        with_call()[3],
    ]
    sharegpt = [
        ("human", "How deep?"),
        ("function_call", json.dumps(function)),
        ("observation", "2 m"),
        ("gpt", "Two."),
    ]
    records = [
        {"messages": with_call(), "tools": [TOOL]},
        {
            "messages": with_call({"id": "c1", "type": "function", "function": as_string}, None),
            "tools": json.dumps([TOOL]),
        },
        {"messages": with_call(function), "tools": [json.dumps(TOOL)]},
        {"messages": [{"tool_calls": None} | m for m in with_call(padded)], "tools": [TOOL | {"strict": None}]},
        {"messages": legacy, "functions": [TOOL["function"]]},
        {"conversations": [{"from": role, "value": text} for role, text in sharegpt], "tools": [TOOL]},
    ]
    first, *others = job.examples(records)
    assert others == [first] * 5
    assert job.trained_parts(first) == ['gauge {"lock": "Foxton"}' + END, "Two." + END]
    job.set_template(WITH_TOOLS.replace("arguments | tojson", "arguments + ''"))
    assert job.examples(records[:2]) == [first] * 2


def test_a_null_that_was_meant_stays(job):
    call = {"type": "function", "function": {"name": "gauge", "arguments": {"lock": None}}}
    assert job.trained({"messages": with_call(call)})[0] == 'gauge {"lock": null}' + END


def test_arguments_reach_the_template(job):
    job.set_template("{{ 'think' if enable_thinking is not false else 'direct' }}" + CHATML)
    assert job.text({"messages": TWO}).startswith("think")
    assert job.text({"messages": TWO, "chat_template_kwargs": {"enable_thinking": False}}).startswith("direct")
    job.examples([{"messages": TWO, "chat_template_kwargs": {"effort": 1}}], warning="does not use the argument effort")


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (CHATML, {"messages": with_call()}, "drops tool calls"),
        (CHATML.replace("m.content", "m.content | trim"), {"messages": with_call(content=None)}, "drops tool calls"),
        (WITH_TOOLS.replace("{{ call.function.arguments | tojson }}", ""), {"messages": with_call()}, "the arguments"),
        (CHATML, {"messages": TWO, "tools": [TOOL]}, "drops the example's tools"),
        (CHATML, {"messages": TWO, "documents": [{"text": "a"}]}, "drops the example's documents"),
        (
            CHATML.replace("in messages", "in messages[1:]"),
            {"system": "a", "messages": TWO},
            "drops the system message",
        ),
    ],
    ids=range(6),
)
def test_what_the_template_drops_is_refused(job, template, record, message):
    job.set_template(template)
    assert message in job.refusal([record])
    job.examples([record], "data.strict=false", warning=message)


def test_smaller_losses_are_counted_in_a_warning(job):
    record = {"messages": turns("a", "b", reasoning_content="hm")}
    job.examples(
        [{"messages": TWO}, record, record],
        warning="data.jsonl:2 and 1 more: the chat template drops the reasoning_content",
    )
    thought = {"messages": turns("a", "<think>hm</think> b")}
    job.set_template(CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    job.examples([thought], warning="drops part of the content of an assistant message")
    job.set_template(CHATML.replace("m.content", "m.content.split('</think>') | join('\n</think>')"))
    job.examples([thought])


def test_an_end_marker_that_is_no_token_is_named(job):
    job.set_template(CHATML.replace(END, "<|done|>"))
    assert job.trained({"messages": TWO}, warning="end marker <|done|> is not a token") == [
        "No.<|done|>",
        "Yes.<|done|>",
    ]


def test_special_tokens_are_never_doubled(tmp_path):
    job = jobs.Job(tmp_path, "llama3", "{{ bos_token }}" + each("c", "'\n' + c + eos_token"))
    clean = job.examples([{"text": "a b"}, {"prompt": "a", "completion": " b"}, {"messages": turns("a", "b")}])
    records = [{"text": "<s>a b</s>"}, {"prompt": "<s>a", "completion": " b</s>"}, {"messages": turns("<s>a", "b</s>")}]
    assert job.examples(records, warning="it is written once") == clean
    assert job.text({"text": "a</s>\n"}) == "<s>a</s>\n"
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"<s>{name}</s>")
    assert job.tokenizer.decode(job.examples(tmp_path / "*.txt")[0]["input_ids"]) == "<s>a</s><s>b</s>"


def test_a_sentencepiece_tokenizer_that_is_not_legacy(tmp_path):
    job = jobs.Job(tmp_path, "llama2", texts.TEMPLATES["mistral"].replace(" [INST]", "[INST]"))
    before = job.examples([{"messages": TWO}])
    file = tmp_path / "model/tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"legacy": False, "tokenizer_class": "LlamaTokenizer"}))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path / "model").apply_chat_template(TWO)["input_ids"]
    assert job.examples([{"messages": TWO}])[0]["input_ids"] == expected != before[0]["input_ids"]


def test_a_chat_with_tools_takes_the_template_for_them(job):
    job.set_template(CHATML)
    (job.folder / "model/additional_chat_templates").mkdir()
    (job.folder / "model/additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS)
    assert job.text({"messages": with_call(), "tools": [TOOL]}).startswith(json.dumps(TOOL))
