"""Five models that each worked on the CPU and failed on the GPU for a user of Flux.jl."""

from functools import partial

import numpy as np

from gradlab import nn, optim
from gradlab.autograd import Tensor, tensor
from gradlab.examples.data import digits, photographs
from gradlab.examples.example import Example
from gradlab.nn.arguments import one_of, whole

EPS = 1e-7


def conv1d_norm(norm: str = "batch", batch: int = 4, seed: int = 0) -> Example:
    norms = {"batch": nn.BatchNorm, "instance": nn.InstanceNorm}
    model = nn.Chain(nn.Conv1d(2, 2, 3, padding=1), norms[one_of("norm", norm, norms)](2))
    rows = digits(size=10, batch=batch, seed=seed)[0][:, 0, [3, 6]]
    return Example(
        model,
        tensor(rows),
        tensor(rows),
        nn.mse_loss,
        description="A 1-D convolution and a norm that learn to reconstruct two rows of each digit.",
        make_optimizer=partial(optim.SGD, lr=0.05),
    )


def _block(in_channels: int, out_channels: int) -> nn.Chain:
    return nn.Chain(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm(out_channels, activation="relu"),
    )


def _level(channels: int, *inner: nn.Module) -> nn.SkipConcat:
    """Halve the image, run `inner` on twice the channels, come back up, and join the input."""
    return nn.SkipConcat(
        nn.MaxPool(2),
        _block(channels, 2 * channels),
        *inner,
        nn.ConvTranspose2d(2 * channels, channels, 2, stride=2),
    )


def clamp_probabilities(x: Tensor) -> Tensor:
    return x.clamp(0.001, 1)


def unet(size: int = 32, batch: int = 1, seed: int = 0) -> Example:
    if whole("size", size, least=8) % 4:
        raise ValueError(f"The UNet halves its input twice, so size must be a multiple of 4, not {size}.")
    model = nn.Chain(
        _block(1, 8),
        _level(8, _level(16), _block(32, 16)),
        nn.Conv2d(16, 8, 3, padding=1, bias=False),
        nn.Reshape(8, 1, 1, size, size),
        nn.BatchNorm(8, activation="relu"),
        nn.Reshape(8, size, size),
        nn.Conv2d(8, 1, 1),
        nn.Sigmoid(),
        nn.Lambda(clamp_probabilities),
    )
    images = photographs(size, channels=1, batch=batch, seed=seed)[0]
    return Example(
        model,
        tensor(images),
        tensor(images > np.median(images), dtype="float32"),
        partial(nn.binary_cross_entropy, eps=EPS),
        description="A UNet, with a BatchNorm on six axes, that marks the brighter half of a photograph.",
        make_optimizer=partial(optim.SGD, lr=0.02, momentum=0.9),
    )


def mlp_batchnorm(training: bool = True, batch: int = 10, seed: int = 0) -> Example:
    model = nn.Chain(
        nn.Linear(784, 64),
        nn.BatchNorm(64, activation="relu"),
        nn.Linear(64, 10),
        nn.BatchNorm(10),
        nn.Softmax(),
    )
    images, labels = digits(size=28, batch=batch, seed=seed)
    return Example(
        model.train(training),
        tensor(images.reshape(batch, 784)),
        tensor(labels),
        partial(nn.cross_entropy_from_probabilities, eps=EPS),
        description="A classifier of digits with two BatchNorms, the first fused with a ReLU.",
        make_optimizer=partial(optim.SGD, lr=0.1),
    )


def mish_mlp(batch: int = 50, seed: int = 0) -> Example:
    model = nn.Chain(nn.Linear(2, 2), nn.Mish(), nn.Linear(2, 2), nn.Mish())
    images = digits(batch=batch, seed=seed)[0][:, 0]
    ink = 4 * images.reshape(batch, 2, 4, 2, 4).mean((2, 4))  # in each quarter
    return Example(
        model,
        tensor(ink[:, 0]),
        tensor(ink[:, 1]),
        nn.mse_loss,
        description="Two Mish layers that guess the ink in a digit's lower quarters from its upper ones.",
        make_optimizer=partial(optim.RAdam, lr=0.05),
    )


def groupnorm_cnn(head: str = "softmax", batch: int | None = None, seed: int = 0) -> Example:
    binary = one_of("head", head, ("softmax", "sigmoid")) == "sigmoid"
    model = nn.Chain(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.GroupNorm(4, 32, activation="relu"),
        nn.MaxPool(2),
        nn.Flatten(),
        nn.Linear(8192, 128),
        nn.ReLU(),
        nn.Linear(128, 1 if binary else 4),
        nn.Sigmoid() if binary else nn.Softmax(),
    )
    if binary:
        images, labels = photographs(32, 3, 8 if batch is None else batch, seed)
    else:
        images, labels = digits(32, 3, 5 if batch is None else batch, seed, classes=4)
    return Example(
        model,
        tensor(images),
        tensor(labels[:, None], dtype="float32") if binary else tensor(labels),
        partial(nn.binary_cross_entropy if binary else nn.cross_entropy_from_probabilities, eps=EPS),
        description="A convolution with GroupNorm that tells "
        + ("two photographs apart." if binary else "the digits 0 to 3 apart."),
        make_optimizer=partial(optim.SGD, lr=0.002),
    )
