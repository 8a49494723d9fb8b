"""Awkward text, small tokenizers of each real kind, and chat templates in the manner of each family."""

import json
import pathlib
import random

import tokenizers
import transformers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from tests import harness

SAMPLES = [
    "The keeper's boat isn't here; THEY'LL say it's 12345.678 miles off, in 2024.",
    "def f(x):\n\tif x >= 0x1F:\n        return {'a': [1,2,3]}  # ok!!\n\n\n    pass\n",
    "水門を開けてください。我们在运河上。수문을 열어 주세요.\u3000全角　の空白",
    "👩\u200d👩\u200d👧 family 🏳\ufe0f\u200d🌈, 🇳🇱 and 😀😀😀!",
    "  leading,  double   triple\ttab\u00a0nbsp\u2003em\u200bzero\u2028line\u0085next\u180e \u180e  mongol trailing  ",
    "cafe\u0301 café A\u030a \u212b ﬁ ½ ²³ ٣٤٥ Ⅻ \u1112\u1161\u11ab ß İ",
    "a\r\nb\r\rc\n \n\n d \x0b\x0c\x1c\x7f",
    "before<|im_end|>after <|im_end|> x</s>y <s> [PAD] z  [PAD]  <|im_end and a lock, unlocked lock_ lock.",
    "Шлюз открыт. هذا اختبار. ประตูน้ำ ▁ ▁▁x",
    "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"
    + " " * 90
    + "b",
]
# Pieces of those, joined at random.
_dice = random.Random(0)
SAMPLES += [
    "".join(
        text[(start := _dice.randrange(len(text))) : start + _dice.randint(1, 9)]
        for text in _dice.choices(SAMPLES, k=12)
    )
    + "."
    for _ in range(300)
]
PROSE = pathlib.Path("examples/tiny_gpt/corpus.txt").read_text()
VOCABULARY = 1000
SPECIAL = [
    "<unk>",
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]


def _split(digits):
    pattern = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
    pattern += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), spell])


_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
# By name: the normalizer, the pre-tokenizer, and whether it starts a text with <s>.
KINDS = {
    "gpt2": (None, _BYTES, False),
    "spaced": (None, pre_tokenizers.ByteLevel(add_prefix_space=True), False),
    "smollm": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _BYTES]), False),
    "llama3": (None, _split(r"\p{N}{1,3}"), True),
    "qwen": (normalizers.NFC(), _split(r"\p{N}"), False),
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None, True),
    "mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False), True),
    "metaspace": (normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="always", split=True), True),
}


def make_tokenizer(kind):
    normalizer, splitter, starts = KINDS[kind]
    fallback = kind in ("llama2", "mistral", "metaspace")
    tokenizer = tokenizers.Tokenizer(
        models.BPE(unk_token="<unk>" if fallback else None, byte_fallback=fallback, fuse_unk=fallback)
    )
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace() if fallback else splitter
    spelled = [f"<0x{byte:02X}>" for byte in range(256)] * fallback
    alphabet = [] if fallback else pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 20, special_tokens=spelled, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([PROSE, *SAMPLES[:3], *SAMPLES[9:10]], trainer)
    saved = json.loads(tokenizer.to_str()) | {"added_tokens": []}
    saved["model"] |= {"ignore_merges": kind == "llama3"}
    if fallback:
        saved["model"]["vocab"]["<unk>"] = len(saved["model"]["vocab"])
    if kind in ("gpt2", "llama2"):
        saved["model"]["merges"] = [" ".join(pair) for pair in saved["model"]["merges"]]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(saved))
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.Metaspace() if fallback else decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, AddedToken("[PAD]", lstrip=True, rstrip=True, special=True)])
    tokenizer.add_tokens([AddedToken("lock", single_word=True, normalized=False), AddedToken("café", normalized=True)])
    if starts:
        first = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=first)
    return tokenizer


TEMPLATES = {
    "smollm": """{% for m in messages %}{% if loop.first and messages[0]['role'] != 'system' %}
{{ '<|im_start|>system\nYou keep a lock.<|im_end|>\n' }}{% endif %}
{{'<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\\n'}}
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""",
    "qwen": """{#- Tools come first. #}
{%- if tools %}{{- '<|im_start|>system\\n' }}
    {%- for tool in tools %}{{- tool | tojson ~ "\\n" }}{%- endfor %}{{- '<|im_end|>\\n' }}
{%- endif %}
{%- set seen = namespace(question=-1, open=true) %}
{%- for m in messages[::-1] %}
    {%- if seen.open and m.role == "user" and not(m.content.startswith('<r>')) %}
        {%- set seen.open = false %}{%- set seen.question = (messages|length - 1) - loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- for m in messages %}
    {%- set said = m.content if m.content is string else '' %}
    {{- '<|im_start|>' + m.role + '\\n' + said.split('</think>')[-1].lstrip('\\n') }}
    {%- for call in m.tool_calls %}{{- call.name }} {{ call.arguments | tojson(indent=2) }}{% endfor %}
    {%- if m.role == 'user' and loop.index0 > seen.question %}?
    {%- elif m.role not in ['user', 'assistant'] %}!{% endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}""",
    "llama3": """{{- bos_token }}
{%- if not day is defined %}{% set day = strftime_now("%Y") if strftime_now is defined else "never" %}{% endif %}
{%- if messages[0]['role'] == 'system' %}
    {%- set system = messages[0]['content']|trim %}{%- set messages = messages[1:] %}
{%- else %}{%- set system = "" %}{%- endif %}
{{- "<|start_header_id|>system<|end_header_id|>\\n\\nYear: " + day + "\\n" + system + "<|eot_id|>" }}
{%- for m in messages %}
    {{- '<|start_header_id|>' + m['role'] + '<|end_header_id|>\\n\\n'+ m['content'] | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{%- endif %}""",
    "mistral": """{%- set turns = messages | rejectattr("role", "equalto", "system") | list %}
{{- bos_token }}
{%- for m in turns %}
    {%- if (m['role'] == 'user') != (loop.index0 % 2 == 0) %}{{- raise_exception('roles must take turns') }}{%- endif %}
    {%- if m['role'] == 'user' %}
        {{- ' [INST] ' + (messages[0].content + '\\n\\n' if loop.first and turns|length < messages|length else '') }}
        {{- m.content + ' [/INST]' }}
    {%- else %}{{- ' ' + m['content']|trim + eos_token}}{%- endif %}
{%- endfor %}""",
}


def save_tokenizer(kind, folder):
    """Returns it as `transformers` has it."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=make_tokenizer(kind), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATES.get(kind)
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def chat_example(tokenizer, messages, **options):
    """For templates under which a chat starts with its own earlier turns."""

    def ids(turns, **more):
        return tokenizer.apply_chat_template(turns, return_dict=False, **options, **more)

    whole = ids(messages)
    labels = [-100] * len(whole)
    ends = tokenizer.convert_tokens_to_ids(
        [name for name in ("<|im_end|>", "<|eot_id|>", "</s>") if name in tokenizer.get_vocab()]
    )
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(ids(messages[:turn], add_generation_prompt=True))
            end = next(place for place in range(start, len(whole)) if whole[place] in ends) + 1
            labels[start:end] = whole[start:end]
    return {"input_ids": whole, "labels": labels}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def tokenized(job, *overrides):
    result = harness.sluice("tokenize", "--ids", job, *overrides)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]
