"""Faults from public bug reports, reduced to a small input. `sound=True` gives the fixed version of each."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradlab import nn
from gradlab.autograd import Tensor
from gradlab.autograd.random import generator
from gradlab.backend import Config
from gradlab.examples import faulty_layers as layers
from gradlab.examples.example import Example

BUILDERS: dict[str, Callable[..., Example]] = {}


def _fault(build: Callable[..., Example]) -> Callable[..., Example]:
    BUILDERS[build.__name__] = build
    return build


def _example(
    description: str, chain: list[Any], values: Any, on: str | Config = "cpu/float32", **rest: Any
) -> Example:
    inputs = np.atleast_2d(np.asarray(values, np.float32))
    return Example(nn.Chain(*chain), inputs, description=description, on=Config.parse(on), **rest)


def _linear(weight: np.ndarray) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight = nn.Parameter(weight.astype(np.float32))
    return layer


def _small_mean_square(output: Tensor, target: None) -> Tensor:
    return (output * output).mean() * 1e-4


@_fault
def one_pass_variance(sound: bool = False) -> Example:
    description = "A norm that takes its variance as E[x²] − E[x]², far from zero (pytorch#51102)."
    return _example(description, [layers.HandLayerNorm(one_pass=not sound)], [2000.1, 1999.3, 2001.2, 1999.8])


@_fault
def rmsnorm_overflow(sound: bool = False) -> Example:
    description = "An RMSNorm that squares in float16, and quietly returns zeros (pytorch#133085)."
    return _example(
        description, [layers.HandRMSNorm(widen=sound)], [300, 1, -2, 3, 0.5, -1, 2, 1], "cpu/float16"
    )


@_fault
def naive_mish(sound: bool = False) -> Example:
    description = "Mish as x·tanh(log(1 + eˣ)): the output is fine, and the gradient is NaN (burn#5373)."
    return _example(description, [nn.Mish() if sound else layers.naive_mish], [20, 50, 100])


@_fault
def length_at_zero(sound: bool = False) -> Example:
    description = "The gradient of √(Σx²) at zero is NaN in every precision (jax#4177)."
    return _example(description, [layers.Length(1e-6 if sound else 0.0)], [0, 0, 0])


@_fault
def where_gradient(sound: bool = False) -> Example:
    description = "The branch that `where` did not take still sends back a NaN (pytorch#108618)."
    return _example(description, [layers.guarded_log_or_line if sound else layers.log_or_line], [0, 2, 3])


@_fault
def sigmoid_then_bce(sound: bool = False) -> Example:
    description = "A sigmoid rounds to 1 before the cross-entropy, which ruins the gradient (pytorch#39435)."
    loss = nn.binary_cross_entropy_with_logits if sound else nn.binary_cross_entropy
    chain = [nn.Identity() if sound else nn.Sigmoid()]
    return _example(description, chain, [2, 18, 25], loss=loss, target=np.zeros((1, 3), np.float32))


@_fault
def masked_softmax(sound: bool = False) -> Example:
    description = "A softmax over a row that is entirely masked with −inf (pytorch#41508)."
    return _example(description, [layers.MaskedSoftmax(guarded=sound)], generator().standard_normal((3, 4)))


@_fault
def vanishing_gradients(sound: bool = False) -> Example:
    description = "A small loss in float16 leaves two of three weight gradients all zero (diffusers#13539)."
    chain = [_linear(generator().normal(0, std, (16, 16))) for std in (0.25, 0.25, 0.01)]
    on = Config("cpu", "float16", loss_scale=2**15 if sound else 1)
    return _example(description, chain, generator().standard_normal((8, 16)), on, loss=_small_mean_square)


@_fault
def softmax_sum(sound: bool = False) -> Example:
    description = "A softmax that adds 512 terms one by one in bfloat16 sums to 2 (executorch#20090)."
    return _example(
        description, [nn.Softmax(-1) if sound else layers.softmax_by_loop], np.zeros(512), "cpu/bfloat16"
    )


@_fault
def linear_overflow(sound: bool = False) -> Example:
    description = "A Linear overflows float16, and the norm after it shows the NaN (transformers#5651)."
    chain = [_linear(generator().normal(0, 1, (4, 64)) if sound else np.full((4, 64), 8.0)), nn.LayerNorm(4)]
    return _example(description, chain, np.full(64, 130), "cpu/float16")


@_fault
def batch_of_one(sound: bool = False) -> Example:
    description = (
        "n/(n − 1) on a batch of one: the output is fine, the running variance is NaN (Flux.jl#1992)."
    )
    return _example(description, [layers.HandBatchNorm(4, guarded=sound)], [0.5, -1, 2, 3])


@_fault
def unbiased_layernorm(sound: bool = False) -> Example:
    description = "A LayerNorm with the n − 1 variance, against the real one (BERT-pytorch#30)."
    reference = nn.Chain(nn.LayerNorm(4, elementwise_affine=False))
    return _example(
        description, [layers.HandLayerNorm(unbiased=not sound)], [1, 0, 0, 0], reference_model=reference
    )


@_fault
def tanh_gelu(sound: bool = False) -> Example:
    description = "GELU by tanh, ported from a model that used erf (dfdx#804)."
    chain = [nn.GELU("none" if sound else "tanh")]
    return _example(description, chain, np.linspace(-4, 4, 64), reference_model=nn.Chain(nn.GELU()))


@_fault
def atan2_backward(sound: bool = False) -> Example:
    description = "atan2 with a wrong backward rule, equally wrong in both runs (mlx#2451)."
    return _example(description, [layers.Apply(layers.Angle, sound)], [1, 2])


@_fault
def maxpool_ties(sound: bool = False) -> Example:
    description = "A max-pool that sends the whole gradient to every tie (Theano#5248)."
    return _example(description, [layers.Apply(layers.RowMax, sound)], [1, 2, 2, 2])


@_fault
def strided_backward(sound: bool = False) -> Example:
    description = "A backward rule that assumes contiguous memory, given channels-last (pytorch#188344)."
    chain = [lambda x: x.transpose(0, 3, 1, 2), layers.Apply(layers.Square, sound)]
    return _example(description, chain, generator().standard_normal((2, 4, 5, 3)))


@_fault
def overwritten_gradient(sound: bool = False) -> Example:
    description = "A backward rule writes into its incoming gradient, inside a residual (Liger-Kernel#370)."
    return _example(
        description, [nn.Residual(layers.Apply(layers.Triple, sound))], generator().standard_normal((2, 8))
    )


@_fault
def dropout_in_eval(sound: bool = False) -> Example:
    description = "Dropout that stays on in eval mode (pytorch#26338)."
    example = _example(
        description,
        [nn.Dropout() if sound else layers.StubbornDropout()],
        generator().standard_normal((2, 16)),
    )
    example.model.eval()
    return example


@_fault
def tf32_identity(sound: bool = False) -> Example:
    description = (
        "Under TF32, 1024.75 times an identity matrix loses its low bits (pytorch#53635). Needs a GPU."
    )
    on = Config("cuda", "float32", tf32=not sound)
    return _example(description, [_linear(np.eye(128))], np.full((128, 128), 1024.75), on)


@_fault
def only_rounding(sound: bool = False) -> Example:
    description = (
        "A correct LayerNorm in bfloat16. It differs from float32, which is not a fault (pytorch#109188)."
    )
    return _example(description, [nn.LayerNorm(768)], generator().standard_normal((8, 768)), "cpu/bfloat16")
