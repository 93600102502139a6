"""The tiny models and data that the loops share."""

import torch
from torch import nn

FEATURES, CLASSES, VOCABULARY = 8, 4, 20


def mlp(inputs=FEATURES, outputs=CLASSES, activation=nn.ReLU, width=32):
    return nn.Sequential(
        nn.Linear(inputs, width),
        activation(),
        nn.Linear(width, width),
        activation(),
        nn.Linear(width, outputs),
    )


def normed_mlp():
    return nn.Sequential(
        nn.Linear(FEATURES, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, CLASSES)
    )


def classification(size=256):
    """Points labelled by a random linear rule, with some noise."""
    x = torch.randn(size, FEATURES)
    return x, (x @ torch.randn(FEATURES, CLASSES) + 0.3 * torch.randn(size, CLASSES)).argmax(1)


def regression(size=256):
    x = torch.randn(size, FEATURES)
    return x, torch.tanh(x @ torch.randn(FEATURES, 1) / 2) + 0.05 * torch.randn(size, 1)


def sentences(count, length):
    """Tokens that count up by one or two. Token 0 is left free for padding."""
    start = torch.randint(VOCABULARY, (count, 1))
    return (start + torch.randint(1, 3, (count, length)).cumsum(1)) % (VOCABULARY - 1) + 1


def batches(data, steps, size=32):
    for _ in range(steps):
        rows = torch.randint(len(data[0]), (size,))
        yield [tensor[rows] for tensor in data]


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model, optimizer, data, steps):
    for x, y in batches(data, steps):
        update(optimizer, nn.functional.cross_entropy(model(x), y))
