"""Steps, optimizers, checkpoints, loading and export, across real processes."""

import copy

import diffusers
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import sluice
from tests.python import ranks
from tests.python.small_models import build, token_batch

RANKS = 4
SCHEDULES = ["auto", "gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "v_half", "dualpipev"]


def adamw(parameters):
    return torch.optim.AdamW(parameters, 1e-2)


def falling(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def train(pipe, steps):
    results = []
    for step in range(pipe.steps, steps):
        pipe.forward_backward(token_batch(8, seed=step))
        results.append(pipe.step())
    return results


def with_dropout(kind="gpt2", **changes):
    rates = {"gpt2": {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.2, "n_layer": 6}}
    return build(kind, **rates.get(kind, {"attention_dropout": 0.2, "num_hidden_layers": 6}) | changes)


def weights_after(model, steps=3, **options):
    with sluice.Pipeline(model, token_batch(8), **{"optimizer": adamw, "scheduler": falling} | options) as pipe:
        train(pipe, steps)
        return pipe.state_dict()


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


STACKS = {
    "gpt2": (with_dropout, {}),
    "llama in bf16": (lambda: with_dropout("llama").bfloat16(), {"optimizer": sluice.AdamW(1e-2), "scheduler": None}),
}


def every_stack(folder, loads):
    """Three steps of each model. With `loads`, from the checkpoint that the other launch saved after two."""
    weights = {}
    for name, (make, options) in STACKS.items():
        with sluice.Pipeline(make(), token_batch(8), **{"optimizer": adamw, "scheduler": falling} | options) as pipe:
            if loads:
                assert pipe.load(folder / name) == {"position": 16}
            else:
                train(pipe, 2)
                pipe.save(folder / name, {"position": 16})
            train(pipe, 3)
            weights[name] = pipe.state_dict()
        if loads:
            assert_same_bits(weights_after(make(), **options), weights[name])
    return weights


def test_with_dropout_the_bits_are_the_same_on_every_depth_and_after_a_resume(tmp_path):
    torch.set_num_threads(1)
    alone = every_stack(tmp_path, loads=False)
    assert_same_bits(ranks.on_ranks(3, every_stack, tmp_path, True), alone)


def case_with_dropout_the_bits_are_the_same_under_every_schedule():
    expected = weights_after(with_dropout(), schedule="1f1b")
    for schedule in SCHEDULES:
        assert_same_bits(weights_after(with_dropout(), schedule=schedule), expected)
    assert_same_bits(weights_after(with_dropout(), schedule="zbv", recompute=True, max_outstanding=2), expected)
    if ranks.RANK == 0:
        assert not torch.equal(expected["lm_head.weight"], with_dropout().lm_head.weight)
    other = weights_after(with_dropout(), schedule="1f1b", seed=2)
    assert ranks.RANK != 0 or not torch.equal(other["lm_head.weight"], expected["lm_head.weight"])


def case_an_encoder_decoder_has_the_same_bits_under_schedules_with_one_split():
    def make():
        return build(
            "t5", transformers.AutoModelForSeq2SeqLM, dropout_rate=0.2, decoder_start_token_id=1, num_decoder_layers=4
        )

    first, *others = (
        weights_after(make(), schedule=each, split=[4, 4, 2, 3]) for each in ["gpipe", "1f1b", "zero_bubble"]
    )
    for other in others:
        assert_same_bits(other, first)


def muon(parameters):
    matrices = [each for name, each in parameters.named() if each.ndim == 2 and ".layers." in name]
    rest = [each for name, each in parameters.named() if each.ndim != 2 or ".layers." not in name]
    return [torch.optim.Muon([{"params": matrices}], 1e-2), torch.optim.AdamW([{"params": rest}], 1e-2, eps=1e-3)]


OPTIMIZERS = {
    "sgd": (lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1), 1e-6),
    "adafactor": (lambda parameters: torch.optim.Adafactor(parameters), 1e-5),
    # Muon computes in bf16.
    "muon": (muon, 1e-3),
}


def plain_training(model, make, steps):
    made = make(sluice.Parameters(*zip(*model.named_parameters(), strict=True)))
    optimizers = made if isinstance(made, list) else [made]
    schedulers, results = list(map(falling, optimizers)), []
    for step in range(steps):
        loss = model(**token_batch(8, seed=step)).loss
        loss.backward()
        results.append(
            (loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(), schedulers[0].get_last_lr()[0])
        )
        for each in optimizers + schedulers:
            each.step()
        model.zero_grad()
    return results


def case_torch_optimizers_follow_pytorch_under_zero_and_resume_elsewhere():
    for name, (make, tolerance) in OPTIMIZERS.items():
        model = build("llama", tie_word_embeddings=True)
        model.model.layers[1].unused = nn.Linear(3, 3)
        alone, fresh, unsharded = (copy.deepcopy(model) for _ in range(3))
        expected = plain_training(alone, make, 4)
        options = {"optimizer": make, "scheduler": falling, "clip_norm": 0.5, "schedule": "zbv"}
        folder = ranks.shared_folder(name)
        with sluice.Pipeline(model, token_batch(8), data=2, shard=True, microbatches=2, **options) as pipe:
            results = train(pipe, 2)
            pipe.save(folder)
            halfway = pipe.state_dict()
            own = sum(len(group["params"]) for each in pipe.optimizers for group in each.param_groups)
            assert own < sum(not each.is_meta for each in model.parameters())
        assert_same_bits(weights_after(unsharded, 2, data=2, microbatches=2, **options), halfway)
        with sluice.Pipeline(fresh, token_batch(8), **options | {"schedule": "1f1b"}) as pipe:
            pipe.load(folder)
            results += train(pipe, 4)
            state = pipe.state_dict()
        torch.testing.assert_close(
            [(each.loss, each.grad_norm, each.lr) for each in results], expected, rtol=1e-3, atol=0
        )
        if ranks.RANK == 0:
            torch.testing.assert_close(state, alone.state_dict(), rtol=0, atol=tolerance)


def case_another_optimizers_checkpoint_is_refused():
    folder = ranks.shared_folder("of adamw")
    with sluice.Pipeline(build("llama"), token_batch(8), optimizer=adamw, schedule="1f1b") as pipe:
        train(pipe, 1)
        pipe.save(folder)
        saved = pipe.state_dict()
    with sluice.Pipeline(build("llama"), token_batch(8), optimizer=OPTIMIZERS["sgd"][0], schedule="1f1b") as pipe:
        with pytest.raises(sluice.InputError, match="was saved with another optimizer"):
            pipe.load(folder)
        pipe.load(folder, weights_only=True)
        assert_same_bits(pipe.state_dict(), saved)
        assert train(pipe, 1)[0].step == 1


def case_replicas_that_were_built_differently_train_as_the_first():
    model = build("llama", seed=ranks.RANK % 2, tie_word_embeddings=True)
    ranks.check(build("llama"), token_batch(7), data=2, microbatches=2, shard=True)
    _, expected = ranks.reference(build("llama", tie_word_embeddings=True), token_batch(8), 1)
    with sluice.Pipeline(model, token_batch(8), data=2, schedule="1f1b") as pipe:
        pipe.forward_backward(token_batch(8))
        ranks.assert_gradients(pipe, expected)


def case_calls_accumulate_until_the_step():
    model, batch = build("llama"), token_batch(7)
    loss, expected = ranks.reference(model, batch, 1)
    with sluice.Pipeline(model, batch, data=2, schedule="1f1b") as pipe:
        assert (pipe.rank, pipe.world_size) == (ranks.RANK, RANKS)
        pipe.forward_backward(token_batch(3, seed=9))
        pipe.zero_grad()
        assert pipe.gradient("lm_head.weight") is None
        pipe.forward_backward({key: rows[:1] for key, rows in batch.items()}, more_before_step=True)
        pipe.forward_backward({key: rows[1:] for key, rows in batch.items()})
        ranks.assert_gradients(pipe, expected)
        with pytest.raises(sluice.InputError, match=r'did you mean "lm_head\.weight"'):
            pipe.gradient("lm_head.weigth")
        assert pipe.step().loss == pytest.approx(loss, rel=1e-5)


def case_evaluation_has_no_dropout_and_leaves_the_mode():
    model, batch = with_dropout(), token_batch(7)
    expected = copy.deepcopy(model).eval()(**batch)
    with sluice.Pipeline(model, batch, data=2, schedule="1f1b") as pipe:
        assert pipe.evaluate(batch).loss == pytest.approx(expected.loss.item(), rel=1e-5)
        output = pipe.predict({key: batch[key] for key in ("input_ids", "attention_mask")})
        assert pipe.verify(batch)
    assert all(module.training for module in model.modules())
    assert model.config.use_cache
    if ranks.RANK == 0:
        torch.testing.assert_close(output.logits, expected.logits)
    else:
        assert output is None


def case_bf16_is_as_close_to_fp32_as_pytorchs():
    batch = token_batch(8)
    _, exact = ranks.reference(build("llama").bfloat16().float(), batch, 1)
    _, theirs = ranks.reference(build("llama").bfloat16(), batch, 1)
    for model, options in [(build("llama").bfloat16(), {}), (build("llama").bfloat16().float(), {"precision": "bf16"})]:
        with sluice.Pipeline(model, batch, schedule="zero_bubble", **options) as pipe:
            pipe.forward_backward(batch)
            ours = {name: pipe.gradient(name) for name in exact}
            pipe.zero_grad()
            assert pipe.verify(batch)
        for name in exact if ranks.RANK == 0 else []:
            assert 0.05 < (ours[name] - exact[name]).norm() / (theirs[name] - exact[name]).norm() <= 2, name


def case_bf16_weights_keep_updates_that_bf16_would_round_away():
    """A norm's weights start at 1, where bf16's numbers are 0.004 apart."""
    for optimizer in (sluice.AdamW(5e-4), lambda parameters: torch.optim.AdamW(parameters, 5e-4)):
        with sluice.Pipeline(build("llama").bfloat16(), token_batch(), optimizer=optimizer, schedule="1f1b") as pipe:
            for _ in range(8):
                pipe.forward_backward(token_batch())
                pipe.step()
            weight = pipe.state_dict().get("model.norm.weight")
        assert ranks.RANK != 0 or (weight.dtype == torch.bfloat16 and (weight != 1).any())


def on_meta(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))


