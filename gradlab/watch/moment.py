"""All that it takes to make one forward and backward pass of a training loop again."""

from dataclasses import dataclass, field
from typing import Any

from gradlab.backend import Config
from gradlab.diagnose.comparer import Comparer
from gradlab.diagnose.request import Request
from gradlab.engines.framework import Framework, Module, Tensor
from gradlab.engines.protocol import Start
from gradlab.engines.task import Arguments
from gradlab.engines.tree import leaves, map_leaves
from gradlab.report import Report


@dataclass
class Moment:
    """The weights are not kept: it is diagnosed before the optimizer changes them."""

    step: int
    device: str
    autocast: Any
    random_state: Any
    arguments: Any  # copies of (args, kwargs)
    buffers: list[Tensor]  # copies, from before forward
    results: list[Tensor] = field(default_factory=list)  # the model's outputs, and the loss
    cotangents: dict[str, Tensor] = field(default_factory=dict)
    loss: Any = None
    target: Any = None
    loss_scale: Any = None  # the gradient that the loss was given
    grads: list[Tensor] = field(default_factory=list)  # this process's own, before any averaging
    norms: list[Any] = field(default_factory=list)  # or only their norm, taken as backward ended

    def diagnose(self, framework: Framework, model: Module, live_buffers: list[Tensor]) -> Report:
        arrays = {name: framework.array(grad) for name, grad in self.cotangents.items()}
        start = Start(
            self.random_state,
            None if self.loss else {name: array for name, array in arrays.items() if array is not None},
            list(zip(live_buffers, self.buffers, strict=True)),
        )
        args, kwargs = self.arguments
        comparer = Comparer(
            Request(model, Arguments(args, kwargs), loss=self.loss, target=self.target), start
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
        report.inspector = None  # the model is about to move on
        return report


def detached_copy(framework: Framework, value: Any) -> Any:
    return map_leaves(value, framework.tensor_type, lambda _, tensor: framework.copy(tensor))


def float_results(framework: Framework, result: Any) -> dict[str, Tensor]:
    return {name: it for name, it in leaves(result, framework.tensor_type).items() if it.requires_grad}
