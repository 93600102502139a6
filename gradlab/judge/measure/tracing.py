"""The ops inside a layer, each paired with the same op of the exact replay."""

import bisect
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.backend.dtypes import is_float, limits
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.source import Site, current_site
from gradlab.judge.thresholds import LIBRARY_SLACK, LIMIT, SINGLE_ELEMENT_LIMIT
from gradlab.kernels.layout import copy_of, same_bits
from gradlab.report.steps import LARGE_SHARE, OpStats, Phase
from gradlab.stats.arrays import finite_part, is_finite, largest, relative_error, rms, wide
from gradlab.trace.call import LOWEST_HALF, Op, Outcome

_MOVES = ("cast", "to_device")
_MOST_OPS = 200  # that a report keeps for one step


@dataclass(eq=False)
class TracedOp:
    op: Op
    site: Site
    written: bool  # the user's code called this op; it is not part of a library's layer or backward rule
    producers: list["TracedOp"] = field(default_factory=list, repr=False)  # of its operands
    exact: "TracedOp | None" = None  # None if the exact replay has no such op, as with most casts

    @cached_property
    def _main(self) -> int | None:
        """The index of its main result: a gradient that is not finite, or else the first float."""
        results = self.op.results
        floats = [index for index, array in enumerate(results) if is_float(array.dtype) and array.size]
        if len(floats) > 1 and self.op.phase == "backward":
            floats.sort(key=lambda index: is_finite(results[index]))
        return floats[0] if floats else None

    @property
    def result(self) -> Array:
        return None if self._main is None else self.op.results[self._main]

    @property
    def operands(self) -> list[Array]:
        return [array for array in self.op.operands if is_float(array.dtype) and array.size]

    @property
    def exact_result(self) -> Array:
        """In float64, on the tested result's device, or None. For a cast, it is the operand."""
        results = self.exact.op.results if self.exact else []
        exact = results[self._main] if self._main is not None and self._main < len(results) else None
        if exact is None and self.op.name == "cast" and self.operands:
            exact = self.operands[0]
        if exact is None or self.result is None or exact.shape != self.result.shape:
            return None
        return wide(exact, device_of(self.result))

    @cached_property
    def error(self) -> float:
        """Of its main result, relative. It includes the error of its operands."""
        return 0.0 if (exact := self.exact_result) is None else relative_error(self.result, exact)

    @property
    def operand_error(self) -> float:
        return _largest_error(self.operands, self.exact.operands if self.exact else [])

    @property
    def result_error(self) -> float:
        """The largest among all its results."""
        return _largest_error(self.op.results, self.exact.op.results if self.exact else [])

    @property
    def label(self) -> str:
        if not self.op.builtin:
            return f"`{self.op.name}.{self.op.phase}`"
        what = f"`{self.site.code or self.op.name}`"
        return what if self.op.phase == "forward" or self.written else f"the gradient of {what}"


def _largest_error(tested: list[Array], exact: list[Array]) -> float:
    pairs = zip(tested, exact, strict=False)
    return max(
        (relative_error(a, b) for a, b in pairs if is_float(a.dtype) and a.shape == b.shape), default=0.0
    )


def _address(array: Array) -> int:
    return array.ctypes.data if device_of(array) == "cpu" else array.data.ptr


def trace_ops(replay: Callable[..., Outcome]) -> list[TracedOp]:
    """Run `replay(listener=..., poison=...)`, and keep its ops with copies of their values."""
    ops: list[TracedOp] = []
    copies: dict[object, Array] = {}
    by_node: dict[Any, TracedOp] = {}
    by_address: dict[int, list[TracedOp]] = {}

    def keep(array: Array) -> Array:
        """One copy of a value, however many ops read it."""
        key = _address(array), array.shape, array.strides
        if key not in copies or not same_bits(copies[key], array):
            copies[key] = copy_of(array)
        return copies[key]

    def listen(op: Op) -> None:
        producers = [maker for array in op.operands for maker in by_address.get(_address(array), ())]
        kept = replace(op, operands=[])
        if not op.view:
            kept.operands, kept.results = list(map(keep, op.operands)), list(map(keep, op.results))
        site = current_site()
        traced = TracedOp(kept, site or Site(), site is not None, producers)
        if site is None and op.phase == "backward" and (origin := by_node.get(op.node)):
            traced.site = origin.site._replace(code=origin.site.code or origin.op.name)
        if op.phase == "forward" and op.node is not None and not op.view:
            by_node.setdefault(op.node, traced)
        by_address.update({_address(array): producers if op.view else [traced] for array in op.results})
        ops.append(traced)

    replay(listener=listen, poison=0.0)
    return ops


