"""Expert parallelism and the balancing loss, against one process of `transformers`."""

import json
import re

import pytest
import safetensors.torch
import torch

from tests import harness, oracle, texts
from tests.families import configs, kills

LAYOUTS = {
    "five experts on two replicas": (2, ["parallel.expert=2"]),
    "and a pipeline": (4, ["parallel.expert=2", "schedule.kind=zbv", "schedule.recompute=true"]),
    "on three, planned": (3, ["parallel.expert=3", "schedule.kind=auto", "schedule.memory_limit=9GiB"]),
    "two copies of each under ZeRO": (
        4,
        ["parallel.expert=2", "parallel.data=4", "optimizer.shard=true", "parallel.bucket_size=1KiB"],
    ),
    "with tensor parallelism": (4, ["parallel.expert=2", "parallel.tensor=2"]),
}


@pytest.mark.parametrize(("family", "layout"), list(zip(configs.SPARSE, LAYOUTS, strict=True)))
def test_gradients_and_clipped_steps(tmp_path, family, layout):
    job = configs.make_job(tmp_path, family)
    ranks, settings = LAYOUTS[layout]
    oracle.check_gradients(job, tmp_path / "out", ranks, settings)
    oracle.run_workers([harness.SLUICE, "worker"], job, tmp_path / "out", ranks, [*settings, *oracle.ADAMW])
    oracle.check_metrics(harness.metrics(tmp_path / "out"), *oracle.train_with_adamw(job))


def test_an_expert_without_a_token_and_a_replica_without_a_microbatch(tmp_path):
    job = configs.make_job(tmp_path, "qwen3_moe", num_experts=9, num_experts_per_tok=1, norm_topk_prob=False)
    model = oracle.load(tmp_path / "gpt")
    oracle.loss_of(model, oracle.TOKENS, 0, batch_size=2, length=2).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert (expected["model.layers.0.mlp.experts.down_proj"].flatten(1).count_nonzero(1) == 0).sum() >= 5
    settings = ["train.batch_size=2", "data.sequence_length=2", "parallel.expert=3", "schedule.kind=zero_bubble"]
    ours = oracle.our_gradients(job, tmp_path / "out", 6, settings)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_same_bits_on_every_schedule_and_depth(tmp_path, precision):
    job = configs.make_job(tmp_path, "qwen2_moe", attention_dropout=0.1)
    common = ["train.steps=3", f"train.precision={precision}", "train.router_loss=0.5"]
    kinds = ["gpipe", "interleaved", "zero_bubble", "zbv", "v_half", "dualpipev"] if precision == "fp32" else ["zbv"]
    layouts = [["parallel.pipeline=2", f"schedule.kind={kind}"] for kind in kinds]
    layouts += [["parallel.pipeline=3", "schedule.recompute=true"]]
    for spread in ([], ["parallel.expert=2"]):
        harness.train(job, tmp_path / "alone", *common, *spread)
        for layout in layouts[-4 if spread else 0 :]:
            harness.train(job, tmp_path / "out", *common, *spread, *layout)
            assert harness.weights(tmp_path / "out") == harness.weights(tmp_path / "alone"), (spread, layout)


def test_bf16_gradients_are_near(tmp_path):
    """Every token takes all experts, since a choice that rounding flips would outweigh all other errors."""
    job = configs.make_job(tmp_path, "olmoe", dtype=torch.bfloat16, num_experts=3, num_experts_per_tok=3, clip_qkv=None)
    oracle.check_bf16_gradients(job, tmp_path / "out", [(2, ["parallel.expert=2"])])


def balanced_loss(model, microbatches, coefficient):
    """The loss, the balancing loss and the metric, as docs/experts.md defines them. Each example runs by itself."""
    main = balance = weights = most = rows = 0
    for examples in microbatches:
        outputs = [model(torch.tensor([each["input_ids"][:-1]]), output_router_logits=True) for each in examples]
        labels = torch.tensor([label for each in examples for label in each["labels"][1:]])
        main += torch.nn.functional.cross_entropy(
            torch.cat([each.logits[0] for each in outputs]), labels, reduction="sum"
        )
        weights += (weight := labels.ne(-100).sum())
        layers = [torch.cat(parts) for parts in zip(*(each.router_logits for each in outputs), strict=True)]
        for logits in layers:
            counts = logits.topk(2).indices.flatten().bincount(minlength=5)
            balance += weight * 5 * (counts / len(logits) * logits.softmax(1).mean(0)).sum() / len(layers)
            most, rows = most + counts.max(), rows + counts.sum()
    return (main + coefficient * balance) / weights, balance / weights, most / rows


