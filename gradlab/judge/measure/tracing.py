"""Open a layer: its ops in both precisions, side by side, each with the user's line that asked for it."""

import itertools
import linecache
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.backend.dtypes import is_float, limits
from gradlab.judge.measure.facts import Measurement
from gradlab.kernels.layout import copy_of, same_bits
from gradlab.report.steps import OpStats, Phase
from gradlab.stats.arrays import is_finite, largest, relative_error, wide
from gradlab.trace.call import LOWEST_HALF, Op, Outcome

_MOST_OPS = 200  # that a report keeps for one step
_LONGEST_CODE = 120  # characters
_LIBRARIES = ("gradlab", "torch", "numpy", "scipy", "cupy", "cupyx", "contextlib", "functools")


@dataclass(eq=False)
class TracedOp:
    op: Op
    code: str = ""
    source: str = ""
    site: object = None  # the exact place in the user's code
    written: bool = False  # the user wrote this very op; it is not part of a library's rule
    exact: "TracedOp | None" = None

    @cached_property
    def _shown(self) -> int | None:
        """Which result speaks for the op: one that is not finite, or else the first."""
        results = self.op.results
        floats = [i for i, array in enumerate(results) if is_float(array.dtype) and array.size]
        spoiled = (
            i for i in floats if len(floats) > 1 and self.op.phase == "backward" and not is_finite(results[i])
        )
        return next(spoiled, floats[0] if floats else None)

    @property
    def result(self) -> Array | None:
        return None if self._shown is None else self.op.results[self._shown]

    @property
    def operands(self) -> list[Array]:
        return [array for array in self.op.operands if is_float(array.dtype) and array.size]

    @property
    def exact_result(self) -> Array | None:
        """The exact replay's result, beside the tested one. For a cast, its operand will do."""
        results = self.exact.op.results if self.exact else []
        result = results[self._shown] if self._shown is not None and self._shown < len(results) else None
        if result is None and self.op.name == "cast" and self.operands:
            result = self.operands[0]
        return None if result is None or self.result is None else wide(result, device_of(self.result))

    @property
    def label(self) -> str:
        if not self.op.builtin:
            return f"`{self.op.name}.{self.op.phase}`"
        what = f"`{self.code or self.op.name}`"
        return what if self.op.phase == "forward" or self.written else f"the gradient of {what}"


def _users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == "gradlab.replay.replay" or module.startswith("threading"):
            return None
        if is_users(module):
            return frame
        frame = frame.f_back
    return None


