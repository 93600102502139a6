"""Run a fresh copy of a model, with some inputs replaced, and show each layer's call to an observer."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import Array
from gradlab.backend.dtypes import is_float
from gradlab.frameworks.modules import entries, is_heavy, walk
from gradlab.frameworks.protocols import Module, OpHooks, Tensor, TensorMeta, paused
from gradlab.frameworks.tree import leaves, named_arguments
from gradlab.kernels.layout import converted, copy_of
from gradlab.replay.instrument import Instrument, Site
from gradlab.replay.lifting import stand_in_constants
from gradlab.replay.task import Task
from gradlab.trace.call import Arrays, CallKey, Listener


@dataclass(eq=False)
class Visit:
    """One call of a layer."""

    layer: str
    index: int
    kind: str
    module: Module
    parent: "Visit | None"
    tracked: bool  # gradients were switched on
    children: list["Visit"] = field(default_factory=list)

    @property
    def key(self) -> CallKey:
        return self.layer, self.index


Tensors = dict[str, Tensor]
Observer = Callable[[Visit, Tensors], None]


class Pass:
    """Set the observers and listeners, and then call `forward`."""

    def __init__(self, instrument: Instrument, hooks: OpHooks) -> None:
        self.instrument, self.hooks, self.framework = instrument, hooks, instrument.framework
        self.before: Observer | None = None  # given a call's arguments
        self.after: Observer | None = None  # given its results
        self.visits: list[Visit] = []  # in the order in which they returned
        self.running: list[Visit] = []
        self.failed: Visit | None = None
        self._counts: Counter[str] = Counter()

    def forward(self) -> Any:
        args, kwargs, target, self.sources = self.instrument.begin()
        self.instrument.handler = self._intercept
        try:
            return self.instrument.forward(args, kwargs, target)
        finally:
            self.instrument.handler = None

    def arrays(self, tensors: Tensors, copy: bool = False) -> Arrays:
        """Those that hold floats."""
        with paused(self.hooks):
            found = {name: self.framework.array(tensor) for name, tensor in tensors.items()}
            found = {name: x for name, x in found.items() if x is not None and is_float(x.dtype) and x.size}
            return {name: copy_of(array) for name, array in found.items()} if copy else found

    def _intercept(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        framework, parent = self.framework, self.running[-1] if self.running else None
        tracked = framework.modes(self.instrument.config.device).grad
        visit = Visit(
            site.name, self._counts[site.name], framework.kind(site.module), site.module, parent, tracked
        )
        self._counts[site.name] += 1
        self._show(self.before, visit, named_arguments(args, kwargs), "")
        self.running.append(visit)
        try:
            result = site.placed(*args, **kwargs)
        except Exception:
            self.failed = self.failed if self.failed and self.failed not in self.visits else visit
            raise
        finally:
            self.running.pop()
        self._show(self.after, visit, result, "output")
        self.visits.append(visit)
        (parent.children if parent else []).append(visit)
        return result

    def _show(self, observer: Observer | None, visit: Visit, value: Any, path: str) -> None:
        if observer:
            with paused(self.hooks):
                observer(visit, leaves(value, self.framework.tensor_type, path, objects=False))


@dataclass
class Runner:
    task: Task
    config: Config
    evaluates: bool = False  # leak tests run in eval mode, since the model draws random numbers
    normalises_batches: bool = False  # found: it has a batch norm that takes the batch's statistics

    @contextmanager
    def opened(self, task: Task, listener: Listener | None = None) -> Iterator[Pass]:
        config, lifted = self.config, self.config.dtype == "float64"
        instrument = Instrument(task, config, lifted=lifted, streams=is_heavy(task.model))
        hooks = OpHooks(lifted, [listener] if listener else [], stand_in_constants(set()))
        try:
            with instrument.running(hooks, device=config.device, tf32=False, eager=True, seed=task.seed):
                yield Pass(instrument, hooks)
        finally:
            instrument.release()

    @contextmanager
    def probing(self, replaced: Mapping[int, Array], listener: Listener | None = None) -> Iterator[Pass]:
        """A pass without the loss, in which samples do not mix on purpose. `replaced` is by an input's id."""
        with self.opened(self.task.with_inputs(replaced, loss=None, target=None), listener) as run:
            with paused(run.hooks):
                if self.evaluates:
                    run.instrument.model.eval()
                for _, module in walk(run.instrument.model):
                    self._freeze_statistics(run, module)
            yield run

    def outputs(self, replaced: Mapping[int, Array], listener: Listener | None = None) -> Arrays:
        with self.probing(replaced, listener) as run:
            last: Tensors = {}

            def keep(visit: Visit, tensors: Tensors) -> None:
                if not visit.children and entries(visit.module._parameters):
                    last.clear()
                    last.update(tensors)

            run.after = keep
            results = leaves(run.forward(), run.framework.tensor_type, "output", objects=False)
            # If the model returns only its loss, use the result of its last layer with weights.
            return run.arrays(results if any(result.ndim for result in results.values()) else last, copy=True)

    def _freeze_statistics(self, run: Pass, module: Module) -> None:
        """A batch norm uses its running statistics. One that keeps none is given some."""
        if "running_mean" in module._buffers and "running_var" in module._buffers:
            keeps_none = module._buffers["running_mean"] is None
            if keeps_none and hasattr(module, "_get_no_batch_dim"):  # an instance norm mixes no samples
                return
            self.normalises_batches |= module.training or keeps_none
            module.training = False
            for name, value in (("running_mean", 0), ("running_var", 1)) if keeps_none else ():
                module._buffers[name] = self.tensor(run, np.full(module.num_features, value), False)

    def tensor(self, run: Pass, values: np.ndarray, requires_grad: bool) -> Tensor:
        array = converted(values.astype(np.float64), self.config.device, run.instrument.dtype)
        return run.framework.leaf(array, requires_grad, TensorMeta(self.config.device))
