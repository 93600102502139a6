"""What a Lab examines: the model as it was given, and the settings that turn it into a comparison."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gradlab import nn
from gradlab.backend import Config
from gradlab.backend.devices import best_device
from gradlab.compare.comparer import Comparer
from gradlab.compare.request import Request
from gradlab.compare.selection import accepted_pairs
from gradlab.examples import Example
from gradlab.frameworks import framework_for, frameworks
from gradlab.replay.copying import placed_copy
from gradlab.replay.engine import engine_for
from gradlab.report import Report
from gradlab.report.findings import Remedy
from gradlab.trace.call import Start
from gradlab.ui.chains import data
from gradlab.ui.chains.assembly import Assembly, Recipe
from gradlab.ui.chains.layers import Layer, describe, renamer
from gradlab.ui.state.caught import Caught


@dataclass(frozen=True)
class Setup:
    """All that the user can change, and so all that undo brings back."""

    on: Config
    against: Config
    recipe: Recipe | None = None  # None unless the model is a chain
    seed: int = 0
    training: bool | None = None  # None leaves each layer in its own mode
    patches: Mapping[str, Remedy] = field(default_factory=dict)  # fixes that are not settings, by layer
    accepted: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # causes, by layer
    causal: bool | None = None  # as in `gl.check`

    @property
    def layers(self) -> Layer | None:
        return self.recipe.layers if self.recipe else None

    def with_recipe(self, recipe: Recipe) -> "Setup":
        """Settings that name a layer follow it to its new name."""
        rename = renamer(self.layers, recipe.layers)

        def renamed(named: Mapping[str, Any]) -> dict[str, Any]:
            gone = {None, "loss"} if recipe.loss == "none" else {None}
            return {str(new): value for name, value in named.items() if (new := rename(name)) not in gone}

        on, against = (
            replace(
                config,
                layers=renamed(config.layers),
                keep_wide=tuple(renamed(dict.fromkeys(config.keep_wide))),
            )
            for config in (self.on, self.against)
        )
        return replace(
            self,
            recipe=recipe,
            on=on,
            against=against,
            patches=renamed(self.patches),
            accepted=renamed(self.accepted),
        )


@dataclass
class Prepared:
    """A setup, ready to run under any pair of configurations. `comparer` is None if the chain cannot run."""

    setup: Setup
    assembly: Assembly | None
    example: Example | None = None
    comparer: Comparer | None = None
    notes: tuple[str, ...] = ()
    request: Request | None = None  # the comparer's, with a caught step's random state

    def serves(self, setup: Setup) -> bool:
        own = self.setup
        return replace(setup, on=own.on, against=own.against, causal=own.causal) == own


def copy_of(model: Any) -> Any:
    """Functions and None have no state, and are left as they are."""
    framework = next(
        (framework for framework in frameworks() if isinstance(model, framework.module_type)), None
    )
    as_it_is: Any = (None, None)
    return model if framework is None else placed_copy(framework, model, lambda _: as_it_is, False)


class Subject:
    def __init__(
        self,
        given: Example,
        name: str | None = None,
        selection: Mapping[str, Any] | None = None,
        caught: Caught | None = None,
    ) -> None:
        """`name` is that of a built-in example. `selection` holds compare's include, exclude and accept."""
        # The user may go on training their model while the Lab works.
        self.given = replace(
            given, model=copy_of(given.model), reference_model=copy_of(given.reference_model)
        )
        self.name, self.caught = name, caught
        self.selection = {key: value for key, value in (selection or {}).items() if value is not None}
        self.is_torch = framework_for(given.model, given.inputs).name == "torch"
        self.recipe: Recipe | None = None
        if isinstance(given.model, nn.Chain) and (x := data.as_numpy(given.inputs)) is not None:
            layers, sample = describe(self.given.model), ", ".join(map(str, x.shape[1:])) or "1"
            loss = "none" if given.loss is None else "given"
            if layers.is_block:
                self.recipe = Recipe(layers, data.Data("given", len(x), sample), loss)

    def as_shown(self, report: Report) -> Report:
        return self.caught.after_a_change(report) if self.caught else report

    def first_setup(self, on: Config | str | None, against: Config | str, seed: int) -> Setup:
        dtype = engine_for(self.given.model, self.given.inputs, None, None, seed).dtype.name
        on = Config(best_device(), dtype) if on is None else Config.parse(on, dtype=dtype)
        recipe = Recipe() if self.given.inputs is None else self.recipe
        causal = (self.given.check or {}).get("causal")
        return Setup(on, Config.parse(against, device="cpu", dtype="float64"), recipe, seed, causal=causal)

    def prepare(self, setup: Setup) -> Prepared:
        example, selection, assembly, notes = self.given, self.selection, None, []
        if recipe := setup.recipe:
            edited = recipe != self.recipe or not recipe.layers.children
            assembly = Assembly(recipe, example, setup.seed, setup.training, probe=edited)
            if edited and assembly.model is None:
                return Prepared(setup, assembly)
            if edited:
                example = replace(
                    example,
                    model=assembly.model,
                    inputs=assembly.inputs.value,
                    loss=assembly.loss.value,
                    target=assembly.target.value,
                )
            if edited and not self._lines_up(assembly):
                dropped = ["reference_model"] * (example.reference_model is not None) + list(selection)
                notes = [
                    f"`{name}` is set aside: it was meant for the chain before your edits."
                    for name in dropped
                ]
                example, selection = replace(example, reference_model=None), {}
        if setup.training is not None or setup.patches:
            example = replace(
                example, model=copy_of(example.model), reference_model=copy_of(example.reference_model)
            )
            for name, remedy in setup.patches.items():
                _patch(example.model, name, remedy)
            for model in (example.model, example.reference_model):
                if setup.training is not None and hasattr(model, "train"):
                    model.train(setup.training)
        options = {name: getattr(example, name) for name in ("loss", "target", "reference_model")}
        options |= {"seed": setup.seed, **selection}
        if setup.accepted:
            pairs = [(layer, cause) for layer, causes in setup.accepted.items() for cause in causes]
            options["accept"] = accepted_pairs(options.get("accept")) + pairs
        state = self.caught.random_state if self.caught and not setup.seed else None
        request = Request(example.model, example.inputs, **options, start=state and Start(state, None, []))
        return Prepared(setup, assembly, example, Comparer(request), tuple(notes), request)

    def _lines_up(self, assembly: Assembly) -> bool:
        """Whether every layer still has the name and the weights that it was given with."""
        layers = assembly.recipe.layers
        kept = all(assembly.parts[layer.key].kept or layer.is_block for _, layer in layers.walk())
        return kept and self.recipe is not None and layers.names() == self.recipe.layers.names()


