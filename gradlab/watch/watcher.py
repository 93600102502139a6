"""`gl.watch`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import Any, Self

from gradlab.frameworks import framework_for, frameworks
from gradlab.frameworks.imports import after_import
from gradlab.frameworks.protocols import Framework
from gradlab.report import Report
from gradlab.watch import summary
from gradlab.watch.fault import TrainingFault
from gradlab.watch.log import Log
from gradlab.watch.loop import Loop
from gradlab.watch.options import Options


class Watch:
    """What `gl.watch` returns. It can be entered again, and then goes on counting.

    Attributes:
        findings: The mistakes that did not stop training, one for each kind.
        fault: The latest `TrainingFault`, or None.
        report: A `Report` of the fault, the findings and the check of the first batch.
        path: Where the summary saved that report.
        step: The count of forward passes with gradients, from 0.
        pulses: The loss, the largest output and the gradient norm at each of the last 100 steps.
        history: Each layer's statistics, every so many steps.
    """

    def __init__(self, model: Any, optimizers: list[Any], options: Options) -> None:
        self.log = log = Log(options.keep)
        self.findings, self.history, self.pulses = log.findings, log.history, log.pulses
        self.path: Path | None = None
        self._model, self._optimizers, self._options = model, optimizers, options
        self._loops: dict[str, Loop] = {}
        self._attached: ExitStack | None = None
        self.has_ended: Callable[[], bool] = lambda: False
        self.on_error: Callable[[BaseException | None], None] = lambda error: None

    @property
    def step(self) -> int:
        return self.log.step

    @property
    def fault(self) -> TrainingFault | None:
        return self.log.fault

    @property
    def report(self) -> Report:
        return summary.report_of(self.log, list(self._loops.values()))

    def __enter__(self) -> Self:
        if self._attached:
            raise RuntimeError("This watch is already running. Use one `with` block for it at a time.")
        with ExitStack() as stack:
            self._attached = stack
            stack.callback(setattr, self, "_attached", None)
            if self._model is None:
                self._attach(frameworks()[0])
                stack.enter_context(after_import("torch", lambda: self._attach(frameworks()[-1])))
            else:
                self._attach(framework_for(self._model))
            self._attached = stack.pop_all()
        return self

    def _attach(self, framework: Framework) -> None:
        assert self._attached
        if framework.name not in self._loops:
            optimizers = [
                found for given in self._optimizers for found in framework.stepping_optimizers(given)
            ]
            self._loops[framework.name] = Loop(framework, self.log, self._options, self._model, optimizers)
        loop = self._loops[framework.name]
        loop.has_ended, loop.on_error = self.has_ended, self.on_error
        loop.attach(self._attached)

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if not self._attached:
            return
        loops = list(self._loops.values())
        try:
            with self._attached:
                for loop in loops:
                    loop.before_backward()
                    if kind is None or issubclass(kind, SystemExit):
                        loop.finish()
                    elif issubclass(kind, Exception):
                        loop.catch_up()
                if kind is None and not self._options.summary:
                    summary.note_if_blind(self.log, loops)
        finally:
            for listener in self.log.listeners:
                listener(True)
            if self._options.summary:
                words, self.path = summary.conclude(self.log, loops, self._options.folder)
                print(words, file=sys.stderr, flush=True)

    def loss(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a loss function that the watch cannot follow op by op, such as a custom autograd function."""

        @wraps(function, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            loop = next((loop for loop in self._loops.values() if loop.is_taping), None)
            return loop.run_as_one_op(function, args, kwargs) if loop else function(*args, **kwargs)

        return watched


def watch(
    model: Any = None,
    optimizer: Any = None,
    *,
    folder: str | PathLike[str] = ".",
    every: int = 100,
    spike: float | None = 100.0,
    stop: bool = True,
    stop_on_spike: bool = False,
    keep: int = 200,
    check: bool | None = None,
    summary: bool | None = None,
) -> Watch:
    """Watch the training loop inside a `with` block, without changing what it computes.

    A NaN or Inf that would reach the weights raises `TrainingFault`, with a diagnosis of that very step. A
    mistake in the loop, or a gradient spike, gives one warning and one entry in `watch.findings`.

    Args:
        model: The module that is trained. By default, every module that the block calls.
        optimizer: One optimizer, or a list. By default, every optimizer that takes a step.
        folder: Where reports are saved. An earlier file is never overwritten.
        every: Each layer's statistics are taken, and the update is inspected, every so many steps.
        spike: How many times the usual gradient norm counts as a spike. None switches that off.
        stop: With False, a NaN or Inf gives a warning, and the update is applied.
        stop_on_spike: With True, a spike raises `TrainingFault` too.
        keep: How many samples of the layers' statistics `watch.history` holds.
        check: Whether to run `gl.check` on the first batch. By default, only if no model is given.
        summary: Whether to print a summary and save a report at the end. By default, only if no model is
            given.

    Returns:
        A `Watch`.

    Example:
        >>> model = gl.nn.Linear(8, 1)
        >>> optimizer = gl.optim.SGD(model.parameters(), lr=0.1)
        >>> with gl.watch(model, optimizer) as watch:
        ...     for _ in range(3):  # zero_grad() is missing
        ...         model(gl.randn(4, 8)).mean().backward()
        ...         optimizer.step()
        >>> watch.findings[0].cause
        'stale_gradient'
    """
    if model is not None and not (hasattr(model, "_modules") and list(model.parameters())):
        raise TypeError(
            "gl.watch needs a module that has parameters, and then its optimizer. Leave both out to watch "
            "every model in the block."
        )
    optimizers = (
        [] if optimizer is None else list(optimizer) if type(optimizer) in (list, tuple) else [optimizer]
    )
    for given in optimizers:
        known = frameworks() if model is None else [framework_for(model)]
        if not any(framework.stepping_optimizers(given) for framework in known):
            raise TypeError(
                f"gl.watch cannot see the steps of a {type(given).__name__}: it is not an optimizer of the "
                "model's framework, and wraps none. Pass one that derives from its Optimizer class."
            )
    if every < 1 or keep < 1 or (spike is not None and not spike > 1):
        raise ValueError("`every` and `keep` must be at least 1, and `spike` above 1 or None.")
    directory = Path(folder).expanduser().absolute()  # the script may change its directory
    directory.mkdir(parents=True, exist_ok=True)  # now, not after 40,000 steps
    check, summary = (model is None if choice is None else choice for choice in (check, summary))
    return Watch(
        model, optimizers, Options(directory, every, spike, stop, stop_on_spike, keep, check, summary)
    )
