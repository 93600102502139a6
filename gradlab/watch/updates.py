"""Count each optimizer's updates, and judge one of every so many."""

import warnings
from collections import Counter
from typing import Any

from gradlab.frameworks.protocols import Framework
from gradlab.report import Finding
from gradlab.watch.gradients import Sums, clipped_while_scaled
from gradlab.watch.passes import Passes
from gradlab.watch.update_check import UpdateCheck


class Updates:
    def __init__(self, framework: Framework, passes: Passes, every: int) -> None:
        self.counts: Counter[int] = Counter()  # by optimizer
        self.findings: list[Finding] = []  # the warnings, once for each kind
        self._framework, self._passes, self._every = framework, passes, every
        self._unjudged: set[int] = set()  # the optimizers that the user was warned of

    def follow_gradients(self) -> list[Any]:
        """Returns the hooks' handles."""
        self._sums = Sums(self._framework, self._passes.weights)
        return self._sums.handles

    def is_due(self, optimizer: Any) -> bool:
        return self.counts[id(optimizer)] % self._every == 0

    def count(self, optimizer: Any) -> None:
        self.counts[id(optimizer)] += 1
        self._sums.active = self.is_due(optimizer)

    def judge(self, optimizer: Any) -> list[Finding]:
        """The step that it is about to take."""
        passes, clipped = self._passes, None
        found = self._replayed(optimizer)
        scale, taken_out = self._framework.gradient_scales(optimizer)
        if scale > 1 and passes.pulses:
            norm = float(passes.gradient_norm()) * taken_out
            clipped = clipped_while_scaled(passes.pulses[-1].norm, norm, scale)
        return [it for it in (*found, clipped, self._sums.finding()) if it]

    def warn_of(self, findings: list[Finding]) -> None:
        for finding in findings:
            known = any((it.cause, it.fix) == (finding.cause, finding.fix) for it in self.findings)
            if finding.severity != "error" and not known:
                self.findings.append(finding)
                warnings.warn(f"{finding.evidence} {finding.fix}", RuntimeWarning, stacklevel=5)

    def _replayed(self, optimizer: Any) -> list[Finding]:
        names = {id(weight): name for name, weight in self._passes.weights.items()}
        try:
            return UpdateCheck(self._framework, optimizer, names).findings()
        except Exception as failure:  # any class may be an optimizer, and training must go on
            if id(optimizer) not in self._unjudged:
                self._unjudged.add(id(optimizer))
                kind = type(optimizer).__name__
                warnings.warn(f"The updates of {kind} are not judged: {failure}", stacklevel=6)
            return []
