"""Parameters and inputs that get no gradient, each with its reason."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from gradlab.check import units
from gradlab.check.batch import is_binary, is_description
from gradlab.check.training_pass import Barrier, TrainingPass
from gradlab.frameworks.modules import join, walk, weights_of
from gradlab.frameworks.object_graph import is_library
from gradlab.frameworks.tree import named_arguments
from gradlab.report import Finding
from gradlab.report.findings import Severity
from gradlab.report.text import plural
from gradlab.stats.arrays import largest


@dataclass(frozen=True)
class Reason:
    """It completes "... gets no gradient, because"."""

    words: str
    fix: str = ""
    severity: Severity | None = "error"  # None if all is well
    barrier: Barrier | None = None


class Flow:
    def __init__(self, step: TrainingPass) -> None:
        self._step, self._task = step, step.runner.task
        self._modules = dict(walk(self._task.model))
        self._called = {visit.layer: visit for visit in reversed(step.visits)}
        self.notes: list[str] = []

    def findings(self) -> Iterator[Finding]:
        step = self._step
        for name, layer in step.unregistered.items():
            evidence = (
                f"`{name}` holds weights that are not registered: they are missing from "
                "`model.parameters()`, so the optimizer never updates them, and `state_dict()` does "
                "not save them."
            )
            fix = "Keep layers in an `nn.ModuleList` or `nn.ModuleDict`, and tensors as `nn.Parameter`."
            yield Finding(layer, "backward", "error", "no_gradient", evidence, fix)
        zero = [
            name
            for name, stats in step.gradients.items()
            if not (stats.tested.largest or stats.tested.nans or stats.tested.infs)
        ]
        missing = [name for name in step.trainable if name not in step.gradients]
        groups: dict[Reason, list[str]] = defaultdict(list)
        for name in missing:
            groups[self._why_missing(name)].append(name)
        waiting, stuck = self._behind_zeros(zero)
        for name in zero:
            groups[_WAITING if name in waiting else _STUCK if name in stuck else self._why_zero(name)].append(
                name
            )
        if step.has_loss and not step.trainable and weights_of(self._task.model):
            evidence, fix = (
                "Every parameter is frozen, so nothing can learn.",
                "Set `requires_grad=True` on the parameters that you want to train.",
            )
            yield Finding("", "backward", "warning", "no_gradient", evidence, fix)
        for reason, names in groups.items():
            yield from self._finding(reason, sorted(names, key=step.trainable.index))
        yield from self._inputs()
        yield from units.depth(
            [v for v in step.visits if v.layer in step.bits and not v.children], step.incoming
        )

    def _owner(self, name: str) -> str:
        """The innermost layer around a weight that was called."""
        while name and name not in self._called:
            name = name.rpartition(".")[0]
        return name

    def _barrier(self, name: str, kinds: tuple[str, ...]) -> Barrier | None:
        bit = self._step.bits.get(self._owner(name), 0)
        found = (b for kind in kinds for b in self._step.barriers if b.kind == kind and b.layers & bit)
        return next(found, None)

    def _is_users(self, layer: str) -> bool:
        """Whether the user wrote the code around a layer.

        A library's model may hold weights for other uses.
        """
        while True:
            package = type(self._modules.get(layer)).__module__
            if layer in self._called and package.partition(".")[0] not in ("torch", "gradlab"):
                return not is_library(package)
            if not layer:
                return True
            layer = layer.rpartition(".")[0]

    def _why_missing(self, name: str) -> Reason:
        layer, owner = name.rpartition(".")[0], self._owner(name)
        severity: Severity = "error" if self._is_users(owner) else "warning"
        if owner != layer:
            if self._is_one_of_several(layer, owner):
                return Reason("their layers were not selected for this batch", severity=None)
            outermost = layer
            while (above := outermost.rpartition(".")[0]) != owner and not any(
                called.startswith(f"{above}.") for called in self._called
            ):
                outermost = above
            return Reason(f"`{outermost}` is never called", "Call it in `forward`, or remove it.", severity)
        if barrier := self._barrier(name, ("cut", "step")):
            return _cut(barrier)
        visit = self._called.get(layer)
        if visit and (visit.children or visit.key in self._step.incoming):
            return Reason("`forward` does not use it", "Use it, or remove it.", severity)
        return Reason(
            f"the loss does not use the result of `{layer}`, or uses it only to choose an index",
            "Let the loss depend on its values, or remove the layer.",
            severity,
        )

    def _is_one_of_several(self, layer: str, owner: str) -> bool:
        """As an idle expert is: its parent chooses, and has called a sibling of the same class."""
        while owner in self._step.choosing and layer != owner:
            above = layer.rpartition(".")[0]
            siblings = (join(above, key) for key in self._modules[above]._modules)
            alike = (
                name for name in siblings if type(self._modules.get(name)) is type(self._modules.get(layer))
            )
            if above != owner and any(
                name in self._called or any(c.startswith(f"{name}.") for c in self._called) for name in alike
            ):
                return True
            layer = above
        return False

    def _behind_zeros(self, zero: list[str]) -> tuple[set[str], set[str]]:
        """Those that get a gradient once weights that start at zero have moved, as in LoRA, and those that
        would get one if these could ever move.
        """
        step, framework = self._step, self._task.framework
        weights = weights_of(self._task.model).items() if zero else ()
        arrays = ((name, framework.array(weight)) for name, weight in weights if weight.requires_grad)
        zeros = frozenset(
            name for name, array in arrays if array is not None and array.size and not largest(array)
        )

        def reached(filled: frozenset[str]) -> set[str]:
            again = TrainingPass(step.runner, step.batch, step.tracks_inputs, filled).run()
            return {name for name, stats in again.gradients.items() if stats.tested.largest}

        moving, filled = step.gradients.keys() - set(zero), frozenset[str]()
        while not moving.issuperset(zero) and (more := zeros & moving) - filled:
            filled |= more
            moving |= reached(filled)
        return moving, reached(zeros) if zeros - filled and not moving.issuperset(zero) else set()

    def _why_zero(self, name: str) -> Reason:
        barrier = self._barrier(name, ("zero", "step"))
        if barrier and barrier.kind == "zero":
            return Reason(
                f"{_code(barrier)} multiplies the result by zero",
                "Correct that factor, or make it a parameter.",
                barrier=barrier,
            )
        if barrier and barrier.op in ("round", "floor", "ceil", "trunc", "sign", "sgn"):
            return _cut(barrier)
        if self._owner(name).rpartition(".")[0] and self._is_one_of_several(
            self._owner(name), self._parent(name)
        ):
            return Reason("their layers were not selected for this batch", severity=None)
        return Reason(
            "its gradient is exactly zero on this batch",
            "Look for dead or saturated units after this layer, or a softmax over one value.",
            "warning",
        )

    def _parent(self, name: str) -> str:
        """The innermost layer around a weight's own that chooses."""
        layer = self._owner(name).rpartition(".")[0]
        while layer and layer not in self._step.choosing:
            layer = layer.rpartition(".")[0]
        return layer

    def _finding(self, reason: Reason, names: list[str]) -> Iterator[Finding]:
        order = {visit.layer: place for place, visit in enumerate(self._step.visits)}
        # The last layer before a cut is next to it.
        name = max(names, key=lambda name: order.get(name.rpartition(".")[0], -1))
        others = f" and {plural(len(names) - 1, 'more parameter')} get" if len(names) > 1 else " gets"
        sentence = f"`{name}`{others} no gradient, because {reason.words}."
        if reason.severity is None:
            self.notes.append(f"{sentence} This is expected.")
            return
        barrier, layer = reason.barrier, name.rpartition(".")[0]
        op, source = (barrier.op, barrier.site.source or None) if barrier else (None, None)
        yield Finding(layer, "backward", reason.severity, "no_gradient", sentence, reason.fix, 0, op, source)

    def _inputs(self) -> Iterator[Finding]:
        step, task = self._step, self._task
        given = named_arguments(task.args, task.kwargs)
        for path, size in step.input_gradients.items():
            name = next((name for name, array in step.batch.named.items() if array is given.get(path)), None)
            if (
                size
                or name is None
                or is_description(name)
                or is_binary(step.batch.named[name])
                or step.unreached
            ):
                continue
            cut = next((b for b in step.barriers if b.kind != "step" and b.from_input), None)
            why = (
                f"{_code(cut)} "
                f"{'detaches it from the graph' if cut.kind == 'cut' else 'multiplies it by zero'}"
                if cut
                else "the result does not depend on it"
            )
            source = (cut.site.source or None) if cut else None
            evidence, fix = (
                f"The input `{name}` gets no gradient, because {why}.",
                "Check that the model is meant to ignore it.",
            )
            yield Finding(
                "",
                "backward",
                "error" if task.tracked_inputs else "warning",
                "no_gradient",
                evidence,
                fix,
                source=source,
            )


_STUCK = Reason(
    "these weights start at zero and block each other's gradients", "Initialise one of them at random."
)
_WAITING = Reason(
    "a later weight is initialised to zero. The gradient will flow once that weight is updated", severity=None
)


def _code(barrier: Barrier) -> str:
    where = f" ({barrier.site.source})" if barrier.site.source else ""
    return f"`{barrier.site.code or barrier.op}`{where}"


def _cut(barrier: Barrier) -> Reason:
    if barrier.op == "no_grad":
        fix = (
            "Take it out of `no_grad`, or pass `use_reentrant=False` to `checkpoint`. If it should not be "
            "trained, freeze it."
        )
        return Reason(f"{_code(barrier)} runs with gradients switched off", fix, barrier=barrier)
    if barrier.kind == "step":
        return Reason(
            f"{_code(barrier)} is a step function",
            "Use a smooth function, or a straight-through estimator.",
            barrier=barrier,
        )
    return Reason(
        f"the graph is cut at {_code(barrier)}",
        "Keep that value in the autograd graph. If the layer should not be trained, freeze it.",
        barrier=barrier,
    )