def saved_by_rank_zero(model, name):
    """Collective."""
    with sluice.Pipeline(
        nn.Sequential(*map(nn.LayerNorm, [1] * 4)), torch.ones(1, 1), loss=lambda y, _: y.sum(), schedule="1f1b"
    ):
        if ranks.RANK == 0:
            model.save_pretrained(ranks.shared_folder(name), max_shard_size="40KB")
    return ranks.shared_folder(name)


def case_a_meta_model_loads_only_its_own_part_and_exports():
    """The files of both have other names than the model has: separate experts, and a tied head."""
    for kind in ("mixtral", "gpt2"):
        whole, batch = build(kind), token_batch()
        folder, model = saved_by_rank_zero(whole, kind), on_meta(whole.config)
        _, expected = ranks.reference(whole, batch, 1)
        with sluice.Pipeline(model, batch, weights=folder, schedule="1f1b") as pipe:
            held = sum(each.numel() for each in model.parameters() if not each.is_meta)
            assert 0 < held < 0.6 * whole.num_parameters()
            pipe.forward_backward(batch)
            ranks.assert_gradients(pipe, expected)
            pipe.step()
            pipe.export(folder / "trained")
            loss = pipe.evaluate(batch).loss
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder / "trained", output_loading_info=True)
        assert not any(report.values()), report
        assert loaded(**batch).loss.item() == pytest.approx(loss, rel=1e-5)
        with pytest.raises(sluice.InputError, match="is on the meta device"):
            sluice.Pipeline(model, batch)
    with pytest.raises(sluice.InputError, match="is of another model"):
        sluice.Pipeline(on_meta(build("llama").config), batch, weights=folder)


