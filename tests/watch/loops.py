"""Small training loops, and faults to plant in them."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.compare.torch_faults import Fn


def network(device="cpu", middle=None):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.ReLU(inplace=True), nn.Linear(16, 3)]
    return nn.Sequential(middle or nn.Identity(), *layers).to(device)


def batches(steps, device="cpu", spoil=None, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for step in range(steps):
        x = torch.randn(16, 8, generator=generator)
        yield (spoil(step, x) if spoil else x).to(device), x[:, :3].argmax(1).to(device)


def train(model, optimizer, data, loss=F.cross_entropy):
    for x, y in data:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()


def weights(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def at_step(when, value):
    return lambda step, x: x.index_fill(1, torch.tensor([2]), value) if step == when else x


def naive_softplus():
    return Fn(lambda x: (1 + x.exp()).log())


def rooted():
    """Its gradient is NaN for a row of zeros."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 4, bias=False), Fn(lambda x: x.square().sum(1).sqrt()))


def zero_at(when):
    return lambda step, x: x * (step != when)


def is_finite(model):
    return all(it.isfinite().all() for it in model.state_dict().values())
