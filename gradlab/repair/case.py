"""One layer with its inputs, cut out of a model, and the test of whether it still shows the fault."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import Array
from gradlab.backend.dtypes import is_float, widened
from gradlab.compare.comparer import Comparer
from gradlab.compare.request import Request
from gradlab.frameworks.tree import arrays_in, map_arrays
from gradlab.judge.measure.sides import Sides
from gradlab.kernels.layout import converted
from gradlab.report import Finding
from gradlab.stats.arrays import has_nan, is_finite
from gradlab.trace.call import LOSS


def weighted_sum(output: Any, cotangent: Any) -> Any:
    return (output * cotangent).sum()


@dataclass(frozen=True)
class Case:
    layer: Any
    inputs: Any  # a tuple, or a dict of keyword arguments
    on: Config
    against: Config
    seed: int
    fault: Finding  # as it showed in the whole model
    loss: Any = None
    target: Any = None
    reference: Any = None
    framework: str = ""

    @property
    def arrays(self) -> list[np.ndarray]:
        return list({id(array): array for array in arrays_in((self.inputs, self.target))}.values())

    def with_arrays(self, arrays: list[np.ndarray]) -> "Case":
        new = dict(zip(map(id, self.arrays), arrays, strict=True))
        inputs, target = map_arrays((self.inputs, self.target), lambda array: new[id(array)])
        return replace(self, inputs=inputs, target=target)

    def run(self, try_fixes: bool = False) -> "Result":
        request = Request(self.layer, self.inputs, self.loss, self.target, self.reference, self.seed)
        comparer = Comparer(request, framework=self.framework)
        report = comparer.report(self.on, self.against, try_fixes=try_fixes)
        wanted = _signature(self.fault)
        same = [found for found in report.findings if _signature(found) == wanted and found.layer == ""]
        errors = {
            (found.layer, *_signature(found))
            for found in report.findings
            if found.severity == "error" and found not in same
        }
        sides = comparer.sides(report.on, report.against)
        outputs = {name: _plain(array) for name, array in sides.reference.run.outputs.items()}
        causes = frozenset(
            (found.layer, *_signature(replace(found, source=None))) for found in report.findings
        )
        return Result(
            next(iter(same), None), frozenset([*errors, *_reference_faults(sides)]), causes, outputs
        )


@dataclass(frozen=True)
class Result:
    finding: Finding | None  # the same cause in the same op. Any other finding is another bug
    other_faults: frozenset[object]
    causes: frozenset[object]  # of all findings, without source lines, which differ in a saved test
    outputs: dict[str, np.ndarray]  # of the reference run


def _reference_faults(sides: Sides) -> Iterator[str]:
    """What no fix of the precision can remove. The fault itself may hide these from the report."""
    run = sides.reference.run
    if sides.reference.crash:
        yield "crash"
    gradients = [call.gradients for call in run.calls], run.gradients
    for kind, arrays in (("output", run.outputs), ("gradient", gradients)):
        for array in arrays_in(arrays):
            if is_float(array.dtype) and not is_finite(array):
                yield f"NaN {kind}" if has_nan(array) else f"infinite {kind}"
    for name, array in run.outputs.items():
        tested = sides.tested.outputs.get(name)
        if tested is None or not (is_float(tested.dtype) and is_float(array.dtype)):
            continue
        if is_finite(array) and not is_finite(converted(array, None, tested.dtype)):
            yield "output out of range"


def _signature(finding: Finding) -> tuple[object, ...]:
    # In a traceback, only the lines that name an exception start with a bare identifier.
    exception = re.findall(r"^([\w.]+)(?::|$)", finding.traceback or "", re.MULTILINE)[:1]
    return finding.phase, finding.cause, finding.severity, finding.op, finding.source, *exception


def cut_out(comparer: Comparer, on: Config, against: Config, fault: Finding) -> Iterator[Case]:
    """The faulty layer on its inputs: alone, then with its incoming gradient, then with the loss."""
    sides = comparer.sides(on, against)
    run, key = sides.tested, (fault.layer, fault.call)
    calls = [*run.calls, *([run.crash.call] if run.crash and run.crash.call else [])]
    if (call := next((call for call in calls if call.key == key), None)) is None:  # a hook, not a layer
        return
    layer = comparer.engine.layer(call)
    reference = comparer.reference_engine.layer(call) if comparer.separate_models else None
    prefix = f"{fault.layer}." if fault.layer else ""
    inside = {
        name.removeprefix(prefix): dtype for name, dtype in on.layers.items() if name.startswith(prefix)
    }
    own = {"": dtype} if (dtype := on.layer_dtype(fault.layer)) else {}
    alone = replace(on, layers=inside | own, keep_wide=(), loss_scale=1)

    # A fault that hides behind another shows only on the reference run's inputs.
    finished = call in run.calls
    for feed_of in (run.feed, lambda twin: sides.reference.feed(twin, run)):
        feed = feed_of(call) if finished else call.feed
        inputs = _plain(run.arguments(call, feed))
        case = Case(
            layer,
            inputs,
            alone,
            against,
            comparer.seed,
            fault,
            reference=reference,
            framework=comparer.engine.name,
        )
        yield case
        if not finished:
            return
        if (cotangent := feed.cotangents.get("output")) is not None:
            yield replace(case, loss=weighted_sum, target=_plain(cotangent))
        last = run.calls[-1]
        if last.layer == LOSS and any(
            a is b for a in last.feed.inputs.values() for b in call.outputs.values()
        ):
            target = _plain(run.arguments(last, feed_of(last)))[1:] or (None,)
            yield replace(case, loss=comparer.engine.layer(last), target=target[0])


def _plain(value: Any) -> Any:
    """NumPy arrays in a type that NumPy can write down, in the layout that they had."""
    made: dict[int, np.ndarray] = {}

    def convert(array: Array) -> np.ndarray:
        dtype = widened(array.dtype) if is_float(array.dtype) else None
        return made.setdefault(id(array), converted(array, "cpu", dtype, copy=True))

    return map_arrays(value, convert)
