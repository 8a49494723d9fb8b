"""The same examples in every format, also as spreadsheets and the `datasets` library save them."""

import csv
import gzip
import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import texts
from tests.data import jobs

PAIRS = [
    {"prompt": 'Say "007", twice;\tplease', "completion": "007"},
    {"prompt": "two\nlines, é 水", "completion": " 1.50 "},
    {"prompt": "NULL", "completion": "true"},
    {"prompt": "=A1 \\ {[", "completion": ""},
    {"prompt": "2024-01-02", "completion": "[1]"},
]
OTHER_CALL = {"type": "function", "function": {"name": "open", "arguments": {"gates": [1, 2]}}}
MIXED = [
    {"messages": jobs.with_call(), "tools": [jobs.TOOL]},
    {"messages": jobs.with_call(OTHER_CALL)},
    {"messages": jobs.turns("a", "b", weight=1)},
    {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
    {"text": "The gate"},
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return jobs.Job(tmp_path_factory.mktemp("job"), template=jobs.WITH_TOOLS)


def table(rows, **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows(rows)
    return out.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def parquet(records, **options):
    out = io.BytesIO()
    keys = dict.fromkeys(key for record in records for key in record)
    pq.write_table(pa.table({key: [record.get(key) for record in records] for key in keys}), out, **options)
    return out.getvalue()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


ROWS = [list(PAIRS[0]), *(list(pair.values()) for pair in PAIRS)]
FILES = {
    "array.json": json.dumps(PAIRS).encode(),
    "indented.json": json.dumps(PAIRS, indent=2, ensure_ascii=False).encode("utf-16"),
    "objects.jsonl": "\n".join(json.dumps(pair, indent=1) for pair in PAIRS).encode(),
    "members.jsonl.gz": gzip.compress(lines(PAIRS[:2])) + gzip.compress(lines(PAIRS[2:])),
    "frames.JSONL.zst": zstd(lines(PAIRS[:2])) + zstd(lines(PAIRS[2:])),
    "plain.csv": table(ROWS).encode(),
    "compressed.csv.gz": gzip.compress(table(ROWS, quoting=csv.QUOTE_ALL).encode()),
    "semicolons.csv": ("sep=;\r\n" + table(ROWS, delimiter=";")).encode("utf-8-sig"),
    "tabs.tsv": table(ROWS, delimiter="\t").encode("utf-16"),
    "old mac.csv": table(ROWS).replace("\r\n", "\r").encode(),
    "titled.csv": table(
        [["Prompt", "", ""], [], [" Prompt", "COMPLETION ", ""], ["", "", ""], *([*row, ""] for row in ROWS[1:]), []]
    ).encode(),
    "indexed.csv": table([[number or "", *row] for number, row in enumerate(ROWS)]).encode(),
    "it's [a]*.parquet": parquet(PAIRS),
    "groups.parquet": parquet(PAIRS, compression="zstd", row_group_size=2, data_page_version="2.0"),
}


@pytest.mark.parametrize("name", FILES)
def test_pairs_in_every_format(job, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert job.examples(tmp_path / name) == job.examples(PAIRS)


def test_nested_records_that_arrow_has_padded(job, tmp_path):
    expected = job.examples(MIXED)
    (tmp_path / "a.parquet").write_bytes(parquet(MIXED))
    assert job.examples(tmp_path / "a.parquet") == expected
    assert job.examples(pq.read_table(tmp_path / "a.parquet").to_pylist()) == expected
    keys = ["messages", "tools", "input_ids", "labels"]
    rows = [
        [*(json.dumps(record[key]) if key in record else "" for key in keys), record.get("text")] for record in MIXED
    ]
    (tmp_path / "a.csv").write_text(table([[*keys, "text"], *rows]))
    assert job.examples(tmp_path / "a.csv") == expected
    datasets.Dataset.from_list([{"tools": None} | record for record in MIXED[:3]]).to_parquet(tmp_path / "b.parquet")
    assert job.examples(tmp_path / "b.parquet") == expected[:3]


def test_one_column_needs_no_quotes(job, tmp_path):
    (tmp_path / "a.csv").write_text('text\na, b; c\n"d\ne"\n')
    assert job.examples(tmp_path / "a.csv") == job.examples([{"text": "a, b; c"}, {"text": "d\ne"}])


def test_many_records_keep_their_order_and_compressed_text_its_tokens(job, tmp_path):
    records = [{"text": f"{number} {'gate ' * 20}"} for number in range(9000)]
    expected = job.examples(records, "data.pack=true")
    (tmp_path / "a.parquet").write_bytes(parquet(records))
    (tmp_path / "a.csv").write_text(table([["text"], *([record["text"]] for record in records)]))
    (tmp_path / "a.json.zst").write_bytes(zstd(json.dumps(records).encode()))
    for name in ("a.parquet", "a.csv", "a.json.zst"):
        assert job.examples(tmp_path / name, "data.pack=true") == expected, name
    assert job.tokenizer.decode(expected[-1]["input_ids"]).count("898") > 0
    (tmp_path / "a.txt").write_text(texts.PROSE)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(texts.PROSE.encode()))
    for tokenizer in ("data.tokenizer=auto", "data.tokenizer=bytes"):
        assert job.examples(tmp_path / "a.txt.gz", tokenizer) == job.examples(tmp_path / "a.txt", tokenizer)


def test_large_tables_with_line_breaks_and_stray_quotes(job, tmp_path):
    cells = [(f'{n} is 5" wide', f'a "gate",\n{n}' + " and\n" * (1_000_000 if n == 7 else 100)) for n in range(9000)]
    rows = (f'{prompt},"{completion.replace(chr(34), chr(34) * 2)}"\n' for prompt, completion in cells)
    (tmp_path / "a.csv").write_text("prompt,completion\n" + "".join(rows))
    settings = ["data.sequence_length=24", "data.truncate=true"]
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in cells]
    (tmp_path / "a.parquet").write_bytes(parquet(records, row_group_size=500, use_dictionary=False))
    expected = job.examples(records, *settings, warning="")
    for name in ("a.csv", "a.parquet"):
        assert job.examples(tmp_path / name, *settings, warning="") == expected, name


BAD_FILES = {
    "cut.jsonl.gz": (gzip.compress(lines(PAIRS))[:-12], "truncated"),
    "cut.jsonl.zst": (zstd(lines(PAIRS))[:-5], "truncated"),
    "cut.json": (json.dumps(PAIRS).encode()[:-1], "the file ends inside its array"),
    "cut.parquet": (parquet(PAIRS)[:-20], "damaged, or not Parquet"),
    "strings.json": (b'["a", "b"]', "expected a JSON object"),
    "third.json": (json.dumps([*PAIRS[:2], {"a": 1}]).encode(), "third.json: row 3: "),
    "wide.csv": (b"prompt,completion\na,b\nc,d,e\n", "wide.csv: row 3: has more cells than the header"),
    "wider.csv": (b"prompt,completion\na,b\nc,d,,f,g\n", "wider.csv: "),
    "narrow.csv": (b"prompt,completion\na,b\nc\n", "this has prompt (string), completion (null)"),
    "open quote.csv": (b'prompt,completion\na,b\nc,"d\ne,f\n', "quote"),
    "no header.csv": (b"a,b\nc,d\n", 'the first is "a,b"; add a header, or map its names with data.columns'),
    "ansi.csv": ("text\ncafé\n".encode("cp1252"), "ansi.csv:2: not valid UTF-8"),
    "pointer.parquet": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "sheet.xlsx": (b"PK\3\4", ".xlsx files are not read"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(job, tmp_path, name):
    contents, message = BAD_FILES[name]
    (tmp_path / name).write_bytes(contents)
    error = job.refusal(tmp_path / name)
    assert name in error
    assert message in error
