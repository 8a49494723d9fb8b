"""The planner, `sluice plan`, schedule files, traces and memory."""

import ctypes
import json
import re
import xml.etree.ElementTree

import pytest

from tests import harness

AUTO = ["schedule.kind=auto", "parallel.pipeline=2"]
WIDE = ["data.sequence_length=128", "train.steps=2"]


@pytest.fixture
def job(tmp_path):
    return harness.write_job(tmp_path)


@pytest.fixture
def small_pages():
    """In huge pages, a peak moves by 2 MiB at a time with the order in which messages happen to arrive."""
    prctl, set_thp_disable = ctypes.CDLL(None).prctl, 41
    assert prctl(set_thp_disable, 1, 0, 0, 0) == 0
    yield
    prctl(set_thp_disable, 0, 0, 0, 0)


def resize(job, **sizes):
    (job.parent / "gpt/config.json").write_text(json.dumps(harness.MODEL | {"n_positions": 128, "n_head": 4, **sizes}))


def peaks(metrics, step=-1):
    return metrics[step]["peak_memory_bytes"]


def test_plan_shows_a_job_and_writes_nothing(job, tmp_path):
    result = harness.sluice("plan", job, "parallel.split=[3,7]")
    assert result.returncode == 0
    for text in ("1f1b: 2 ranks", "3: embedding to h.0.mlp", "7: h.1.attn to head", "rank 1  "):
        assert text in result.stdout
    assert not (tmp_path / "out").exists()


def test_plan_shows_the_split_that_a_named_schedule_runs_with(job, tmp_path):
    shown = re.findall(r"no  (\d+): ", harness.sluice("plan", job, "parallel.pipeline=3").stdout)
    harness.train(job, tmp_path / "out", "parallel.pipeline=3")
    assert list(map(int, shown)) == json.loads((tmp_path / "out/plan.json").read_text())["split"]


def test_plan_compares_the_candidates_and_draws_the_choice(job, tmp_path):
    result = harness.sluice("plan", job, *AUTO, f"--svg={tmp_path}/plan.svg")
    rows = re.findall(r"^([* ]) (.+?) +([\d.]+) ms +[\d.]+% +[\d.]+ MiB, [\d.]+ MiB$", result.stdout, re.MULTILINE)
    assert {name for _, name, _ in rows} > {"1f1b", "gpipe", "interleaved", "zero_bubble", "zbv", "v_half", "dualpipev"}
    assert [mark for mark, _, _ in rows] == ["*"] + [" "] * (len(rows) - 1)
    titles = {title.text for title in xml.etree.ElementTree.parse(tmp_path / "plan.svg").findall(".//{*}title")}
    assert {"0F0", "1F4"} < titles


def test_stalls_during_the_timing_do_not_move_the_split(job):
    timed = ["model.name=stalling", "parallel.pipeline=2", "schedule.memory_limit=10GiB"]
    result = harness.sluice("plan", job, *timed, program=harness.REGISTERED)
    assert "5: table to d" in result.stdout, result.stdout + result.stderr


def test_a_rank_that_is_half_as_fast_gets_half_the_layers(job, tmp_path):
    settings = ["model.name=lopsided", "model.path=null", "parallel.pipeline=2", "schedule.memory_limit=10GiB"]
    sizes = ["train.steps=1", "train.batch_size=16", "schedule.microbatches=16"]
    assert harness.sluice("run", job, *settings, *sizes, program=harness.REGISTERED).returncode == 0
    # The first stage also has the table.
    assert json.loads((tmp_path / "out/plan.json").read_text())["split"][0] == 1 + 8


def test_a_run_says_how_many_microbatches_its_batch_fills(job):
    result = harness.sluice("run", job, "train.steps=1", "train.batch_size=3")
    assert "1 step, each of 3 samples (16 tokens) in 3 microbatches\n" in result.stdout


