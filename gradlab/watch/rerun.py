"""A pass of a training loop, in the form in which `compare` and `check` can run it again."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from gradlab.backend import Config
from gradlab.check.checker import Checker
from gradlab.compare.comparer import Comparer
from gradlab.compare.request import Request
from gradlab.frameworks.modules import join, walk
from gradlab.frameworks.object_graph import ObjectGraph
from gradlab.frameworks.protocols import Framework, Module, Tensor
from gradlab.judge.measure.source import Site
from gradlab.replay.copying import Copier
from gradlab.replay.task import Arguments
from gradlab.report import Finding, Report
from gradlab.trace.call import LOSS, Start
from gradlab.watch.models import Models
from gradlab.watch.program import OUTPUT, Program, Reference
from gradlab.watch.records import Pass
from gradlab.watch.tape import Call, history

_MOST_ALONE = 8  # calls that are run again one by one
Constants = list[tuple[Tensor, Site]]  # each with the place where it is used


@dataclass
class Rerun:
    framework: Framework
    name: str  # of the module, in its model
    module: Module
    arguments: Any  # (args, kwargs)
    first: Call
    earlier: list[tuple[Tensor, Tensor]]  # the buffers, and any weights that have changed, as they were
    scale: float = 1.0
    cotangents: dict[str, Tensor] = field(default_factory=dict)  # backward starts from these, with no loss
    loss: Any = None
    targets: Constants = field(default_factory=list)
    is_one_call: bool = True

    @property
    def inputs(self) -> Any:
        """As `compare` takes them."""
        return as_inputs(*self.arguments)

    @property
    def target(self) -> Any:
        tensors = tuple(tensor for tensor, _ in self.targets)
        return tensors[0] if len(tensors) == 1 else tensors or None

    def compare(self) -> Report:
        framework, device, autocast = self.framework, self.first.device, self.first.autocast
        arrays = {name: framework.array(gradient) for name, gradient in self.cotangents.items()}
        arrays = {name: array for name, array in arrays.items() if array is not None}
        start = Start(self.first.random_state(), None if self.loss else arrays or None, self.earlier)
        comparer = Comparer(
            Request(self.module, Arguments(*self.arguments), self.loss, self.target, start=start)
        )
        dtype = comparer.engine.dtype.name
        on = Config(device, dtype, autocast=autocast and autocast.name, loss_scale=self.scale)
        try:
            report = comparer.report(on, Config(device, "float64", loss_scale=1 if self.loss else self.scale))
        finally:
            comparer.forget()
        halves = Counter(step.dtype for step in report.steps if step.dtype.endswith("16"))
        if halves and on.dtype == "float32" and "_original_forward" in vars(self.module):
            # Accelerate switches autocast on inside the model's forward.
            report.on = replace(on, autocast=on.autocast or halves.most_common(1)[0][0])
        return self._with_full_names(report)

    def check(self) -> Report:
        arguments = Arguments(*self.arguments)
        checker = Checker(self.module, arguments, self.loss, self.target, on=self.first.device)
        return self._with_full_names(checker.report())

    def _with_full_names(self, report: Report) -> Report:
        def renamed(item: Any) -> Any:
            return item if item.layer == LOSS else replace(item, layer=join(self.name, item.layer))

        steps, findings = (list(map(renamed, items)) for items in (report.steps, report.findings))
        return replace(report, steps=steps, findings=findings, inspector=None)  # the model moves on


def as_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return Arguments(args, kwargs) if args and kwargs else kwargs or (args[0] if len(args) == 1 else args)


class Reruns:
    """The ways to run a pass again."""

    def __init__(
        self,
        framework: Framework,
        models: Models,
        backward: Pass,
        weights: list[tuple[Tensor, Tensor]],
        plain: Callable[[Module], Module] = lambda module: module,
    ) -> None:
        """`weights` has the earlier values of any that changed. `plain` puts a sharded module together."""
        self._framework, self._models, self._pass, self._weights = framework, models, backward, weights
        modules = backward.modules
        self._stand_ins = dict(
            zip(map(id, modules), _eager(framework, list(map(plain, modules))), strict=True)
        )
        self._scale = scale if 0 < (scale := framework.read([backward.scale]).wait()[0]) < math.inf else 1.0

    def __iter__(self) -> Iterator[Rerun]:
        """The most faithful first."""
        if whole := self.whole():
            yield whole
        # A NaN in backward begins in a call that received none.
        calls = sorted(self._pass.calls, key=lambda call: not self.has_finite_cotangents(call))
        yield from map(self.alone, calls[:_MOST_ALONE])

    def has_finite_cotangents(self, call: Call) -> bool:
        return math.isfinite(sum(self._framework.squares([*self._pass.cotangents[call].values()]).each()))

    def alone(self, call: Call) -> Rerun:
        return Rerun(
            self._framework,
            self._models.name_of(call.function),
            self._stand_ins[id(call.function)],
            call.values(),
            call,
            call.buffers.pairs() + self._weights,
            self._scale,
            self._pass.cotangents[call] if self.has_finite_cotangents(call) else {},
        )

    def around(self, finding: Finding | None) -> Rerun:
        """The call that a finding's layer is a part of, or else the last."""
        layer, calls = f"{finding.layer}." if finding else "", self._pass.calls
        inside = (call for call in calls if layer.startswith(f"{self._models.name_of(call.function)}."))
        return self.alone(next(inside, calls[-1]))

    def whole(self) -> Rerun | None:
        """From the batch to the loss. None if the tape has a gap."""
        framework, entries, last = self._framework, self._pass.entries, self._pass.source
        calls = [entry for entry in entries if isinstance(entry, Call)]
        has_gap = any(slot.is_lost for entry in entries for slot in entry.slots)
        if not (last and calls) or has_gap or self._pass.loss is None or set(calls) != set(self._pass.calls):
            return None
        forward, rerun, names = history(*calls), self.alone(calls[0]), self._models.weight_names()
        device = calls[0].device
        rest = [entry for entry in entries if entry not in forward]
        needed = [slot.source for entry in rest for slot in entry.slots if slot.source] + [last]
        ends = list(dict.fromkeys(source for source in needed if source.entry in forward))
        names |= {id(module): self._models.name_of(module) for module in self._pass.modules}
        if len(forward) == 1:
            outside = {source: Reference(OUTPUT, source.path) for source in ends}
        else:
            outside = {source: Reference(OUTPUT, str(index)) for index, source in enumerate(ends)}
            model, inputs = Program(framework, device, list(map(Reference.to, ends)), False), Constants()
            for entry in forward:
                model.add(entry, {}, names, inputs, self._stand_ins.get(id(entry.function)))
            earlier = [pair for call in reversed(calls) for pair in call.buffers.pairs()] + self._weights
            arguments: Any = tuple(tensor for tensor, _ in inputs), {}
            rerun = replace(rerun, name="", module=model.module, arguments=arguments, earlier=earlier)
            rerun.is_one_call = False
        loss = Program(framework, device, [outside.get(last) or Reference.to(last)], True)
        for entry in rest:
            loss.add(entry, outside, names, rerun.targets)
        return replace(rerun, loss=loss.module)


def _eager(framework: Framework, modules: list[Module]) -> list[Module]:
    """Uncompiled twins that share the modules' tensors, so that each layer can be told apart."""
    if not any(framework.is_compiled(part) for module in modules for _, part in walk(module)):
        return modules
    twins = list(map(Copier(framework, ObjectGraph(framework, modules), lambda tensor: tensor), modules))
    for part in [part for twin in twins for _, part in walk(twin)]:
        for key, child in list(part._modules.items()):
            if child is not None and "_orig_mod" in child._modules:
                part._modules[key] = child._modules["_orig_mod"]
    return twins
