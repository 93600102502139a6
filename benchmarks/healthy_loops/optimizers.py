"""Optimizers that call a closure, wrap one another, add noise or are written by hand."""

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import swa_utils

from .common import FEATURES, batches, classification, fit, mlp, normed_mlp, regression, update


def full_batch_lbfgs(steps=60):
    """L-BFGS with a line search, which calls its closure many times for each step."""
    model, (x, y) = mlp(outputs=1, activation=nn.Tanh, width=16), regression(128)
    optimizer = optim.LBFGS(model.parameters(), max_iter=4, history_size=10, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return [model]


def full_batch_descent(steps=60):
    """Gradient descent on least squares: the same batch each step, down to rounding error."""
    model, (x, y) = nn.Linear(FEATURES, 1), regression()
    optimizer = optim.SGD(model.parameters(), lr=0.3)
    for _ in range(steps):
        update(optimizer, F.mse_loss(model(x), y))
    return [model]


def sharpness_aware(steps=60):
    """SAM: climb along the gradient, take a second gradient there, climb back and step."""
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in batches(classification(), steps):
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
            climbs = {p: 0.05 * p.grad / (norm + 1e-12) for p in model.parameters()}
            for p, climb in climbs.items():
                p.add_(climb)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for p, climb in climbs.items():
                p.sub_(climb)
        optimizer.step()
        optimizer.zero_grad()
    return [model]


class Langevin(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.add_(p.grad, alpha=-group["lr"]).add_(torch.randn_like(p), alpha=(2 * group["lr"]) ** 0.5)


def sgld(steps=60):
    """Langevin sampling from a posterior, in which the noise outweighs the gradient."""
    model, data = mlp(activation=nn.Tanh), classification()
    optimizer = Langevin(model.parameters(), lr=3e-4)
    for x, y in batches(data, steps):
        prior = sum(p.square().sum() for p in model.parameters()) / 2
        update(optimizer, len(data[0]) * F.cross_entropy(model(x), y) + prior)
    return [model]


class Lookahead(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.count = inner, 0
        self.slow = {p: p.detach().clone() for group in self.param_groups for p in group["params"]}

    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 5 == 0:
            for p, slow in self.slow.items():
                p.data.copy_(slow.lerp_(p.data, 0.5))


def lookahead(steps=60):
    """An optimizer that wraps another and pulls the weights back every five steps."""
    model = mlp()
    fit(model, Lookahead(optim.RAdam(model.parameters(), lr=2e-2)), classification(), steps)
    return [model]


def weight_averaging(steps=60):
    """SWA over the second half, then a pass with no gradient to renew the BatchNorm statistics."""
    model, data = normed_mlp(), classification()
    average = swa_utils.AveragedModel(model)
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = swa_utils.SWALR(optimizer, swa_lr=0.03, anneal_epochs=3)
    for epoch in range(steps // 5):
        fit(model, optimizer, data, 5)
        if epoch >= steps // 10:
            average.update_parameters(model)
            schedule.step()
    swa_utils.update_bn(batches(data, 8), average)
    return [model, average]


def sparse_embeddings(steps=60):
    """Sparse tables under SparseAdam, beside a dense head under Adagrad."""
    users, items, head = nn.Embedding(200, 8, sparse=True), nn.EmbeddingBag(500, 8, sparse=True), mlp(16, 1)
    sparse = optim.SparseAdam([users.weight, items.weight], lr=1e-2)
    dense = optim.Adagrad(head.parameters(), lr=2e-2)
    for _ in range(steps):
        user, basket = (200 * torch.rand(32) ** 3).long(), torch.randint(500, (32, 3))
        sparse.zero_grad()
        dense.zero_grad()
        score = head(torch.cat([users(user), items(basket)], 1)).squeeze(1)
        F.binary_cross_entropy_with_logits(score, (user % 3 == 0).float()).backward()
        sparse.step()
        dense.step()
    return [users, items, head]


def private_sgd(steps=60):
    """DP-SGD: each example's gradient is clipped, and their sum gets noise."""
    model = mlp(width=16)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(classification(), steps, size=8):
        totals = {p: 0.5 * torch.randn_like(p) for p in model.parameters()}
        for example, label in zip(x, y, strict=True):
            model.zero_grad()
            F.cross_entropy(model(example), label).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for p, total in totals.items():
                total += p.grad
        for p, total in totals.items():
            p.grad = total / len(x)
        optimizer.step()
    return [model]


def no_optimizer(steps=60):
    """SGD written out by hand."""
    model = mlp()
    for x, y in batches(classification(), steps):
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.2 * p.grad
                p.grad.zero_()
    return [model]


def optimized_input(steps=60):
    """Feature inversion: the model is frozen, and the optimizer moves its clamped input."""
    model = mlp(outputs=16).eval().requires_grad_(False)
    wanted, canvas = model(torch.rand(4, FEATURES)), nn.ParameterList([torch.rand(4, FEATURES)])
    optimizer = optim.Adam(canvas.parameters(), lr=0.05)
    for _ in range(steps):
        update(optimizer, 1e6 * F.mse_loss(model(canvas[0]), wanted))
        with torch.no_grad():
            canvas[0].clamp_(0, 1)
    return [canvas]


KINDS = [
    full_batch_lbfgs,
    full_batch_descent,
    sharpness_aware,
    sgld,
    lookahead,
    weight_averaging,
    sparse_embeddings,
    private_sgd,
    no_optimizer,
    optimized_input,
]
