"""Run a planned model on one batch, and measure its error against the reference and its memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from gradlab.backend import Config
from gradlab.backend.devices import Array, device_of, to_device
from gradlab.backend.dtypes import as_dtype, is_float
from gradlab.compare.comparer import Comparer
from gradlab.frameworks.protocols import Modes, Module, OpHooks, Tensor, paused
from gradlab.frameworks.tree import leaves, map_leaves
from gradlab.kernels.layout import copy_of
from gradlab.repair.memory import weight_bytes
from gradlab.replay.draws import Imposer
from gradlab.replay.instrument import Instrument, Site
from gradlab.replay.lifting import stand_in_constants
from gradlab.replay.padding import real_positions
from gradlab.replay.task import Task, takes
from gradlab.stats.arrays import compare_arrays, is_finite, relative_error
from gradlab.trace.call import LOSS, Arrays, Crash
from gradlab.trace.ops import Op

Metric = Callable[[Any, Any], Any]  # given the model's output and the reference's, it returns the error


@dataclass(frozen=True)
class Result:
    error: float
    bytes: int
    in_gradients: bool = False  # the gradients are further off than the outputs
    crash: str | None = None  # what the plan raised, if it could not be run


@dataclass(frozen=True)
class _Ends:
    output: Any  # as the model returns it
    gradients: Arrays
    bytes: int


class Trials:
    """Runs on one batch. All of them, and the reference, use the random numbers of the first."""

    def __init__(self, comparer: Comparer, against: Config, metric: Metric | None) -> None:
        self.task, self.framework, self.metric = comparer.engine.task, comparer.engine.task.framework, metric
        self.reference_task, self._against = comparer.reference_engine.task, against
        self.trains = self.task.loss is not None  # or the model returns a loss, which the first run shows
        self._draws: list[Array] | None = None
        self._reference: _Ends | None = None

    def measure(self, planned: Module, config: Config) -> Result:
        """A plan that cannot run has an infinite error."""
        try:
            ends = self._run(replace(self.task, model=planned), config, is_reference=False)
        except MemoryError:
            raise
        except Exception as error:  # as from a layer with narrow weights that receives a wide value
            return Result(math.inf, 0, crash=Crash("forward", error).summary)
        if self._reference is None:
            self._reference = self._run(self.reference_task, self._against, is_reference=True)
        size = ends.bytes + weight_bytes(self.framework, planned, self.trains)
        if self.metric:
            return Result(self._user_error(ends.output, config.device), size)
        outputs = self._output_error(ends.output, self._reference.output)
        gradients = _gradient_error(ends.gradients, self._reference.gradients)
        return Result(max(outputs, gradients), size, gradients > outputs)

    def reference_output(self, device: str) -> Any:
        """A copy, since a metric may change it."""
        assert self._reference
        return self._copied(self._reference.output, device)

    def floats(self, value: Any) -> dict[str, Tensor]:
        """The float tensors in an output or in arguments, without those of objects such as caches."""
        found = leaves(value, self.framework.tensor_type, "output", objects=False)
        arrays = {name: self.framework.array(tensor) for name, tensor in found.items()}
        return {
            name: found[name] for name, a in arrays.items() if a is not None and is_float(a.dtype) and a.size
        }

    @contextmanager
    def opened(self, task: Task, config: Config, hooks: OpHooks) -> Iterator[Instrument]:
        """A private copy of the task's model, with random generators of its own."""
        task = replace(task, refusal=None if task.tracked_inputs else "only the weights need gradients")
        instrument = Instrument(task, config, lifted=hooks.lifted)
        try:
            with instrument.running(
                hooks, device=config.device, tf32=config.tf32, eager=True, seed=task.seed
            ):
                yield instrument
        finally:
            instrument.release()

    def _run(self, task: Task, config: Config, is_reference: bool) -> _Ends:
        framework, config = (
            self.framework,
            replace(config, loss_scale=1 if is_reference else config.loss_scale),
        )
        hooks = OpHooks(is_reference and config.dtype == "float64", constants=stand_in_constants(set()))
        drawn: list[Array] = []
        waiting, sizes = iter(self._draws or ()), list[int]()

        def share_draws(op: Op) -> None:
            if op.random and op.phase == "backward":
                imposer.again(op)
            elif op.random and self._draws is None:
                drawn.extend(map(copy_of, op.results[:1]))
            elif op.random and op.results:
                imposer.next(waiting, op)

        def count_output(site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            before, result = len(sizes), site.placed(*args, **kwargs)
            if len(sizes) == before and site.name != LOSS:  # it called no other layer
                inside = config.layer_dtype(site.name)  # its result may have been cast back since
                least = as_dtype(inside).itemsize if inside else 0
                with paused(hooks):
                    tensors = self.floats(result).values()
                sizes.append(sum(math.prod(t.shape) * max(t.dtype.itemsize, least) for t in tensors))
            return result

        if self._draws != []:
            hooks.listeners, hooks.imposes = [share_draws], bool(self._draws)
        with self.opened(task, config, hooks) as instrument:
            imposer, instrument.handler = Imposer(instrument.randomness), count_output
            output, loss = forward(instrument)
            instrument.handler, hooks.phase = None, "backward"
            self.trains |= loss is not None
            weights, gradients = instrument.parameters(), {}
            with paused(hooks):
                kept, (starts, cotangents) = self._copied(output, None), instrument.starting_points(loss)
            if starts and weights and not self.metric:
                found = framework.gradients(starts, cotangents, list(weights.values()))
                gradients = {
                    name: grad for name, grad in zip(weights, found, strict=True) if grad is not None
                }
        if config.loss_scale != 1:
            gradients = {
                name: grad.astype(np.float64) / config.loss_scale for name, grad in gradients.items()
            }
        self._draws = drawn if self._draws is None else self._draws
        return _Ends(kept, gradients, sum(sizes))

    def _copied(self, output: Any, device: str | None) -> Any:
        framework = self.framework
        return map_leaves(
            output, framework.tensor_type, lambda _, t: framework.placed(t.detach(), device, None)
        )

    def _output_error(self, output: Any, reference: Any) -> float:
        """Of the output that is furthest off."""
        mine, theirs = self.floats(output), self.floats(reference)
        if not theirs:
            raise ValueError(
                "The model returns no floats, so it has no relative error. "
                "Pass a metric, such as metric=lambda output, reference: (output != reference).sum()."
            )
        errors = []
        for name, tensor in theirs.items():
            if name not in mine or tuple(mine[name].shape) != tuple(tensor.shape):
                return math.inf
            pair = [self.framework.array(mine[name]), self.framework.array(tensor)]
            if (real := real_positions(self.task, tuple(tensor.shape))) is not None:
                pair = [array[to_device(real, device_of(array))] for array in pair]
            errors.append(relative_error(*pair))
        return max(errors)

    def _user_error(self, output: Any, device: str) -> float:
        assert self.metric
        finite = all(is_finite(self.framework.array(tensor)) for tensor in self.floats(output).values())
        value = self.metric(output, self.reference_output(device))
        shape = tuple(value.shape) if hasattr(value, "shape") else None
        number = value.item() if shape is not None and math.prod(shape) == 1 else value
        if isinstance(number, bool) or not isinstance(number, Real):
            got = f"an array of shape {shape}" if shape and math.prod(shape) != 1 else repr(number)[:80]
            raise TypeError(
                f"metric must return one number, the error, but it returned {got}. "
                "Reduce it to a number, as in (output - reference).abs().mean()."
            )
        if number < 0:
            raise ValueError(
                f"metric must return an error of 0 or more, not {number:g}. Take its absolute value."
            )
        if math.isnan(number) and finite:
            raise ValueError(
                "metric returned NaN, although the model's output is finite. "
                "Look in it for 0 / 0, the log of a negative number, or the mean of an empty selection."
            )
        return math.inf if math.isnan(number) else float(number)


def forward(instrument: Instrument, with_loss: bool = True) -> tuple[Any, Any]:
    """The model's output, and its loss or None."""
    framework, config, loss = instrument.framework, instrument.config, instrument.loss

    def inputs_for(layer: str) -> tuple[Any, ...]:
        # A wide model receives its inputs unrounded, and so does a wide loss its target.
        instrument.dtype = as_dtype(config.layers.get(layer, config.dtype))
        return instrument.begin()

    (args, kwargs, _, _), (_, _, target, _) = inputs_for(""), inputs_for(LOSS)
    with framework.in_modes(
        Modes(True, as_dtype(config.autocast) if config.autocast else None), config.device
    ):
        output = instrument.model(*args, **kwargs)
        if loss is not None and with_loss:
            return output, loss(output) if target is None and not takes(loss, 2) else loss(output, target)
    own = leaves(output, framework.tensor_type, objects=False).get(LOSS)
    return output, None if own is None or own.shape else own


def _gradient_error(gradients: Arrays, reference: Arrays) -> float:
    """Of all parameters together. A quantised weight has no gradient, and is left out."""
    pairs = [compare_arrays(grad, reference[name]) for name, grad in gradients.items() if name in reference]
    if any(pair.disagreements for pair in pairs):
        return math.inf
    size = sum(pair.squares for pair in pairs)
    return math.sqrt(sum(pair.error_squares for pair in pairs) / size) if size else 0.0
