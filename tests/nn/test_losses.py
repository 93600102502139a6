from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradlab as gl
from gradlab import nn
from tests.autograd.oracle import check, every_dtype, normal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LOGITS, OTHER = 3 * normal(5, 4, 3), normal(5, 4, 3, seed=1)
P, Q = (np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (LOGITS / 3, OTHER))
CLASSES = np.arange(15).reshape(5, 3) % 4
WEIGHT = np.array([0.5, 1.0, 2.0, 0.25])


def both(name, *arrays, **options):
    twin = {key: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for key, v in options.items()}
    options = {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in options.items()}
    return partial(getattr(nn, name), **options), partial(getattr(F, name), **twin), arrays


def reduced(losses, reduction):
    return losses if reduction == "none" else getattr(losses, reduction)()


CASES = {
    "mse": both("mse_loss", LOGITS, OTHER),
    "l1": both("l1_loss", LOGITS, OTHER),
    "bce": both("binary_cross_entropy", P, Q, weight=WEIGHT[:3]),
    "bce with eps": (
        partial(nn.binary_cross_entropy, eps=1e-3),
        lambda p, t, reduction: reduced(-t * (p + 1e-3).log() - (1 - t) * (1 - p + 1e-3).log(), reduction),
        (np.round(P, 1), Q),
    ),
    "bce with logits": both("binary_cross_entropy_with_logits", 10 * LOGITS, Q),
    "bce with pos_weight": both("binary_cross_entropy_with_logits", LOGITS, Q, pos_weight=WEIGHT[:3]),
    "classes": both("cross_entropy", LOGITS[..., 0], CLASSES[:, 0]),
    "one sample": both("cross_entropy", LOGITS[0, :, 0], CLASSES[0, 1]),
    "tied logits": both("cross_entropy", np.round(OTHER), CLASSES),
    "masked class": both("cross_entropy", np.array([[1.0, -np.inf, 2.0]]), np.array([0])),
    "every option": both(
        "cross_entropy", LOGITS, CLASSES, weight=WEIGHT, ignore_index=1, label_smoothing=0.1
    ),
    "soft targets": both("cross_entropy", LOGITS, Q, weight=WEIGHT, label_smoothing=0.2),
    "nll": both("nll_loss", LOGITS, np.where(CLASSES == 2, -100, CLASSES), weight=WEIGHT),
    "from probabilities": (
        partial(nn.cross_entropy_from_probabilities, eps=1e-7),
        lambda p, t, reduction: F.nll_loss((p + 1e-7).log(), t, reduction=reduction),
        (P, CLASSES),
    ),
}


@every_dtype
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", CASES)
def test_loss_matches_pytorch(name, reduction, dtype, device):
    ours, theirs, arrays = CASES[name]
    check(partial(ours, reduction=reduction), partial(theirs, reduction=reduction), arrays, device, dtype)


@pytest.mark.parametrize(
    ("name", "arrays", "options"),
    [
        ("MSELoss", (P, Q), {"reduction": "sum"}),
        ("L1Loss", (P, Q), {}),
        ("BCELoss", (P, Q), {}),
        ("BCEWithLogitsLoss", (LOGITS, Q), {"pos_weight": torch.tensor(WEIGHT[:3])}),
        ("CrossEntropyLoss", (LOGITS, CLASSES), {"weight": torch.tensor(WEIGHT), "label_smoothing": 0.1}),
        ("NLLLoss", (LOGITS, CLASSES), {"ignore_index": 0}),
    ],
)
def test_loss_classes(name, arrays, options, device):
    check(getattr(nn, name)(**options).to(device), getattr(torch.nn, name)(**options), arrays, device)


def test_a_confident_row_keeps_its_digits(device):
    x = gl.tensor([[20.0, 0.0]], requires_grad=True, device=device)
    loss = nn.cross_entropy(x, [0])
    loss.backward()
    np.testing.assert_allclose([loss.item(), *x.grad.tolist()[0]], np.exp(-20) * np.array([1, -1, 1]), 1e-5)


def test_a_sigmoid_saturates_and_logits_do_not(device):
    x, logits = (gl.tensor([2.0, 40.0], requires_grad=True, device=device) for _ in range(2))
    nn.binary_cross_entropy(x.sigmoid(), [0, 0], reduction="sum").backward()
    nn.binary_cross_entropy_with_logits(logits, [0, 0], reduction="sum").backward()
    np.testing.assert_allclose([x.grad.tolist(), logits.grad.tolist()], [[0.881, 0], [0.881, 1]], atol=1e-3)


@every_dtype
def test_the_epsilon_survives_half_precision(dtype, device):
    p = gl.tensor([0.0, 1.0], device=device, dtype=dtype)
    assert nn.binary_cross_entropy(p, [1, 0], eps=1e-9).item() == pytest.approx(-np.log(1e-9), rel=0.01)


@pytest.mark.parametrize(
    ("loss", "target", "message"),
    [
        (nn.mse_loss, [1.0, 2.0], r"prediction of shape \(2, 3\) and a target of shape \(2,\)"),
        (nn.mse_loss, None, "needs a target"),
        (nn.cross_entropy, [0, 3], "from 0 to 2, but got 3"),
        (nn.cross_entropy, [0.0, 1.0], "integer class indices"),
        (nn.cross_entropy, [[0], [1]], r"class indices of shape \(2,\)"),
        (nn.binary_cross_entropy, [[0] * 3] * 2, "binary_cross_entropy_with_logits"),
        (nn.cross_entropy_from_probabilities, [0, 1], "needs probabilities"),
        (partial(nn.cross_entropy, reduction="avg"), [0, 1], "reduction must be"),
    ],
)
def test_bad_input_is_explained(loss, target, message, device):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        loss(gl.full((2, 3), 5.0, device=device), target)
