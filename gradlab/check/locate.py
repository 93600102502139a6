"""Find the layer and the op at which a probe's change first reaches a protected element."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from gradlab.backend.devices import Array, device_of, to_device
from gradlab.backend.dtypes import is_float
from gradlab.check.probes import Probe, moved_elements
from gradlab.check.runner import Pass, Runner, Tensors, Visit
from gradlab.judge.measure.source import Site, current_site
from gradlab.kernels.layout import copy_of
from gradlab.trace.call import Arrays, CallKey, Listener, Op


def perturbing(probe: Probe) -> Listener | None:
    """For a model that finds its padding from the input's values, which must then stay as they are."""
    pending = [probe.replaced.T if (probe.axes[1] or 0) < (probe.axes[0] or 0) else probe.replaced]

    def listen(op: Op) -> None:
        result = op.results[0] if op.results else None
        if not (
            pending and result is not None and (op.is_product or op.name == "embedding") and result.ndim > 1
        ):
            return
        grid = pending[0]
        if grid.shape == result.shape[:2] or grid.size == result.shape[0]:
            rows = grid.reshape(result.shape[: 2 if grid.shape == result.shape[:2] else 1])
            offsets = np.sin(np.arange(1, result.shape[-1] + 1))
            change = rows.reshape(rows.shape + (1,) * (result.ndim - rows.ndim)) * offsets
            result[...] = (result + to_device(change, device_of(result))).astype(result.dtype)
            pending.clear()

    return listen if probe.inside else None


@dataclass
class Seen:
    """What a probe did to one call."""

    enters: bool = False  # an argument leaks already
    leaves: bool | None = None  # None if the axes of its results cannot be read
    grid: np.ndarray | None = None  # the samples and positions of its first result that moved


@dataclass
class Origin:
    visit: Visit
    grid: np.ndarray | None
    op: str | None = None
    site: Site = field(default_factory=Site)


def baseline(runner: Runner, arguments: bool) -> dict[tuple[CallKey, bool], Arrays]:
    """Each call's results, and with `arguments` those too."""
    kept: dict[tuple[CallKey, bool], Arrays] = {}
    with runner.probing({}) as run:
        run.after = lambda visit, tensors: kept.update({(visit.key, True): run.arrays(tensors, copy=True)})
        if arguments:
            run.before = lambda visit, tensors: kept.update(
                {(visit.key, False): run.arrays(tensors, copy=True)}
            )
        run.forward()
    return kept


def observe(
    runner: Runner, probe: Probe, kept: dict[tuple[CallKey, bool], Arrays], tolerance: float
) -> tuple[list[Visit], dict[CallKey, Seen]]:
    seen: dict[CallKey, Seen] = {}

    def changes(visit: Visit, tensors: Tensors, returned: bool) -> Iterator[Array]:
        before = kept.get((visit.key, returned), {})
        for name, array in run.arrays(tensors).items():
            if name in before and before[name].shape == array.shape:
                yield moved_elements(before[name], array, tolerance)

    def before(visit: Visit, tensors: Tensors) -> None:
        seen[visit.key] = Seen(any(probe.leaks(moved) for moved in changes(visit, tensors, False)))

    def after(visit: Visit, tensors: Tensors) -> None:
        moved = list(changes(visit, tensors, True))
        # A further result with other leading axes, such as a final state, may well depend on all positions.
        alike = (x for x in moved if probe.cause == "batch_leak" or x.shape[:2] == moved[0].shape[:2])
        verdicts = [verdict for verdict in map(probe.leaks, alike) if verdict is not None]
        seen[visit.key].leaves = any(verdicts) if verdicts else None
        seen[visit.key].grid = probe.best_grid(moved[0]) if moved else None

    with runner.probing(probe.inputs, perturbing(probe)) as run:
        run.before, run.after = before, after
        run.forward()
    return run.visits, seen


def locate(runner: Runner, probe: Probe, tolerance: float) -> Origin:
    visits, seen = observe(runner, probe, baseline(runner, True), tolerance)

    def inside(parent: Visit) -> tuple[Visit, np.ndarray | None] | None:
        """From the outside in, so that a change which goes nowhere is passed over."""
        for child in parent.children:
            if seen[child.key].enters:
                return parent, seen[child.key].grid
            if seen[child.key].leaves is not False and (found := inside(child)):
                return found
        return (parent, seen[parent.key].grid) if seen[parent.key].leaves else None

    visit, grid = inside(visits[-1]) or (visits[-1], None)
    origin = Origin(visit, grid)
    _find_op(runner, probe, origin, tolerance)
    return origin


def _find_op(runner: Runner, probe: Probe, origin: Origin, tolerance: float) -> None:
    def own_ops(
        inputs: dict[int, Array], first: Listener | None, receive: Callable[[Op, Site], None]
    ) -> None:
        passes: list[Pass] = []

        def listen(op: Op) -> None:
            if first:
                first(op)
            is_own = passes and passes[0].running and passes[0].running[-1].key == origin.visit.key
            if is_own and not op.view and op.results and is_float(op.results[0].dtype) and op.results[0].size:
                receive(op, current_site() or Site())

        with runner.probing(inputs, listen) as run:
            passes.append(run)
            run.forward()

    kept: dict[tuple[str, object], list[Array]] = {}
    own_ops(
        {},
        None,
        lambda op, site: kept.setdefault((op.name, site.position), []).append(copy_of(op.results[0])),
    )

    def compare(op: Op, site: Site) -> None:
        earlier = kept.get((op.name, site.position))
        if origin.op or not earlier or (before := earlier.pop(0)).shape != op.results[0].shape:
            return
        moved = moved_elements(before, op.results[0], tolerance)
        if probe.leaks(moved):
            origin.op, origin.site = op.name, site
            grid = probe.best_grid(moved)
            origin.grid = origin.grid if grid is None else grid

    own_ops(probe.inputs, perturbing(probe), compare)
