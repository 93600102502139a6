"""Find the fewest layers that must run in a wider type, and the loss scale."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from gradlab.backend import Config
from gradlab.backend.dtypes import as_dtype
from gradlab.compare.comparer import Comparer
from gradlab.compare.inspector import RUN_LOCK
from gradlab.compare.pipeline import Progress
from gradlab.compare.progress import progress_bar
from gradlab.compare.request import Request
from gradlab.compare.selection import Accept, Patterns, Selection, accepted_pairs
from gradlab.explain.fixes import BY_PRECISION
from gradlab.explain.reruns import new_crash, why_not_run
from gradlab.frameworks import framework_for
from gradlab.frameworks.modules import walk
from gradlab.repair.memory import size_text
from gradlab.repair.quantised import is_packed, quantised_layers, with_float_layers
from gradlab.repair.source import config_code
from gradlab.repair.tolerance import WIDER, Point, ToleranceSearch
from gradlab.repair.trial import Metric, Trials
from gradlab.replay.precision import copy_with_precision
from gradlab.replay.task import is_numbers
from gradlab.report import Finding, Report
from gradlab.report.text import called, plural
from gradlab.trace.call import LOSS

_MOST_ROUNDS = 64
_LEAST_SCALE = 2.0**-12


def with_precision(model: Any, config: Config | str) -> Any:
    """Return a copy of a model that runs under a configuration.

    Args:
        model: A PyTorch or gradlab module. It is not changed.
        config: The device and dtype. Each layer in `config.layers` gets its own dtype, with casts around it.

    Example:
        >>> config = gl.Config("cpu", "float16", layers={"1": "float32"})
        >>> model = gl.with_precision(nn.Chain(nn.Linear(4, 4), nn.LayerNorm(4)), config)
        >>> model(gl.randn(2, 4, dtype="float16")).dtype
        dtype('float16')
    """
    config, framework = Config.parse(config), framework_for(model)
    if not isinstance(model, framework.module_type):
        raise TypeError("Only a module has layers to cast. Wrap the function in one, such as nn.Lambda.")
    framework.require_device(replace(config, autocast=None))
    Selection([*(name for name, _ in walk(model)), LOSS], None, None, None).require_layers(config.layers)
    return copy_with_precision(framework, model, config)


@dataclass(repr=False)
class Plan:
    config: Config
    report: Report  # under the plan: of the first batch that still fails, or else of the first
    runs: int  # configurations tried
    extra_bytes: int  # for the wide layers' weights, outputs and gradients
    tolerance: float | None = None
    tradeoff: tuple[Point, ...] = ()  # with a tolerance: the measured plans that lead up to this one
    other_half: tuple[str, float] | None = None  # the other half type and its error, if that alone would do
    reference_model: Any = None  # where `float_layers` come from
    not_run: dict[str, str] = field(default_factory=dict)  # by layer: why a wider dtype could not be tried

    @property
    def error(self) -> float | None:
        """As measured under this plan. None without a tolerance."""
        return self.tradeoff[-1].error if self.tradeoff else None

    @property
    def float_layers(self) -> tuple[str, ...]:
        """The quantised layers to leave in float, starting with the one that adds most error."""
        chosen = self.tradeoff[-1].float_layers if self.tradeoff else ()
        return tuple(layer for point in self.tradeoff[1:] for layer in point.added if layer in chosen)

    @property
    def layers(self) -> dict[str, str]:
        return dict(self.config.layers)

    @property
    def loss_scale(self) -> float:
        return self.config.loss_scale

    @property
    def ok(self) -> bool:
        return self.report.ok and (self.tolerance is None or self.tradeoff[-1].error <= self.tolerance)

    def apply(self, model: Any) -> Any:
        """A copy of the model that runs as planned.

        Your loop must still apply autocast and the loss scale.
        """
        if self.float_layers:
            framework = framework_for(model)
            Selection([name for name, _ in walk(model)], None, None, None).require_layers(self.float_layers)
            model = with_float_layers(framework, model, self.reference_model, self.float_layers)
        return with_precision(model, self.config)

    @property
    def code(self) -> str:
        lines = [f"model = gl.with_precision(model, {config_code(self.config)})"]
        if self.float_layers:
            lines[:0] = [
                f"for name in {list(self.float_layers)!r}:",
                "    model.set_submodule(name, reference_model.get_submodule(name))",
            ]
        if self.config.autocast:
            lines.append(f"# Run forward under autocast to {self.config.autocast}, as before.")
        if LOSS in self.layers:
            lines.append(f"# Cast the output to {self.layers[LOSS]} before the loss.")
        if self.loss_scale != 1:
            lines.append(
                f"loss_scale = {self.loss_scale:g}  # (loss.float() * loss_scale).backward(); "
                "divide the update by it"
            )
        return "\n".join(lines)

    def __repr__(self) -> str:
        if self.float_layers:
            change = f"Leave {plural(len(self.float_layers), 'layer')} in float"
        elif "" in self.layers:
            change = f"Run the whole model in {self.layers['']}"
        else:
            change = f"Run {plural(len(self.layers.keys() - {LOSS}), 'layer')} in a wider dtype"
            change += ", and the loss too" * (LOSS in self.layers)
        change += f", for {size_text(self.extra_bytes)} more memory"
        if not (self.layers or self.float_layers):
            failure = "No layer is changed" if self.not_run else "A wider dtype did not help in any layer"
            change = "No layer needs a wider dtype" if self.ok else failure
        lines = [
            f"{change}. Found in {plural(self.runs, 'run')}.",
            *self._tolerance_lines(),
        ]
        for layer, why in self.not_run.items():
            what = f"with {called(layer)} in" if layer else "in"
            lines.append(f"The model could not be run {what} a wider dtype. {why}")
        for finding in _errors([self.report]):
            outcome = (
                "This fault remains" if finding.layer in self.not_run else "A wider dtype does not fix this"
            )
            lines.append(f"{outcome}: {finding}")
        comments = "\n".join(f"# {line}" for line in "\n".join(lines).splitlines())
        return f"{comments}\n{self.code}"

    def _tolerance_lines(self) -> Iterator[str]:
        if self.tolerance is None or self.error is None:
            return
        if self.error <= self.tolerance:
            yield f"The error is {self.error:.3g}, within the tolerance of {self.tolerance:g}."
        else:
            outcome = "is not met" if self.not_run else "cannot be met"
            yield (
                f"The tolerance of {self.tolerance:g} {outcome}. The best plan has an error of "
                f"{self.error:.3g}."
            )
        yield f"{'error':>10}  {'more memory':>13}  layers added"
        for point in self.tradeoff:
            names = ", ".join(layer or "(the whole model)" for layer in point.added) or "(none)"
            yield f"{point.error:>10.3g}  {size_text(point.extra_bytes):>13}  {names}"
        if self.other_half:
            dtype, error = self.other_half
            yield f"Or use {dtype}: on these inputs its error is {error:.3g}, with no layer in a wider type."


def plan_precision(
    model: Any,
    inputs: Any,
    on: Config | str | None = None,
    against: Config | str = "cpu/float64",
    loss: Any = None,
    target: Any = None,
    reference_model: Any = None,
    seed: int = 0,
    *,
    tolerance: float | None = None,
    metric: Metric | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    accept: Accept = None,
    progress: bool | Progress = True,
) -> Plan:
    """Find the layers that must run in a wider dtype, and the loss scale, for a model to have no fault.

    The other arguments are those of `compare`. A list of inputs, with a list of targets, stands for several
    batches.

    Args:
        tolerance: The largest error to allow. The plan then also meets it, with as little extra memory as
            the search finds. For a quantised model with its float `reference_model`, the plan says which
            layers to leave in float.
        metric: `metric(output, reference)` returns the error as one number. It receives both outputs as the
            model returns them. The default is the relative error of the outputs, without padding, or that of
            the parameters' gradients if there is a loss and it is larger.

    Returns:
        A `Plan`. Print it for code to paste, or call `plan.apply(model)` for a copy that runs as planned.

    Example:
        >>> example = gl.examples.load("rmsnorm_overflow")
        >>> gl.plan_precision(example.model, example.inputs, on="cpu/float16").layers
        {'0': 'float32'}
        >>> plan = gl.plan_precision(example.model, example.inputs, on="cpu/float16", tolerance=0.01)
        >>> plan.ok and plan.error <= 0.01
        True
    """
    request = Request(model, inputs, loss, target, reference_model, seed, include, exclude, accept)
    batches = [(inputs, target)]
    if isinstance(inputs, list) and not is_numbers(inputs):
        targets = [None] * len(inputs) if target is None else target
        if not inputs or not isinstance(targets, list) or len(targets) != len(inputs):
            raise ValueError(
                f"There are {len(inputs)} batches. Give at least one, and a list of as many targets."
            )
        batches = list(zip(inputs, targets, strict=True))
    requests = [replace(request, inputs=x, target=y) for x, y in batches]
    with progress_bar(progress) as bar:
        return plan_for(requests, on, against, bar.advance, tolerance, metric)


def plan_for(
    requests: list[Request],
    on: Config | str | None,
    against: Config | str,
    progress: Progress,
    tolerance: float | None = None,
    metric: Metric | None = None,
) -> Plan:
    """`plan_precision`, with one request for each batch."""
    _require_tolerance(tolerance, metric)
    if tolerance is None:
        return _without_faults([*map(Comparer, requests)], on, against, progress)[0]
    return _within_tolerance(requests, on, against, float(tolerance), metric, progress)


def _require_tolerance(tolerance: Any, metric: Any) -> None:
    if tolerance is None and metric is not None:
        raise ValueError(
            "A metric was given without a tolerance. Pass the largest error to allow, as in tolerance=0.01."
        )
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real | None):
        raise TypeError(f"tolerance must be a number, such as 0.01, not {tolerance!r}.")
    if tolerance is not None and not 0 <= float(tolerance) < math.inf:
        raise ValueError(f"tolerance must be a finite number, 0 or more, such as 0.01, not {tolerance!r}.")
    if metric is not None and (isinstance(metric, type) or not callable(metric)):
        raise TypeError(
            f"metric must be a function metric(output, reference) that returns a number, not {metric!r}."
        )


def _without_faults(
    comparers: list[Comparer], on: Config | str | None, against: Config | str, progress: Progress
) -> tuple[Plan, "_Search"]:
    start, reference = comparers[0].configs(on, against)
    search = _Search(comparers, reference, progress)
    try:
        config = search.prune(search.widen(start), start)
    finally:
        search.forget()
    report = search.report(config)
    not_run = search.not_run(config)
    return Plan(config, report, len(search.tried), _extra_bytes(report), not_run=not_run), search


def _within_tolerance(
    requests: list[Request],
    on: Config | str | None,
    against: Config | str,
    tolerance: float,
    metric: Metric | None,
    progress: Progress,
) -> Plan:
    model, original = requests[0].model, requests[0].reference_model
    framework, quantised = framework_for(model, requests[0].inputs), []
    trusted = model if original is None else original
    if isinstance(trusted, framework.module_type) and any(is_packed(layer) for _, layer in walk(trusted)):
        raise ValueError(
            "A quantised model cannot be the reference. Pass it as `model`, and its float original as "
            "`reference_model=`."
        )
    if isinstance(model, framework.module_type) and isinstance(original, framework.module_type):
        quantised = quantised_layers(framework, model, original)
    # A quantised layer is meant to differ from its original. The tolerance says by how much.
    accept = [*accepted_pairs(requests[0].accept), *((layer, "mismatch") for layer in quantised)]
    requests = [replace(request, accept=accept) for request in requests]
    comparers = [*map(Comparer, requests)]
    plan, faults = _without_faults(comparers, on, against, progress)
    start, reference = comparers[0].configs(on, against)
    batches = [Trials(comparer, reference, metric) for comparer in comparers]
    search = ToleranceSearch(batches, start, plan.config, quantised, tolerance, progress)
    with RUN_LOCK, comparers[0].engine.guarded({start.device, reference.device}):
        points = search.tradeoff(plan.report)
        last = points[-1]
        other_half = search.other_half() if last.config != start or last.error > tolerance else None
    if last.float_layers:
        mixed = with_float_layers(framework, model, original, last.float_layers)
        faults = _Search(
            [Comparer(replace(request, model=mixed)) for request in requests], reference, progress
        )
    try:
        report = faults.report(last.config)
    finally:
        faults.forget()
    runs, original = plan.runs + search.runs, original if last.float_layers else None
    not_run = {} if report.ok else plan.not_run
    if search.crash and last.error > tolerance:
        not_run = {"": f"It raised {search.crash.rstrip('.')}."} | not_run
    return Plan(
        last.config, report, runs, last.extra_bytes, tolerance, tuple(points), other_half, original, not_run
    )


def _errors(reports: list[Report]) -> list[Finding]:
    return [finding for report in reports for finding in report.findings if finding.severity == "error"]


class _Search:
    def __init__(self, comparers: list[Comparer], against: Config, progress: Progress | None) -> None:
        self.comparers, self.against, self.progress = comparers, against, progress
        self.tried: dict[Config, list[Report]] = {}

    def reports(self, config: Config) -> list[Report]:
        if config not in self.tried:
            self.tried[config] = []
            for comparer in self.comparers:
                self.tried[config].append(
                    comparer.report(config, self.against, self.progress, confirm_fixes=False)
                )
                if len(self.comparers) > 1:  # or memory would grow with the batches
                    comparer.forget()
        return self.tried[config]

    def report(self, config: Config) -> Report:
        reports = self.reports(config)
        return next((report for report in reports if not report.ok), reports[0])

    def forget(self) -> None:
        for comparer in self.comparers:
            comparer.forget()

    def faults(self, config: Config) -> set[tuple[str, str, str]]:
        return {(error.layer, error.phase, error.cause) for error in _errors(self.reports(config))}

    def crash(self, config: Config) -> Finding | None:
        """One that the configuration has, and the first one that was tried has not."""
        return new_crash(_errors(next(iter(self.tried.values()))), _errors(self.reports(config)))

    def not_run(self, config: Config) -> dict[str, str]:
        """Why, for each layer that is still at fault and with which no wider configuration could be run."""
        reasons = {}
        for layer in dict.fromkeys(error.layer for error in _errors(self.reports(config))):
            crashes = [self.crash(tried) for tried in self.tried if layer in tried.layers]
            if crashes and all(crashes) and crashes[-1]:
                reasons[layer] = why_not_run(crashes[-1])
        return reasons

    def widen(self, start: Config) -> Config:
        """Answer every finding at once, round after round, until none is left that precision could mend."""
        config, refusing = start, set[str]()
        for _ in range(_MOST_ROUNDS):
            proposal = config
            for report in self.reports(config):
                for finding in _errors([report]):
                    # One step a round for each layer, however many batches and phases show its fault.
                    if _entry(proposal, finding.layer) == _entry(config, finding.layer):
                        proposal = _answer(proposal, finding, report)
            # A layer that raises in the wider dtype would hide whether the other layers' changes help.
            if (crash := self.crash(config)) and crash.layer in config.layers.keys() - start.layers.keys():
                refusing.add(crash.layer)
                proposal = config
            if (proposal := _without(proposal, refusing)) in self.tried:
                break
            config = proposal
        running = (tried for tried in self.tried if not self.crash(tried))
        return min(running, key=lambda tried: (len(self.faults(tried)), len(tried.layers)))

    def prune(self, config: Config, start: Config) -> Config:
        """Drop whatever can be dropped, until nothing can."""
        remaining = self.faults(config)
        while simpler := next(
            (other for other in _simpler(config, start) if self.faults(other) <= remaining), None
        ):
            config = simpler
        return config


def _entry(config: Config, layer: str) -> tuple[str | None, bool]:
    return config.layers.get(layer), layer in config.keep_wide


def _set(config: Config, layer: str, dtype: str, keep_wide: bool) -> Config:
    kept = {*config.keep_wide, layer} if keep_wide else set(config.keep_wide)
    return replace(config, layers={**config.layers, layer: dtype}, keep_wide=tuple(kept))


def _without(config: Config, layers: set[str]) -> Config:
    others = {name: dtype for name, dtype in config.layers.items() if name not in layers}
    return replace(config, layers=others, keep_wide=tuple(set(config.keep_wide) - layers))


def _answer(config: Config, finding: Finding, report: Report) -> Config:
    """The next thing to try against a finding."""
    layer, narrow = finding.layer, report.on.autocast or report.on.dtype
    worked = {remedy.kind: remedy.value for remedy in finding.remedies if remedy.worked}
    if "loss_scale" in worked:
        return replace(config, loss_scale=float(worked["loss_scale"]))
    # A layer with narrow weights that is handed a wide value raises. It is the one to narrow it again.
    if finding.cause not in BY_PRECISION and not (finding.cause == "crash" and report.on.keep_wide):
        return config
    dtype, kept = _entry(config, layer)
    widest = max(
        [config.layers[name] for name in config.keep_wide] + [WIDER.get(narrow, "float64")], key=_bytes
    )
    needed = str(worked.get("dtype", widest))
    if dtype is None or _bytes(needed) > _bytes(dtype):
        return _set(config, layer, needed, _needs_wide_result(finding, report))
    if finding.phase == "backward" and finding.cause == "overflow" and config.loss_scale > _LEAST_SCALE:
        return replace(config, loss_scale=report.on.loss_scale / 16)
    if not kept and finding.cause in ("overflow", "underflow", "saturation"):
        return _set(config, layer, dtype, True)
    # The bits are lost before the layer: widen the nearest one in front that still narrows its result.
    order = [step.layer for step in report.steps if step.phase == "forward"]
    earlier = [
        name
        for name in order[: order.index(layer)]
        if name not in config.keep_wide and not name.startswith(f"{layer}.")
    ]
    return _set(config, earlier[-1], dtype, True) if earlier and not finding.remedies else config


def _needs_wide_result(finding: Finding, report: Report) -> bool:
    step = next(step for step in report.steps if finding in report.findings_at(step))
    spilled = any(
        tensor.tested.infs and any(op.guilty and op.shape == tensor.shape for op in step.ops[-1:])
        for tensor in step.tensors
    )
    return finding.phase == "forward" and finding.cause == "overflow" and spilled


def _simpler(config: Config, start: Config) -> Iterator[Config]:
    for layer in sorted(config.layers.keys() - start.layers.keys()):
        yield _without(config, {layer})
    if config.loss_scale != start.loss_scale:
        yield replace(config, loss_scale=start.loss_scale)


def _bytes(dtype: str) -> int:
    return as_dtype(dtype).itemsize


def _extra_bytes(report: Report) -> int:
    config, total = report.on, 0
    for step in report.steps:
        extra = _bytes(config.layer_dtype(step.layer) or config.dtype) - _bytes(config.dtype)
        for tensor in step.tensors:
            copies = 2 * (step.call == 0) if tensor.role == "param_grad" else 1  # the weight and its gradient
            stored = max(extra, _bytes(tensor.tested.dtype) - _bytes(config.dtype))
            total += copies * stored * math.prod(tensor.shape)
    return total
