"""Search for the plan that meets a tolerance with the least extra memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from gradlab.backend import Config
from gradlab.backend.dtypes import as_dtype
from gradlab.frameworks.modules import walk, weights_of
from gradlab.frameworks.protocols import Module
from gradlab.repair.memory import weight_bytes
from gradlab.repair.quantised import with_float_layers
from gradlab.repair.sensitivity import Probe, Sensitivity
from gradlab.repair.trial import Result, Trials
from gradlab.replay.precision import copy_with_precision
from gradlab.report import Report
from gradlab.trace.call import LOSS

WIDER = {"float16": "float32", "bfloat16": "float32", "float32": "float64"}
_OTHER_HALF = {"float16": "bfloat16", "bfloat16": "float16"}
_SEARCH_RUNS, _ALL_RUNS = 18, 28  # the runs between them measure the trade-off
_NO_GAIN = 1e-6  # of the largest: that much is float32's own rounding

Layers = frozenset[str]


@dataclass(frozen=True)
class Point:
    """One measured plan of the trade-off. It has the layers of the points before it too."""

    added: tuple[str, ...]  # in the first point, the layers that faults need
    error: float
    extra_bytes: int
    config: Config
    float_layers: tuple[str, ...] = ()


def _is_inside(layer: str, parent: str) -> bool:
    return layer != parent and (not parent or layer.startswith(f"{parent}."))


def _outermost(layers: Iterable[str]) -> Layers:
    given = set(layers)
    return frozenset(layer for layer in given if not any(_is_inside(layer, other) for other in given))


class ToleranceSearch:
    """It chooses among the quantised layers if there are any, and otherwise among all layers."""

    def __init__(
        self,
        batches: list[Trials],
        start: Config,
        base: Config,
        quantised: list[str],
        tolerance: float,
        progress: Callable[[int, int], None],
    ) -> None:
        """`start` is what the user asked for, and `base` is that with its faults removed."""
        self._batches, self._start, self._base, self._quantised = batches, start, base, quantised
        self._tolerance, self._progress = tolerance, progress
        self._framework, self._model = batches[0].framework, batches[0].task.model
        self._narrow = base.autocast or base.dtype
        self._wide = WIDER.get(self._narrow, "float64")
        self._found: defaultdict[str, Sensitivity] = defaultdict(Sensitivity)
        self._gain: dict[str, float] = {}
        self._cost: dict[str, int] = {}
        self._results: dict[tuple[Config, Layers], Result] = {}
        self._points: dict[Layers, Point] = {}
        self._reach = 2  # how many results stay wide: see `_config`
        self.crash: str | None = None  # what the first plan raised that could not be run

    @property
    def runs(self) -> int:
        return len(self._results)

    def tradeoff(self, report: Report) -> list[Point]:
        """From the base to the cheapest plan that meets the tolerance, or else to the most accurate one."""
        first = replace(
            self._point(()), added=tuple(sorted(self._base.layers.keys() - self._start.layers.keys()))
        )
        if first.error <= self._tolerance or self._narrow == "float64" or not self._measure(self._base).bytes:
            return [first]
        if not self._estimate(report):
            return [first]
        self._search()
        points, ordered = [first], sorted(self._best(), key=lambda layer: (-self._gain[layer], layer))
        done = 0
        for count in _spread(len(ordered), max(_ALL_RUNS - self.runs, 0) + 1):
            points.append(replace(self._point(ordered[:count]), added=tuple(ordered[done:count])))
            done = count
            if points[-1].error <= self._tolerance:
                break
        return points

    def other_half(self) -> tuple[str, float] | None:
        """The other half type and its error, if it meets the tolerance without any wide layer."""
        if self._quantised or not (other := _OTHER_HALF.get(self._narrow)):
            return None
        start = self._start
        error = self._measure(
            replace(start, autocast=other) if start.autocast else replace(start, dtype=other)
        ).error
        return (other, error) if error <= self._tolerance else None

    # Measuring

    def _planned(self, config: Config, float_layers: Iterable[str] = ()) -> Module:
        reference = self._batches[0].reference_task.model
        model = with_float_layers(self._framework, self._model, reference, float_layers)
        return copy_with_precision(self._framework, model, config)

    def _measure(self, config: Config, float_layers: Layers = frozenset()) -> Result:
        """The largest error and memory among the batches."""
        if (config, float_layers) not in self._results:
            self._progress(min(self.runs, _ALL_RUNS), _ALL_RUNS)
            planned = self._planned(config, float_layers)
            results = [batch.measure(planned, config) for batch in self._batches]
            worst = max(results, key=lambda result: (result.error, bool(result.crash)))
            size = max(result.bytes for result in results) if all(r.bytes for r in results) else 0
            self._results[config, float_layers] = replace(worst, bytes=size)
        return self._results[config, float_layers]

    def _point(self, chosen: Iterable[str]) -> Point:
        layers = _outermost(chosen)
        if layers not in self._points:
            restored = layers if self._quantised else frozenset()
            while True:
                config = self._config(layers - restored, self._reach)
                result = self._measure(config, restored)
                if result.bytes or config == self._config(layers - restored, 0):
                    break
                self._reach -= 1  # a narrow layer cannot take a result that stayed wide
            self.crash = self.crash or result.crash
            extra = max(
                result.bytes - (self._measure(self._start).bytes or self._measure(self._base).bytes), 0
            )
            self._points[layers] = Point((), result.error, extra, config, tuple(sorted(restored)))
        return self._points[layers]

    def _config(self, layers: Layers, reach: int) -> Config:
        """With a `reach` of 1 the last layers' results stay wide.

        With 2, so do those passed to wide layers.
        """
        base = self._base
        config = replace(base, layers=dict.fromkeys(sorted(layers), self._wide) | dict(base.layers))

        def stays_wide(layer: str) -> bool:
            found = self._found[layer]
            passed_on = bool(found.receivers or found.is_returned) and all(
                map(config.layer_dtype, found.receivers)
            )
            return not layer or (reach > 0 and found.is_last) or (reach > 1 and passed_on)

        kept = (
            set() if base.autocast else set(filter(stays_wide, layers))
        )  # autocast leaves results in float32
        if self._batches[0].task.loss is not None and any(self._found[layer].is_last for layer in kept):
            config, kept = replace(config, layers={LOSS: self._wide, **config.layers}), {*kept, LOSS}
        return replace(config, keep_wide=tuple({*base.keep_wide, *kept}))

    # Ranking

    def _estimate(self, report: Report) -> bool:
        """Fill in each candidate's gain and cost. False if the wide model cannot be run."""
        base, trains, found = self._base, self._batches[0].trains, self._found
        exact = base if self._quantised else Config(base.device, self._wide, tf32=False)
        wide, narrow = self._planned(exact, self._quantised), self._planned(base)
        try:
            for batch in self._batches:
                Probe(batch, found, base).run(wide, exact, narrow, self._quantised)
        except Exception:
            self.crash = self._measure(exact, frozenset(self._quantised)).crash
            if self.crash:
                return False
            raise
        if self._measure(base).in_gradients:
            self._add_backward_errors(report)
        wide_layers, narrow_layers = dict(walk(wide)), dict(walk(narrow))
        growth = 0 if self._quantised else as_dtype(self._wide).itemsize - as_dtype(self._narrow).itemsize
        for layer in self._quantised or [name for name in found if name in wide_layers]:
            own = found[layer]
            inside = [part for name, part in found.items() if _is_inside(name, layer)]
            # Half of a result's rounding, since it stays wide only if the next layer is chosen too.
            share = 1.0 if own.is_last or own.is_returned or base.autocast else 0.5 * bool(own.receivers)
            self._gain[layer] = (
                own.inner + share * own.result + sum(part.inner + part.result for part in inside)
            )
            after, before = (
                weight_bytes(self._framework, each[layer], trains) for each in (wide_layers, narrow_layers)
            )
            self._cost[layer] = max(
                after - before + growth * sum(part.elements for part in (own, *inside)), 1
            )
            if (
                self._gain[layer] == 0
                and layer
                and not self._quantised
                and not weights_of(wide_layers[layer])
            ):
                del self._gain[layer]
        if base.autocast:  # norms and embeddings already run in float32
            least = _NO_GAIN * max(self._gain.values(), default=0.0)
            self._gain = {layer: gain for layer, gain in self._gain.items() if gain > least or not layer}
        return True

    def _add_backward_errors(self, report: Report) -> None:
        """The probe sees only forward. Give the layers' own errors in backward as much weight again."""
        own: defaultdict[str, float] = defaultdict(float)
        for step in report.steps:
            if step.phase == "backward" and step.layer in self._found:
                own[step.layer] += max(
                    (min(tensor.own or 0.0, 1.0) ** 2 for tensor in step.tensors), default=0.0
                )
        total = sum(found.inner + found.result for found in self._found.values()) or 1.0
        for layer, squared in own.items():
            self._found[layer].inner += total * squared / (sum(own.values()) or 1.0)

    # Searching

    def _meets(self, layers: Iterable[str]) -> bool:
        """Once the runs are used up, a plan that was not measured counts as failing."""
        layers = _outermost(layers)
        return (layers in self._points or self.runs < _SEARCH_RUNS) and self._point(
            layers
        ).error <= self._tolerance

    def _best(self) -> Layers:
        def rank(layers: Layers) -> tuple[float, int, int]:
            point = self._points[layers]
            return max(point.error, self._tolerance), point.extra_bytes, len(layers)

        return min(self._points, key=rank)

    def _search(self) -> None:
        gain, cost = self._gain, self._cost
        # Most error removed for the memory first, and the whole model last.
        ranked = sorted(gain, key=lambda layer: (not layer, -gain[layer] / cost[layer]))
        if not self._meets(ranked):
            return
        self._bisect(ranked)
        # A large layer may give more than is needed. Look for a cheaper plan without it.
        while self.runs < _SEARCH_RUNS and (chosen := self._best().intersection(ranked)):
            limit = self._points[self._best()].extra_bytes
            ranked.remove(max(sorted(chosen), key=cost.__getitem__))
            ranked = [layer for layer in ranked if cost[layer] < limit]
            self._meets(sorted(ranked, key=gain.__getitem__)[-1:])
            if self._meets(affordable := self._within(ranked, limit)):
                self._bisect(affordable)

    def _within(self, ranked: list[str], limit: int) -> list[str]:
        """Each layer in turn, if the estimated memory stays below the limit with it."""
        taken: list[str] = []
        costs: dict[str, int] = {}  # of the outermost ones
        for layer in ranked:
            others = {name: cost for name, cost in costs.items() if not _is_inside(name, layer)}
            covered = any(_is_inside(layer, name) for name in others)
            if not covered and sum(others.values()) + self._cost[layer] < limit:
                taken, costs = [*taken, layer], others | {layer: self._cost[layer]}
        return taken

    def _bisect(self, ranked: list[str]) -> None:
        """Together, these layers are enough. Measure smaller and smaller plans from among them."""
        # The last layer of the shortest prefix that is enough is needed. With it, a shorter prefix may do.
        needed: list[str] = []
        while ranked and self.runs < _SEARCH_RUNS and not self._meets(needed):
            low, high = 0, len(ranked)
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if self._meets(needed + ranked[:middle]) else (middle, high)
            needed.append(ranked[high - 1])
            ranked = [layer for layer in ranked[: high - 1] if not _is_inside(layer, needed[-1])]


def _spread(count: int, most: int) -> list[int]:
    """At most `most` numbers up to `count`, which is the last. The first half go up by one."""
    if count <= most:
        return list(range(1, count + 1))
    single = most // 2
    rest = most - single
    return [
        *range(1, single + 1),
        *(single + math.ceil((count - single) * (n + 1) / rest) for n in range(rest)),
    ]
