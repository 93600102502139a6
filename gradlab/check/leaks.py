"""The four leak tests: between samples, from later positions, from padding, and between documents."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from gradlab.backend.devices import Array, to_numpy
from gradlab.backend.dtypes import limits
from gradlab.check.batch import Batch
from gradlab.check.locate import Origin, locate, perturbing
from gradlab.check.probes import Probe, moved_elements, spread, with_other_values
from gradlab.check.runner import Runner
from gradlab.replay.failures import reraise_if_fatal
from gradlab.report import Finding
from gradlab.report.findings import Cause

TESTS: dict[Cause, str] = {
    "batch_leak": "leaks between samples",
    "future_leak": "leaks from later positions",
    "padding_leak": "leaks from padding",
    "document_leak": "leaks between documents",
}
_FIXES: dict[Cause, str] = {
    "batch_leak": (
        "Check the axis of each softmax, mean and reshape here, and `batch_first=True` on attention and "
        "recurrent layers. If the input's axis 0 is not its batch, pass `batch_axis`."
    ),
    "future_leak": (
        "Mask every later position, as `tril(0)` does, pad a convolution on the left only, and avoid "
        "bidirectional layers."
    ),
    "padding_leak": "Use the padding mask here, or remove the padding with `pack_padded_sequence`.",
    "document_leak": (
        "Give this layer the documents' boundaries, as a block-diagonal mask or by resetting its state, "
        "or do not pack sequences for this model. Attention in transformers reads the boundaries from "
        "`position_ids` only with `use_cache=False` and no `attention_mask`."
    ),
}
_ROUNDINGS = 1 << 13  # in float64. Experts that get other batches add their terms in another order
_NEARLY_CAUSAL = 2  # positions


@dataclass
class Leaks:
    runner: Runner
    batch: Batch
    checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        wide = self.runner.config.dtype == "float64"
        self.tolerance = limits(self.runner.config.dtype).roundoff * (_ROUNDINGS if wide else 16)
        self._outputs = {name: x for name, x in self.runner.outputs({}).items() if x.ndim}
        if self.batch.decoded is not None:  # the others are the encoder's
            self._outputs = dict(list(self._outputs.items())[:1])
        self._repeats: bool | None = None
        self._doubt_the_batch_axis()

    @property
    def axes(self) -> tuple[int | None, int | None]:
        return self.batch.batch_axis, self.batch.time_axis

    def size(self, data: Array) -> tuple[int, int]:
        samples, positions = (
            1 if axis is None or axis >= data.ndim else data.shape[axis] for axis in self.axes
        )
        return samples, positions

    def _doubt_the_batch_axis(self) -> None:
        batch, shapes = self.batch, [output.shape for output in self._outputs.values()]
        if batch.batch_axis == 0 and batch.data.ndim > 1 and shapes and not batch.is_stated:
            samples, second = batch.data.shape[:2]
            if shapes[0][0] == second and samples not in shapes[0]:
                batch.unclear = f"the input has the shape {batch.data.shape}, and the output has {shapes[0]}"
                batch.batch_axis = None

    def is_causal(self) -> bool:
        probe = self.after(self.size(self.batch.data)[1] // 2)
        return not any(probe.leaks(moved, is_output=True) for moved in list(self._moved(probe).values())[:1])

    def findings(self) -> Iterator[Finding]:
        for cause, probes in self.tests().items():
            if isinstance(probes, str):
                self.notes.append(f"Not checked for {TESTS[cause]}: {probes}")
            else:
                yield from self._test(cause, probes)
        if self.batch.causal is None and not self.batch.unclear:
            yield from self._nearly_causal()

    def tests(self) -> dict[Cause, list[Probe] | str]:
        """Each test's probes, or why it does not apply."""
        batch = self.batch
        if batch.unclear and batch.time_axis != 0:
            return dict.fromkeys(
                TESTS, f"the batch axis is unclear, since {batch.unclear}. Pass `batch_axis`."
            )
        return {
            "batch_leak": self._between_samples(),
            "future_leak": self._from_the_future(),
            "padding_leak": self._from_padding(),
            "document_leak": self._between_documents(),
        }

    # The probes

    def probe(
        self, cause: Cause, replaced: np.ndarray, protected: np.ndarray, data: Array | None = None
    ) -> Probe:
        batch, seed = self.batch, self.runner.task.seed
        arrays = [batch.data if data is None else data]
        for other in batch.others if cause == "batch_leak" else ():
            samples = self.size(batch.data)[0]
            # The samples of a recurrent state lie along its second axis.
            if self.size(other)[0] == samples and other.shape[:2].count(samples) <= batch.data.shape[
                :2
            ].count(samples):
                arrays.append(other)
        real = self.grid(batch.real)
        inputs = {}
        for array in arrays:
            allowed = (
                spread(real, self.axes, array.shape) if real is not None and array is batch.data else None
            )
            inputs[id(array)] = with_other_values(
                array, spread(replaced, self.axes, array.shape), allowed, seed
            )
        return Probe(cause, replaced, protected, self.axes, inputs, pools=cause == "padding_leak")

    def grid(self, given: np.ndarray | None) -> np.ndarray | None:
        """An array along the input's leading axes, as samples by positions."""
        if given is None:
            return None
        shape = self.batch.data.shape
        whole = np.broadcast_to(given.reshape(given.shape + (1,) * (len(shape) - given.ndim)), shape)
        axes = [axis for axis in self.axes if axis is not None]
        first = whole[tuple(slice(None) if axis in axes else 0 for axis in range(len(shape)))]
        return (first if axes == sorted(axes) else first.T).reshape(self.size(self.batch.data))

    def _between_samples(self) -> list[Probe] | str:
        if (samples := self.size(self.batch.data)[0]) < 2:
            return "the batch has one sample. Give it two or more."
        first = (np.arange(samples) < samples // 2)[:, None]
        return [self.probe("batch_leak", half, ~half) for half in (first, ~first)]

    def after(self, cut: int) -> Probe:
        samples, positions = self.size(self.batch.data if self.batch.decoded is None else self.batch.decoded)
        later = np.broadcast_to(np.arange(positions) >= cut, (samples, positions))
        real = self.grid(self.batch.real) if self.batch.decoded is None else None
        return self.probe("future_leak", later, ~later if real is None else ~later & real, self.batch.decoded)

    def _from_the_future(self) -> list[Probe] | str:
        batch = self.batch
        positions = self.size(batch.data if batch.decoded is None else batch.decoded)[1]
        if not batch.causal:
            return "pass `causal=True` if no output may depend on a later position."
        if positions < 2:
            return "the input has one position. Give it more, or pass `time_axis`."
        # A leak inside a block of positions shows only at a cut inside that block.
        cuts = dict.fromkeys(
            cut for cut in (positions // 2 | 1, positions - 1, positions // 4 * 2, 1) if 0 < cut < positions
        )
        return [self.after(cut) for cut in cuts]

    def _from_padding(self) -> list[Probe] | str:
        batch = self.batch
        if (real := self.grid(batch.real)) is None or real.all():
            return "pass an `attention_mask` that has padding."
        return [self.keeping_padding(self.probe("padding_leak", ~real, real))]

    def keeping_padding(self, probe: Probe) -> Probe:
        """A model that is given no mask may find its padding by its value, which must then stay."""
        batch, real = self.batch, self.grid(self.batch.real)
        if real is None or batch.reads_mask or not (probe.replaced & ~real).any():
            return probe
        padding = to_numpy(batch.data)[spread(~real, self.axes, batch.data.shape)]
        return replace(probe, inputs={}, inside=True) if len(np.unique(padding)) == 1 else probe

    def _between_documents(self) -> list[Probe] | str:
        if (documents := self.grid(self.batch.documents)) is None:
            return "pass `document_ids` if the sequences are packed."
        numbers = np.stack([np.unique(row, return_inverse=True)[1] for row in documents])
        if not numbers.any():
            return "each sequence holds one document."
        real = self.grid(self.batch.real)
        sides = [numbers % 2 == 0, numbers % 2 == 1]
        return [self.probe("document_leak", side, ~side if real is None else ~side & real) for side in sides]

    # Running them

    def _moved(self, probe: Probe) -> dict[str, Array]:
        after = self.runner.outputs(probe.inputs, perturbing(probe))
        pairs = ((name, before, after.get(name)) for name, before in self._outputs.items())
        return {
            name: moved_elements(before, now, self.tolerance)
            for name, before, now in pairs
            if now is not None and now.shape == before.shape
        }

    def _leaks(self, probe: Probe, moved: Array) -> bool | None:
        if probe.cause == "padding_leak" and self.batch.decoded is not None:  # its positions are all real
            return bool(moved.any())
        return probe.leaks(moved, is_output=True)

    def _test(self, cause: Cause, probes: list[Probe]) -> Iterator[Finding]:
        examined, reason = (
            False,
            "no output has the input's samples and positions along its axes. Pass the input that you "
            "want tested as the first argument, or pass `time_axis`.",
        )
        refused = False
        for probe in probes:
            try:
                moved = self._moved(probe)
            except Exception as error:
                reraise_if_fatal(error)
                refused = True
                reason = f"the model does not accept the perturbed input ({type(error).__name__}: {error})."
                continue
            verdicts = {name: self._leaks(probe, change) for name, change in moved.items()}
            if cause in ("future_leak", "document_leak") and moved:  # a final state depends on all positions
                leading = next(iter(moved.values())).shape[:2]
                verdicts = {name: v for name, v in verdicts.items() if moved[name].shape[:2] == leading}
            if not any(change.any() for change in moved.values()) and cause != "padding_leak" and moved:
                reason = "the outputs do not depend on the input at all."
                continue
            examined |= any(verdict is not None for verdict in verdicts.values())
            if leaking := [name for name, verdict in verdicts.items() if verdict]:
                if self._is_repeatable():
                    self.checked.append(TESTS[cause])
                    yield self._finding(probe, leaking[0])
                    return
                examined, reason = (
                    False,
                    "the model is not deterministic: repeated runs on the same input give different outputs.",
                )
                break
        if examined and not refused:
            self.checked.append(TESTS[cause])
        else:
            self.notes.append(f"Not checked for {TESTS[cause]}: {reason}")

    def _is_repeatable(self) -> bool:
        if self._repeats is None:
            nothing = np.zeros((1, 1), bool)
            moved = self._moved(Probe("batch_leak", nothing, nothing, self.axes))
            self._repeats = not any(change.any() for change in moved.values())
        return self._repeats

    def _nearly_causal(self) -> Iterator[Finding]:
        """A model that reads far back, and only a position or two ahead, was probably meant to be causal."""
        samples, positions = self.size(self.batch.data)
        if positions < 6 or self.batch.data.ndim > 3:
            return
        try:
            ahead = self._reach(last := self.after(positions - 1), later=False)
            if not 0 < ahead < positions - 2:
                return
            first = np.broadcast_to(np.arange(positions) == 0, (samples, positions))
            if self._reach(self.probe("future_leak", first, ~first), later=True) < min(
                2 * ahead + 1, positions - 1
            ):
                return
        except Exception as error:
            reraise_if_fatal(error)
            return
        origin = locate(self.runner, last, self.tolerance)
        if 0 < _positions_ahead(last, origin) <= _NEARLY_CAUSAL and self._is_repeatable():
            finding = self._describe(last, origin, "output")
            evidence = (
                f"{finding.evidence} The rest of the model is causal. Pass `causal=True` to make this an "
                "error."
            )
            yield replace(finding, severity="warning", evidence=evidence)

    def _reach(self, probe: Probe, later: bool) -> int:
        """How many positions the change spreads over, in the first output."""
        grids = (
            list(probe.grids(moved))
            if (moved := next(iter(self._moved(probe).values()), None)) is not None
            else []
        )
        places = [np.flatnonzero((grid & probe.protected).any(0)) for grid in grids]
        last = probe.protected.shape[1] - 1
        return min((int(p[-1] if later else last - p[0]) if len(p) else 0 for p in places), default=0)

    def _finding(self, probe: Probe, output: str) -> Finding:
        return self._describe(probe, locate(self.runner, probe, self.tolerance), output)

    def _describe(self, probe: Probe, origin: Origin, output: str) -> Finding:
        code = f"`{origin.site.code}`" if origin.site.code else "this layer"
        place = f"In {code}" + (f" (op `{origin.op}`)" if origin.op else "")
        replaced = {
            "batch_leak": "some samples",
            "future_leak": f"the positions from {probe.replaced[0].argmax()} onwards (axis {probe.axes[1]})",
            "padding_leak": "the padding",
            "document_leak": "one document",
        }[probe.cause]
        evidence = (
            f"{place}, {_what_reads_what(probe, origin)}. Perturbing {replaced} also changes parts of "
            f"the model's `{output}` that must stay the same."
        )
        # The functional form of a batch norm cannot be switched to running statistics.
        is_meant = "batch_norm" in (origin.op or "")
        layer, call = origin.visit.key
        return Finding(
            layer,
            "forward",
            "warning" if is_meant else "error",
            probe.cause,
            evidence,
            "No change is needed if this batch norm is in training mode."
            if is_meant
            else _FIXES[probe.cause],
            call,
            origin.op,
            origin.site.source or None,
        )


def _positions_ahead(probe: Probe, origin: Origin) -> int:
    if origin.grid is None or not (places := np.flatnonzero((origin.grid & probe.protected).any(0))).size:
        return 0
    return int(probe.replaced[0].argmax() - places[0])


def _what_reads_what(probe: Probe, origin: Origin) -> str:
    if probe.cause == "future_leak":
        ahead, cut = _positions_ahead(probe, origin), int(probe.replaced[0].argmax())
        if not 0 < ahead < cut:
            return "a position reads later positions"
        return (
            "position t reads position t + 1"
            if ahead == 1
            else f"position t reads positions up to t + {ahead}"
        )
    return {
        "batch_leak": "each sample reads other samples of its batch",
        "padding_leak": "real positions read the padding",
        "document_leak": "a document reads other documents packed into the same sequence",
    }[probe.cause]