def _by_key(ops: list[TracedOp]) -> dict[object, TracedOp]:
    seen: Counter[object] = Counter()
    keyed: dict[object, TracedOp] = {}
    for traced in ops:
        shapes = tuple(array.shape for array in traced.op.results[:1])
        key = traced.op.phase, traced.op.name, traced.site.position, shapes
        seen[key] += 1
        keyed[key, seen[key]] = traced
    return keyed


class OpTrace:
    def __init__(self, facts: Measurement, phase: Phase) -> None:
        self.facts, self.phase, backward = facts, phase, phase == "backward"
        self.oracle = oracle = facts.own[0] if isinstance(facts.own, tuple) else facts.oracle
        self.all_ops = trace_ops(partial(facts.rerun, backward=backward))
        # Those that compute floats, and among them those of this phase.
        self.ops = [traced for traced in self.all_ops if not traced.op.view and traced.result is not None]
        self.phase_ops = [traced for traced in self.ops if traced.op.phase == phase]
        self.exact_ops = trace_ops(partial(oracle, facts.feed, backward=backward)) if oracle else []
        partners = _by_key(self.exact_ops)
        for key, traced in _by_key(self.all_ops).items():
            traced.exact = partners.get(key)

    @property
    def kernel(self) -> TracedOp | None:
        """The user's first kernel in this phase. Its ops cannot be seen."""
        return next((traced for traced in self.phase_ops if not traced.op.builtin), None)

    @property
    def takes_another_branch(self) -> bool:
        """Whether the user's code ran other lines, or with other constants, than in the exact replay."""

        def lines(ops: list[TracedOp]) -> set[object]:
            written = (traced for traced in ops if traced.written and traced.op.name not in _MOVES)
            return {traced.site for traced in written if not (traced.op.view or traced.op.only_copies)}

        def constants(traced: TracedOp) -> list[float]:
            return [max(value, LOWEST_HALF) for value in traced.op.scalars]  # each dtype has its own mask

        paired = (traced for traced in self.all_ops if traced.written and not traced.op.view)
        differ = any(traced.exact and constants(traced) != constants(traced.exact) for traced in paired)
        return self.oracle is not None and (differ or lines(self.all_ops) != lines(self.exact_ops))

    def suspects(self, is_spoiled: Callable[[Outcome], bool]) -> list[TracedOp]:
        """The first op whose rounding spoils the result, after the unpaired ops that may be behind that.

        Bisects on how many of the tested ops' results must be put into the exact replay to spoil it too.
        """
        ops = self.ops
        paired = [index for index, traced in enumerate(ops) if traced.exact]
        first = bisect.bisect_left(paired, True, key=lambda end: is_spoiled(self.replay_with(ops[: end + 1])))
        start = paired[first - 1] + 1 if first else 0
        if first == len(paired):
            return ops[start:] or [traced for traced in ops if not traced.exact]
        found = set(pending := ops[start : paired[first] + 1])
        while pending:
            reader = pending.pop()
            unpaired = {
                maker for maker in reader.producers if not maker.exact and maker.op.phase == reader.op.phase
            } - found
            found |= unpaired
            pending += unpaired
        return [traced for traced in ops if traced in found]

    def replay_with(self, ops: list[TracedOp], only_subnormals_of: TracedOp | None = None) -> Outcome:
        """The exact replay, with the tested results of `ops`, and the subnormal results of one more op."""
        planted = set(ops)

        def plant(traced: TracedOp, tested: Array, exact: Array) -> None:
            if traced is only_subnormals_of:
                tiny = abs(exact) < limits(tested.dtype).smallest_normal
                exact[...] = namespace(exact).where(tiny, wide(tested, device_of(exact)), exact)
            elif traced in planted:
                exact[...] = wide(tested, device_of(exact))

        return self._replay(plant)

    def replay_with_library_rounding(self, *, strict: bool = False) -> Outcome:
        """The exact replay, with the rounding errors that library ops really made added to their results.

        Storing a result rounds it. If the user's code stores it, as a one-pass variance stores its two means,
        that rounding is the user's and is left out; with `strict`, it always is. An op that errs by more than
        its operands' rounding (with `strict`, its result's) is faulty, and is left out too.
        """
        roundoff = LIMIT * (self.facts.roundoff(self.phase) + self.facts.summing(self.phase))
        errors: dict[tuple[TracedOp, int], Array] = {}

        def measure(traced: TracedOp, tested: Array, exact: Array) -> None:
            values = wide(tested, device_of(exact))
            error, sizes = finite_part(values - exact), [exact] if strict else [exact, *traced.operands]
            rounds = all(norm(error) <= roundoff * max(map(norm, sizes)) for norm in (rms, largest))
            slight = max(rms(error), largest(error) / SINGLE_ELEMENT_LIMIT) <= LIBRARY_SLACK * rms(exact)
            if traced.op.builtin and (rounds or slight) and traced not in misled:
                by_user = strict or (traced.written and traced.op.phase == self.phase)
                errors[traced, id(tested)] = (
                    error * (abs(error) > roundoff * abs(exact)) if by_user else error
                )
            exact[...] = values  # so that the next op's error is its own

        def add(traced: TracedOp, tested: Array, exact: Array) -> None:
            exact += errors.pop((traced, id(tested)), 0.0)

        def check_operands(traced: TracedOp, op: Op) -> None:
            """Code that is no op, such as a hook on an array, may have changed them."""
            pairs = zip(traced.op.operands, op.operands, strict=False)
            alike = [
                (a, b) for a, b in pairs if a.shape == b.shape and is_float(a.dtype) and is_float(b.dtype)
            ]
            if any(max(roundoff, LARGE_SHARE) < relative_error(a, b) < math.inf for a, b in alike):
                misled.add(traced)

        misled: set[TracedOp] = set()
        self._replay(measure, check_operands)
        return self._replay(add)

    def _replay(
        self,
        edit: Callable[[TracedOp, Array, Array], None],
        look: Callable[[TracedOp, Op], None] | None = None,
    ) -> Outcome:
        """The exact replay. `edit` gets each op's tested and exact result, and may change the second."""
        tested_ops, exact_ops = {traced.exact: traced for traced in self.ops}, iter(self.exact_ops)

        def listen(op: Op) -> None:
            traced = (partner := next(exact_ops, None)) and tested_ops.get(partner)
            if traced and not op.view and op.name == traced.op.name:
                if look:
                    look(traced, op)
                for tested, exact in zip(traced.op.results, op.results, strict=False):
                    if is_float(exact.dtype) and exact.shape == tested.shape and exact.size:
                        edit(traced, tested, exact)

        assert self.oracle is not None
        return self.oracle(self.facts.feed, listener=listen, backward=self.phase == "backward")

    def statistics(self, phase: Phase, guilty: TracedOp | None = None) -> tuple[OpStats, ...]:
        shown = [traced for traced in self.ops if traced.op.phase == phase or traced is guilty]
        start = max(shown.index(guilty) - _MOST_OPS // 2, 0) if guilty in shown else 0
        return tuple(_summarise(traced, traced is guilty) for traced in shown[start : start + _MOST_OPS])


def _summarise(traced: TracedOp, guilty: bool) -> OpStats:
    op, site, result, exact = traced.op, traced.site, traced.result, traced.exact_result
    return OpStats(
        op.name,
        op.phase,
        site.code,
        site.source,
        result.dtype.name,
        result.shape,
        largest(result),
        None if exact is None else largest(exact),
        None if exact is None else traced.error,
        int((~namespace(result).isfinite(wide(result))).sum()),
        guilty,
    )
