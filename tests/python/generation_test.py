"""`Pipeline.generate` on models of `transformers`, on two ranks."""

import copy
import os

import peft
import pytest
import torch

import sluice
from tests.python import ranks, small_models

PROMPTS = [[5], [9, 8, 7, 6, 5, 4, 3], list(range(10, 30))]
# Plain, windowed, capped, with experts, with learnt positions, and with values of another size than the keys.
SAMPLE = ["llama", "mistral", "gemma2", "olmoe", "gpt2", "deepseek_v3"]


def check(model, **options):
    """Collective. The log-probabilities of sampled tokens must be those of the whole model."""
    whole = copy.deepcopy(model).eval()
    with sluice.Pipeline(model, small_models.token_batch(), schedule="1f1b") as pipe:
        inputs, targets, sampled = sluice.as_batch(pipe.generate(PROMPTS, samples=2, max_tokens=6, **options))
    with torch.no_grad():
        expected = -torch.nn.functional.cross_entropy(whole(input_ids=inputs).logits.mT, targets, reduction="none")
    torch.testing.assert_close(sampled, expected, rtol=0, atol=1e-4)


def lively(model_type):
    """A model whose windows are short, and whose weights are large enough for attention to matter."""
    config = small_models.build(model_type).config
    changes = {"sliding_window": 4} if getattr(config, "sliding_window", None) else {}
    model = small_models.build(model_type, **changes, **({"v_head_dim": 4} if hasattr(config, "v_head_dim") else {}))
    if getattr(config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def case_architectures():
    """With SLUICE_CASES=architectures, it tries every one that can be built small."""
    if os.environ.get("SLUICE_CASES") != "architectures":
        for model_type in SAMPLE:
            check(lively(model_type))
        return
    wrong, matching = {}, 0
    for model_type in small_models.CAUSAL:
        try:
            model = lively(model_type)
            copy.deepcopy(model)(**small_models.token_batch())
        except Exception:
            continue
        try:
            check(model)
            matching += 1
        except Exception as error:
            if not isinstance(error, sluice.InputError):
                wrong[model_type] = str(error)[:200]
    print(f"{matching} architectures match")
    assert not wrong, "\n".join(f"{name}: {text!r}" for name, text in wrong.items())


def case_live_weights_and_the_adapter_left_out():
    base = lively("llama")
    tokens = torch.tensor(PROMPTS[1:2])
    expected = copy.deepcopy(base).generate(tokens, max_new_tokens=6, do_sample=False, eos_token_id=-1)[0, 7:].tolist()
    model, batch = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM")), small_models.token_batch()
    with sluice.Pipeline(model, batch, optimizer=sluice.AdamW(0.5), schedule="zbv") as pipe:
        for _ in range(2):
            pipe.forward_backward(batch)
            [plain] = pipe.generate(tokens, max_tokens=6, temperature=0, adapters=False)
            pipe.step()
            assert plain.tokens == expected
            assert pipe.generate(tokens, max_tokens=6, temperature=0)[0].log_probabilities != plain.log_probabilities


def case_a_model_with_another_state_is_refused():
    batch = small_models.token_batch()
    with sluice.Pipeline(small_models.build("mamba"), batch) as pipe:
        with pytest.raises(sluice.InputError, match="cannot generate on a pipeline"):
            pipe.generate(PROMPTS)
        pipe.forward_backward(batch)


test_case = ranks.cases_on(2, globals())
