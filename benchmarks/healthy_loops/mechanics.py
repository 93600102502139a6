"""The ways in which gradients are gathered, scaled, cleared and thrown away."""

import copy

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from .common import CLASSES, FEATURES, VOCABULARY, batches, classification, mlp, regression, sentences, update


def even_accumulation(steps=60):
    """Four equal micro-batches for each update."""
    model = mlp()
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    for index, (x, y) in enumerate(batches(classification(), 4 * steps, size=8)):
        (F.cross_entropy(model(x), y) / 4).backward()
        if (index + 1) % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return [model]


def token_weighted_accumulation(steps=60):
    """Summed losses over padded micro-batches, with the gradients divided by the token count afterwards."""
    model = nn.Sequential(nn.Embedding(VOCABULARY, 16, padding_idx=0), nn.LayerNorm(16), mlp(16, VOCABULARY))
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        count = 0
        for tokens in sentences(12, 12).split(4):
            padded = tokens * (torch.arange(12) < torch.randint(2, 13, (4, 1)))
            logits, labels = model(padded[:, :-1]).transpose(1, 2), padded[:, 1:]
            F.cross_entropy(logits, labels, ignore_index=0, reduction="sum").backward()
            count += labels.count_nonzero()
        for p in model.parameters():
            p.grad /= count
        optimizer.step()
        optimizer.zero_grad()
    return [model]


def short_last_batch(steps=60):
    """Accumulation over a DataLoader, where each epoch ends with an update from one example."""
    model = mlp()
    loader = DataLoader(TensorDataset(*classification(145)), batch_size=16, shuffle=True)
    optimizer = optim.SGD(model.parameters(), lr=0.03, momentum=0.9, nesterov=True)
    for _ in range(max(1, steps // 4)):
        for index, (x, y) in enumerate(loader):
            group_size = min(3, len(loader) - index // 3 * 3)
            (F.cross_entropy(model(x), y) / group_size).backward()
            if index % 3 == 2 or index == len(loader) - 1:
                optimizer.step()
                optimizer.zero_grad()
    return [model]


def master_weights(steps=60):
    """A bfloat16 model whose optimizer holds float32 copies of its weights."""
    model = mlp().bfloat16()
    masters = nn.ParameterList(p.detach().float() for p in model.parameters())
    optimizer = optim.Adam(masters.parameters(), lr=3e-3)
    for x, y in batches(classification(), steps):
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()).float(), y).backward()
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad = p.grad.float()
        optimizer.step()
        with torch.no_grad():
            for master, p in zip(masters, model.parameters(), strict=True):
                p.copy_(master)
    return [model, masters]


def scaler_skips(steps=60):
    """A gradient scaler that starts too high and grows often, so that it keeps skipping steps."""
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=8)
    for x, y in batches(classification(), steps):
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return [model]


def skipped_losses(steps=60):
    """Some batches have no label, so their mean loss is NaN and the loop passes over them."""
    model = mlp()
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    for x, y in batches(classification(), steps, size=8):
        loss = F.cross_entropy(model(x), y.masked_fill(torch.rand(8) < 0.75, -100))
        if not torch.isfinite(loss):
            continue
        update(optimizer, loss)
    return [model]


def saliency(steps=60):
    """Every tenth step, a backward pass draws a saliency map and is never applied."""
    model, maps = mlp(), []
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    for step, (x, y) in enumerate(batches(classification(), steps)):
        update(optimizer, F.cross_entropy(model(x), y))
        if step % 10 == 9:
            probe = x.clone().requires_grad_()
            model.eval()(probe).amax(1).sum().backward()
            maps.append(probe.grad.abs())
            model.train()
    return [model]


