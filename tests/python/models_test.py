"""Published architectures on three ranks, against plain autograd. sweep.py has all the causal language models."""

import random

import diffusers
import peft
import pytest
import torch
import transformers
from torch.nn import functional

import sluice
from tests.python import ranks, small_models, sweep
from tests.python.small_models import build, token_batch

SAMPLED = 25


def images(size=32):
    return {"pixel_values": torch.randn(5, 3, size, size), "labels": torch.tensor([0, 1, 1, 0, 1])}


def case_a_seeded_sample_of_the_sweep():
    outcomes = sweep.sweep(
        random.Random(0).sample([kind for kind in small_models.CAUSAL if kind != "reformer"], SAMPLED)
    )
    built = {kind: outcome for kind, outcome in outcomes.items() if outcome[0] != sweep.NOT_BUILT}
    assert len(built) > 0.8 * SAMPLED
    assert {kind: outcome for kind, outcome in built.items() if outcome[0] != sweep.MATCHES} == {}


def case_reformer_is_refused_by_name():
    with pytest.raises(
        sluice.InputError, match=r"reformer.encoder.layers.0 is called inside a torch.autograd.Function"
    ):
        sluice.Pipeline(build("reformer"), token_batch())


def case_t5():
    ranks.check(build("t5", transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=1), token_batch())


def case_bart():
    ranks.check(build("bart", transformers.AutoModelForSeq2SeqLM, is_decoder=False), token_batch(), schedule="zbv")


def case_whisper():
    model = build("whisper", transformers.AutoModelForSpeechSeq2Seq, max_source_positions=10, num_mel_bins=8)
    ranks.check(model, {"input_features": torch.randn(5, 8, 20), "labels": token_batch()["labels"]})


def case_bert_with_a_pooler_that_the_loss_does_not_reach():
    model = build("bert", transformers.AutoModel, is_decoder=False)
    batch = {"input_ids": token_batch()["input_ids"]}
    ranks.check(model, batch, lambda output, _: output.last_hidden_state.sin().mean())


def case_albert_whose_blocks_share_their_weights():
    model = build("albert", transformers.AutoModelForMaskedLM)
    assert ranks.check(model, token_batch()).layers[5].endswith("albert_layer_groups.0#4")


def case_deberta_with_relative_embeddings_in_every_block():
    model = build(
        "deberta-v2", transformers.AutoModelForTokenClassification, relative_attention=True, pos_att_type=["c2p", "p2c"]
    )
    ranks.check(model, token_batch() | {"labels": token_batch()["labels"] % 2})


def case_vit():
    ranks.check(build("vit", transformers.AutoModelForImageClassification, image_size=32, patch_size=8), images())


def case_swin():
    sizes = {"image_size": 32, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2, "num_layers": 2}
    ranks.check(
        build("swin", transformers.AutoModelForImageClassification, **sizes), images(), cut_inside=["*.layers.*"]
    )


def case_resnet_with_batch_norm():
    sizes = {"hidden_sizes": [8, 16, 16], "depths": [1, 2, 1], "embedding_size": 8}
    ranks.check(build("resnet", transformers.AutoModelForImageClassification, **sizes), images(), recompute=True)


def case_wav2vec2_with_weight_norm():
    convolutions = {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [4, 2], "mask_time_prob": 0.0}
    model = build("wav2vec2", transformers.AutoModelForCTC, ctc_loss_reduction="mean", **convolutions)
    ranks.check(model, {"input_values": torch.randn(5, 200), "labels": token_batch(length=4)["labels"]})


def case_clip_with_two_towers():
    vision = small_models.small_config(transformers.CLIPVisionConfig, image_size=16, patch_size=8)
    model = build("clip", transformers.AutoModel, vision_config=vision)
    batch = {"input_ids": token_batch(6)["input_ids"], "pixel_values": torch.randn(6, 3, 16, 16), "return_loss": True}
    ranks.check(model, batch)


