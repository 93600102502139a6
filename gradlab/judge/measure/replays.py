"""One call as it was tested, exactly, and in the reference run. Each replay is made when first needed."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import as_dtype, is_float, limits
from gradlab.judge.measure.budget import compute_dtype, nudged
from gradlab.judge.measure.oracle import Oracle, candidates, first_working, lines_up
from gradlab.judge.measure.sides import Sides
from gradlab.judge.measure.taint import Taint
from gradlab.kernels.layout import converted
from gradlab.report.steps import Phase
from gradlab.stats.array_stats import ArrayStats, examine
from gradlab.stats.arrays import examined_together, holds_mask, is_finite, may_be_mask, wide, with_masks_alike
from gradlab.stats.sketch import Estimate, Sketch
from gradlab.stats.statistics import PairStatistics, ValueStatistics
from gradlab.trace.call import Arrays, Call, CallInputs, Crash, Figures, Outcome, ReplayOptions, Run

PHASES: tuple[Phase, ...] = ("forward", "backward")


@dataclass(eq=False)
class Replays:
    sides: Sides
    call: Call
    feed: CallInputs
    actual: Outcome  # in the configuration under test
    recorded: bool = True  # the feed is the one that the run gave it
    attributes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.survey = self.sides.tested.survey(self.call)
        self.pairs: dict[tuple[str, Phase, str], PairStatistics | None] = {}  # against the reference run
        self.estimates: dict[tuple[bool, Phase, str], Estimate | None] = {}  # the same, from sketches
        self.handed: dict[Phase, float] = {}
        self._examined: dict[tuple[Phase, str], ArrayStats] = {}
        self._dtypes = {phase: compute_dtype(self.call, self.survey, phase) for phase in PHASES}
        self.device, self.home = self.sides.tested.config.device, self.sides.against.device

    @classmethod
    def of(cls, sides: Sides, call: Call) -> Self:
        facts = cls(sides, call, *sides.tested.observe(call))
        if facts.survey.hidden_draws and call.builtin and sides.tested.attributes(call).get("dropout"):
            # cuDNN's recurrent layers keep their masks to themselves. The same kernels run without them.
            facts = facts.with_feed(facts.feed, dropout=0.0)
            facts.survey = replace(facts.survey, hidden_draws=False, draws=[])
        return facts

    def with_feed(self, feed: CallInputs, **attributes: Any) -> Self:
        attributes = self.attributes | attributes
        replayed = self.sides.tested.replay(self.call, feed, ReplayOptions(attributes=attributes))
        facts = type(self)(self.sides, self.call, feed, replayed, False, attributes)
        facts.survey = self.survey
        return facts

    def rerun(self, **changes: Any) -> Outcome:
        """The layer once more as it was tested, but for `changes` to the options."""
        options = replace(ReplayOptions(attributes=self.attributes), **changes)
        return self.sides.tested.replay(self.call, self.feed, options)

    def dtype(self, phase: Phase) -> np.dtype:
        return self._dtypes[phase] or as_dtype(self.sides.tested.config.dtype)

    # The two sides

    def tested(self, phase: Phase) -> Arrays:
        """The floats that this layer's own code produced."""
        return self._tested[phase]

    @cached_property
    def _tested(self) -> dict[Phase, Arrays]:
        outputs = self.call.outputs if self.recorded else self.actual.outputs
        made = {name: outputs[name] for name in self.call.made if name in (self.actual.outputs or outputs)}
        buffers = {name: array for name, array in self.actual.buffers.items() if is_float(array.dtype)}
        return {"forward": made | buffers, "backward": self.actual.grads}

    @property
    def made(self) -> list[str]:
        """The outputs among them."""
        return [name for name in self.call.made if name in self.tested("forward")]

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
        known, new = self.sides.sketches, self._unsketched
        known |= {id(it): new[id(it)].sketch for it in self.call.feed.inputs.values() if id(it) in new}
        return {key: new[key].sketch if key in new else known[key] for key in self._flowing}

    @cached_property
    def _flowing(self) -> dict[int, Array]:
        arrays = [*self.feed.inputs.values(), *self.feed.cotangents.values()] if self.figures else []
        return {id(array): array for array in arrays if is_float(array.dtype)}

    @cached_property
    def _unsketched(self) -> dict[int, ArrayStats]:
        return {key: examine(it) for key, it in self._flowing.items() if key not in self.sides.sketches}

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
    def reference_feed(self) -> CallInputs:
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

    def examined(self, phase: Phase, name: str) -> ArrayStats:
        """A tested tensor, against its exact value where it has one."""
        if not self._examined:
            self._examine()
        return self._examined[phase, name]

    def _examine(self) -> None:
        """All at once, so that the host waits for a GPU only once."""
        _ = self._unsketched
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
        # A parent may take that number from its children's dtype, which a replay leaves as it is.
        written = -limits(self.tested(phase)[name].dtype).largest in self.survey.scalars
        return self.taint.given_mask or written or exact is None or holds_mask(wide(exact))

    @cached_property
    def nudged_feed(self) -> CallInputs:
        """On the device of the exact replays."""
        return nudged(self._feed_at_oracle(), self.call.differentiable, self.sides.seed)

    def _feed_at_oracle(self) -> CallInputs:
        device = self.oracle.options.device if self.oracle else None
        return self.feed.map(lambda _, array: converted(array, device, None))

    # The exact result

    def _find_oracle(
        self, run: Run, call: Call, at_least: np.dtype | None
    ) -> tuple[Oracle, Outcome] | Crash | None:
        base = ReplayOptions(like=self.survey, attributes=self.attributes)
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
        found = None if self.survey.hidden_draws else self.trusted or self.own
        return found if isinstance(found, tuple) else None

    @cached_property
    def obstacles(self) -> dict[Phase, str]:
        """Why a phase has no exact result."""
        if crash := self.actual.crash:
            reason = f"a replay of it fails ({crash.summary})"
            return dict.fromkeys(PHASES if crash.phase == "forward" else PHASES[1:], reason)
        if self.survey.hidden_draws:
            return dict.fromkeys(PHASES, "a fused op draws random numbers that a replay cannot repeat")
        found = self._best or self.own
        if crash := found if isinstance(found, Crash) else found[1].crash if found else None:
            reason = f"it cannot be replayed in a wider type ({crash.summary}), and no reference_model has it"
            return dict.fromkeys(PHASES if found is crash else PHASES[1:], reason)
        return {}

    @property
    def oracle(self) -> Oracle | None:
        return self._best[0] if self._best else None

    @property
    def exact(self) -> Outcome:
        return self._best[1] if self._best else Outcome()


def _arguments_of_twin(sides: Sides, call: Call) -> Arrays:
    return sides.reference.feed(call, sides.tested).arguments