def source_label(filename: str, line: int | None) -> str:
    """As "model.py:12", or for a notebook's cell "In[3]:12"."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    cell = shell and shell.compile.format_code_name(filename)
    return f"{cell[1] if cell else Path(filename).name}:{line}"


def is_users(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES or module.startswith("gradlab.examples")


@lru_cache(maxsize=1024)
def _locate(code: CodeType, instruction: int) -> tuple[str, str, object]:
    """The expression of an instruction, its "file:line", and a key for that place."""
    first, last, start, end = next(itertools.islice(code.co_positions(), instruction // 2, None))
    first, last = first or code.co_firstlineno, last or first or code.co_firstlineno
    lines = [linecache.getline(code.co_filename, it).encode() for it in range(first, last + 1)]
    lines[-1] = lines[-1][:end]  # columns count bytes
    words = " ".join(b"".join(lines)[start:].decode(errors="replace").split())
    text = words.replace("( ", "(").replace(", )", ")").replace(" )", ")")
    text = text if len(text) <= _LONGEST_CODE else f"{text[: _LONGEST_CODE - 1]}…"
    return text, source_label(code.co_filename, first), (code.co_filename, first, start, end)


def _address(array: Array) -> int:
    return array.ctypes.data if device_of(array) == "cpu" else array.data.ptr


def _trace(replay: Callable[..., Outcome]) -> list[TracedOp]:
    traced: list[TracedOp] = []
    copies: dict[object, Array] = {}
    origins: dict[Any, TracedOp] = {}

    def keep(array: Array) -> Array:
        """One copy of a value, however many ops read it."""
        key = _address(array), array.shape, array.strides
        if key not in copies or not same_bits(copies[key], array):
            copies[key] = copy_of(array)
        return copies[key]

    def listen(op: Op) -> None:
        operands, results = (
            (op.operands[:0], op.results) if op.view else (map(keep, op.operands), map(keep, op.results))
        )
        kept = TracedOp(replace(op, operands=list(operands), results=list(results)))
        frame = _users_frame()
        if frame is not None:
            (kept.code, kept.source, kept.site), kept.written = _locate(frame.f_code, frame.f_lasti), True
        elif op.phase == "backward" and (origin := origins.get(op.node)):
            kept.code, kept.source, kept.site = origin.code or origin.op.name, origin.source, origin.site
        if op.phase == "forward" and op.node is not None and not op.view:
            origins.setdefault(op.node, kept)
        traced.append(kept)

    replay(listener=listen, poison=0.0)
    return traced


class OpTrace:
    """A layer's ops as tested, each paired with the same op of the exact replay where there is one."""

    def __init__(self, facts: Measurement, phase: Phase) -> None:
        self.facts, self._backward = facts, phase == "backward"
        self.oracle = facts.own[0] if isinstance(facts.own, tuple) else facts.oracle
        self.all_ops = _trace(partial(facts.rerun, backward=self._backward))
        self.ops = [traced for traced in self.all_ops if not traced.op.view]
        oracle = self.oracle
        self.exact_ops = _trace(partial(oracle, facts.feed, backward=self._backward)) if oracle else []
        partners = dict(zip(_keys(self.exact_ops), self.exact_ops, strict=True))
        for key, traced in zip(_keys(self.all_ops), self.all_ops, strict=True):
            traced.exact = partners.get(key)

    @property
    def takes_another_branch(self) -> bool:
        """Whether the user's code ran other lines, or with other constants, than in the exact replay."""

        def lines(ops: list[TracedOp]) -> set[object]:
            return {
                it.site
                for it in ops
                if it.written and not (it.op.view or it.op.only_copies or it.op.name in ("cast", "to_device"))
            }

        def given(traced: TracedOp) -> list[float]:
            return [max(value, LOWEST_HALF) for value in traced.op.scalars]  # each dtype has its own mask

        constants = any(it.written and it.exact and given(it) != given(it.exact) for it in self.ops)
        return self.oracle is not None and (constants or lines(self.ops) != lines(self.exact_ops))

    def suspects(self, is_spoiled: Callable[[Outcome], bool]) -> list[TracedOp]:
        """The ops whose own rounding spoils the result.

        Bisects on how many of the tested ops' results must be put into the exact replay to spoil it too.
        """
        paired = [
            index for index, traced in enumerate(self.ops) if traced.exact and traced.result is not None
        ]
        low, high = 0, len(paired)
        while low < high:
            middle = (low + high) // 2
            if is_spoiled(self._exact_with(self.ops[: paired[middle] + 1])):
                high = middle
            else:
                low = middle + 1
        start = paired[low - 1] + 1 if low else 0
        stop = paired[low] + 1 if low < len(paired) else None
        found = [traced for traced in self.ops[start:stop] if traced.result is not None]
        # If no planted result spoils it, an op without a partner did.
        return found or [traced for traced in self.ops if traced.result is not None and not traced.exact]

    def with_underflow_of(self, traced: TracedOp) -> Outcome:
        """The exact replay, with only those of an op's tested values that should be subnormal."""
        result, exact = traced.result, traced.exact_result
        assert result is not None and exact is not None and traced.exact
        tiny = abs(exact) < limits(result.dtype).smallest_normal
        values = namespace(exact).where(tiny, wide(result), exact)
        pairs = zip(traced.op.results, traced.exact.op.results, strict=False)
        results = [values if mine is result else theirs for mine, theirs in pairs]
        earlier = self.ops[: self.ops.index(traced)]
        return self._exact_with([*earlier, replace(traced, op=replace(traced.op, results=results))])

    def _exact_with(self, ops: list[TracedOp]) -> Outcome:
        assert self.oracle is not None
        planted, originals = {id(traced.exact): traced for traced in ops}, iter(self.exact_ops)

        def plant(op: Op) -> None:
            traced = planted.get(id(next(originals, self)))
            if traced is None or op.view or op.name != traced.op.name:
                return
            for target, value in zip(op.results, traced.op.results, strict=False):
                if is_float(target.dtype) and target.shape == value.shape:
                    target[...] = wide(value, device_of(target))

        return self.oracle(self.facts.feed, listener=plant, backward=self._backward)

    def statistics(self, phase: Phase, guilty: TracedOp | None = None) -> tuple[OpStats, ...]:
        shown = [it for it in self.ops if it.result is not None and (it.op.phase == phase or it is guilty)]
        start = max(shown.index(guilty) - _MOST_OPS // 2, 0) if guilty in shown else 0
        return tuple(_summarise(traced, traced is guilty) for traced in shown[start : start + _MOST_OPS])


def _keys(ops: list[TracedOp]) -> list[object]:
    seen: Counter[object] = Counter()
    keys: list[object] = []
    for traced in ops:
        key = traced.op.phase, traced.op.name, traced.site, tuple(a.shape for a in traced.op.results[:1])
        keys.append((key, seen[key]))
        seen[key] += 1
    return keys


def _summarise(traced: TracedOp, guilty: bool) -> OpStats:
    result, exact = traced.result, traced.exact_result
    assert result is not None
    comparable = exact is not None and exact.shape == result.shape
    return OpStats(
        traced.op.name,
        traced.op.phase,
        traced.code,
        traced.source,
        result.dtype.name,
        result.shape,
        largest(result),
        largest(exact) if comparable else None,
        relative_error(result, exact) if comparable else None,
        int((~namespace(result).isfinite(wide(result))).sum()),
        guilty,
    )
