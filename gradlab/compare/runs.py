"""Make the runs of a comparison. Each side's last is kept, so a toggle makes only the one that changed."""

from gradlab.backend import Config
from gradlab.judge.measure.sides import Sides
from gradlab.replay.engine import Engine
from gradlab.replay.reference import Reference
from gradlab.replay.run import Run
from gradlab.trace.call import Listener


class Runs:
    def __init__(self, engine: Engine, reference_engine: Engine, seed: int) -> None:
        self._engine, self._reference_engine, self._seed = engine, reference_engine, seed
        self._separate = reference_engine is not engine
        self._shared: set[str] | None = None
        if self._separate:
            self._shared = set(engine.layer_names()) & set(reference_engine.layer_names())
        self.forget()

    def forget(self) -> None:
        self._tested: Run | None = None
        self._reference: Reference | None = None

    def sides(self, on: Config, against: Config) -> Sides:
        scale, reference = on.loss_scale / against.loss_scale, self._reference
        if self._tested and self._tested.config != on:
            self._tested = None
        if reference and not (
            (reference.config, reference.scale) == (against, scale) and (self._tested or reference.reusable)
        ):
            self._reference = None
        del reference
        if not (self._tested or self._reference or self._separate):
            self._reference = self._engine.reference(against, scale, None)
        if not self._tested:
            self._tested = self._engine.record(on, self._shared)
            if self._tested.crash or (
                self._reference and self._reference.run.refusal != self._tested.refusal
            ):
                self._reference = None
        if not self._reference:
            self._reference = self._reference_engine.reference(against, scale, self._tested, self._shared)
        assert self._reference is not None
        if self._separate and not self._line_up(self._tested, self._reference):
            return self.sides(on, against)
        return Sides(self._tested, self._reference, self._separate, self._seed, self._engine.real_positions)

    def record(self, on: Config, listener: Listener) -> Run:
        """The tested run once more."""
        return self._engine.record(on, self._shared, listener)

    def _line_up(self, tested: Run, reference: Reference) -> bool:
        """Make two models' calls stand for the same code. False if that takes new runs."""
        called = [{call.layer for call in run.calls} for run in (tested, reference.run)]
        if called[0] != called[1] and not (tested.crash or reference.crash):
            self._shared = called[0] & called[1]  # a layer that only one calls counts as its parent's code
            self.forget()
            return False
        for call in tested.calls:
            if (twin := reference.run.find(call.key)) and twin.passes != call.passes:
                call.passes, twin.passes, call.is_identity, twin.is_identity = {}, {}, False, False
        return True
