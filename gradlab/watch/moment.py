"""All that it takes to make one forward and backward pass of a training loop again."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gradlab.backend import Config
from gradlab.compare.comparer import Comparer
from gradlab.compare.request import Request
from gradlab.frameworks.modules import join
from gradlab.frameworks.protocols import Framework, Module, Tensor
from gradlab.frameworks.training import Reading
from gradlab.frameworks.tree import leaves, map_leaves
from gradlab.replay.task import Arguments
from gradlab.report import Report
from gradlab.trace.call import LOSS, Start


@dataclass
class StepSnapshot:
    """The weights are not kept: it is diagnosed before the optimizer changes them."""

    step: int
    name: str  # of the module that was called: the model, or a child
    module: Module
    device: str
    autocast: Any
    random_state: Any
    arguments: Any  # copies of (args, kwargs)
    buffers: list[Tensor]  # copies, from before forward
    given: Any = None  # what the model returned, until a loss has taken it
    results: list[Tensor] = field(default_factory=list)  # the model's outputs, and the loss
    cotangents: dict[str, Tensor] = field(default_factory=dict)
    loss: Any = None
    target: Any = None
    loss_scale: Any = None  # the gradient that the loss was given
    grads: list[Tensor] = field(default_factory=list)  # this process's own, before any averaging
    norm: Any = None  # or only their norm, taken as backward ended
    reading: Reading | None = None  # of the results' peak and that norm, once asked for

    @property
    def inputs(self) -> Any:
        """As `compare` takes them."""
        args, kwargs = self.arguments
        return Arguments(args, kwargs) if args and kwargs else kwargs or (args[0] if len(args) == 1 else args)

    def diagnose(self, framework: Framework, live_buffers: list[Tensor]) -> Report:
        arrays = {name: framework.array(grad) for name, grad in self.cotangents.items()}
        start = Start(
            self.random_state,
            None if self.loss else {name: array for name, array in arrays.items() if array is not None},
            list(zip(live_buffers, self.buffers, strict=True)),
        )
        args, kwargs = self.arguments
        comparer = Comparer(
            Request(self.module, Arguments(args, kwargs), loss=self.loss, target=self.target), start
        )
        scale = 1.0 if self.loss_scale is None else float(self.loss_scale.max())
        on = Config(
            self.device,
            comparer.engine.dtype.name,
            autocast=self.autocast and self.autocast.name,
            loss_scale=scale if scale > 0 else 1,
        )
        try:
            report = comparer.report(
                on, Config(self.device, "float64", loss_scale=1 if self.loss else on.loss_scale)
            )
        finally:
            comparer.forget()
        halves = Counter(step.dtype for step in report.steps if step.dtype.endswith("16"))
        if halves and on.dtype == "float32" and "_original_forward" in vars(self.module):
            # Accelerate switches autocast on inside the model's forward.
            report.on = replace(on, autocast=on.autocast or halves.most_common(1)[0][0])
        report.inspector = None  # the model is about to move on
        steps = [replace(step, layer=self._full_name(step.layer)) for step in report.steps]
        findings = [replace(finding, layer=self._full_name(finding.layer)) for finding in report.findings]
        return replace(report, steps=steps, findings=findings)

    def _full_name(self, layer: str) -> str:
        return layer if layer == LOSS else join(self.name, layer)


def detached_copy(framework: Framework, value: Any) -> Any:
    return map_leaves(value, framework.tensor_type, lambda _, tensor: framework.copy(tensor))


def float_results(framework: Framework, result: Any) -> dict[str, Tensor]:
    return {name: leaf for name, leaf in leaves(result, framework.tensor_type).items() if leaf.requires_grad}


def loss_of_result(
    framework: Framework, result: Any, output: Any, loss: Callable[..., Any]
) -> Callable[..., Any] | None:
    """`loss` as a function of the model's result, if `output` is that or a reshaped part of it."""
    if output is result:
        return loss
    base = getattr(output, "_base", None)
    for name, part in leaves(result, framework.tensor_type).items():
        reshaped = base is not None and (base is part or base is getattr(part, "_base", None))
        if output is part or (
            reshaped and output.is_contiguous() and part.is_contiguous() and output.numel() == part.numel()
        ):
            return partial(_loss_of_part, framework.tensor_type, name, tuple(output.shape), loss)
    return None


def _loss_of_part(
    kind: type, name: str, shape: tuple[int, ...], loss: Any, result: Any, target: Any = None
) -> Any:
    return loss(leaves(result, kind)[name].reshape(shape), target)
