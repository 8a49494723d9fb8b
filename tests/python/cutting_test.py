"""Models that pass tensors in awkward ways. Each gives autograd's gradients on three ranks, or is refused by name."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import sluice
from tests.python import ranks

WIDTH = 6
BATCH = (torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(0)), torch.ones(5, WIDTH))


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(WIDTH, WIDTH), function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def plain_block(block, x):
    return block.linear(x).tanh()


def chain(model, x):
    for block in model.blocks:
        x = block(x)
    return x


class Model(nn.Module):
    def __init__(self, function=chain, block=plain_block):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(WIDTH))
        self.blocks, self.function = nn.ModuleList(Block(block) for _ in range(6)), function

    def forward(self, x):
        return self.function(self, x)


def loss(output, microbatch):
    return functional.mse_loss(output, microbatch[1])


def check(function=chain, block=plain_block, batch=BATCH, **options):
    ranks.check(Model(function, block), batch, loss, schedule="zbv", recompute=True, **options)
    return ranks.check(Model(function, block), batch, loss, split=[2, 2, 2], **options)


def refused(message, model, batch=BATCH, sample=BATCH):
    with (  # noqa: PT012
        pytest.raises(sluice.InputError, match=message),
        sluice.Pipeline(model, sample, loss=loss, schedule="1f1b") as pipe,
    ):
        pipe.forward_backward(batch)
        pipe.step()


def case_a_plain_stack_sends_one_tensor():
    plan = check()
    assert plan.crossing_bytes == [2 * WIDTH * 4] * 2
    assert "Stage 1 sends 48 B for each microbatch, from blocks.3." in str(plan)
    assert plan.svg.startswith("<svg")


def case_residuals_outside_the_blocks_are_counted():
    def forward(model, x):
        for block in model.blocks:
            x = x + block(x)
        return x

    assert check(forward).crossing_bytes == [2 * 48, 4 * 48]


def case_changes_in_place_between_blocks():
    def forward(model, x):
        x += 1
        total = torch.zeros_like(x)
        for index, block in enumerate(model.blocks):
            x = block(x)
            x *= 2
            x += model.scale
            if index % 2:
                total[:, :3] += x[:, 3:]
        return x + total

    def fresh():
        return BATCH[0].clone(), BATCH[1]

    for options in ({"recompute": True, "schedule": "zbv"}, {"split": [1, 3, 2]}):
        model, batch = Model(forward, lambda block, x: block.linear(x.tanh())), fresh()
        _, expected = ranks.reference(model, fresh(), 1, loss)
        with sluice.Pipeline(model, batch, loss=loss, **{"schedule": "1f1b"} | options) as pipe:
            pipe.forward_backward(batch)
            ranks.assert_gradients(pipe, expected)
        assert torch.equal(batch[0], BATCH[0])


def case_a_sequential_with_activations_in_place():
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.BatchNorm1d(WIDTH)) for _ in range(2)]
    ranks.check(nn.Sequential(*layers), (torch.randn(12, WIDTH), torch.ones(12, WIDTH)), loss, split=[1, 3, 2])


def case_weights_used_between_blocks_and_by_other_blocks():
    def forward(model, x):
        bias = model.scale.sin()
        for block in model.blocks:
            x = block(x * bias, model.blocks[0].linear.weight)
        return functional.linear(x, model.blocks[1].linear.weight)

    check(forward, lambda block, x, weight: (block.linear(x) @ weight).tanh())


def case_values_that_steer_the_forward_pass():
    def forward(model, x):
        first = x = model.blocks[0](x)
        for block in model.blocks[1:]:
            x = block(x) * (2 if first.sum() > 0 else 3) + first.argmax().tolist() / 10
        return x + x[first > 0].sum() / 10

    check(forward)


Pair = collections.namedtuple("Pair", "hidden rest")


@dataclasses.dataclass(frozen=True)
class Rest:
    count: int
    order: torch.Tensor
    parts: dict


def case_structures_and_a_dict_that_blocks_change():
    def block(self, pair, *, notes):
        hidden = self.linear(pair.hidden).tanh() + notes.pop("last", 0) * pair.rest.count
        notes["last"] = hidden.sin()
        notes["all"].append(hidden.mean())
        return Pair(hidden.gather(1, pair.rest.order), Rest(pair.rest.count + 1, hidden.argsort(), {(1, "a"): None}))

    def forward(model, x):
        pair, notes = Pair(x, Rest(0, x.argsort(), {})), {"all": []}
        for each in model.blocks:
            pair = each(pair, notes=notes)
        return pair.hidden + sum(notes["all"]) + len(pair.rest.parts)

    check(forward, block)


def case_a_loss_that_blocks_leave_in_an_attribute():
    def block(self, x):
        self.penalty = self.linear(x).square().mean()
        return self.linear(x).tanh()

    check(lambda model, x: chain(model, x) + sum(each.penalty for each in model.blocks), block)


def case_shapes_that_change_with_the_microbatch():
    parts = [(torch.randn(2, length, WIDTH), torch.ones(2, length, WIDTH)) for length in (3, 1, 7)]
    check(lambda model, x: chain(model, x) * x.new_ones(x.shape[1], 1), batch=sluice.Microbatches(parts))


def case_torch_modules():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.recurrent = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True)
            self.transformer = nn.Transformer(WIDTH, 2, 2, 2, 8, dropout=0.0, batch_first=True)
            self.head = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))

        def forward(self, x):
            return self.head(self.transformer(self.recurrent(x)[0], x))

    ranks.check(Mixed(), (torch.randn(5, 4, WIDTH), torch.randn(5, 4, WIDTH)), loss)


def case_frozen_stages_and_a_part_without_gradients():
    def forward(model, x):
        with torch.no_grad():
            x = model.blocks[0](x)
        for block in model.blocks[1:]:
            x = block(x)
        return x

    model = Model(forward)
    model.blocks[1:4].requires_grad_(False)
    ranks.check(model, BATCH, loss, split=[2, 2, 2], optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))


def case_buffers_change_as_in_one_process():
    def block(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        self.calls += 1
        return self.linear(x - self.mean).tanh()

    models = [Model(block=block), Model(block=block)]
    for each in (block for model in models for block in model.blocks):
        each.register_buffer("mean", torch.zeros(WIDTH))
        each.register_buffer("calls", torch.zeros((), dtype=torch.long))
    models[1].load_state_dict(models[0].state_dict())
    for row in BATCH[0]:
        models[1](row[None])
    with sluice.Pipeline(models[0], BATCH, loss=loss, microbatches=5, recompute=True) as pipe:
        pipe.forward_backward(BATCH)
        state = pipe.state_dict()
        if pipe.rank == 0:
            torch.testing.assert_close(state, models[1].state_dict())


def case_an_object_that_blocks_change():
    def block(self, x, box):
        box.factor += 0.1
        box.kept, before = self.linear(x).cos(), box.kept
        return self.linear(x).tanh() * box.factor + before

    def forward(model, x):
        box = types.SimpleNamespace(factor=1, kept=0)
        for each in model.blocks:
            x = each(x, box)
        return x

    check(forward, block)


def case_blocks_that_share_a_global_stay_together():
    kept = []

    def block(self, x):
        if self.role == "reads":
            x = x + kept[-1]
        if self.role == "writes":
            kept.append(self.linear(x).cos())
        return self.linear(x).tanh()

    def forward(model, x):
        for each, role in zip(model.blocks, ["", "writes", "", "reads", "", ""], strict=True):
            each.role = role
        return chain(model, x)

    plan = ranks.check(Model(forward, block), BATCH, loss)
    assert plan.layers == ["blocks.0", "blocks.1", "blocks.4", "blocks.5"]
    assert "blocks.1 passes a tensor to blocks.3" in str(plan)


def case_a_hook_inside_a_block_is_refused():
    kept = []
    model = Model(lambda model, x: chain(model, x) + kept.pop())
    model.blocks[0].linear.register_forward_hook(lambda _, __, output: kept.append(output * 2))
    refused("only 1 of the 3 stages that are needed: blocks.0 passes a tensor to the code between modules", model)


def case_a_path_that_the_sample_did_not_take_is_refused():
    def skips(model, x):
        first = model.blocks[0](x)
        last = chain(types.SimpleNamespace(blocks=model.blocks[1:]), first)
        return last + first if len(x) == 1 else last

    refused("the loss needs the output of blocks.0, which this stage does not have", Model(skips))
    model = Model(lambda model, x: chain(model, x) if len(x) > 1 else model.blocks[0](chain(model, x)))
    refused("blocks.0 runs on this microbatch, but ran less often on the sample", model)
    refused(
        "the loss needs the parameter scale",
        Model(lambda model, x: chain(model, x) * (model.scale if len(x) == 1 else 1)),
    )
    model = Model(lambda model, x: chain(types.SimpleNamespace(blocks=model.blocks[:: 1 if len(x) > 1 else -1]), x))
    refused("blocks.5 runs on this stage's pass|blocks.4 runs after blocks.5", model)


def case_hidden_uses_of_parameters_are_refused():
    model = Model(lambda model, x: chain(model, x) * model.extra[0])
    model.extra = [model.scale]
    refused("uses scale through a reference", model)

    def clamps(model, x):
        model.scale.data.clamp_(-1, 1)
        return chain(model, x)

    refused("changes the parameter scale in place", Model(clamps))

    def differentiates(block, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(block.linear(x).square().sum(), x, create_graph=True)[0]

    refused("in blocks.0, the model takes a gradient", Model(block=differentiates))
    model = Model()
    model.scale.register_hook(torch.neg)
    refused("scale has a gradient hook", model)
    refused("weight is a UninitializedParameter", nn.LazyLinear(3))


def case_an_object_that_cannot_be_sent_is_refused():
    def forward(model, x):
        for block in model.blocks:
            x, note = block(x)
            x = x * note.factor
        return x

    block = lambda self, x: (self.linear(x), types.SimpleNamespace(factor=0.5))  # noqa: E731
    refused("blocks.0 returns a types.SimpleNamespace", Model(forward, block))


def case_different_batches_are_refused():
    refused("the ranks were given different batches", Model(), batch=(BATCH[0].roll(ranks.RANK // 2, 0), BATCH[1]))


def case_verify_catches_a_wrong_gradient():
    """The blocks share a number in a closure, which only the uncut model passes on."""
    factors = []

    def block(self, x):
        factors.append(1.1)
        return self.linear(x).tanh() * len(factors)

    def forward(model, x):
        factors.clear()
        return chain(model, x)

    with sluice.Pipeline(Model(forward, block), BATCH, loss=loss) as pipe:
        report = pipe.verify(BATCH)
    assert not report
    assert "MISMATCH" in str(report)


test_on_three_ranks = ranks.cases_on(3, globals())
