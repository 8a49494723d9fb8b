"""Folders with splits, mixes of sources, held-out shares and overlong examples."""

import collections

import pytest

from tests import harness, texts

NO_STREAM = ["data.sequence_length=null", "train.steps=null"]


def examples(first, count):
    """Each starts with its own number."""
    return [{"input_ids": [number, 1, 2, 3][: 2 + number % 3]} for number in range(first, first + count)]


def numbers(job, *settings):
    return [each["input_ids"][0] for each in texts.tokenized(job, *settings)]


@pytest.fixture
def job(tmp_path):
    return harness.write_job(tmp_path)


def write_folder(folder, files, card=""):
    for number, name in enumerate(files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        texts.write_lines(folder / name, examples(10 * number, 2))
    (folder / "README.md").write_text(f"---\nlicense: mit\n{card}---\n# A data set\n")
    for name in (".gitattributes", "dataset_infos.json", "LICENSE"):
        (folder / name).write_text("{}")
    return f"data.path={folder}"


@pytest.mark.parametrize(
    ("files", "card"),
    [
        (
            [
                "data/train-00000-of-00002.jsonl",
                "data/train-00001-of-00002.jsonl",
                "data/validation-0.jsonl",
                "data/test-0.jsonl",
            ],
            "",
        ),
        (["train/a.jsonl", "train/b.jsonl", "dev/a.jsonl", "test/a.jsonl"], ""),
        (
            ["x/a1.jsonl", "x/a2.jsonl", "x/b.jsonl", "y/train.jsonl"],
            "configs:\n- config_name: y\n  data_files: y/*\n- config_name: default\n  data_files:\n"
            "  - {split: train, path: x/a*}\n  - {split: validation, path: [x/b.jsonl]}\n",
        ),
    ],
    ids=["names", "folders", "card"],
)
def test_a_folder_from_the_hub(job, tmp_path, files, card):
    data = write_folder(tmp_path / "set", files, card)
    assert numbers(job, data) == [0, 1, 10, 11]
    found = harness.train(job, tmp_path / "found", data, *NO_STREAM, "eval.every=1")
    named = harness.train(job, tmp_path / "named", data, *NO_STREAM, f"eval.path={tmp_path}/set/{files[2]}")
    assert found[-1]["eval_loss"] == named[-1]["eval_loss"]


def test_a_choice_of_subsets_is_not_guessed(job, tmp_path):
    card = "configs:\n- {config_name: a, data_dir: a}\n- {config_name: b, data_dir: b}\n"
    data = write_folder(tmp_path / "set", ["a/train.jsonl", "b/train.jsonl"], card)
    assert "has the subsets a, b" in harness.sluice("tokenize", job, data).stderr
    assert numbers(job, data + "/b") == [10, 11]


def test_overlong_examples_can_be_dropped(job, tmp_path):
    data = f"data.path={texts.write_lines(tmp_path / 'a.jsonl', examples(0, 7))}"
    settings = [data, "data.sequence_length=3", "data.drop_overlong=true"]
    assert numbers(job, *settings) == [0, 1, 3, 4, 6]
    assert "dropped 2 of 7 examples" in harness.sluice("tokenize", job, *settings).stderr


def test_a_seeded_share_is_held_out(job, tmp_path):
    records = examples(0, 40)
    data = f"data.path={texts.write_lines(tmp_path / 'a.jsonl', records)}"
    first, again, second = (numbers(job, data, "eval.fraction=0.25", f"eval.seed={seed}") for seed in (1, 1, 2))
    assert len(first) == 30
    assert sorted(set(first)) == first == again
    assert first not in (second, list(range(30)))
    rest = texts.write_lines(tmp_path / "b.jsonl", [each for each in records if each["input_ids"][0] not in first])
    kept = texts.write_lines(tmp_path / "c.jsonl", [records[number] for number in first])
    seeded = harness.train(job, tmp_path / "seeded", data, *NO_STREAM, "eval.fraction=0.25", "eval.seed=1")
    apart = harness.train(job, tmp_path / "apart", f"data.path={kept}", *NO_STREAM, f"eval.path={rest}")
    assert seeded[-1]["eval_loss"] == apart[-1]["eval_loss"]


def test_a_mix_follows_its_weights_on_every_layout_and_across_a_resume(job, tmp_path):
    # An example has 1 target, a row of the table 3, and a sample of the stream 16.
    texts.write_lines(tmp_path / "a.jsonl", [{"input_ids": [number, 1]} for number in range(3)])
    (tmp_path / "b.csv").write_text("ids\n" + '"[1, 2, 3, 4]"\n' * 50)
    job.write_text(
        job.read_text().replace(
            "path: tokens.bin,",
            "cache: cache, mix: [{path: a.jsonl, weight: 5}, "
            "{path: b.csv, weight: 2, columns: {input_ids: ids}}, {path: tokens.bin}],",
        )
    )
    single = harness.train(job, tmp_path / "single", "train.batch_size=1", "train.steps=40")
    assert collections.Counter(line["tokens"] for line in single) == {1: 25, 3: 10, 16: 5}
    settings = ["data.shuffle=true", "checkpoint.every=4", "eval.fraction=0.3", "eval.samples=9"]
    whole = harness.train(job, tmp_path / "whole", *settings)
    harness.train(job, tmp_path / "parts", *settings, "train.steps=4", "parallel.pipeline=3")
    parts = harness.train(job, tmp_path / "parts", *settings, "parallel.pipeline=2")
    assert harness.weights(tmp_path / "parts") == harness.weights(tmp_path / "whole")
    assert parts[-1]["eval_loss"] == whole[-1]["eval_loss"]
    again = harness.train(tmp_path / "whole/config.yaml", tmp_path / "again")
    assert again[-1]["loss"] == whole[-1]["loss"]
