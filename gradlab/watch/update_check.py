"""Judge an optimizer's next step against the same step in float64, on a sample of each weight."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gradlab.backend.dtypes import float32, float64, limits
from gradlab.frameworks.protocols import Framework
from gradlab.frameworks.training import Update
from gradlab.report.findings import Cause, Finding, Remedy
from gradlab.report.text import percent
from gradlab.stats.arrays import number

_LOST = 0.25  # of the update's length. Rounding to nearest loses less than that of any step that it can show
_STUCK = 0.5  # of the elements of a running average that should have moved
_TOO_LONG = 1.5  # times the exact step's length
_EPSILONS = (1e-7, 1e-6, 1e-5, 1e-4, 1e-3)
Updates = dict[int, Update]


def finding(name: str, cause: Cause, evidence: str, fix: str, *remedies: Remedy) -> Finding:
    return Finding(name.rpartition(".")[0], "update", "warning", cause, evidence, fix, remedies=remedies)


class UpdateCheck:
    def __init__(self, framework: Framework, optimizer: Any, names: dict[int, str]) -> None:
        self._framework, self._optimizer, self._names = framework, optimizer, names
        self._kind = type(optimizer).__name__
        self._mine = self._step(None)

    @cached_property
    def _exact(self) -> Updates:
        return self._step(float64)

    def _step(self, dtype: np.dtype | None, **options: Any) -> Updates:
        return self._framework.shadow_step(self._optimizer, dtype, options)

    def _name(self, key: int) -> str:
        return self._names.get(key, "a weight outside the model")

    @np.errstate(all="ignore")
    def findings(self) -> list[Finding]:
        if spoiled := self._not_finite():
            return [replace(spoiled, severity="error")]
        # Float32 drops updates only at rates so small, early in a warm-up, that nothing is meant to move.
        self._mine = {key: update for key, update in self._mine.items() if update.after.itemsize < 4}
        return [*self._underflowing_state(), *self._lost(), *self._stuck_state()] if self._mine else []

    def _not_finite(self) -> Finding | None:
        spoiled = [
            key
            for key, update in self._mine.items()
            if np.isfinite(update.before).all() > np.isfinite(update.after).all()
        ]
        if not spoiled:
            return None
        key = spoiled[0]
        name, update = self._name(key), self._mine[key]
        share = percent(np.mean(~np.isfinite(update.after)))
        evidence = f"{self._kind}'s step would make {share} of `{name}` NaN or Inf"
        if not np.isfinite(self._exact[key].after).all():
            return finding(
                name,
                "singularity",
                f"{evidence}, even in float64.",
                "Check the optimizer's options and state.",
            )
        eps, dtype = self._optimizer.defaults.get("eps"), update.after.dtype
        vanishes = bool(eps) and eps < limits(dtype).smallest_subnormal / 2
        evidence += (
            f": its eps of {number(eps)} rounds to 0 in {dtype}."
            if vanishes
            else f", though not in float64: the range of {dtype} is too small."
        )
        return self._with_fixes(name, "underflow" if vanishes else "overflow", evidence)

    def _underflowing_state(self) -> Iterator[Finding]:
        ratios = {
            key: _length(update) / (_length(self._exact[key]) or np.inf) for key, update in self._mine.items()
        }
        key = max(ratios, key=ratios.__getitem__)
        for state, mine in self._mine[key].state_after.items() if ratios[key] > _TOO_LONG else ():
            exact = self._exact[key].state_after[state]
            if (share := np.mean((mine == 0) & (exact != 0))) > 0.01:
                evidence = (
                    f"{self._kind}'s `{state}` underflows: {percent(share)} of it is 0 in {mine.dtype}, for "
                    f"`{self._name(key)}`. As a result, the update is {number(ratios[key])} times as "
                    "large as in float64."
                )
                yield self._with_fixes(self._name(key), "underflow", evidence)
                return

    def _lost(self) -> Iterator[Finding]:
        shares = {key: self._lost_share({key: update}) for key, update in self._mine.items()}
        if (share := self._lost_share(self._mine)) > _LOST:
            key = max(shares, key=shares.__getitem__)
            evidence = (
                f"{percent(share)} of {self._kind}'s update is lost: it is too small to change weights in "
                f"{self._mine[key].after.dtype}. For `{self._name(key)}`, {percent(shares[key])} is lost."
            )
            yield self._with_fixes(self._name(key), "precision_loss", evidence, try_epsilon=False)

    def _lost_share(self, updates: Updates) -> float:
        steps = [(abs(self._exact[key].change), update.change == 0) for key, update in updates.items()]
        return float(
            sum(step[still].sum() for step, still in steps) / (sum(step.sum() for step, _ in steps) or np.inf)
        )

    def _stuck_state(self) -> Iterator[Finding]:
        key = max(self._mine, key=lambda name: self._mine[name].after.size)
        mine, exact = self._mine[key], self._exact[key]
        for state, before in mine.state_before.items():
            should = exact.state_after[state] != exact.state_before[state]
            stuck = np.sum(should & (mine.state_after[state] == before)) / max(should.sum(), 1)
            if stuck > _STUCK and before.itemsize < 4:
                evidence = (
                    f"{self._kind} keeps `{state}` in {before.dtype}, which has too little precision "
                    "for a slowly moving average: "
                    f"for `{self._name(key)}`, {percent(stuck)} of it does not change in this step."
                )
                yield self._with_fixes(self._name(key), "accumulation", evidence, try_epsilon=False)
                return

    def _with_fixes(self, name: str, cause: Cause, evidence: str, try_epsilon: bool = True) -> Finding:
        single = self._step(float32)
        worked = (
            self._is_correct(single, self._exact)
            and self._lost_share({k: single[k] for k in self._mine}) < _LOST
        )
        fix = "Keep master weights and the optimizer's state in float32."
        fix += " Verified by rerunning this step." * worked
        remedies = [Remedy("dtype", "float32", worked)]
        eps = self._optimizer.defaults.get("eps")
        for value in (
            epsilon for epsilon in _EPSILONS if try_epsilon and isinstance(eps, float) and epsilon > eps
        ):
            if self._is_correct(self._step(None, eps=value), self._exact):
                fix += f" Alternatively, raise eps to {number(value)}. Verified by rerunning this step."
                remedies.append(Remedy("epsilon", value, True))
                break
        return finding(name, cause, evidence, fix, *remedies)

    @staticmethod
    def _is_correct(updates: Updates, exact: Updates) -> bool:
        return all(
            _length(update) <= _TOO_LONG * _length(exact[key]) + _rounding(update)
            for key, update in updates.items()
        )


def _length(update: Update) -> float:
    return float(np.linalg.norm(update.change))


def _rounding(update: Update) -> float:
    return limits(update.before.dtype).roundoff * float(np.linalg.norm(update.before.astype(float64)))
