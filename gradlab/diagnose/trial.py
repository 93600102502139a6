"""One call of one layer on trial: the replays that the checks share, each made when first needed."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import as_dtype, is_float, limits
from gradlab.backend.tf32 import TF32_ROUNDOFF
from gradlab.diagnose import tf32_use
from gradlab.diagnose.arrays import (
    compare_arrays,
    examined_together,
    holds_mask,
    is_finite,
    may_be_mask,
    wide,
    with_masks_alike,
)
from gradlab.diagnose.budget import LIMIT, Score, compute_dtype, nudged, shaken_feed, summing_roundoff
from gradlab.diagnose.oracle import Oracle, candidates, first_working, lines_up
from gradlab.diagnose.sides import Sides
from gradlab.diagnose.taint import Taint
from gradlab.engines.protocol import Arrays, Call, Crash, Feed, Figures, Outcome, Run, Setting
from gradlab.kernels.examination import Examination, examine
from gradlab.kernels.layout import converted
from gradlab.kernels.sketch import Sketch
from gradlab.kernels.statistics import PairStatistics, ValueStatistics
from gradlab.report.steps import OpStats, Phase

PHASES: tuple[Phase, ...] = ("forward", "backward")


@dataclass(eq=False)
class Trial:
    sides: Sides
    call: Call
    feed: Feed
    replayed: Outcome  # in the configuration under test
    recorded: bool = True  # the feed is the one that the run gave it
    attributes: dict[str, Any] = field(default_factory=dict)
    unjudged: dict[Phase, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    varies: bool = False  # two runs of it differ
    ops: dict[Phase, tuple[OpStats, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.survey = self.sides.tested.survey(self.call)
        self.scores: dict[tuple[Phase, str], Score] = {}
        self.pairs: dict[tuple[str, Phase, str], PairStatistics | None] = {}  # against the reference run
        self.handed: dict[Phase, float] = {}
        self._examined: dict[tuple[Phase, str], Examination] = {}
        self._dtypes = {phase: compute_dtype(self.call, self.survey, phase) for phase in PHASES}
        self.device, self.home = self.sides.tested.config.device, self.sides.against.device

    @classmethod
    def of(cls, sides: Sides, call: Call) -> "Trial":
        trial = cls(sides, call, *sides.tested.observe(call))
        if trial.survey.hidden_draws and call.stock and sides.tested.attributes(call).get("dropout"):
            # cuDNN's recurrent layers keep their masks to themselves. The same kernels run without them.
            trial = trial.with_feed(trial.feed, dropout=0.0)
            trial.survey = replace(trial.survey, hidden_draws=False, draws=[])
            trial.remarks.append("it is judged with its dropout off, since a fused op hides the masks")
        return trial

    def with_feed(self, feed: Feed, **attributes: Any) -> "Trial":
        attributes = self.attributes | attributes
        replayed = self.sides.tested.replay(self.call, feed, Setting(attributes=attributes))
        trial = Trial(self.sides, self.call, feed, replayed, False, attributes)
        trial.survey = self.survey
        return trial

    def rerun(self, **changes: Any) -> Outcome:
        """The layer once more as it was tested, but for `changes` to the setting."""
        setting = replace(Setting(attributes=self.attributes), **changes)
        return self.sides.tested.replay(self.call, self.feed, setting)

    # The two sides

    def tested(self, phase: Phase) -> Arrays:
        """The floats that this layer's own code produced."""
        return self._tested[phase]

    @cached_property
    def _tested(self) -> dict[Phase, Arrays]:
        outputs = self.call.outputs if self.recorded else self.replayed.outputs
        made = {name: outputs[name] for name in self.call.made if name in (self.replayed.outputs or outputs)}
        buffers = {name: array for name, array in self.replayed.buffers.items() if is_float(array.dtype)}
        return {"forward": made | buffers, "backward": self.replayed.grads}

    @cached_property
    def taint(self) -> Taint:
        # Weights and buffers are many. A NaN among them matters only if one comes out somewhere.
        shows = any(self.values(phase, name).exponents[-1] for phase in PHASES for name in self.tested(phase))
        given = self.feed.arguments if shows else self.feed.inputs
        parts: dict[Phase, Arrays] = {"forward": given, "backward": self.feed.cotangents}
        spoilt = {
            (phase, name): array
            for phase, arrays in parts.items()
            for name, array in arrays.items()
            if not (self._is_whole_in_sketch(array) or is_finite(array))
        }
        return Taint(self.call, self.feed, spoilt, partial(_arguments_of_twin, self.sides, self.call))

    def _is_whole_in_sketch(self, array: Array) -> bool:
        sketch = self.sketches.get(id(array))
        return sketch is not None and sketch.count == array.size

    @cached_property
    def sketches(self) -> dict[int, Sketch]:
        """Of the feed's float inputs and cotangents, by id, if the reference run was skimmed."""
        known, flowing = self.sides.sketches, [*self.feed.inputs.values(), *self.feed.cotangents.values()]
        arrays = {id(array): array for array in flowing if self.figures and is_float(array.dtype)}
        new = {key: examine(array) for key, array in arrays.items() if key not in known}
        known |= {id(it): new[id(it)].sketch for it in self.call.feed.inputs.values() if id(it) in new}
        return {key: new[key].sketch if key in new else known[key] for key in arrays}

    @property
    def twin(self) -> Call | None:
        """The same call in the reference model's run."""
        run = self.sides.reference.run
        return run.find(self.call.key) if run else None

    @property
    def figures(self) -> Figures | None:
        """Of the reference run's tensors, if that run kept no more."""
        return self.sides.reference.figures(self.call.key)

    @cached_property
    def reference_feed(self) -> Feed:
        return self.sides.reference.feed(self.call, self.sides.tested)

    @cached_property
    def reference(self) -> Outcome:
        return self.sides.reference.outcome(self.call, self.sides.tested)

    def counterpart(self, outcome: Outcome, phase: Phase, name: str) -> Array | None:
        """Another outcome's value of a tested tensor, if it has one of that shape."""
        tested, other = self.tested(phase)[name], outcome.of(phase).get(name)
        if other is None or other.shape != tested.shape or not is_float(other.dtype):
            return None
        return (
            with_masks_alike(tested, other, self.taint.given_mask)
            if self._may_be_mask(phase, name)
            else other
        )

    def examined(self, phase: Phase, name: str) -> Examination:
        """A tested tensor, against its exact value where it has one."""
        if not self._examined:
            self._examine()
        return self._examined[phase, name]

    def _examine(self) -> None:
        """All at once, so that the host waits for a GPU only once."""
        for phase in PHASES:
            exacts = self.exact.of(phase)
            for name, tested in self.tested(phase).items():
                exact = exacts.get(name)
                fits = exact is not None and exact.shape == tested.shape and is_float(exact.dtype)
                self._examined[phase, name] = examined_together(tested, exact) if fits else examine(tested)
        for name, tested in self.tested("forward").items():
            masks = self._may_be_mask("forward", name)
            if masks and (exact := self.counterpart(self.exact, "forward", name)) is not None:
                self._examined["forward", name] = examined_together(tested, exact)

    def values(self, phase: Phase, name: str) -> ValueStatistics:
        return self.examined(phase, name).values

    def _may_be_mask(self, phase: Phase, name: str) -> bool:
        return phase == "forward" and may_be_mask(self.values(phase, name), self.tested(phase)[name].dtype)

    def is_mask(self, phase: Phase, name: str) -> bool:
        """Whether a tensor holds values that stand for minus infinity."""
        if not self._may_be_mask(phase, name) or not holds_mask(self.tested(phase)[name]):
            return False
        exact = self.exact.outputs.get(name)
        return self.taint.given_mask or exact is None or holds_mask(wide(exact))

    @cached_property
    def nudged_feed(self) -> Feed:
        """On the device of the exact replays."""
        return nudged(self._feed_at_oracle(), self.call.differentiable, self.sides.seed)

    def _feed_at_oracle(self) -> Feed:
        device = self.oracle.setting.device if self.oracle else None
        return self.feed.map(lambda _, array: converted(array, device, None))

    # The exact result

    def _find_oracle(
        self, run: Run, call: Call, at_least: np.dtype | None
    ) -> tuple[Oracle, Outcome] | Crash | None:
        base = Setting(like=self.survey, attributes=self.attributes)
        # Each device has its own way to order equal values, and none is wrong.
        devices = [self.device, self.home] if self.survey.sorts else [self.home, self.device]
        devices.append("cpu")  # not every device has float64
        return first_working(candidates(run, call, base, devices, at_least), self.feed)

    @cached_property
    def own(self) -> tuple[Oracle, Outcome] | Crash | None:
        """The tested model's layer in a wider type."""
        return self._find_oracle(self.sides.tested, self.call, None)

    @cached_property
    def trusted(self) -> tuple[Oracle, Outcome] | None:
        """The reference model's layer on this feed."""
        if not (
            self.sides.separate_models
            and self.sides.reference.run
            and self.twin
            and lines_up(self.call, self.twin)
        ):
            return None
        found = self._find_oracle(
            self.sides.reference.run, self.twin, as_dtype(self.sides.tested.config.dtype)
        )
        return found if isinstance(found, tuple) else None

    @cached_property
    def _best(self) -> tuple[Oracle, Outcome] | None:
        if self.survey.hidden_draws:
            self.unjudged |= dict.fromkeys(
                PHASES, "a fused op draws random numbers that a replay cannot repeat"
            )
            return None
        found = self.trusted or self.own
        crash = found if isinstance(found, Crash) else found[1].crash if found else None
        if crash:
            reason = f"it cannot be replayed in a wider type ({crash.summary}), and no reference_model has it"
            self.unjudged |= dict.fromkeys(PHASES if found is crash else PHASES[1:], reason)
        return found if isinstance(found, tuple) else None

    @property
    def oracle(self) -> Oracle | None:
        return self._best[0] if self._best else None

    @property
    def exact(self) -> Outcome:
        return self._best[1] if self._best else Outcome()

    def shake(self, size: float, draw: int, cotangents: bool = True, **changes: Any) -> Outcome:
        """The exact result of a feed with relative noise."""
        if self.oracle is None:
            return Outcome()
        feed = shaken_feed(self._feed_at_oracle(), size, self.sides.seed + draw, cotangents=cotangents)
        return self.oracle(feed, **changes)

    @cached_property
    def shaken(self) -> Outcome:
        return self.shake(max(map(self.roundoff, PHASES)), 0)

    # The budget

    def dtype(self, phase: Phase) -> np.dtype:
        return self._dtypes[phase] or as_dtype(self.sides.tested.config.dtype)

    def roundoff(self, phase: Phase) -> float:
        return max(limits(self.dtype(phase)).roundoff, TF32_ROUNDOFF if self.tf32_errors else 0.0)

    def summing(self, phase: Phase) -> float:
        return self._summing[phase]

    @cached_property
    def _summing(self) -> dict[Phase, float]:
        longest = max((max(array.shape, default=1) for array in self.feed.arguments.values()), default=1)
        return {phase: summing_roundoff(self.dtype(phase), self.survey, phase, longest) for phase in PHASES}

    @cached_property
    def tf32_errors(self) -> dict[Phase, float]:
        return tf32_use.errors_of(self)

    def change(self, shaken: Outcome, phase: Phase, name: str) -> float:
        """How far a shaken replay moved a tensor."""
        exact, moved = self.counterpart(self.exact, phase, name), self.counterpart(shaken, phase, name)
        return 0.0 if exact is None or moved is None else compare_arrays(moved, exact).error_rms

    def budget(self, phase: Phase, name: str, size: float, change: float) -> float:
        roundoff, summing = self.roundoff(phase), self.summing(phase)
        if name in self.replayed.param_grads:  # its terms have both signs, so the sum's error follows them
            change *= 1 + summing / roundoff
        floor = max(
            limits(it).smallest_subnormal for it in (self.dtype(phase), self.tested(phase)[name].dtype)
        )
        return (roundoff + summing) * size + change + floor

    def score(self, phase: Phase, name: str) -> Score | None:
        if (phase, name) not in self.scores:
            if self.counterpart(self.exact, phase, name) is None:
                return None
            pair = self.examined(phase, name).pair
            budget = self.budget(phase, name, pair.rms, 0.0)
            if pair.error_rms > LIMIT / 4 * budget:  # otherwise it is plainly sound, and needs no shake
                budget = self.budget(phase, name, pair.rms, self.change(self.shaken, phase, name))
            self.scores[phase, name] = Score(pair, budget)
        return self.scores[phase, name]

    def budgets_of(self, outcome: Outcome, phase: Phase) -> float:
        """The worst score of another outcome of this feed."""
        worst = float("inf") if outcome.crash else 0.0
        for name in self.tested(phase):
            score, value = self.score(phase, name), self.counterpart(outcome, phase, name)
            other = self.counterpart(self.exact, phase, name)
            if score and value is not None and other is not None:
                worst = max(worst, Score(compare_arrays(value, other), score.budget).budgets)
        return worst


def _arguments_of_twin(sides: Sides, call: Call) -> Arrays:
    return sides.reference.feed(call, sides.tested).arguments
