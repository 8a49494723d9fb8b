"""The same training in `transformers`, on one process and on whole batches."""

import torch
import transformers

torch.set_num_threads(1)


def load(folder):
    """Loads a folder that must hold exactly the model's weights, with dropout off."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def loss_of(model, tokens, step, batch_size, length):
    rows = torch.tensor(tokens).unfold(0, length + 1, length)
    rows = rows[torch.arange(step * batch_size, (step + 1) * batch_size) % len(rows)]
    return torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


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
