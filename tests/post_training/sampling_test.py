"""Sampling through the driver and `sluice generate`, against `transformers`."""

import json
import shutil

import pytest
import torch

import sluice
from tests import harness, oracle, texts
from tests.post_training import jobs

PROMPTS = [harness.random_tokens(60)[length:][:length] for length in (1, 5, 17, 30, 2)]


def greedy(model, prompt, count, stops=None):
    tokens = torch.tensor([prompt])
    options = {"do_sample": False, "eos_token_id": stops or [-1], "pad_token_id": 0}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options)[
        0, len(prompt) :
    ].tolist()


def generate(*arguments, **options):
    result = harness.sluice("generate", *arguments, errors="replace", **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def lines_of(text):
    return [json.loads(line) for line in text.split("\n") if line]


@pytest.mark.parametrize("family", jobs.MODELS)
def test_greedy_tokens_and_log_probabilities_on_one_to_four_ranks(tmp_path, family):
    job = oracle.make_job(tmp_path, model=jobs.MODELS[family])
    model = oracle.load(tmp_path / "gpt")
    expected = [greedy(model, prompt, 20) for prompt in PROMPTS]
    wide = (
        "parallel.expert=2" if family == "qwen3_moe" else "parallel.data=2" if family == "gpt2" else "parallel.tensor=2"
    )
    layouts = [[f"parallel.pipeline={ranks}"] for ranks in (1, 2, 3, 4)] + [
        ["parallel.pipeline=2", wide, "schedule.kind=zbv"]
    ]
    for number, layout in enumerate(layouts):
        with jobs.driving(job, tmp_path / f"out{number}", *layout) as driver:
            assert [each.tokens for each in driver.generate(PROMPTS, max_tokens=20, temperature=0)] == expected, layout
            inputs, targets, sampled = sluice.as_batch(
                driver.generate(PROMPTS, samples=2, max_tokens=20, temperature=1.5, top_k=30)
            )
            torch.testing.assert_close(sampled, driver.forward(inputs, targets).output, rtol=0, atol=1e-4)


def test_draws_follow_the_distribution_and_only_their_own_seed(tmp_path):
    job = oracle.make_job(tmp_path, model=jobs.MODELS["mistral"], vocab_size=700)
    with torch.no_grad():
        logits = oracle.load(tmp_path / "gpt")(torch.tensor(PROMPTS[1:2])).logits[0, -1]
    with jobs.driving(job, tmp_path / "out", "parallel.pipeline=2") as driver:
        for temperature, top_k, top_p in [(1, 0, 1), (0.3, 0, 0.6), (1, 0, 0.9), (0.5, 9, 1), (0.5, 20, 0.5)]:
            odds, order = (logits / temperature).softmax(0).sort(descending=True)
            odds[top_k or len(odds) :] = 0
            odds[odds.cumsum(0) - odds >= top_p * odds.sum()] = 0
            drawn = driver.generate(
                PROMPTS[1:2], samples=20000, max_tokens=1, temperature=temperature, top_k=top_k, top_p=top_p
            )
            counts = torch.tensor([each.tokens[0] for each in drawn]).bincount(minlength=700)[order]
            assert not counts[odds == 0].any()
            expected = (20000 * odds / odds.sum())[odds > 0]
            chi_square = ((counts[odds > 0] - expected) ** 2 / expected).sum()
            assert chi_square < len(expected) + 5 * (2 * len(expected)) ** 0.5, (temperature, top_k, top_p)

        own = sluice.Prompt(PROMPTS[2], samples=2, seed=7)
        alone = driver.generate([own], max_tokens=30)
        assert alone[0].tokens != alone[1].tokens
        assert driver.generate([*PROMPTS, own], max_tokens=30, seed=3, max_running=3)[-2:] == alone
        assert driver.generate(PROMPTS, seed=3) == driver.generate(PROMPTS, seed=3) != driver.generate(PROMPTS, seed=4)
        assert driver.generate(PROMPTS) != driver.generate(PROMPTS)
        stop = alone[0].tokens[9]
        [stopped, _] = driver.generate([own], max_tokens=30, stop_tokens=stop)
        assert (stopped.tokens, stopped.stopped, alone[0].stopped) == (
            alone[0].tokens[: alone[0].tokens.index(stop) + 1],
            True,
            False,
        )


def test_bad_requests_are_refused_and_the_job_goes_on(tmp_path):
    job = oracle.make_job(tmp_path, model=jobs.MODELS["mistral"], max_position_embeddings=2**23)
    refusals = {
        "at least one prompt": ([], {}),
        "prompt 1 is empty": ([[1], []], {}),
        "token 101, which is outside": ([[101]], {}),
        "stop_tokens has the token -1": ([[1]], {"stop_tokens": [-1]}),
        "temperature": ([[1]], {"temperature": float("nan")}),
        "top_p": ([[1]], {"top_p": 1.5}),
        "top_k": ([[1]], {"top_k": -1}),
        "at least one sample": ([[1]], {"samples": 0}),
        "max_tokens of at least 1": ([[1]], {"max_tokens": 0}),
        "at most 65536 sequences": ([[1]], {"samples": 2**31 - 1, "max_tokens": 2**62}),
        "slots of the key-value cache.*cache_bytes": ([[1]], {"cache_bytes": 9999}),
        "slots of the key-value cache.*more ranks": ([[1]], {"max_tokens": 2**23}),
        "list of token ids": (["text"], {}),
        "adapter": ([[1]], {"adapters": False}),
    }
    with jobs.driving(job, tmp_path / "out", "parallel.pipeline=2", "schedule.memory_limit=1GiB") as driver:
        driver.save()
        for message, (prompts, options) in refusals.items():
            with pytest.raises(sluice.InputError, match=message):
                driver.generate(prompts, **options)
        assert len(driver.generate([[1]], max_tokens=3)[0].tokens) == 3
        driver.init_optimizer({"kind": "sgd", "lr": 1e38}, clip_norm=None)
        driver.forward_backward(*torch.tensor([[[1, 2]], [[2, 3]]]), torch.full((1, 2), 1e3), reduction="sum")
        driver.step()
        with pytest.raises(sluice.InputError, match="logits are not finite"):
            driver.generate([[1]], top_p=0.9)
        driver.load(0)


def test_fewer_sequences_run_if_their_logits_would_leave_the_cache_no_room(tmp_path):
    job = oracle.make_job(tmp_path, model=jobs.MODELS["mistral"], vocab_size=2**15)
    with jobs.driving(job, tmp_path / "out", "schedule.memory_limit=600MiB") as driver:
        assert len(driver.generate([[1]], samples=512, max_running=512, max_tokens=1, top_k=5, top_p=0.5)) == 512


def test_a_file_of_prompts_and_a_conversation(tmp_path):
    _, tokenizer = jobs.with_tokenizer(tmp_path, "mistral")
    model, folder = oracle.load(tmp_path / "gpt"), tmp_path / "gpt"
    stops = [0, tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    flags = ["--temperature=0", "--max-tokens=6"]

    def answer(messages):
        return greedy(
            model, tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False), 6, stops
        )

    questions = ["Is the gate open?", "Who keeps it, then?"]
    chats = [[{"role": "user", "content": each}] for each in questions]
    (tmp_path / "p.txt").write_text("\ufeff" + "\r\n\r\n".join(questions))
    (tmp_path / "cr.txt").write_text("\r".join(questions))
    (tmp_path / "p.csv").write_text("Id;Prompt\n" + "".join(f"1;{each}\n" for each in questions))
    answered = [*chats[1], {"role": "assistant", "content": "Nobody"}]
    texts.write_lines(tmp_path / "p.jsonl", [{"prompt": questions[0], "label": 1}, {"messages": answered}])
    for name, layout in {
        "p.txt": "parallel.data=3",
        "cr.txt": "parallel.pipeline=1",
        "p.csv": "parallel.pipeline=1",
        "p.jsonl": "parallel.tensor=2",
    }.items():
        printed = lines_of(generate(folder, f"--prompts={tmp_path / name}", *flags, layout))
        assert [each["tokens"] for each in printed] == list(map(answer, chats)), name
    several = lines_of(generate(folder, questions[0], "-n3", "--max-tokens=6"))
    assert len({each["completion"] for each in several}) == 3
    assert generate(folder, questions[0], "--max-tokens=6") == several[0]["completion"].replace("\r", "\n") + "\n"

    first = lines_of(generate(folder, questions[0], "--json", *flags))[0]["completion"]
    history = [*chats[0], {"role": "assistant", "content": first}, *chats[1]]
    expected = f"{first}\n{tokenizer.decode([each for each in answer(history) if each not in stops])}\n"
    assert generate(folder, "--chat", *flags, "parallel.pipeline=2", input="\n\n".join(questions)) == expected.replace(
        "\r", "\n"
    )

    texts.write_lines(tmp_path / "bad.jsonl", [{"prompt": "a"}, {"prompt": "gate " * 999}])
    for flag, message in {
        f"--prompts={tmp_path}/bad.jsonl": "bad.jsonl:2: the prompt has",
        "--stop=two words": "one token",
    }.items():
        result = harness.sluice("generate", folder, flag)
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    "settings", [[], ["lora.rank=2"], ["lora.rank=2", "model.quantize=nf4"]], ids=["full", "lora", "qlora"]
)
def test_a_stopped_jobs_checkpoint_and_samples_at_each_evaluation(tmp_path, settings):
    job = oracle.make_job(
        tmp_path, model=oracle.LLAMA, vocab_size=texts.VOCABULARY, hidden_size=64, intermediate_size=64
    )
    texts.save_tokenizer("gpt2", tmp_path / "gpt")
    (tmp_path / "p.txt").write_text("The gate is\nA lock\n")
    settings = [*settings, "optimizer.lr=0.02", "checkpoint.every=2", "parallel.pipeline=2"]
    sampling = [f"eval.prompts={tmp_path}/p.txt", "eval.every=2", "eval.max_tokens=6"]
    out = tmp_path / "out"
    harness.train(job, out, *settings, *sampling, "train.steps=4")
    shutil.rmtree(out / "checkpoints/step-4")
    harness.train(job, out, *settings, *sampling, "train.steps=6")
    harness.train(job, tmp_path / "plain", *settings, "train.steps=6")
    assert [line["loss"] for line in harness.metrics(out)] == [
        line["loss"] for line in harness.metrics(tmp_path / "plain")
    ]
    logged = lines_of((out / "samples.jsonl").read_text())
    assert [(each["step"], each["prompt"]) for each in logged] == [
        (n, text) for n in (2, 4, 6) for text in ("The gate is", "A lock")
    ]

    def completions(source, *more):
        flags = [f"--prompts={tmp_path}/p.txt", "--temperature=0", "--max-tokens=6"]
        return [each["completion"] for each in lines_of(generate(source, *flags, *more))]

    final = [each["completion"] for each in logged[4:]]
    assert completions(out, *[each for each in settings if "quantize" in each]) == final
    shutil.rmtree(out / "model")
    assert completions(out, "parallel.pipeline=3") == final
    assert completions(out / "checkpoints/step-2") == [each["completion"] for each in logged[:2]] != final
