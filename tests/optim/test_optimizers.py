import numpy as np
import pytest
import torch

import gradlab as gl
from gradlab import nn, optim
from tests.autograd.oracle import assert_near, normal

CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("RAdam", {"eps": 0.01}),
    ("RAdam", {"betas": (0.9, 0.9), "weight_decay": 0.1, "decoupled_weight_decay": True}),
]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_steps_match_pytorch(name, options, dtype, device):
    starts = [normal(3, 5), normal(), normal(2)]
    ours = [gl.tensor(start, True, device, dtype) for start in starts]
    theirs = [torch.tensor(start, requires_grad=True) for start in starts]
    for library, (a, b, unused) in [(optim, ours), (torch.optim, theirs)]:
        groups = [{"params": [a, unused]}, {"params": [b], "lr": 0.002}]
        optimizer = getattr(library, name)(groups, lr=0.02, **options)
        for _ in range(15):
            optimizer.zero_grad()
            ((a * b).sin() + a * a).sum().backward()
            optimizer.step()
    for got, expected in zip(ours, theirs, strict=True):
        assert_near(got, expected, dtype, scale=2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_adam_moves_half_precision_weights_by_tiny_gradients(dtype, device):
    weight = gl.ones(2, requires_grad=True, device=device, dtype=dtype)
    weight.grad = gl.tensor([1e-5, 0], device=device, dtype=dtype)
    optim.Adam([weight], lr=0.125).step()
    assert weight.tolist() == pytest.approx([0.875, 1], abs=1e-3)


def test_state_follows_the_model(device):
    layer = nn.Linear(1, 1)
    optimizer, start = optim.SGD(layer.parameters(), lr=1, momentum=0.5), layer.bias.item()
    layer(gl.ones(1, 1)).backward()
    optimizer.step()
    layer.to(device, "float64")
    optimizer.step()
    assert (layer.bias.item(), layer.bias.grad.item()) == (pytest.approx(start - 2.5), 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w: optim.SGD([]), "no parameters"),
        (lambda w: optim.SGD(nn.Linear(1, 1)), r"model.parameters\(\)"),
        (lambda w: optim.SGD([w * 2]), "result of an op"),
        (lambda w: optim.SGD([w], lr=np.nan), "lr must be"),
        (lambda w: optim.SGD([w], nesterov=True), "needs a momentum"),
        (lambda w: optim.SGD([{"params": w}, {"params": w}]), "two groups"),
        (lambda w: optim.Adam([w], betas=(0.9, 1)), "betas"),
    ],
)
def test_a_wrong_argument_is_explained(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(gl.ones(1, requires_grad=True))