def activation_checkpointing(steps=60):
    """Residual blocks with dropout that run again in the backward pass, by both methods."""
    stem, head = nn.Linear(FEATURES, 16), nn.Linear(16, CLASSES)
    blocks = [nn.Sequential(nn.LayerNorm(16), mlp(16, 16, nn.GELU), nn.Dropout(0.1)) for _ in range(2)]
    model = nn.ModuleList([stem, *blocks, head])
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    for x, y in batches(classification(), steps):
        hidden = stem(x)
        for block, reentrant in zip(blocks, (True, False), strict=True):
            hidden = hidden + checkpoint(block, hidden, use_reentrant=reentrant)
        update(optimizer, F.cross_entropy(head(hidden), y))
    return [model]


def zeroed_in_place(steps=60):
    """Gradients zeroed in place, with a block that stochastic depth often drops."""
    model = nn.ModuleDict({"block": mlp(outputs=FEATURES), "head": mlp()})
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for x, y in batches(classification(), steps):
        optimizer.zero_grad(set_to_none=False)
        hidden = x + 2 * model.block(x) if torch.rand(()) < 0.5 else x
        F.cross_entropy(model.head(hidden), y).backward()
        optimizer.step()
    return [model]


def truncated_bptt(steps=60):
    """An LSTM with tied embeddings whose state is carried, detached, from chunk to chunk."""
    embed, cell, head = nn.Embedding(VOCABULARY, 16), nn.LSTM(16, 16), nn.Linear(16, VOCABULARY)
    head.weight = embed.weight
    model = nn.ModuleList([embed, cell, head])
    optimizer = optim.SGD(model.parameters(), lr=2.0)
    text, state = sentences(8, 8 * steps + 1).T, None
    for start in range(0, 8 * steps, 8):
        output, state = cell(embed(text[start : start + 8]), state)
        model.zero_grad()
        F.cross_entropy(head(output).flatten(0, 1), text[start + 1 : start + 9].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        state = tuple(part.detach() for part in state)
    return [model]


def step_in_backward(steps=60):
    """One optimizer for each parameter, stepped from a hook as soon as its gradient is ready."""
    model = mlp()
    optimizers = {p: optim.Adam([p], lr=3e-3) for p in model.parameters()}

    def apply(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(apply)
    for x, y in batches(classification(), steps):
        F.cross_entropy(model(x), y).backward()
    return [model]


def gradient_surgery(steps=60):
    """PCGrad: two tasks' gradients are projected apart, and `.grad` is assigned by hand."""
    model = mlp(outputs=CLASSES + 1)
    parameters = list(model.parameters())
    optimizer = optim.Adam(parameters, lr=3e-3)
    for x, y in batches(classification(), steps):
        output = model(x)
        losses = F.cross_entropy(output[:, 1:], y), F.mse_loss(output[:, 0], x.norm(dim=1))
        a, b = (
            nn.utils.parameters_to_vector(torch.autograd.grad(loss, parameters, retain_graph=True))
            for loss in losses
        )
        conflict = (a @ b).clamp(max=0)
        merged = a - conflict / (b @ b) * b + b - conflict / (a @ a) * a
        for p, part in zip(parameters, merged.split([p.numel() for p in parameters]), strict=True):
            p.grad = part.view_as(p)
        optimizer.step()
    return [model]


def federated_averaging(steps=60):
    """Three clients train short-lived copies, and the server, which has no optimizer, averages them."""
    server, (x, y) = mlp(outputs=1), regression(192)
    for _ in range(max(1, steps // 12)):
        states = []
        for shard in zip(x.chunk(3), y.chunk(3), strict=True):
            client = copy.deepcopy(server)
            optimizer = optim.SGD(client.parameters(), lr=0.1)
            for inputs, targets in batches(shard, 4):
                update(optimizer, F.mse_loss(client(inputs), targets))
            states.append(client.state_dict())
        server.load_state_dict({key: sum(state[key] for state in states) / 3 for key in states[0]})
    return [server]


KINDS = [
    even_accumulation,
    token_weighted_accumulation,
    short_last_batch,
    master_weights,
    scaler_skips,
    skipped_losses,
    saliency,
    activation_checkpointing,
    zeroed_in_place,
    truncated_bptt,
    step_in_backward,
    gradient_surgery,
    federated_averaging,
]
