"""One call as it really ran, exactly, and in the reference run.

Each replay is made when it is first needed.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from gradlab.backend.devices import Array, is_array, namespace
from gradlab.backend.dtypes import as_dtype, is_float, limits
from gradlab.judge.measure.budget import compute_dtype, nudged
from gradlab.judge.measure.oracle import Oracle, candidates, first_working, lines_up
from gradlab.judge.measure.sides import Sides
from gradlab.judge.measure.taint import Taint
from gradlab.kernels.layout import converted
from gradlab.replay.run import Run, outcome_of
from gradlab.report.steps import Phase
from gradlab.stats.array_stats import ArrayStats, examine
from gradlab.stats.arrays import examined_together, is_finite, wide
from gradlab.stats.masks import holds_mask, may_be_mask, with_masks_alike, without_masks
from gradlab.stats.sketch import Estimate, estimate
from gradlab.stats.statistics import PairStatistics, ValueStatistics
from gradlab.trace.call import Arrays, Call, CallInputs, Crash, Outcome, ReplayOptions, Value

PHASES: tuple[Phase, ...] = ("forward", "backward")


@dataclass(eq=False)
class Replays:
    sides: Sides
    call: Call
    feed: CallInputs
    recorded: bool = True  # these are the inputs that the run gave it
    attributes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.op_summary = self.call.summary
        self.pairs: dict[tuple[str, Phase, str], PairStatistics | None] = {}  # against the reference run
        self.input_errors: dict[Phase, float] = {}
        self._sketches: dict[str, ArrayStats] = {}  # of the weight gradients that were too large to keep
        self._examined: dict[tuple[Phase, str], ArrayStats] = {}
        self._finished = False
        self._dtypes = {phase: compute_dtype(self.call, self.op_summary, phase) for phase in PHASES}
        self.device, self.home = self.sides.tested.config.device, self.sides.against.device

    @classmethod
    def of(cls, sides: Sides, call: Call) -> Self:
        facts = cls(sides, call, sides.tested.feed(call))
        if not call.builtin:
            op_summary, own = facts.op_summary, facts.own
            library = (
                not op_summary.own_rules and all(op.builtin for op in op_summary.ops) and not call.compiled
            )
            facts.op_summary = replace(op_summary, pure=library and isinstance(own, tuple) and own[1].pure)
            facts.op_summary.rewrites = facts.actual.overwritten.keys() & facts.feed.params.keys()
            if isinstance(own, tuple):
                facts.own = replace(own[0], options=replace(own[0].options, like=facts.op_summary)), own[1]
        return facts

    def with_feed(self, feed: CallInputs, **attributes: Any) -> Self:
        facts = type(self)(self.sides, self.call, feed, False, self.attributes | attributes)
        facts.op_summary = self.op_summary
        return facts

    # What the layer did

    @property
    def is_plain(self) -> bool:
        """Whether its code is autograd's own ops, which write to nothing that they did not make."""
        return self.call.builtin or (self.op_summary.pure and not self.op_summary.writes)

    @property
    def runs_the_same_code(self) -> bool:
        """Whether a plain layer ran the same ops with the same constants as it does in float64, but for
        casts.
        """
        exact = self.own[1].code if isinstance(self.own, tuple) and not self.trusted else None
        if exact is None or not self.is_plain:
            return False
        mine, theirs = (
            [op for op in code if op[0] not in ("cast", "to_device")]
            for code in (self.op_summary.code, exact)
        )
        return mine == theirs

    @cached_property
    def replayed(self) -> Outcome:
        """The layer alone, as it was tested.

        Its writes are looked for, and fresh memory is filled with NaN.
        """
        guarded = self.recorded and not self.call.builtin
        return self.rerun(guard=guarded, poison=math.nan if guarded else None)

    @cached_property
    def actual(self) -> Outcome:
        """The results of the real run. A replay stands in only for what that run could not keep."""
        call = self.call
        if not self.recorded:
            return self.replayed
        real = outcome_of(call)
        if call.differentiates:
            return replace(real, input_grads=_whole(real.input_grads), param_grads=_whole(real.param_grads))
        large = {
            name: value for name, value in real.param_grads.items() if not (value is None or is_array(value))
        }
        crashed = self.sides.tested.crash and self.sides.tested.crash.phase == "backward"
        replays = not self.is_plain or large or call.unread or call.bypassed or crashed
        other = self.replayed if replays else self.own[1] if isinstance(self.own, tuple) else Outcome()
        if call.unread:
            return replace(other, outputs=real.outputs, buffers=real.buffers)

        asked = self.op_summary.own_rules and math.isinf(
            call.context.remade
        )  # a nested pass may want only some
        gradients = real.grads | {name: other.grads.get(name) for name in call.bypassed | large.keys()}
        for name in [
            name for name, value in gradients.items() if value is None and name in other.grads and asked
        ]:
            like = self.feed.arguments[name]  # its rule returned None, and alone it returns a gradient
            gradients[name] = namespace(like).zeros(like.shape, like.dtype)
        for name in large.keys() & other.grads.keys():
            self._sketches[name] = large[name]
        inputs, params = (
            {name: gradients[name] for name in names if gradients.get(name) is not None}
            for names in (self.feed.inputs, self.feed.params)
        )
        crash = other.crash if replays else None
        return replace(
            real,
            input_grads=inputs,
            param_grads=params,
            connected=other.connected,
            overwritten=other.overwritten,
            crash=crash,
        )

    @cached_property
    def sketch_gaps(self) -> dict[str, Estimate]:
        """For each gradient that a replay stands in for, how far that is from the sketch of the real one."""
        gaps = {
            name: estimate(self.examined("backward", name).sketch, real.sketch)
            for name, real in self._sketches.items()
        }
        return {name: gap or Estimate(0.0, math.inf, 0, 1) for name, gap in gaps.items()}

    def recorded_value(self, phase: Phase, name: str) -> Value | None:
        """A tested tensor as the run keeps it, which outlives this measurement."""
        call = self.call
        if not self.recorded or (phase == "backward" and call.unread):
            return None
        return (
            call.gradients if phase == "backward" else call.buffers if name in call.buffers else call.outputs
        ).get(name)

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
        outputs = self.actual.outputs or self.call.outputs
        made = {name: outputs[name] for name in self.call.made if name in outputs}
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
            if not self._is_finite(array)
        }
        return Taint(self.call, self.feed, spoilt, partial(_arguments_of_twin, self.sides, self.call))

    def _is_finite(self, array: Array) -> bool:
        sketched = id(array) in self._sketched and self.sides.distances.sketch(array).count == array.size
        return sketched or is_finite(array)

    @cached_property
    def _sketched(self) -> set[int]:
        """The float inputs and cotangents, by id, that will be compared with the reference run's by
        their sketches.
        """
        if not self.recorded or self.sides.reference.run.replayable:
            return set()
        feed = self.call.feed
        arrays = [
            array for array in (*feed.inputs.values(), *feed.cotangents.values()) if is_float(array.dtype)
        ]
        for array in arrays:
            self.sides.distances.prepare(array)
        return set(map(id, arrays))

    @cached_property
    def twin(self) -> Call | None:
        """The same call in the reference run."""
        return self.sides.reference.run.find(self.call.key)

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
            with_masks_alike(tested, other, self.taint.given_mask, self.sides.absorbs_masks)
            if self.may_be_mask(phase, name)
            else other
        )

    def examined(self, phase: Phase, name: str) -> ArrayStats:
        """A tested tensor, against its exact value where it has one."""
        if not self._finished:
            self.finish()
        return self._examined[phase, name]

    def start(self) -> None:
        """Queue the replay and all the statistics, so that the host waits for a GPU only once."""
        if self._examined:
            return
        _ = self._sketched
        for phase in PHASES:
            exacts = self.exact.of(phase)
            for name, tested in self.tested(phase).items():
                exact = exacts.get(name)
                fits = exact is not None and exact.shape == tested.shape and is_float(exact.dtype)
                self._examined[phase, name] = examined_together(tested, exact) if fits else examine(tested)

    def finish(self) -> None:
        """Read those statistics."""
        self.start()
        self._finished = True
        for stats in self._examined.values():
            _ = stats.values
        for name, tested in self.tested("forward").items():
            if (
                self.may_be_mask("forward", name)
                and self.counterpart(self.exact, "forward", name) is not None
            ):
                values, exact = self.values("forward", name), self.exact.of("forward")[name]
                unmasked = examined_together(
                    *without_masks(tested, exact, self.taint.given_mask, self.sides.absorbs_masks)
                )
                vars(unmasked).update(
                    values=values,
                    sketch=self._examined["forward", name].sketch,
                    other_sketch=self._examined["forward", name].other_sketch,
                )
                self._examined["forward", name] = unmasked

    def values(self, phase: Phase, name: str) -> ValueStatistics:
        return self.examined(phase, name).values

    def may_be_mask(self, phase: Phase, name: str) -> bool:
        return phase == "forward" and may_be_mask(self.values(phase, name), self.tested(phase)[name].dtype)

    def is_mask(self, phase: Phase, name: str) -> bool:
        """Whether a tensor holds values that stand for minus infinity."""
        if not self.may_be_mask(phase, name) or not holds_mask(self.tested(phase)[name]):
            return False
        exact = self.exact.outputs.get(name)
        # A parent may take that number from its children's dtype, which a replay leaves as it is.
        written = -limits(self.tested(phase)[name].dtype).largest in self.op_summary.scalars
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
        base = ReplayOptions(like=self.op_summary, attributes=self.attributes)
        # Each device has its own way to order equal values, and none is wrong.
        devices = [self.device, self.home] if self.op_summary.sorts else [self.home, self.device]
        devices.append("cpu")  # not every device has float64
        audit = self.recorded and at_least is None and not call.builtin
        return first_working(candidates(run, call, base, devices, at_least), self.feed, audit)

    @cached_property
    def own(self) -> tuple[Oracle, Outcome] | Crash | None:
        """The tested model's layer in a wider type."""
        return None if self.call.differentiates else self._find_oracle(self.sides.tested, self.call, None)

    @cached_property
    def trusted(self) -> tuple[Oracle, Outcome] | None:
        """The reference model's layer on this feed."""
        if (
            not (self.sides.separate_models and self.twin and lines_up(self.call, self.twin))
            or self.call.differentiates
        ):
            return None
        found = self._find_oracle(
            self.sides.reference.run, self.twin, as_dtype(self.sides.tested.config.dtype)
        )
        return found if isinstance(found, tuple) else None

    @cached_property
    def _best(self) -> tuple[Oracle, Outcome] | None:
        found = None if self.op_summary.hidden_draws else self.trusted or self.own
        return found if isinstance(found, tuple) else None

    @cached_property
    def obstacles(self) -> dict[Phase, str]:
        """Why a phase has no exact result."""
        if self.call.differentiates:
            return dict.fromkeys(
                PHASES, "the layer differentiates through other layers, so it cannot be rerun alone"
            )
        if crash := self.actual.crash:
            reason = f"rerunning the layer alone fails ({crash.summary})"
            return dict.fromkeys(PHASES if crash.phase == "forward" else PHASES[1:], reason)
        if self.op_summary.hidden_draws:
            return dict.fromkeys(PHASES, "a fused op draws random numbers that cannot be reproduced")
        found = self._best or self.own
        if crash := found if isinstance(found, Crash) else found[1].crash if found else None:
            reason = (
                f"the layer cannot run in a higher precision ({crash.summary}), and no reference_model has "
                "a matching layer"
            )
            return dict.fromkeys(PHASES if found is crash else PHASES[1:], reason)
        return {}

    @property
    def oracle(self) -> Oracle | None:
        return self._best[0] if self._best else None

    @property
    def exact(self) -> Outcome:
        return self._best[1] if self._best else Outcome()


def _whole(values: Arrays) -> Arrays:
    return {name: value for name, value in values.items() if is_array(value)}


def _arguments_of_twin(sides: Sides, call: Call) -> Arrays:
    return sides.reference.feed(call, sides.tested).arguments