def case_an_adapter_on_a_meta_model_starts_as_the_base_and_exports():
    whole, batch = build("llama"), token_batch()
    folder = saved_by_rank_zero(whole, "base")
    model = peft.get_peft_model(
        on_meta(whole.config), peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
    )
    with sluice.Pipeline(model, batch, weights=folder, optimizer=sluice.AdamW(1e-2), schedule="1f1b") as pipe:
        before = pipe.evaluate(batch).loss
        assert before == pytest.approx(whole(**batch).loss.item(), rel=1e-5)
        for _ in range(3):
            pipe.forward_backward(batch)
            pipe.step()
        after = pipe.evaluate(batch).loss
        pipe.export(folder / "adapter")
    assert after < before - 0.1
    assert peft.PeftModel.from_pretrained(whole, folder / "adapter")(**batch).loss.item() == pytest.approx(
        after, rel=1e-5
    )


def case_random_weights_do_not_depend_on_the_layout():
    config = build("gpt2").config
    first, second = (weights_after(on_meta(config), 0, weights="random", schedule="1f1b", data=data) for data in (1, 2))
    assert_same_bits(first, second)
    for key, usual in build("gpt2").state_dict().items() if ranks.RANK == 0 else []:
        assert first[key].std().item() == pytest.approx(usual.std().item(), rel=0.2), key
        assert first[key].mean().item() == pytest.approx(usual.mean().item(), abs=0.01), key


