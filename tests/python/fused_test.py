"""The engine's operations in place of a model's RMSNorm, RoPE and attention."""

import collections
import contextlib
import functools
import itertools
from unittest import mock

import peft
import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma import modeling_gemma
from transformers.models.llama import modeling_llama
from transformers.models.zamba2 import modeling_zamba2

import sluice
from sluice.extension import native
from sluice.replay import fused
from tests.python import ranks
from tests.python.small_models import build, token_batch

OWN_ATTENTION, OWN_ROPE = functional.scaled_dot_product_attention, modeling_llama.apply_rotary_pos_emb
CAUSAL_BIAS = causal_upper_left(6, 6)
# On Intel's processors, attention is left to PyTorch, as matmuls are.
ATTENDS = native.causal_attention(*torch.ones(3, 1, 1, 1, 1), None, False) is not None
# An operation that only the model's own norm, RoPE and attention have.
NORM, ROPE, ATTENTION = "mean", "neg", "_scaled_dot_product_flash_attention_for_cpu"


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def with_random_norms(kind, **changes):
    model = build(kind, **changes)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += torch.randn_like(parameter) / 3
    return model


def operations_of_the_first_block(model, batch):
    """Checks the gradients, and returns which of the three parts the first block computed with its own code."""
    block = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))[0]
    _, expected = ranks.reference(model, batch, 3)
    with (
        sluice.Pipeline(model, batch, microbatches=3, schedule="zero_bubble", split=[3, 4]) as pipe,
        contextlib.ExitStack() as stack,
    ):
        operations = Operations()
        block.register_forward_pre_hook(lambda *_: stack.enter_context(operations) and None)
        block.register_forward_hook(lambda *_: stack.close())
        pipe.forward_backward(batch)
        stack.close()
        ranks.assert_gradients(pipe, expected)
    return {NORM, ROPE, ATTENTION} & operations.counts.keys()


def case_models_keep_their_gradients():
    whole = token_batch(6, 70, padded=False)
    adapted = peft.get_peft_model(
        with_random_norms("llama"), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    for model, batch, own in [
        (with_random_norms("llama", num_key_value_heads=2), whole, set()),
        (with_random_norms("qwen3"), whole, set()),
        (with_random_norms("gemma"), whole, set()),
        (adapted, whole, set()),
        (with_random_norms("llama"), token_batch(6), {ATTENTION}),
        (with_random_norms("mistral", sliding_window=9), whole, {ATTENTION}),
        # Its norm subtracts the mean, and its RoPE turns neighbouring elements.
        (with_random_norms("cohere"), whole, {NORM, ROPE}),
    ]:
        found = operations_of_the_first_block(model, batch)
        assert ranks.RANK != 0 or found == own | (set() if ATTENDS else {ATTENTION}), (type(model), found)
    assert functional.scaled_dot_product_attention is OWN_ATTENTION
    assert modeling_llama.apply_rotary_pos_emb is OWN_ROPE


def case_a_users_own_functions_stay():
    @functools.wraps(OWN_ROPE)
    def rope(queries, keys, *tables):
        return OWN_ROPE(queries, keys.detach(), *tables)

    def attention(queries, *args, **kwargs):
        return OWN_ATTENTION(2 * queries, *args, **kwargs)

    for place, name, function in [(modeling_llama, fused._ROPE, rope), (functional, fused._ATTENTION, attention)]:
        with mock.patch.object(place, name, function):
            ranks.check(build("llama"), token_batch(padded=False))


class UsersBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = modeling_llama.LlamaRMSNorm(8)

    def forward(self, x):
        x = x + 1
        x += functional.scaled_dot_product_attention(*[self.norm(x)] * 3, CAUSAL_BIAS)
        return x


def case_a_users_block_may_have_a_causal_bias_and_change_a_norms_input():
    model = torch.nn.Sequential(UsersBlock(), UsersBlock()).bfloat16()
    ranks.check(model, (torch.randn(3, 2, 6, 8).bfloat16(),), lambda y, _: y.float().square().mean(), tolerance=2e-2)


test_on_two_ranks = ranks.cases_on(2, globals())


def test_a_norm_is_recognised_by_what_it_computes():
    class UsersNorm(modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x)

    other_epsilon = modeling_gemma.GemmaRMSNorm(8, 1e-3)
    other_epsilon.variance_epsilon = 1e-6
    assert fused._as_rms_norm(modeling_llama.LlamaRMSNorm(8, 1e-5)) == (1e-5, 0)
    assert fused._as_rms_norm(modeling_gemma.GemmaRMSNorm(8, 1e-3)) == (1e-3, 1)
    for norm in [
        UsersNorm(8),
        other_epsilon,
        modeling_cohere.CohereLayerNorm(8),
        modeling_zamba2.Zamba2RMSNormGated(8, 4),
    ]:
        assert fused._as_rms_norm(norm) is None


@pytest.mark.skipif(not ATTENDS, reason="attention is left to PyTorch on this processor")
def test_attention_has_pytorchs_values_and_strides_or_declines():
    torch.manual_seed(0)
    layouts = [
        lambda heads: torch.randn(2, heads, 19, 6),
        lambda heads: torch.randn(2, 19, heads, 6).transpose(1, 2),
        lambda heads: torch.randn(19, 2, heads, 9)[..., 3:].permute(1, 2, 0, 3),
        lambda heads: torch.randn(1, 1, 19, 6).expand(2, heads, 19, 6),
    ]
    for of_queries, of_keys in itertools.product(layouts, repeat=2):
        operands = [each.requires_grad_() for each in (of_queries(4), of_keys(2), of_keys(2))]
        actual = native.causal_attention(*operands, 0.7, True)
        expected = OWN_ATTENTION(*operands, is_causal=True, scale=0.7, enable_gqa=True)
        torch.testing.assert_close(actual, expected, check_stride=True)
        outer = torch.randn(19, 1).expand_as(actual)
        torch.testing.assert_close(
            *(torch.autograd.grad(each, operands, outer) for each in (actual, expected)), atol=1e-4, rtol=0
        )
    x = torch.randn(2, 4, 6, 6)
    for key, scale in [
        (x[:, :2], None),
        (x[:, :, :5], None),
        (x[:1], None),
        (x.mT, None),
        (x.double(), None),
        (x, -1.0),
    ]:
        assert native.causal_attention(x, key, key, scale, False) is None


def test_rope_takes_tables_whose_halves_differ():
    torch.manual_seed(0)
    heads, (cosines, sines) = torch.randn(2, 5, 3, 8, requires_grad=True), torch.randn(2, 1, 5, 8)
    expected = modeling_llama.apply_rotary_pos_emb(*[heads.transpose(1, 2)] * 2, cosines, sines)[0]
    actual = native.rotate(heads.transpose(1, 2), cosines[:, None], sines[:, None])
    torch.testing.assert_close(actual, expected, check_stride=True)
    outer = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(each, heads, outer) for each in (actual, expected)))
    assert native.rotate(heads.transpose(1, 2), cosines[:, None].requires_grad_(), sines[:, None]) is None
