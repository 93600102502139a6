"""Cheap figures for each layer of one training step. Only a few numbers leave the device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import is_float, limits
from gradlab.diagnose.arrays import describe_values
from gradlab.engines.framework import Framework, Module
from gradlab.engines.modules import walk
from gradlab.engines.taps import Tap
from gradlab.engines.tree import leaves
from gradlab.kernels.statistics import EXPONENT_BIAS


@dataclass(frozen=True)
class Size:
    rms: float
    headroom: float  # how many times larger the largest value could be. 0 once it is not finite
    underflow: float  # the share of the nonzero values that are subnormal, and so have lost bits

    @classmethod
    def of(cls, array: Array) -> "Size":
        values, bounds = describe_values(array), limits(array.dtype)
        nonzero = values.exponents[1:-1]
        subnormal = nonzero[: max(int(math.log2(bounds.smallest_normal)) + EXPONENT_BIAS - 1, 0)].sum()
        masked = values.infs and not values.nans and not bool((array == math.inf).any())
        room = bounds.largest / values.largest if values.largest else math.inf
        headroom = 0.0 if values.nans or (values.infs and not masked) else room
        return cls(
            math.sqrt(values.squares / max(array.size, 1)), headroom, float(subnormal / max(nonzero.sum(), 1))
        )


@dataclass
class Sample:
    step: int
    activations: dict[str, Size] = field(default_factory=dict)  # each layer's output
    gradients: dict[str, Size] = field(default_factory=dict)  # and that output's gradient


def sample_layers(framework: Framework, model: Module, sample: Sample) -> list[Tap]:
    """Fill `sample` during the next forward and backward. The taps can go once forward is done."""

    def around(name: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = call(*args, **kwargs)
        for tensor in list(leaves(result, framework.tensor_type, objects=False).values())[:1]:
            if (array := framework.array(tensor)) is not None and is_float(array.dtype):
                sample.activations[name] = Size.of(array)
                if tensor.requires_grad:
                    framework.on_gradient(tensor, lambda grad: sample.gradients.update({name: Size.of(grad)}))
        return result

    layers = walk(model, enter=lambda parent, _: not framework.is_compiled(parent))
    return [Tap(module, partial(around, name)) for name, module in layers if not module._modules]
