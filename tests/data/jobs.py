"""A small job with a real kind of tokenizer, and ways to see what it makes of some records."""

import itertools
import json

from tests import harness, texts

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }} {{ call.function.arguments | tojson }}{% endfor %}"
    "{{ '<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TOOL = {
    "type": "function",
    "function": {
        "name": "gauge",
        "description": "Reads the depth at a lock",
        "parameters": {
            "type": "object",
            "properties": {"lock": {"type": "string", "description": "Its name"}},
            "required": ["lock"],
        },
    },
}
CALL = {"type": "function", "function": {"name": "gauge", "arguments": {"lock": "Foxton"}}}


def turns(*contents, **last):
    """Messages of the user and the assistant in turn. `last` is added to the last one."""
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": content} for content in contents]
    messages[-1] |= last
    return messages


def with_call(call=CALL, content=""):
    return [*turns("How deep?", content, tool_calls=[call]), {"role": "tool", "content": "2 m"}, turns("", "Two.")[1]]


class Job:
    def __init__(self, folder, kind="gpt2", template=CHATML):
        self.folder = folder
        self.tokenizer = texts.save_tokenizer(kind, folder / "model")
        config = harness.MODEL | {"vocab_size": 2 * texts.VOCABULARY, "n_positions": 1 << 14}
        (folder / "model/config.json").write_text(json.dumps(config))
        self.set_template(template)
        self.file = folder / "job.yaml"
        self.file.write_text(
            "model: {path: model, init: random}\ndata: {path: data.jsonl, cache: cache}\n"
            "train: {threads: 1, device: cpu}\noutput: out\n"
        )

    def set_template(self, template):
        (self.folder / "model/chat_template.jinja").write_text(template)
        self.tokenizer.chat_template = template

    def tokenize(self, records, *settings):
        """`records` is a list, or the path of the data."""
        path = texts.write_lines(self.folder / "data.jsonl", records) if isinstance(records, list) else records
        return harness.sluice("tokenize", "--ids", self.file, f"data.path={path}", *settings)

    def examples(self, records, *settings, warning=None):
        result = self.tokenize(records, *settings)
        assert result.returncode == 0, result.stderr
        assert result.stderr == "" if warning is None else warning in result.stderr, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    def refusal(self, records, *settings):
        result = self.tokenize(records, *settings)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
        return result.stderr

    def trained_parts(self, example):
        runs = itertools.groupby(example["labels"], lambda label: label != -100)
        return [self.tokenizer.decode(list(run)) for trained, run in runs if trained]

    def trained(self, record, *settings, **options):
        """Returns the stretches of one record that are trained on."""
        [example] = self.examples([record], *settings, **options)
        return self.trained_parts(example)

    def text(self, record, *settings, **options):
        """Returns what the model sees of one record. A last token that is no target is left out."""
        [example] = self.examples([record], *settings, **options)
        return self.tokenizer.decode(example["input_ids"])
