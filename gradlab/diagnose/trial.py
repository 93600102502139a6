"""One call of one layer on trial: the replays that the checks share, each made when first needed."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import as_dtype, float32, is_float, limits
from gradlab.backend.tf32 import TF32_ROUNDOFF
from gradlab.diagnose.arrays import (
    compare_arrays,
    describe_values,
    holds_mask,
    mask_level,
    relative_error,
    wide,
    with_masks_alike,
)
from gradlab.diagnose.budget import LIMIT, Score, compute_dtype, nudged, shaken_feed, summing_roundoff
from gradlab.diagnose.oracle import Oracle, candidates, first_working, lines_up
from gradlab.diagnose.taint import Taint
from gradlab.engines.layout import converted
from gradlab.engines.protocol import Arrays, Call, Crash, Feed, Outcome, Run, Setting
from gradlab.engines.survey import is_product
from gradlab.kernels.statistics import PairStatistics, ValueStatistics
from gradlab.trace.steps import OpStats, Phase

PHASES: tuple[Phase, ...] = ("forward", "backward")


@dataclass(frozen=True)
class Sides:
    tested: Run
    reference: Run
    separate_models: bool
    seed: int
    try_fixes: bool = True


@dataclass(eq=False)
class Trial:
    sides: Sides
    call: Call
    twin: Call | None  # the same call in the reference run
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
        self.taint = Taint(self.call, self.feed, self.twin.feed.arguments if self.twin else {})
        self.scores: dict[tuple[Phase, str], Score] = {}
        self._values: dict[tuple[Phase, str], ValueStatistics] = {}
        self._pairs: dict[tuple[str, Phase, str], PairStatistics | None] = {}
        self._dtypes = {phase: compute_dtype(self.call, self.survey, phase) for phase in PHASES}
        self.device, self.home = self.sides.tested.config.device, self.sides.reference.config.device

    @classmethod
    def of(cls, sides: Sides, call: Call, twin: Call | None) -> "Trial":
        return cls(sides, call, twin, *sides.tested.observe(call))

    def with_feed(self, feed: Feed, **attributes: Any) -> "Trial":
        replayed = self.sides.tested.replay(self.call, feed, Setting(attributes=attributes))
        return Trial(self.sides, self.call, self.twin, feed, replayed, False, attributes)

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
    def reference(self) -> tuple[Feed, Outcome]:
        """The reference run's feed and results, with gradients in the tested run's loss scale."""
        if self.twin is None:
            return Feed(), Outcome()
        feed, outcome = self.sides.reference.observe(self.twin)
        outcome = replace(outcome, outputs=self.twin.outputs)
        ratio = self.sides.tested.config.loss_scale / self.sides.reference.config.loss_scale
        if ratio == 1:
            return feed, outcome

        def scaled(arrays: Arrays) -> Arrays:
            return {name: wide(array) * ratio for name, array in arrays.items()}

        grads: Any = {"input_grads": scaled(outcome.input_grads), "param_grads": scaled(outcome.param_grads)}
        return replace(feed, cotangents=scaled(feed.cotangents)), replace(outcome, **grads)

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

    def values(self, phase: Phase, name: str) -> ValueStatistics:
        if (phase, name) not in self._values:
            self._values[phase, name] = describe_values(self.tested(phase)[name])
        return self._values[phase, name]

    def total(self, phase: Phase, name: str) -> PairStatistics | None:
        """The tested tensor against the reference run's."""
        return self._against_reference("total", self.tested(phase)[name], phase, name)

    def inherited(self, phase: Phase, name: str) -> PairStatistics | None:
        """The exact tensor against the reference run's."""
        return self._against_reference("inherited", self.counterpart(self.exact, phase, name), phase, name)

    def _against_reference(
        self, label: str, array: Array | None, phase: Phase, name: str
    ) -> PairStatistics | None:
        if (label, phase, name) not in self._pairs:
            reference = self.counterpart(self.reference[1], phase, name)
            self._pairs[label, phase, name] = (
                None if array is None or reference is None else compare_arrays(array, reference)
            )
        return self._pairs[label, phase, name]

    def _may_be_mask(self, phase: Phase, name: str) -> bool:
        values, array = self.values(phase, name), self.tested(phase)[name]
        return phase == "forward" and (values.infs > 0 or values.largest >= -mask_level(array.dtype))

    def is_mask(self, phase: Phase, name: str) -> bool:
        """Whether a tensor holds values that stand for minus infinity."""
        if not self._may_be_mask(phase, name) or not holds_mask(self.tested(phase)[name]):
            return False
        exact = self.exact.outputs.get(name)
        return self.taint.given_mask or exact is None or holds_mask(wide(exact))

    @cached_property
    def nudged_feed(self) -> Feed:
        return nudged(self.feed, self.call.differentiable, self.sides.seed)

    def handed_error(self, phase: Phase) -> float:
        """How far the worst part of the feed is from the reference run's, relatively."""
        return self._handed_errors[phase]

    @cached_property
    def _handed_errors(self) -> dict[Phase, float]:
        def worst(mine: Arrays, theirs: Arrays) -> float:
            errors = [0.0]
            for name, array in mine.items():
                if is_float(array.dtype) and name in theirs and theirs[name].shape == array.shape:
                    errors.append(relative_error(array, theirs[name]))
                    if not errors[-1] < 0.1 and holds_mask(array):
                        errors[-1] = relative_error(array, with_masks_alike(array, theirs[name], True))
            return max(errors)

        theirs = self.reference[0]
        return {
            "forward": worst(self.feed.inputs, theirs.inputs),
            "backward": worst(self.feed.cotangents, theirs.cotangents),
        }

    # The exact result

    def _find_oracle(
        self, run: Run, call: Call, at_least: np.dtype | None
    ) -> tuple[Oracle, Outcome] | Crash | None:
        base = Setting(like=self.survey, attributes=self.attributes)
        return first_working(candidates(run, call, base, [self.home, self.device], at_least), self.feed)

    @cached_property
    def own(self) -> tuple[Oracle, Outcome] | Crash | None:
        """The tested model's layer in a wider type."""
        return self._find_oracle(self.sides.tested, self.call, None)

    @cached_property
    def trusted(self) -> tuple[Oracle, Outcome] | None:
        """The reference model's layer on this feed."""
        if not (self.sides.separate_models and self.twin and lines_up(self.call, self.twin)):
            return None
        found = self._find_oracle(self.sides.reference, self.twin, as_dtype(self.sides.tested.config.dtype))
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
        device = self.oracle.setting.device
        feed = self.feed.map(lambda _, array: converted(array, device, None))
        return self.oracle(shaken_feed(feed, size, self.sides.seed + draw, cotangents=cotangents), **changes)

    @cached_property
    def shaken(self) -> Outcome:
        return self.shake(max(map(self.roundoff, PHASES)), 0)

    # The budget

    def dtype(self, phase: Phase) -> np.dtype:
        return self._dtypes[phase] or as_dtype(self.sides.tested.config.dtype)

    def roundoff(self, phase: Phase) -> float:
        return max(limits(self.dtype(phase)).roundoff, TF32_ROUNDOFF if self.tf32_errors else 0.0)

    def summing(self, phase: Phase) -> float:
        longest = max((max(array.shape, default=1) for array in self.feed.arguments.values()), default=1)
        return summing_roundoff(self.dtype(phase), self.survey, phase, longest)

    @cached_property
    def tf32_errors(self) -> dict[Phase, float]:
        """How much the results change when TF32 is switched off, if the layer uses it."""
        config = self.sides.tested.config
        products = self.call.compiled or any(
            is_product(op) and float32 in op.dtypes for op in self.survey.ops
        )
        if (
            config.device == "cpu"
            or config.tf32 is False
            or self.dtype("backward") != float32
            or not products
        ):
            return {}
        strict = self.rerun(tf32=False)
        errors: dict[Phase, float] = {}
        for phase in PHASES:
            for name, array in self.replayed.of(phase).items():
                error = (
                    relative_error(array, strict.of(phase).get(name, array)) if is_float(array.dtype) else 0.0
                )
                # Gradients that are zero in exact arithmetic differ by any amount; they say nothing of TF32.
                if TF32_ROUNDOFF / 64 < error < TF32_ROUNDOFF * 8 * LIMIT:
                    errors[phase] = max(error, errors.get(phase, 0.0))
        return errors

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
            if (exact := self.counterpart(self.exact, phase, name)) is None:
                return None
            pair = compare_arrays(self.tested(phase)[name], exact)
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
