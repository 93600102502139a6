"""One forward and backward pass as training runs it, with all that the checks of gradient flow need."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import is_float
from gradlab.check import loss, units
from gradlab.check.batch import Batch
from gradlab.check.provenance import Provenance, Source
from gradlab.check.runner import Pass, Runner, Tensors, Visit
from gradlab.frameworks.modules import as_stored, entries, join, plain_attributes, walk, weights_of
from gradlab.frameworks.protocols import Tensor, paused
from gradlab.judge.measure.source import Site, current_site
from gradlab.judge.measure.summaries import summary_of
from gradlab.kernels.layout import place_in_memory
from gradlab.replay.failures import reraise_unless_the_models
from gradlab.report import Finding
from gradlab.report.steps import Role, TensorStats
from gradlab.stats.statistics import value_statistics
from gradlab.trace.call import LOSS, CallKey, Op

_CHOICES = ("topk", "argmax", "max", "sort", "nonzero", "multinomial")


@dataclass(frozen=True)
class Barrier:
    """An op that lets no gradient through."""

    kind: Literal["cut", "zero", "step"]
    op: str
    site: Site
    layers: int  # the bits of those that lie before it
    from_input: bool = False  # it acts on an input, before any weight does


@dataclass
class TrainingPass:
    runner: Runner
    batch: Batch
    tracks_inputs: bool = True
    filled: frozenset[str] = frozenset()  # weights that get random values, in place of zeros

    visits: list[Visit] = field(default_factory=list)
    outputs: dict[CallKey, TensorStats] = field(default_factory=dict)
    incoming: dict[CallKey, TensorStats] = field(default_factory=dict)  # the gradient of each call's result
    gradients: dict[str, TensorStats] = field(default_factory=dict)  # of the weights that got one
    input_gradients: dict[str, float] = field(default_factory=dict)  # of those that could have got one
    trainable: list[str] = field(default_factory=list)
    unregistered: dict[str, str] = field(
        default_factory=dict
    )  # attributes that hide weights, and their layers
    bits: dict[str, int] = field(default_factory=dict)
    barriers: list[Barrier] = field(default_factory=list)
    choosing: set[str] = field(default_factory=set)  # layers that choose by a value or at random
    findings: list[Finding] = field(default_factory=list)
    draws: bool = False
    convolves_input: bool | None = None  # its first product is a convolution over the input's last axis
    has_loss: bool = False
    crash: tuple[Exception, Visit | None, bool] | None = None  # and whether it was in backward

    def run(self) -> "TrainingPass":
        self._provenance = Provenance()
        self._last: object = None  # the latest result, and where it was made
        self._given: dict[Visit, list[Array]] = {}
        task = self.runner.task.with_inputs({}, refusal=None if self.tracks_inputs else "as given")
        with self.runner.opened(task, self._listen) as run:
            self._run = run
            run.before, run.after = self._before, self._after
            try:
                self._step(run)
            except Exception as error:
                reraise_unless_the_models(error, run.hooks)
                self.crash = error, run.failed, run.hooks.phase == "backward"
            self.visits = run.visits
        del self._run, self._provenance, self._given
        return self

    @property
    def unreached(self) -> bool:
        """Whether some weight has no gradient, or one of zeros. That explains the inputs' too."""
        return any(
            name not in self.gradients or not self.gradients[name].tested.largest for name in self.trainable
        )

    def _step(self, run: Pass) -> None:
        with paused(run.hooks):
            self._fill(run)
            weights = {
                name: w for name, w in self._weights(run).items() if run.framework.outline(w) is not None
            }
            self.trainable = list(weights)
            for name, weight in weights.items():
                weight.register_hook(partial(self._keep_gradient, name))
            hidden = self._hidden_weights(run)
        result = run.forward()
        with paused(run.hooks):
            outputs, cotangents = run.instrument.starting_points(result)
            self.has_loss = len(outputs) == 1 and not outputs[0].shape
        run.hooks.phase = "backward"
        run.hooks.listeners.clear()
        if outputs:
            run.framework.backward(outputs, cotangents, [*run.sources, *weights.values(), *hidden])

    def _weights(self, run: Pass) -> dict[str, Tensor]:
        named = weights_of(run.instrument.model)
        if run.instrument.loss is not None:
            named |= {join(LOSS, name): weight for name, weight in weights_of(run.instrument.loss).items()}
        return {name: weight for name, weight in named.items() if weight.requires_grad}

    def _fill(self, run: Pass) -> None:
        generator = np.random.default_rng(self.runner.task.seed)
        for layer, module in walk(run.instrument.model) if self.filled else ():
            for key, weight in entries(module._parameters):
                if join(layer, key) in self.filled:
                    values = generator.uniform(0.01, 0.1, tuple(weight.shape))
                    module._parameters[key] = self.runner.tensor(run, values, True)

    def _hidden_weights(self, run: Pass) -> list[Tensor]:
        """Those in a plain list or dict. They count only if they turn out to get a gradient."""
        framework, model, found = run.framework, run.instrument.model, []
        kind: Any = framework.tensor_type
        known = set(map(id, weights_of(model).values()))
        for layer, module in walk(model):
            for key, value in plain_attributes(module).items():
                for item in _items(value):
                    held = weights_of(item).values() if isinstance(item, framework.module_type) else [item]
                    for weight in held:
                        is_leaf = isinstance(weight, kind) and weight.requires_grad and weight.is_leaf
                        if is_leaf and id(weight) not in known:
                            weight.register_hook(partial(self._note_unregistered, join(layer, key), layer))
                            found.append(weight)
        return found

    def _note_unregistered(self, name: str, layer: str, _: object) -> None:
        self.unregistered[name] = layer

    def _stats(self, name: str, role: Role, value: Any) -> TensorStats | None:
        with paused(self._run.hooks):
            array = self._run.framework.autograd.array(value) if role != "output" else value
            if array is None or not array.size or not is_float(array.dtype):
                return None
            return TensorStats(
                name, role, array.shape, summary_of(array.size, array.dtype.name, value_statistics(array))
            )

    def _keep_gradient(self, name: str, gradient: Any) -> None:
        if gradient is not None and (stats := self._stats(name.rpartition(".")[2], "param_grad", gradient)):
            earlier = self.gradients.get(name)
            self.gradients[name] = (
                earlier if earlier and earlier.tested.largest > stats.tested.largest else stats
            )

    def _keep_incoming(self, key: CallKey, gradient: Any) -> None:
        if gradient is not None and (stats := self._stats("output", "input_grad", gradient)):
            self.incoming[key] = stats

    def _keep_input_gradient(self, name: str, gradient: Any) -> None:
        if gradient is not None and (stats := self._stats(name, "input_grad", gradient)):
            self.input_gradients[name] = math.inf if stats.tested.nans else stats.tested.largest

    def _before(self, visit: Visit, tensors: Tensors) -> None:
        run = self._run
        if visit.parent is None and visit.layer != LOSS:
            for name, tensor in tensors.items():
                if (array := run.framework.array(tensor)) is not None:
                    self._provenance.mark_input(array)
                if tensor.requires_grad:
                    self.input_gradients[name] = 0.0
                    tensor.register_hook(partial(self._keep_input_gradient, name))
        if any(weight.requires_grad for _, weight in entries(visit.module._parameters)):
            self.bits.setdefault(visit.layer, 1 << len(self.bits))
        if not visit.tracked and (visit.parent is None or visit.parent.tracked):
            self.barriers.append(Barrier("cut", "no_grad", current_site() or Site(), 0))
        if not visit.module._modules and not as_stored(visit.module._parameters) and len(tensors) == 1:
            self._given[visit] = units.channel_bounds(next(iter(run.arrays(tensors).values()), None))

    def _after(self, visit: Visit, tensors: Tensors) -> None:
        arrays, bounds = self._run.arrays(tensors), self._given.pop(visit, None)
        if not visit.tracked and self.barriers:
            place = max((i for i, b in enumerate(self.barriers) if b.op == "no_grad"), default=None)
            if place is not None:
                barrier = self.barriers[place]
                self.barriers[place] = replace(barrier, layers=barrier.layers | self.bits.get(visit.layer, 0))
        for name, array in list(arrays.items())[:1]:
            if stats := self._stats(name, "output", array):
                self.outputs[visit.key] = stats
                self.findings += units.dead_units(visit, bounds, array, stats)
            if tensors[name].requires_grad:
                tensors[name].register_hook(partial(self._keep_incoming, visit.key))

    def _listen(self, op: Op) -> None:
        if not self._run.running:
            return
        visit, provenance = self._run.running[-1], self._provenance
        self.draws |= op.random
        if op.random or op.name in _CHOICES:
            self.choosing |= {running.layer for running in self._run.running}
        if self.convolves_input is None and op.is_product and op.operands:
            self.convolves_input = "conv" in op.name and op.operands[0].shape[:2] == self.batch.data.shape[:2]
        in_loss = self._run.running[0].layer == LOSS
        self.findings += loss.check_op(op, visit, in_loss, provenance, self.batch)
        bit = self.bits.get(visit.layer, 0)
        if kind := self._barrier(op):
            from_input = provenance.of(op.operands[0]) == Source(varies=True)
            self.barriers.append(
                Barrier(
                    kind, op.name, current_site() or Site(), provenance.layers_behind(op) | bit, from_input
                )
            )
        provenance.note(op, visit.layer, bit)
        if not op.view and op.results:
            self._last = place_in_memory(op.results[0]), current_site()

    def _barrier(self, op: Op) -> Literal["cut", "zero", "step"] | None:
        if op.in_function or not op.operands:
            return None
        if op.untracked or (op.host_read and is_float(op.operands[0].dtype)):
            # PyTorch also detaches an op's result, to save it for backward.
            is_saved = self._last == (place_in_memory(op.operands[0]), current_site())
            return None if is_saved else "cut"
        if op.name == "mul":
            constants = (x for x in op.operands if self._provenance.of(x) == Source())
            return "zero" if 0 in op.scalars or any(not x.any() for x in constants) else None
        return "step" if op.is_step and is_float(op.operands[0].dtype) else None


def _items(value: Any, depth: int = 0) -> list[Any]:
    if isinstance(value, dict | list | tuple) and depth < 3:
        return [
            x
            for item in (value.values() if isinstance(value, dict) else value)
            for x in _items(item, depth + 1)
        ]
    return [value]
