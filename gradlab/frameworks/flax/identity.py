"""Distinguish the recorded model from others.

Flax's transformations run copies of it, so `is` does not work.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from gradlab.frameworks.flax.primitives import send
from gradlab.frameworks.settings import Settings

_SAMPLE = 8  # elements of each weight
_MODES = ("deterministic", "use_running_average", "decode")


def dotted(path: Any) -> str:
    return ".".join(str(getattr(part, "key", part)) for part in path)


def parts_of(module: nnx.Module) -> dict[str, nnx.Module]:
    return {dotted(path): part for path, part in nnx.iter_graph(module) if isinstance(part, nnx.Module)}


def weights_of(module: nnx.Module) -> dict[str, Any]:
    # Indexing a parameter would stage an op, if a function is being traced.
    found = {
        dotted(path): next(iter(jax.tree.leaves(weight)), None)
        for path, weight in nnx.iter_graph(module)
        if isinstance(weight, nnx.Param)
    }
    return {name: array for name, array in found.items() if isinstance(array, jax.Array | np.ndarray)}


def attributes_of(module: Any) -> dict[str, Any]:
    if not isinstance(module, linen.Module):
        return dict(vars(module))
    names = [field.name for field in dataclasses.fields(module) if field.name not in ("parent", "name")]
    return {name: getattr(module, name, None) for name in names}


def definition(module: Any) -> Any:
    """A module's class and settings, with those of its parts. Every copy of it has the same."""
    if isinstance(module, linen.Module):
        attributes = attributes_of(module)
        parts = [
            leaf for leaf in jax.tree.leaves(list(attributes.values())) if isinstance(leaf, linen.Module)
        ]
        return type(module), Settings().of_layer("", attributes), [definition(part) for part in parts]
    return [
        (type(part), Settings().of_layer("", attributes_of(part) | dict.fromkeys(_MODES)))
        for part in parts_of(module).values()
    ]


class Origin:
    """Which part of an NNX model a module is a copy of.

    Under `jit` its weights are known only once it runs.
    """

    def __init__(self, module: nnx.Module, parts: dict[str, nnx.Module]) -> None:
        self._parts, self._seen, self._updated = parts, list[np.ndarray](), dict[str, bool]()
        self._expected: dict[str, np.ndarray | None] = {}
        self._alike: set[str] = set()
        if own := [name for name, part in parts.items() if part is module]:
            self._expected, self._alike = {own[0]: None}, {own[0]}
            return
        weights, wanted = weights_of(module), definition(module)
        self._forms = {
            name: jax.ShapeDtypeStruct(weight.shape, weight.dtype) for name, weight in weights.items()
        }
        for name, part in parts.items():
            if type(part) is type(module) and _could_be_copies(weights, originals := weights_of(part)):
                self._expected[name] = _expected_sample(weights, originals)
                self._alike |= {name} if definition(part) == wanted else set()
        if self._expected and weights:
            samples = [
                jax.numpy.real(weight.ravel()[:_SAMPLE]).astype("float32") for weight in weights.values()
            ]
            send(jax.numpy.concatenate(samples), self._receive)

    @property
    def is_possible(self) -> bool:
        return bool(self._expected)

    def _receive(self, sample: Any) -> None:
        self._seen.append(np.array(sample).reshape(-1, sample.shape[-1])[0])

    def name(self, run: int | None, same_settings: bool) -> str | None:
        """The name for one run of the traced call, or for any run.

        Two models may share one compiled function.
        """
        for name, expected in self._expected.items():
            if same_settings and name not in self._alike:
                continue
            if expected is None:
                return name
            matches = [np.array_equal(seen, expected, equal_nan=True) for seen in self._seen]
            if run is None or run >= len(matches):
                found = any(matches)
            else:  # weights that were updated since cannot be recognised
                found = matches[run] or (any(matches[:run]) and self._was_updated(name))
            if found:
                return name
        return None

    def _was_updated(self, name: str) -> bool:
        if name not in self._updated:
            now, before = _expected_sample(self._forms, weights_of(self._parts[name])), self._expected[name]
            self._updated[name] = (
                now is None or before is None or not np.array_equal(now, before, equal_nan=True)
            )
        return self._updated[name]


def _could_be_copies(weights: dict[str, Any], originals: dict[str, Any]) -> bool:
    if not originals:  # a model from `eval_shape` has no weights to identify it by
        return True
    if weights.keys() != originals.keys():
        return False
    return all(weight.size <= originals[name].size for name, weight in weights.items())  # `vmap` takes slices


def _expected_sample(weights: dict[str, Any], originals: dict[str, Any]) -> np.ndarray | None:
    """None if the original's weights cannot be read."""
    if not originals or any(
        isinstance(weight, jax.core.Tracer) or (isinstance(weight, jax.Array) and weight.is_deleted())
        for weight in originals.values()
    ):
        return None
    samples = [
        np.asarray(originals[name]).flat[: min(_SAMPLE, weight.size)].astype(weight.dtype).real
        for name, weight in weights.items()
    ]
    return np.concatenate([sample.astype("float32") for sample in samples])