def builtin_for(old: Any, call: str) -> Any:
    """The layer that a remedy names, such as "LayerNorm(64, eps=1e-05)", with the weights of `old`."""
    tree: Any = ast.parse(call, mode="eval").body
    library: Any = nn
    if not isinstance(old, nn.Module):
        import torch

        library = torch.nn
    args = [ast.literal_eval(arg) for arg in tree.args]
    options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in tree.keywords}
    weights = list(old.parameters())
    if tree.func.id.endswith("Norm"):
        options["elementwise_affine"] = bool(weights)
    if tree.func.id == "LayerNorm" and len(weights) == 1:
        options["bias"] = False
    new = getattr(library, tree.func.id)(*args, **options)
    for name, weight in zip(("weight", "bias"), weights, strict=False):
        setattr(new, name, weight)
    return new.train(old.training)


def epsilon_of(layer: Any) -> str:
    return next(key for key, value in vars(layer).items() if "eps" in key and isinstance(value, int | float))


def _patch(model: Any, name: str, remedy: Remedy) -> None:
    layer = model.get_submodule(name)
    if remedy.kind == "epsilon":
        setattr(layer, epsilon_of(layer), remedy.value)
    else:
        parent, _, last = name.rpartition(".")
        model.get_submodule(parent)._modules[last] = builtin_for(layer, str(remedy.value))
