"""Make the runs of a comparison. Each side's last is kept, so a toggle makes only the one that changed."""

from functools import partial

from gradlab.backend import Config
from gradlab.diagnose.sides import Sides
from gradlab.engines.protocol import Engine, Run, Skim

LARGE = 1 << 22  # elements of weights and inputs, beyond which the reference run is skimmed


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
        self._reference: Run | None = None
        self._skim: Skim | None = None

    def sides(self, on: Config, against: Config) -> Sides:
        scale = on.loss_scale / against.loss_scale
        self._drop_stale(on, against, scale)
        wanted = not (self._separate or self._reference or self._skim) and self._engine.size > LARGE
        early = wanted and not self._tested
        if early:  # while the tested run takes no memory yet
            self._skim = self._engine.skim_reference(against, scale, None)
        if not self._tested:
            self._tested = self._engine.record(on, self._shared)
            if self._tested.crash:
                self._reference = self._skim = None
        tested = self._tested
        if (
            wanted
            and not (self._skim or tested.crash)
            and (not early or any(it.random for it in tested.calls))
        ):
            self._skim = self._engine.skim_reference(against, scale, tested)
        if not self._skim:
            self._record_reference(against, tested)
        if self._separate and not self._line_up():
            return self.sides(on, against)
        record = partial(self._record_reference, against, tested)
        return Sides(tested, against, record, self._skim, self._separate, self._seed)

    def _drop_stale(self, on: Config, against: Config, scale: float) -> None:
        if self._tested and self._tested.config != on:
            self._tested = None
        reference, skim = self._reference, self._skim
        if reference and not (reference.config == against and (self._tested or reference.reusable)):
            self._reference = None
        if skim and not ((skim.config, skim.scale) == (against, scale) and (self._tested or skim.reusable)):
            self._skim = None

    def _record_reference(self, against: Config, tested: Run) -> Run:
        if not self._reference:
            self._reference = self._reference_engine.record_reference(against, tested, self._shared)
        return self._reference

    def _line_up(self) -> bool:
        """Make two models' calls stand for the same code. False if that takes new runs."""
        assert self._tested and self._reference
        runs = self._tested, self._reference
        called = [{call.layer for call in run.calls} for run in runs]
        if called[0] != called[1] and not any(run.crash for run in runs):
            self._shared = called[0] & called[1]  # a layer that only one calls counts as its parent's code
            self.forget()
            return False
        for call in self._tested.calls:
            if (twin := self._reference.find(call.key)) and twin.passes != call.passes:
                call.passes, twin.passes, call.is_identity, twin.is_identity = {}, {}, False, False
        return True
