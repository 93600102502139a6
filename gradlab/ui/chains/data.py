"""Inputs, losses and targets for a chain. Each comes with the Python that makes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradlab import examples, nn
from gradlab.autograd import tensor
from gradlab.examples import Example
from gradlab.nn.arguments import one_of, sizes, whole, within
from gradlab.ui.chains import palette

SOURCES = {
    "given": "The data it was opened with",
    "digits": "Digits",
    "photographs": "Photographs",
    "random": "Random",
    "tokens": "Random integers",
}
LOSSES = {
    "given": "The loss it was opened with",
    "none": "None: start backward from random gradients",
    "cross_entropy": "Cross-entropy, from logits",
    "cross_entropy_from_probabilities": "Cross-entropy, from probabilities",
    "nll_loss": "Cross-entropy, from log-probabilities",
    "binary_cross_entropy_with_logits": "Binary cross-entropy, from logits",
    "binary_cross_entropy": "Binary cross-entropy, from probabilities",
    "mse_loss": "Mean squared error",
    "l1_loss": "Mean absolute error",
}
_BY_CLASS = ("cross_entropy", "cross_entropy_from_probabilities", "nll_loss")
_TOKENS = 100


@dataclass(frozen=True)
class Data:
    source: str = "digits"
    batch: int = 8
    shape: str = "1, 8, 8"  # of one sample, as typed
    mean: float = 0.0
    scale: float = 1.0


class Made(NamedTuple):
    value: Any
    code: str


def as_numpy(value: Any) -> np.ndarray | None:
    """None unless it is one array with a batch axis."""
    if not getattr(value, "shape", None):
        return None
    return tensor(value.detach() if hasattr(value, "detach") else value, device="cpu").numpy()


def make_inputs(data: Data, given: Example, seed: int, classes: int = 10) -> tuple[Made, np.ndarray | None]:
    """`x`, and its labels if it has any. The code sets both."""
    batch = whole("The batch size", data.batch)
    if one_of("The data", data.source, SOURCES) == "given":
        return _given(given, batch)
    shape = sizes("The sample's shape", palette.parse("the sample's shape", data.shape))
    shape = (batch, *shape) if isinstance(shape, tuple) else (batch, shape)
    if math.prod(shape) > palette.MOST_VALUES:
        raise ValueError(f"A batch of shape {shape} is above the limit of {palette.MOST_VALUES:,} values.")
    random, code = np.random.default_rng(seed), f"x = np.random.default_rng({seed})"
    if data.source == "tokens":
        return Made(random.integers(_TOKENS, size=shape), f"{code}.integers({_TOKENS}, size={shape})"), None
    if data.source == "random":
        mean, scale = within("The mean", data.mean, -1e38, 1e38), within("The scale", data.scale, 0, 1e38)
        x = random.normal(mean, scale, shape).astype("float32")
        return Made(x, f'{code}.normal({mean}, {scale}, {shape}).astype("float32")'), None

    channels = shape[1] if len(shape) == 4 else 1
    size = math.isqrt(math.prod(shape[1:]) // channels)
    if shape[1:] not in ((channels, size, size), (size, size), (size * size,), (1, size * size)):
        raise ValueError(
            f"The {data.source} are square, so a sample's shape must be like 3, 32, 32 or 28, 28 or 784, "
            f"not {data.shape}. Random data takes any shape."
        )
    options = {"size": size, "channels": channels, "batch": batch, "seed": seed}
    options |= {"classes": classes} if data.source == "digits" and classes < 10 else {}
    x, labels = getattr(examples, data.source)(**options)
    code = f"x, labels = gl.examples.{data.source}({', '.join(f'{k}={v}' for k, v in options.items())})"
    return Made(x.reshape(shape), code + (f"\nx = x.reshape{shape}" if x.shape != shape else "")), labels


def _given(given: Example, batch: int) -> tuple[Made, np.ndarray | None]:
    x, labels = as_numpy(given.inputs), as_numpy(given.target)
    if x is None:
        raise ValueError("This Lab has no input array. Choose other data, or pass inputs to gl.Lab.")
    if batch > len(x):
        raise ValueError(f"The given data has {len(x)} samples, fewer than {batch}. Lower the batch size.")
    cut = f"[:{batch}]" if batch < len(x) else ""
    if labels is None or labels.shape != x.shape[:1] or labels.dtype.kind not in "iu":
        return Made(x[:batch], f"x = given.inputs{cut}"), None
    code = f"x, labels = given.inputs{cut}, np.array({labels[:batch].tolist()})"
    return Made(x[:batch], code), labels[:batch]


def make_loss(name: str, given: Example) -> Made:
    if one_of("The loss", name, LOSSES) == "given":
        return Made(given.loss, "given.loss")
    if name == "none":
        return Made(None, "None")
    function: Callable[..., Any] = getattr(nn, name)
    if name in ("cross_entropy_from_probabilities", "binary_cross_entropy"):
        return Made(partial(function, eps=1e-7), f"functools.partial(nn.{name}, eps=1e-7)")
    return Made(function, f"nn.{name}")


def loss_name(loss: Any) -> str:
    """The entry of LOSSES that stands in for the given loss when its target no longer applies."""
    function = getattr(type(loss), "function", None) or getattr(loss, "func", loss)
    return next((name for name in LOSSES if function and getattr(nn, name, None) is function), "none")


def given_target(given: Example, batch: int) -> Made:
    target, x = as_numpy(given.target), as_numpy(given.inputs)
    if target is not None and x is not None and batch < len(x) == len(target):
        return Made(target[:batch], f"given.target[:{batch}]")
    return Made(given.target, "given.target")


def make_target(
    loss: str, x: np.ndarray, labels: np.ndarray | None, shape: tuple[int, ...], seed: int
) -> Made:
    """For an output of this shape: the labels where they fit, or else the input, or else random values."""
    random, code = np.random.default_rng([seed, 1]), f"np.random.default_rng([{seed}, 1])"
    labelled = labels is not None and len(shape) == 2 and shape[0] == len(labels)
    if loss in _BY_CLASS:
        if len(shape) < 2:
            raise ValueError(f"Cross-entropy needs an output of shape (N, classes, ...), not {shape}.")
        if shape[1] == 1:
            raise ValueError(
                f"Cross-entropy takes axis 1 of the output {shape} for the classes, and needs at least two. "
                "Add a Flatten, or more output features."
            )
        if labels is not None and labelled:
            return Made(labels % shape[1], "labels" if labels.max() < shape[1] else f"labels % {shape[1]}")
        size = (shape[0], *shape[2:])
        return Made(random.integers(shape[1], size=size), f"{code}.integers({shape[1]}, size={size})")
    if labels is not None and labelled:
        classes, first = max(shape[1], 2), int(shape[1] == 1)
        return Made(
            (labels[:, None] % classes == np.arange(first, classes)).astype("float32"),
            f'(labels[:, None] % {classes} == np.arange({first}, {classes})).astype("float32")',
        )
    if loss in ("mse_loss", "l1_loss") and shape == x.shape:
        return Made(x, "x")
    return Made(
        random.integers(2, size=shape).astype("float32"),
        f'{code}.integers(2, size={shape}).astype("float32")',
    )
