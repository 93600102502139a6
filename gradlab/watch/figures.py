"""Cheap figures for each layer of one training step. Only a few numbers leave the device."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from gradlab.backend.devices import memory_order, to_numpy
from gradlab.backend.dtypes import is_float, limits
from gradlab.frameworks.intercept import Tap
from gradlab.frameworks.modules import is_paired, join, walk
from gradlab.frameworks.protocols import Framework, Module, Tensor
from gradlab.frameworks.tree import leaves
from gradlab.kernels.gpu import on_gpu
from gradlab.report import Report
from gradlab.report.steps import Summary
from gradlab.stats.statistics import EXPONENT_BIAS, value_statistics
from gradlab.stats.summary_queue import Figures, SummaryQueue
from gradlab.watch.records import Step


@dataclass(frozen=True)
class Size:
    rms: float
    headroom: float  # how many times larger the largest value could be. 0 once it is not finite
    underflow: float  # the share of the nonzero values that are subnormal, and so have lost bits

    @classmethod
    def of(cls, figures: Figures, count: int, dtype: np.dtype, maskable: bool) -> "Size":
        """maskable: negative infinities, as an additive mask leaves them, are no overflow."""
        room = limits(dtype).largest / figures.largest if figures.largest else math.inf
        headroom = 0.0 if figures.nans or figures.infs > figures.masks * maskable else room
        return cls(
            math.sqrt(figures.squares / max(count, 1)), headroom, figures.subnormal / max(figures.nonzero, 1)
        )


def _figures_on_host(array: np.ndarray) -> Figures:
    values, least = (
        value_statistics(array),
        int(math.log2(limits(array.dtype).smallest_normal)) + EXPONENT_BIAS,
    )
    counts, masks = values.exponents, int((array == -math.inf).sum()) if values.infs else 0
    nonzero, subnormal = int(counts[1:-1].sum()), int(counts[1:least].sum())
    return Figures(values.squares, values.largest, values.nans, values.infs, masks, nonzero, subnormal)


@dataclass
class Sample:
    step: int
    activations: dict[str, Size] = field(default_factory=dict)  # each layer's output
    gradients: dict[str, Size] = field(default_factory=dict)  # and that output's gradient
    updates: dict[str, float] = field(
        default_factory=dict
    )  # the size of its update, over that of its weights

    @classmethod
    def of(cls, step: int, report: Report) -> "Sample":
        """From the diagnosis of that step, which keeps each layer's output but not that output's gradient."""
        layers = {step.layer for step in report.steps}
        parents = {"", "loss", *(layer.rpartition(".")[0] for layer in layers)} if len(layers) > 1 else set()
        outputs = {
            step.layer: step.output for step in report.steps if step.output and step.layer not in parents
        }
        return cls(step, {name: _size(output.tested) for name, output in outputs.items()})


def _size(values: Summary) -> Size:
    bounds = limits(values.dtype)
    subnormal = sum(
        values.histogram[: max(int(math.log2(bounds.smallest_normal)) - values.lowest_exponent, 0)]
    )
    room = (
        0.0 if values.nans or values.infs else bounds.largest / values.largest if values.largest else math.inf
    )
    return Size(values.rms, room, subnormal / max(sum(values.histogram), 1))


def update_ratios(step: Step, names: dict[int, str]) -> dict[str, float]:
    """By layer, from the samples of an inspected update."""
    assert step.inspection
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for weight, before, after in zip(
        step.weights, step.inspection.before, step.inspection.after, strict=True
    ):
        if id(weight) in names and before.size and before.shape == after.shape:
            squares = np.array([np.mean((after - before) ** 2), np.mean(before**2)])
            sums[names[id(weight)].rpartition(".")[0]] += math.prod(weight.shape) * squares
    return {layer: math.sqrt(change / size) for layer, (change, size) in sums.items() if size}


class Sampler:
    """Takes one step's figures. It does not wait for the device until `read`, and keeps no layer's tensor."""

    def __init__(self, framework: Framework, step: int) -> None:
        self._framework, self.step, self._waiting = framework, step, SummaryQueue()
        self._samples: dict[Module, Sample] = {}  # for each module that the loop calls

    def tap(self, model: Module) -> list[Tap]:
        """Follow the next forward and backward. A compiled part is left out: a tap would recompile it."""
        sample = self._samples.setdefault(model, Sample(self.step))
        layers = walk(model, "", lambda _, child: not (self._framework.is_opaque(child) or is_paired(child)))
        return [
            Tap(layer, partial(self._around, sample, name)) for name, layer in layers if not layer._modules
        ]

    def read(self, name_of: Callable[[Module], str]) -> Sample:
        self._waiting.finish()
        whole = Sample(self.step)
        for module, sample in self._samples.items():
            prefix = name_of(module)
            whole.activations |= {join(prefix, name): size for name, size in sample.activations.items()}
            whole.gradients |= {join(prefix, name): size for name, size in sample.gradients.items()}
        return whole

    def _around(
        self,
        sample: Sample,
        name: str,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        result, kind = call(*args, **kwargs), self._framework.tensor_type
        if self._framework.is_tracing():
            return result
        tensors = [result] if isinstance(result, kind) else leaves(result, kind, objects=False).values()
        tensor: Tensor = next(iter(tensors), None)
        queued = tensor is not None and self._queue(sample.activations, name, tensor, maskable=True)
        if queued and tensor.requires_grad:
            self._framework.on_gradient_tensor(tensor, partial(self._queue, sample.gradients, name))
        return result

    def _queue(self, sizes: dict[str, Size], name: str, tensor: Tensor, maskable: bool = False) -> bool:
        array = self._framework.array(tensor)
        if array is None or not is_float(array.dtype):
            return False
        count, dtype = array.size, array.dtype

        def receive(figures: Figures, _: object = None) -> None:
            sizes[name] = Size.of(figures, count, dtype, maskable)

        if not (on_gpu(array) and count):
            receive(_figures_on_host(to_numpy(array)))
            return True
        sizes[name] = Size(math.nan, math.nan, math.nan)  # it keeps the layer's place in the order
        self._waiting.add(array.transpose(memory_order(array)), receive)
        if not self._framework.shares_stream(tensor):  # the tensor could be overwritten first
            self._waiting.finish()
        return True