def case_llava_with_an_image_in_only_some_microbatches():
    vision = small_models.small_config(transformers.CLIPVisionConfig, image_size=16, patch_size=8)
    model = build("llava", transformers.AutoModelForImageTextToText, vision_config=vision, image_token_index=2)
    parts = [token_batch(2, seed=seed) for seed in range(3)]
    for part in parts[::2]:
        part["input_ids"][:, 1:5] = 2
        part["pixel_values"] = torch.randn(2, 3, 16, 16)
    ranks.check(model, sluice.Microbatches(parts))


def denoising_loss(output, microbatch):
    return functional.mse_loss(output.sample, microbatch["target"])


def case_a_conditional_unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        norm_num_groups=4,
        layers_per_block=1,
    )
    batch = {
        "sample": torch.randn(5, 4, 8, 8),
        "timestep": torch.arange(5),
        "encoder_hidden_states": torch.randn(5, 3, 8),
    }
    ranks.check(model, batch | {"target": torch.randn(5, 4, 8, 8)}, denoising_loss, schedule="interleaved")


def case_a_diffusion_transformer():
    model = diffusers.DiTTransformer2DModel(2, 8, num_layers=4, sample_size=8, num_embeds_ada_norm=10).eval()
    batch = {"hidden_states": torch.randn(5, 4, 8, 8), "timestep": torch.arange(5), "class_labels": torch.arange(5)}
    ranks.check(model, batch | {"target": torch.randn(5, 4, 8, 8)}, denoising_loss)


def case_the_balancing_loss_covers_every_stage():
    ranks.check(build("mixtral", output_router_logits=True, router_aux_loss_coef=1.0), token_batch(), recompute=True)


def case_a_loss_on_every_hidden_state_and_attention():
    def loss(output, _):
        return sum(each.square().mean() for each in (*output.hidden_states, *output.attentions))

    model = build("llama", attn_implementation="eager")
    ranks.check(model, token_batch() | {"output_hidden_states": True, "output_attentions": True}, loss)


def lora_with_checkpointing(reentrant):
    base = build("llama", tie_word_embeddings=True)
    base.gradient_checkpointing_enable({"use_reentrant": reentrant})
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, modules_to_save=["norm"]
    )
    assert "recomputing" in str(ranks.check(peft.get_peft_model(base, config), token_batch()))


def case_lora_with_the_models_own_checkpointing():
    lora_with_checkpointing(reentrant=False)
    lora_with_checkpointing(reentrant=True)


def case_the_loss_does_not_depend_on_the_cut():
    batch = token_batch(6)
    for row, masked in enumerate([0, 11, 12, 12, 3, 7]):
        batch["labels"][row, :masked] = -100
    for kind, auto in [("gpt2", transformers.AutoModelForCausalLM), ("roberta", transformers.AutoModelForMaskedLM)]:
        model = build(kind, auto)
        loss, expected = ranks.reference(model, batch, 1)
        with sluice.Pipeline(model, batch, microbatches=3, schedule="1f1b") as pipe:
            pipe.forward_backward(batch)
            ranks.assert_gradients(pipe, expected)
            assert pipe.step().loss == pytest.approx(loss, rel=1e-5)


def case_random_control_flow_is_followed():
    """LayerDrop draws from torch, and SpecAugment from NumPy, between the units."""
    convolutions = {
        "conv_dim": [8],
        "conv_stride": [8],
        "conv_kernel": [8],
        "mask_time_prob": 0.3,
        "mask_time_length": 2,
    }
    speech = build("wav2vec2", transformers.AutoModelForCTC, layerdrop=0.4, hidden_dropout=0.1, **convolutions)
    sound = {"input_values": torch.randn(8, 200), "labels": token_batch(8, length=4)["labels"]}
    for model, batch in [(build("opt", layerdrop=0.5, dropout=0.1), token_batch(8)), (speech, sound)]:
        with sluice.Pipeline(model, batch, microbatches=8, schedule="interleaved", recompute=True) as pipe:
            report = pipe.verify(batch)
            assert report, report


# The pinned transformers imports its DeBERTa with torch.jit.script, which torch 2.16 no longer has.
if not hasattr(torch.jit, "script"):
    del case_deberta_with_relative_embeddings_in_every_block

test_on_three_ranks = ranks.cases_on(3, globals())
