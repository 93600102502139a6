"""Turn a tape's entries into modules that `compare` and `check` can run: a model, and its loss."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from gradlab.frameworks.modules import ITSELF
from gradlab.frameworks.protocols import Framework, Modes, Module, Tensor
from gradlab.frameworks.tree import leaves, map_leaves
from gradlab.judge.measure.source import Site
from gradlab.watch.tape import IN_PLACE, Call, Entry, Slot, Source

OUTPUT, _CONSTANT, _WEIGHT = -1, -2, -3  # in the place of an entry's number


@dataclass(frozen=True)
class Reference:
    """To one of the results of the entry with that number."""

    number: int
    key: Any

    @classmethod
    def to(cls, source: Source) -> "Reference":
        return cls(source.entry.number, source.path)


@dataclass(frozen=True)
class Instruction:
    number: int
    function: Any
    arguments: Any
    site: Site
    under_autocast: bool
    random_state: Any  # for a model's call. The loop may have drawn numbers that the tape did not see


class Program:
    """Runs as `module`, and returns the tensors in `returns`."""

    def __init__(self, framework: Framework, device: str, returns: list[Reference], is_loss: bool) -> None:
        self._framework = lambda: framework  # a copy of the program must not copy this
        self._device, self._returns, self._instructions = device, returns, list[Instruction]()
        self.module = framework.as_module(self.loss if is_loss else self.training_step)

    def add(
        self,
        entry: Entry,
        outside: dict[Source, Reference],
        names: dict[int, str],
        constants: list[tuple[Tensor, Site]],
        child: Module | None = None,
    ) -> None:
        """`outside` has the results of other programs, and `names` those of weights and modules, by id.

        Its constants join `constants`, and become the program's arguments, which a comparison can cast.
        """

        def refer(_: str, value: Any) -> Reference:
            if not isinstance(value, Slot):
                weights = self.module._parameters
                key = next((key for key, weight in weights.items() if weight is value), None)
                weights[key := key or names.get(id(value), f"parameter{len(weights)}")] = value
                return Reference(_WEIGHT, key)
            if value.source:
                return outside.get(value.source) or Reference.to(value.source)
            constants.append((value.value, entry.site))
            return Reference(_CONSTANT, len(constants) - 1)

        if child is not None:
            self.module._modules[names[id(entry.function)] or ITSELF] = child
        arguments = map_leaves(entry.arguments, (Slot, self._framework().tensor_type), refer)
        state = entry.random_state()["framework"] if isinstance(entry, Call) else None
        function = entry.function if child is None else child
        self._instructions.append(
            Instruction(entry.number, function, arguments, entry.site, entry.autocast is not None, state)
        )

    def _run(self, constants: Any, output: Any = None) -> list[Tensor]:
        framework = self._framework()
        results = {OUTPUT: leaves(output, framework.tensor_type), _CONSTANT: constants}
        results[_WEIGHT] = self.module._parameters

        def resolve(_: str, reference: Reference) -> Tensor:
            return results[reference.number][reference.key]

        for instruction in self._instructions:
            args, kwargs = map_leaves(instruction.arguments, Reference, resolve)
            if instruction.random_state is not None:
                framework.set_random_state(instruction.random_state, self._device)
            plain = framework.in_modes(Modes(framework.modes(self._device).grad), self._device)
            with nullcontext() if instruction.under_autocast else plain:
                result = _run_at(instruction.site, instruction.function, args, kwargs)
            result = {IN_PLACE: args[0]} if result is None and args else result
            results[instruction.number] = leaves(result, framework.tensor_type)
        return [resolve("", reference) for reference in self._returns]

    def loss(self, output: Any, target: Any = None) -> Tensor:
        return self._run(target if isinstance(target, tuple) else [target], output)[0]

    def training_step(self, *constants: Tensor) -> list[Tensor]:
        return self._run(constants)


def _run_at(site: Site, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`current_site` reads `site` from this frame."""
    return function(*args, **kwargs)
