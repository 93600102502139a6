"""Runs in which the data, the rate or the set of trained parameters changes on the way."""

import copy
import io

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import prune

from .common import CLASSES, batches, classification, fit, mlp, normed_mlp, regression, update


def staged_unfreezing(steps=60):
    """One optimizer holds every layer from the start, and they thaw from the top down."""
    model, data = mlp().requires_grad_(False), classification()
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    for layer in (model[4], model[2], model[0]):
        layer.requires_grad_(True)
        fit(model, optimizer, data, steps // 3)
    return [model]


def added_param_group(steps=60):
    """The head trains alone, then the body joins the optimizer at a lower rate."""
    body, head, data = mlp(outputs=16).requires_grad_(False), nn.Linear(16, CLASSES), classification()
    optimizer = optim.SGD(head.parameters(), lr=0.1, momentum=0.9)
    for step, (x, y) in enumerate(batches(data, steps)):
        if step == steps // 2:
            optimizer.add_param_group({"params": body.requires_grad_(True).parameters(), "lr": 0.01})
        update(optimizer, F.cross_entropy(head(body(x)), y))
    return [body, head]


def curriculum(steps=60):
    """Sums of ever longer sequences, so that the loss jumps at each stage."""
    cell, head = nn.GRU(1, 16, batch_first=True), nn.Linear(16, 1)
    optimizer = optim.Adam([{"params": cell.parameters()}, {"params": head.parameters()}], lr=1e-2)
    for length in (1, 4, 12):
        for _ in range(steps // 3):
            x = torch.rand(16, length, 1)
            update(optimizer, F.mse_loss(head(cell(x)[1][0]), x.sum(1)))
    return [cell, head]


def task_switch(steps=60):
    """Halfway, the targets change and grow twentyfold, and clipping absorbs the shock."""
    model = mlp(outputs=1)
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for scale in (1, 20):
        for x, y in batches(regression(), steps // 2):
            F.mse_loss(model(x), scale * y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            model.zero_grad()
    return [model]


def resumed(steps=60):
    """A new model and optimizer take over from a checkpoint."""
    data, file, model = classification(), io.BytesIO(), mlp()
    optimizer = optim.Adam(model.parameters(), lr=1e-2)
    fit(model, optimizer, data, steps // 2)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    file.seek(0)
    saved, model = torch.load(file), mlp()
    optimizer = optim.Adam(model.parameters())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    fit(model, optimizer, data, steps // 2)
    return [model]


def frozen_batch_norm(steps=60):
    """Fine-tuning with a new head and a new optimizer, with BatchNorm frozen and in eval mode."""
    model = normed_mlp()
    fit(model, optim.SGD(model.parameters(), lr=0.1), classification(), steps // 3)
    model.zero_grad()
    model[1].eval().requires_grad_(False)
    model[-1] = nn.Linear(32, CLASSES)
    optimizer = optim.Adam(filter(lambda p: p.requires_grad, model.parameters()), lr=3e-3)
    fit(model, optimizer, classification(), steps - steps // 3)
    return [model]


def warm_up_from_zero(steps=60):
    """A rate set by hand that starts and ends at zero, with no decay on biases."""
    model = mlp(activation=nn.GELU)
    weights, biases = ([p for p in model.parameters() if p.dim() == rank] for rank in (2, 1))
    optimizer = optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0.0}], lr=0.0)
    for step, (x, y) in enumerate(batches(classification(), steps)):
        progress = step / max(1, steps - 1)
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * min(progress / 0.3, (1 - progress) / 0.7)
        update(optimizer, F.cross_entropy(model(x), y, label_smoothing=0.1))
    return [model]


def pruning_masks(steps=60):
    """Rounds of magnitude pruning through `torch.nn.utils.prune`, made permanent at the end."""
    model, data = mlp(), classification()
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    for _ in range(3):
        fit(model, optimizer, data, steps // 4)
        for layer in model[::2]:
            prune.l1_unstructured(layer, "weight", amount=0.4)
    fit(model, optimizer, data, steps // 4)
    for layer in model[::2]:
        prune.remove(layer, "weight")
    return [model]


def validation(steps=60):
    """Validation every five steps, a rate that falls on plateaus, and a return to the best weights."""
    model, (x, y) = nn.Sequential(nn.Dropout(0.1), *normed_mlp()), classification(320)
    optimizer = optim.Adam(model.parameters(), lr=5e-2)
    schedule = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=1)
    best, best_state = float("inf"), None
    for _ in range(steps // 5):
        fit(model.train(), optimizer, (x[:256], y[:256]), 5)
        with torch.inference_mode():
            loss = F.cross_entropy(model.eval()(x[256:]), y[256:]).item()
        schedule.step(loss)
        if loss < best:
            best, best_state = loss, copy.deepcopy(model.state_dict())
        elif loss > 1.1 * best:
            model.load_state_dict(best_state)
    return [model]


def cross_validation(steps=60):
    """Three folds, each with a fresh model and optimizer."""
    (x, y), models = classification(), []
    for fold in range(3):
        kept, model = torch.arange(len(x)) % 3 != fold, mlp()
        fit(model, optim.NAdam(model.parameters(), lr=2e-2), (x[kept], y[kept]), steps // 3)
        models.append(model)
    return models


class LowRank(nn.Module):
    def __init__(self, base, rank=2):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(base.in_features, rank) / base.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(rank, base.out_features))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def lora(steps=60):
    """Low-rank adapters on a frozen model, half of which get a zero gradient at first."""
    model = nn.Sequential(*(LowRank(it) if isinstance(it, nn.Linear) else it for it in mlp()))
    fit(model, optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2), classification(), steps)
    return [model]


def elastic_consolidation(steps=60):
    """Between two tasks, backward passes with no update measure which weights to protect."""
    model, first = mlp(), classification()
    optimizer = optim.Adam(model.parameters(), lr=1e-2)
    fit(model, optimizer, first, steps // 2)
    anchors = [(p, p.detach().clone(), torch.zeros_like(p)) for p in model.parameters()]
    for x, y in batches(first, 20, size=1):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for p, _, fisher in anchors:
            fisher += p.grad.square() / 20
    for x, y in batches(classification(), steps // 2):
        penalty = sum((fisher * (p - old) ** 2).sum() for p, old, fisher in anchors)
        update(optimizer, F.cross_entropy(model(x), y) + 10 * penalty)
    return [model]


KINDS = [
    staged_unfreezing,
    added_param_group,
    curriculum,
    task_switch,
    resumed,
    frozen_batch_norm,
    warm_up_from_zero,
    pruning_masks,
    validation,
    cross_validation,
    lora,
    elastic_consolidation,
]
