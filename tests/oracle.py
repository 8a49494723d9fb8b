"""The same training in `transformers`, on one process and on whole batches, and the checks against it."""

import collections
import re

import pytest
import safetensors.torch
import torch
import transformers

from tests import harness

TOKENS = harness.random_tokens(1000)
SHAPE = {"batch_size": 7, "length": 16}
GRADIENT_WORKER = ("tests/programs/gradient_worker",)
NO_DROPOUT = "model.dropout=0"
LLAMA = {"model_type": "llama", "vocab_size": harness.VOCABULARY, "max_position_embeddings": 512, "hidden_size": 32}
LLAMA |= {"intermediate_size": 41, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
ADAMW = ["optimizer.lr=1e-3", "optimizer.weight_decay=0.1", "optimizer.clip_norm=0.5"]

torch.set_num_threads(1)


def load(folder):
    """Loads a folder that must hold exactly the model's weights, with dropout off."""
    # The default for experts takes only aligned sizes.
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager"
    )
    # The default attention ignores a soft cap.
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    assert not any(report.values()), report
    return model.eval()


def loss_of(model, tokens, step, batch_size, length):
    rows = torch.tensor(tokens).unfold(0, length + 1, length)
    rows = rows[torch.arange(step * batch_size, (step + 1) * batch_size) % len(rows)]
    return torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1).float(), rows[:, 1:].flatten())


def train(model, tokens, rates, batch_size, length, kind=torch.optim.AdamW, weight_decay=0.0, clip=1.0, **settings):
    """Takes a step for each learning rate, and returns the losses and the gradient norms."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = kind(groups, **settings)
    losses, norms = [], []
    for step, rate in enumerate(rates):
        optimizer.zero_grad()
        loss = loss_of(model, tokens, step, batch_size, length)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    return losses, norms


def train_with_adamw(job):
    """As under the settings of ADAMW."""
    losses, norms = train(load(job.parent / "gpt"), TOKENS, [1e-3] * 10, **SHAPE, weight_decay=0.1, clip=0.5)
    assert min(norms) > 0.5, "clipping must be active"
    return losses, norms


def make_job(folder, dtype=torch.float32, shard_size="1GB", model=harness.MODEL, **settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**model | {"bos_token_id": 0, "eos_token_id": 0} | settings)
    )
    # Biases of zero and gains of one would hide mistakes.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder / "gpt", max_shard_size=shard_size)
    return harness.write_job(folder, init="pretrained", tokens=TOKENS)


def run_workers(program, job, output, ranks, settings):
    with harness.workers([*program, job, f"output={output}", NO_DROPOUT, *settings], ranks) as processes:
        endings = [harness.finish(process) for process in processes]
    assert endings == [(0, "")] * ranks, endings


def our_gradients(job, output, ranks, settings, program=GRADIENT_WORKER):
    run_workers(program, job, output, ranks, settings)
    gradients = safetensors.torch.load((output / "gradients.safetensors").read_bytes())
    return stack_experts(gradients)


def stack_experts(tensors):
    """Arranges Sluice's tensors, one for each matrix of each expert, as a model of `transformers` holds them."""
    granite = any(".router.layer." in name for name in tensors)
    stacks = (
        ["input_linear.weight", "output_linear.weight"] if granite else ["experts.gate_up_proj", "experts.down_proj"]
    )
    result, parts = {}, collections.defaultdict(dict)
    for given, tensor in tensors.items():
        name = given if granite else given.replace("block_sparse_moe", "mlp")
        if found := re.fullmatch(r"(.*\.)experts\.(\d+)\.(\w+)\.weight", name):
            parts[found[1] + stacks[found[3] in ("down_proj", "w2")]][int(found[2]), found[3]] = tensor
        else:
            result[name] = tensor
    for name, matrices in parts.items():
        result[name] = torch.cat([matrices[key] for key in sorted(matrices)]).unflatten(0, (max(matrices)[0] + 1, -1))
    return result


def gradients_of(model):
    loss_of(model, TOKENS, 0, **SHAPE).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def check_gradients(job, output, ranks, settings):
    expected = gradients_of(load(job.parent / "gpt"))
    torch.testing.assert_close(our_gradients(job, output, ranks, settings), expected, rtol=1e-4, atol=1e-6)


def check_bf16_gradients(job, output, layouts, program=GRADIENT_WORKER):
    """For a model that is stored in bf16. Each gradient is the same bits on all layouts, and at most twice as far from
    fp32 as that of `transformers` in bf16."""
    exact, theirs = (gradients_of(load(job.parent / "gpt").to(dtype)) for dtype in (torch.float32, torch.bfloat16))
    ours, *others = (
        our_gradients(job, output, ranks, ["train.precision=bf16", *settings], program) for ranks, settings in layouts
    )
    for other in others:
        torch.testing.assert_close(other, ours, rtol=0, atol=0)
    ratios = {name: ((ours[name] - exact[name]).norm() / (theirs[name] - exact[name]).norm()).item() for name in exact}
    print(f"distance from fp32 over that of transformers: {min(ratios.values()):.2f} to {max(ratios.values()):.2f}")
    # Without the lower bound, ignoring the precision would pass.
    assert all(0.05 < ratio <= 2 for ratio in ratios.values()), ratios


def check_metrics(metrics, losses, norms):
    assert [line["loss"] for line in metrics] == pytest.approx(losses, abs=1e-5, rel=0)
    assert [line["grad_norm"] for line in metrics] == pytest.approx(norms, rel=1e-4)


def example_loss(model, examples):
    """Of lines with input_ids and labels, padded to one batch."""

    def padded(key, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(each[key]) for each in examples], True, value)

    return model(input_ids=padded("input_ids", 0), labels=padded("labels", -100)).loss


def train_on_examples(model, examples, batch_size, lr, bf16=False):
    """One epoch, with the other settings at Sluice's defaults. Returns the losses."""
    trained = [parameter for parameter in model.eval().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=lr, weight_decay=0)
    losses = []
    for start in range(0, len(examples), batch_size):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = example_loss(model, examples[start : start + batch_size])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        losses.append(loss.item())
    return losses
