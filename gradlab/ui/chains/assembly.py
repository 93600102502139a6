"""Turn a tree of layers into a model, finding each layer's sizes, shape and mistakes on the way."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradlab import nn
from gradlab.autograd import Tensor, no_grad, tensor
from gradlab.autograd.random import using_generator
from gradlab.backend.dtypes import float32, is_float
from gradlab.examples import Example
from gradlab.frameworks import framework_for
from gradlab.replay.copying import placed_copy
from gradlab.ui.chains import data, palette, weights
from gradlab.ui.chains.data import Data, Made
from gradlab.ui.chains.layers import EMPTY, Layer

_NOTHING = Made(None, "None")


class LossId(NamedTuple):
    """How a file names the loss that the Lab was given."""

    label: str
    like: str  # the most similar loss of the menu
    fingerprint: str | None = None  # None for a loss of the menu, and in files before version 3


@dataclass(frozen=True)
class Recipe:
    """All that a chain file holds."""

    layers: Layer = EMPTY
    data: Data = field(default_factory=Data)
    loss: str = "none"
    missing_loss: LossId | None = None  # the user's own, if a file names it and the Lab lacks it


@dataclass
class Part:
    """What became of one layer."""

    values: dict[str, Any] = field(default_factory=dict)  # its arguments, with the sizes filled in
    module: nn.Module | None = None
    shape: tuple[int, ...] | None = None
    problem: str | None = None
    kept: bool = False  # it has its source's weights
    drawn: bool = False  # it has random weights, from the seed


class Assembly:
    """`model` is None while a mistake stops the chain from running."""

    def __init__(self, recipe: Recipe, given: Example, seed: int, training: bool | None, probe: bool) -> None:
        """Without `probe`, nothing is run, and every layer keeps its source's sizes."""
        self.recipe, self._seed, self._training = recipe, seed, training
        self._mode = getattr(given.model, "training", True)
        self.parts: dict[int, Part] = {}
        self._rebuilt: dict[tuple[Any, ...], Part] = {}  # so that a layer used twice stays one module
        self.model: nn.Module | None = None
        self.inputs = self.loss = self.target = _NOTHING
        self.data_problem: str | None = None
        self.loss_problem: str | None = None
        try:
            self.inputs, labels = data.make_inputs(recipe.data, given, seed)
        except ValueError as error:
            self.data_problem, probe, labels = str(error), False, None
        x = self.inputs.value
        with no_grad(), np.errstate(all="ignore"), using_generator(np.random.default_rng(seed)):
            start = tensor(x, dtype=float32 if is_float(x.dtype) else None) if probe else None
            model, y = self._build(recipe.layers, start)
            # The target's shape follows the output's, which an earlier mistake leaves unknown.
            stuck = y is None and recipe.loss not in ("none", "given") and bool(self.problem)
            if self.data_problem is None and not stuck:
                try:
                    self._choose_loss(given, labels, y)
                except Exception as error:
                    hint = " Or choose a loss under Setup, which makes a matching target." * (
                        recipe.loss == "given"
                    )
                    self.loss_problem = _explain(error) + hint
        if recipe.layers.children and not (self.data_problem or self.loss_problem or stuck):
            self.model = model

    @property
    def problem(self) -> str | None:
        """The first mistake, with its place."""
        if self.data_problem:
            return f"The data: {self.data_problem}"
        for name, layer in self.recipe.layers.walk():
            if problem := self.parts[layer.key].problem:
                return f"Layer {name} ({layer.kind}): {problem}" if name else problem
        return self.loss_problem and f"The loss: {self.loss_problem}"

    def _choose_loss(self, given: Example, labels: np.ndarray | None, y: Any) -> None:
        recipe = self.recipe
        self.loss = data.make_loss(recipe.loss, given)
        if recipe.loss == "given" and recipe.missing_loss:
            raise ValueError(
                f"Your loss {recipe.missing_loss.label} is missing, because a chain file holds no code. "
                "Open the file with gl.Lab(path, loss=...)."
            )
        if recipe.loss == "given":
            self.target = data.given_target(given, recipe.data.batch)
        elif recipe.loss != "none":
            if not isinstance(y, Tensor):
                raise ValueError("The chain's output must be a single tensor.")
            if recipe.data.source == "digits" and y.ndim == 2 and y.shape[1] < 10:
                self.inputs, labels = data.make_inputs(recipe.data, given, self._seed, max(y.shape[1], 2))
            self.target = data.make_target(recipe.loss, self.inputs.value, labels, y.shape, self._seed)
        if isinstance(y, Tensor) and self.loss.value is not None and recipe.layers.children:
            target = data.as_numpy(self.target.value)
            if target is not None and (recipe.loss != "given" or data.loss_name(given.loss) != "none"):
                self.loss.value(y, tensor(target, dtype=float32 if is_float(target.dtype) else None))

    def _build(self, layer: Layer, x: Any) -> tuple[nn.Module | None, Any]:
        """The module, and its result. Either is None where an earlier mistake leaves it unknown."""
        part = self.parts[layer.key] = Part()
        module, children, y = None, {}, x
        for name, child in layer.named_children().items():
            children[name], y = self._build(child, y)
        try:
            if layer.is_block:
                part.values = self._values(layer, x) or {}
                if None not in children.values():
                    module = self._block(layer, part, children)
                y = None if y is None else palette.construct(layer.kind, part.values, lambda _: y)(x)
            else:
                module = self._leaf(layer, part, x)
                y = None if module is None or x is None else self._stand_in(module)(x)
        except Exception as error:
            part.problem = _explain(error)
            # The user's own layer may need a GPU. If it is really broken, the comparison says how.
            return module if layer.own else None, None
        part.module, part.shape = module, getattr(y, "shape", None)
        return module, y

    def _earlier(self, layer: Layer, part: Part, *contents: Any) -> Part | None:
        """An earlier use of this layer's source, if it was rebuilt in the same way."""
        if layer.source is None:
            return None
        first = self._rebuilt.setdefault((layer.source, repr(part.values), *contents), part)
        return first if first.module is not None else None

    def _block(self, layer: Layer, part: Part, children: dict[str, Any]) -> nn.Module | None:
        if earlier := self._earlier(layer, part, *children.items()):
            return earlier.module
        module = palette.construct(layer.kind, part.values, children)
        module.training = self._mode if layer.source is None else layer.source.training
        return module

    def _values(self, layer: Layer, x: Any) -> dict[str, Any] | None:
        values = {name: palette.parse(name, text) for name, text in layer.arguments.items() if text.strip()}
        before = palette.values_of(layer.source) or {} if layer.source is not None else {}
        for name in palette.defaults(layer.kind).keys() & palette.INPUT_AXES.keys() - values.keys():
            if isinstance(x, Tensor):
                if x.ndim <= (axis := palette.INPUT_AXES[name]) or not x.ndim:
                    raise ValueError(f"Expected an input of shape (N, C, ...), not {x.shape}.")
                values[name] = x.shape[axis]
            elif name in before:
                values[name] = before[name]
            else:
                return None
        return palette.without_defaults(layer.kind, values)

    def _leaf(self, layer: Layer, part: Part, x: Any) -> nn.Module | None:
        source = layer.source
        if layer.own:
            if source is None:
                raise ValueError(
                    f"Your layer {layer.kind!r} is missing, because a chain file holds no code. "
                    f"Open the file with gl.Lab(path, layers={{{layer.kind!r}: ...}})."
                )
            part.kept = True
            return source
        if (values := self._values(layer, x)) is None:
            return None
        part.values = values
        if source is not None and palette.values_of(source) == values:
            part.kept = True
            return source
        if earlier := self._earlier(layer, part):
            part.kept, part.drawn = earlier.kept, earlier.drawn
            return earlier.module
        palette.check_size(layer.kind, values, getattr(x, "shape", ()))
        random = np.random.default_rng([self._seed, layer.key])
        unused = random.bit_generator.state
        with using_generator(random):
            module = palette.construct(layer.kind, values)
        part.drawn = random.bit_generator.state != unused
        if source is None:
            return module.train(self._mode)
        part.kept = weights.inherit(module, source)
        return module

    def _stand_in(self, module: nn.Module) -> nn.Module:
        """A copy to run, because a forward pass updates a norm's running statistics."""
        copy = placed_copy(framework_for(module), module, lambda _: ("cpu", float32), True)
        return copy if self._training is None else copy.train(self._training)


def _explain(error: Exception) -> str:
    text = re.sub(r"^In \w+: ", "", str(error))
    return text if isinstance(error, ValueError | TypeError) else f"{type(error).__name__}: {text}"
