"""Losses that need several models, several passes or second derivatives."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.func import functional_call

from .common import CLASSES, FEATURES, VOCABULARY, batches, classification, fit, mlp, sentences, update


def adversarial_training(steps=60):
    """Three steps of projected gradient ascent on the input before each update."""
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in batches(classification(), steps):
        delta = torch.empty_like(x).uniform_(-0.1, 0.1).requires_grad_()
        for _ in range(3):
            F.cross_entropy(model(x + delta), y).backward()
            delta.data = (delta + 0.04 * delta.grad.sign()).clamp(-0.1, 0.1)
            delta.grad.zero_()
        update(optimizer, F.cross_entropy(model(x + delta.detach()), y))
    return [model]


def distillation(steps=60):
    """A teacher is trained, then guides a smaller student from under `no_grad`."""
    teacher, student, data = mlp(width=64), mlp(width=16), classification()
    fit(teacher, optim.Adam(teacher.parameters(), lr=1e-2), data, steps // 3)
    teacher.eval()
    optimizer = optim.Adam(student.parameters(), lr=1e-2)
    for x, y in batches(data, steps - steps // 3):
        with torch.no_grad():
            soft = (teacher(x) / 4).softmax(1)
        logits = student(x)
        kl = F.kl_div((logits / 4).log_softmax(1), soft, reduction="batchmean")
        update(optimizer, 0.9 * 16 * kl + 0.1 * F.cross_entropy(logits, y))
    return [teacher, student]


def contrastive(steps=60):
    """SimCLR with a learned temperature and a diagonal masked with minus infinity."""
    encoder = mlp(outputs=16)
    log_scale = nn.ParameterList([torch.tensor(2.0)])
    optimizer = optim.AdamW([*encoder.parameters(), *log_scale], lr=3e-3)
    for x, _ in batches(classification(), steps):
        z = F.normalize(torch.cat([encoder(x + 0.2 * torch.randn_like(x)) for _ in range(2)]))
        logits = (log_scale[0].exp() * z @ z.T).masked_fill(torch.eye(64, dtype=torch.bool), -torch.inf)
        update(optimizer, F.cross_entropy(logits, torch.arange(64).roll(32)))
    return [encoder, log_scale]


def maml(steps=60):
    """Second-order MAML on sine waves, with two tasks for each update."""
    model = mlp(1, 1)
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(2):
            x = torch.rand(20, 1) * 10 - 5
            y = random.uniform(0.1, 5) * torch.sin(x + random.uniform(0, torch.pi))
            slow = dict(model.named_parameters())
            grads = torch.autograd.grad(F.mse_loss(model(x[:10]), y[:10]), slow.values(), create_graph=True)
            fast = {name: p - 0.01 * grad for (name, p), grad in zip(slow.items(), grads, strict=True)}
            (F.mse_loss(functional_call(model, fast, x[10:]), y[10:]) / 2).backward()
        optimizer.step()
    return [model]


def multi_task_heads(steps=60):
    """Each batch trains one of three heads, and one task is rare and has a larger loss."""
    trunk, heads = mlp(outputs=16), nn.ModuleList(nn.Linear(16, CLASSES) for _ in range(3))
    optimizer = optim.Adam([*trunk.parameters(), *heads.parameters()], lr=3e-3)
    tasks = [batches(classification(), steps) for _ in heads]
    for task in random.choices(range(3), weights=(12, 7, 1), k=steps):
        x, y = next(tasks[task])
        update(optimizer, (1, 1, 10)[task] * F.cross_entropy(heads[task](trunk(x)), y))
    return [trunk, heads]


def mixture_of_experts(steps=60):
    """Top-1 routing with a balancing loss, where an expert with no token gets no gradient."""
    router, experts = nn.Linear(FEATURES, 8), nn.ModuleList(mlp(width=8) for _ in range(8))
    optimizer = optim.AdamW([*router.parameters(), *experts.parameters()], lr=5e-3)
    for x, y in batches(classification(), steps, size=12):
        shares = router(x).softmax(1)
        gate, choice = shares.max(1)
        logits = torch.zeros(len(x), CLASSES)
        for index in choice.unique().tolist():
            rows = choice == index
            logits[rows] = gate[rows, None] * experts[index](x[rows])
        balance = 8 * (F.one_hot(choice, 8).float().mean(0) * shares.mean(0)).sum()
        update(optimizer, F.cross_entropy(logits, y) + 0.01 * balance)
    return [router, experts]


def physics_informed(steps=60):
    """A float64 network that solves u'' = -u, with second derivatives in its loss."""
    model = mlp(1, 1, nn.Tanh).double()
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    t = torch.linspace(0, torch.pi / 2, 32, dtype=torch.float64)[:, None].requires_grad_()
    for _ in range(steps):
        u = model(t)
        (speed,) = torch.autograd.grad(u, t, torch.ones_like(u), create_graph=True)
        (bend,) = torch.autograd.grad(speed, t, torch.ones_like(u), create_graph=True)
        update(optimizer, (bend + u).square().mean() + 10 * (u[0, 0] ** 2 + (u[-1, 0] - 1) ** 2))
    return [model]


def gradient_reversal(steps=60):
    """Domain adaptation, where a hook flips the gradient from the domain head by a growing factor."""
    model = nn.ModuleDict({"trunk": mlp(outputs=16), "label": mlp(16), "domain": mlp(16, 2)})
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step, (x, y) in enumerate(batches(classification(), steps)):
        features = model.trunk(torch.cat([x, torch.randn_like(x) + 0.5]))
        flipped = features.clone()
        flipped.register_hook(lambda grad, factor=step / steps: -factor * grad)
        domain_loss = F.cross_entropy(model.domain(flipped), torch.arange(64) // 32)
        update(optimizer, F.cross_entropy(model.label(features[:32]), y) + domain_loss)
    return [model]


def triplet_margin(steps=60):
    """A margin loss on easy clusters, which is soon exactly zero for most batches."""
    model, centres = mlp(), 2 * torch.randn(CLASSES, FEATURES)
    optimizer = optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(steps):
        same = torch.randint(CLASSES, (16,))
        other = (same + torch.randint(1, CLASSES, (16,))) % CLASSES
        points = (centres[label] + 0.7 * torch.randn(16, FEATURES) for label in (same, same, other))
        update(optimizer, F.triplet_margin_loss(*map(model, points)))
    return [model]


def mixup_one_cycle(steps=60):
    """Mixup under a one-cycle schedule, whose rate spans five orders of magnitude."""
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=0.3, momentum=0.9, weight_decay=5e-4)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.3, total_steps=steps)
    for x, y in batches(classification(), steps):
        share, order = np.random.beta(0.4, 0.4), torch.randperm(len(x))
        logits = model(share * x + (1 - share) * x[order])
        update(
            optimizer, share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])
        )
        schedule.step()
    return [model]


def causal_language_model(steps=60):
    """A causal transformer on batches of varying length, so that late positions are seldom trained."""
    tokens, places, head = nn.Embedding(VOCABULARY, 16), nn.Embedding(24, 16), nn.Linear(16, VOCABULARY)
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True)
    model = nn.ModuleList([tokens, places, block, head])
    optimizer = optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95), fused=True)
    for _ in range(steps):
        length = random.randint(2, 24)
        text, mask = sentences(8, length + 1), nn.Transformer.generate_square_subsequent_mask(length)
        hidden = block(tokens(text[:, :-1]) + places.weight[:length], mask, is_causal=True)
        F.cross_entropy(head(hidden).flatten(0, 1), text[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    return [model]


KINDS = [
    adversarial_training,
    distillation,
    contrastive,
    maml,
    multi_task_heads,
    mixture_of_experts,
    physics_informed,
    gradient_reversal,
    triplet_margin,
    mixup_one_cycle,
    causal_language_model,
]