def test_plan_needs_no_model():
    plan = ["plan", "--kind", "gpipe", "--ranks", 2, "--microbatches", 3]
    assert harness.sluice(*plan, "--csv").stdout == "0F0,0F1,0F2,0B0,0B1,0B2\n1F0,1F1,1F2,1B0,1B1,1B2\n"
    assert re.search(r"\* gpipe +25 +28.0% +3, 3\n", harness.sluice(*plan, "--costs", "1,2,3,0.5").stdout)
    assert re.search(r"% +2, 2\n", harness.sluice(*plan, "--memory", 2.5).stdout)


def test_a_planned_run_and_its_schedule_as_a_file_give_the_same_bits(job, tmp_path):
    harness.train(job, tmp_path / "plain")
    harness.train(job, tmp_path / "auto", *AUTO)
    (tmp_path / "plan.csv").write_text(harness.sluice("plan", "--ranks=3", "--microbatches=5", "--csv").stdout)
    harness.train(job, tmp_path / "file", "schedule.kind=auto", f"schedule.file={tmp_path}/plan.csv")
    harness.train(tmp_path / "file/config.yaml", tmp_path / "small", "train.batch_size=2")
    harness.train(tmp_path / "small/config.yaml", tmp_path / "again")
    assert (
        harness.weights(tmp_path / "auto") == harness.weights(tmp_path / "file") == harness.weights(tmp_path / "plain")
    )
    assert len(peaks(harness.metrics(tmp_path / "file"))) == 3


def test_a_run_writes_a_trace(job, tmp_path):
    harness.train(job, tmp_path / "out", "parallel.pipeline=2", "train.trace_steps=2")
    events = json.loads((tmp_path / "out/trace.json").read_text())["traceEvents"]
    assert [event["tid"] for event in events if event["name"] == "1B4"] == [1, 1]


def test_memory_is_as_predicted_and_keeps_to_a_limit(job, tmp_path):
    resize(job, n_embd=256, n_layer=8, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0)
    settings = [*WIDE, "parallel.pipeline=2", "train.batch_size=48", "schedule.microbatches=6", "schedule.kind=gpipe"]
    measured = []
    for limit in (8000, 450):
        measured.append(
            max(peaks(harness.train(job, tmp_path / "out", *settings, f"schedule.memory_limit={limit}MiB")))
        )
        assert json.loads((tmp_path / "out/plan.json").read_text())["peak_memory_bytes"] == pytest.approx(
            measured[-1], rel=0.1
        )
    assert measured[1] < 1.1 * (450 << 20) < measured[0]


def test_each_ranks_memory_is_as_predicted(job, tmp_path):
    resize(job, n_embd=256, n_layer=8, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0)
    settings = [*WIDE, "parallel.pipeline=3", "train.batch_size=48", "schedule.microbatches=6"]
    row = re.search(r"^\* 1f1b.*", harness.sluice("plan", job, *settings).stdout, re.MULTILINE)[0]
    predicted = [float(size) * (1 << 20) for size in re.findall(r"([\d.]+) MiB", row)]
    assert predicted == pytest.approx(peaks(harness.train(job, tmp_path / "out", *settings)), rel=0.1)


@pytest.mark.usefixtures("small_pages")
def test_under_1f1b_memory_grows_with_neither_microbatches_nor_steps(job, tmp_path):
    def run(microbatches, *settings):
        sizes = [f"train.batch_size={microbatches}", f"schedule.microbatches={microbatches}"]
        return harness.train(job, tmp_path / "out", "parallel.pipeline=2", *sizes, *settings)

    long = run(2, "train.steps=1000")
    assert peaks(long) == pytest.approx(peaks(long, 99), abs=1 << 20)
    resize(job, n_embd=128)
    # Holding each microbatch's activations would add hundreds of megabytes.
    assert peaks(run(80, *WIDE)) == pytest.approx(peaks(run(8, *WIDE)), abs=4 << 20)