def case_other_models_export_beside_the_files_that_are_there():
    folder = ranks.shared_folder("unet")
    folder.mkdir(exist_ok=True)
    (folder / "notes.txt").write_text("mine")
    blocks = {
        "down_block_types": ["DownBlock2D"] * 2,
        "up_block_types": ["UpBlock2D"] * 2,
        "block_out_channels": [32, 32],
    }
    plain = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))
    for model, batch in [
        (diffusers.UNet2DModel(**blocks), (torch.randn(2, 3, 8, 8), torch.arange(2))),
        (plain, torch.ones(2, 3)),
    ]:
        expected = copy.deepcopy(model.state_dict())
        with sluice.Pipeline(model, batch, loss=lambda output, _: output[0].mean(), schedule="1f1b") as pipe:
            pipe.export(folder)
            with pytest.raises(sluice.InputError, match="cannot write"):
                pipe.export(folder / "notes.txt")
        if model is plain:
            assert_same_bits(safetensors.torch.load_file(folder / "model.safetensors"), expected)
        else:
            assert_same_bits(diffusers.UNet2DModel.from_pretrained(folder).state_dict(), expected)
    assert (folder / "notes.txt").read_text() == "mine"


def case_a_memory_limit_is_met_or_refused():
    def make():
        return build("llama", num_hidden_layers=8, intermediate_size=2048)

    batch = token_batch(64, 64)
    with sluice.Pipeline(make(), batch, microbatches=8, schedule="gpipe", memory_limit="100GiB") as pipe:
        assert "recomputing" not in str(pipe.plan)
        limit = int(max(pipe.plan.peak_memory_bytes)) - 50 * 2**20
    # The planner may recompute, or keep fewer microbatches in flight.
    with sluice.Pipeline(make(), batch, microbatches=8, schedule="gpipe", memory_limit=limit) as pipe:
        assert max(pipe.plan.peak_memory_bytes) <= limit
    with pytest.raises(sluice.Error, match="memory"):
        sluice.Pipeline(make(), batch, memory_limit="1MiB")


test_on_four_ranks = ranks.cases_on(RANKS, globals())