@pytest.mark.parametrize(
    ("ranks", "settings", "parts"),
    [
        (1, ["data.padding=longest", "schedule.microbatches=2"], [[0, 1, 2], [3, 4]]),
        (
            4,
            ["data.padding=longest", "schedule.microbatches=2", "parallel.expert=2", "schedule.recompute=true"],
            [[0, 1], [2], [3], [4]],
        ),
        (3, ["schedule.microbatches=1"], [[0, 1, 2, 3, 4]]),
    ],
    ids=["padded", "spread", "in one row"],
)
def test_the_balancing_loss(tmp_path, ranks, settings, parts):
    job = configs.make_job(tmp_path, "mixtral")
    rows = [oracle.TOKENS[20 * i : 20 * i + length] for i, length in enumerate([9, 5, 14, 7, 11])]
    examples = [{"input_ids": row, "labels": [-100] * (1 + i) + row[1 + i :]} for i, row in enumerate(rows)]
    # Tokens after the last target are no padding.
    examples[0]["labels"][-2:] = [-100, -100]
    texts.write_lines(tmp_path / "examples.jsonl", examples)
    job.write_text(
        "model: {path: gpt}\ndata: {path: examples.jsonl, shuffle: false, cache: cache}\noptimizer: {lr: 0}\n"
        "train: {batch_size: 5, threads: 1, device: cpu, router_loss: 0.7}\neval: {path: held_out.jsonl}\n"
    )
    texts.write_lines(tmp_path / "held_out.jsonl", examples[:1])
    model = oracle.load(tmp_path / "gpt")
    loss, balance, share = balanced_loss(model, [[examples[i] for i in part] for part in parts], 0.7)
    loss.backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(
        oracle.our_gradients(job, tmp_path / "out", ranks, settings), expected, rtol=1e-4, atol=1e-6
    )
    oracle.run_workers([harness.SLUICE, "worker"], job, tmp_path / "out", ranks, settings)
    [line] = harness.metrics(tmp_path / "out")
    line |= line["metrics"]
    held_out = balanced_loss(model, [examples[:1]], 0)
    names = ["loss", "router_loss", "max_expert_share", "eval_loss", "eval_router_loss"]
    assert [line[name] for name in names] == pytest.approx(
        [each.item() for each in (loss, balance, share, *held_out[:2])], abs=1e-5
    )


@pytest.mark.parametrize("more", [[], ["lora.rank=2"]], ids=["full", "lora"])
def test_a_checkpoint_resumes_on_any_expert_degree(tmp_path, more):
    job = configs.make_job(tmp_path, "granitemoe")
    settings = [*more, "checkpoint.every=9", "optimizer.lr=1e-3"]
    whole = harness.train(job, tmp_path / "whole", *settings, "train.steps=8")
    layouts = [
        ["parallel.expert=2", "parallel.data=4", "optimizer.shard=true"],
        ["parallel.expert=3"],
        [],
        ["parallel.expert=2", "parallel.pipeline=2"],
    ]
    for number, layout in enumerate(layouts):
        metrics = harness.train(job, tmp_path / "out", *settings, *layout, f"train.steps={2 * number + 2}")
    oracle.check_metrics(metrics, [line["loss"] for line in whole], [line["grad_norm"] for line in whole])
    ours, expected = (
        safetensors.torch.load_file(next((tmp_path / name / "model").glob("*.safetensors")))
        for name in ("out", "whole")
    )
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5)


def test_a_rank_that_is_killed_inside_the_all_to_all_is_named(tmp_path):
    kills.check_a_kill_inside_the_all_to_all([harness.SLUICE, "worker"], tmp_path)


QWEN3 = {"model_type": "qwen3_moe", "vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128}
QWEN3 |= {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
QWEN3_30B = QWEN3 | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
}
QWEN3_235B = QWEN3 | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
}


def plan(folder, config, *settings):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "job.yaml").write_text("model: {path: .}\ndata: {sequence_length: 4096}\n")
    result = harness.sluice("plan", folder / "job.yaml", *settings)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("config", "cards", "parameters"), [(QWEN3_30B, 8, 30.53e9), (QWEN3_235B, 64, 235.09e9)], ids=["30B", "235B"]
)
def test_large_models_are_planned_from_their_configs(tmp_path, config, cards, parameters):
    result = json.loads(plan(tmp_path, config, f"train.batch_size={8 * cards}", f"--devices={cards}xh100", "--json"))
    print(result["parallel"], result["schedule"], result["tokens_per_s"])
    assert result["fits"]
    assert max(result["peak_memory_bytes"]) < 76 << 30
    # Experts are nearly all of the model.
    copies = result["parallel"]["data"] // result["parallel"]["expert"]
    assert 1 <= sum(rank["gradient_bytes"] for rank in result["ranks"]) / (4 * parameters * copies) + 0.001 < 1.5


def test_the_plan_shows_what_a_soft_cap_costs(tmp_path):
    gemma = oracle.LLAMA | {"model_type": "gemma2", "max_position_embeddings": 8192}
    assert re.search(r"no soft cap\. .* adds about \d+%", plan(tmp_path, gemma, "--devices=h100"))
    assert "soft cap" not in plan(tmp_path, gemma | {"attn_logit_softcapping": None}, "--devices=h100")
