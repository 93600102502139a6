"""A caught step's batch and weights, so that it can be run again after a restart."""

import io
import json
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from gradlab.backend import Config
from gradlab.backend.dtypes import is_float, widened
from gradlab.frameworks import framework_for
from gradlab.frameworks.modules import count_weights, entries, join, walk, weights_of
from gradlab.frameworks.randomness import State
from gradlab.frameworks.tree import leaves, named_arguments
from gradlab.kernels.layout import converted
from gradlab.replay.copying import AS_IT_IS, placed_copy
from gradlab.report.atomic import write_atomically
from gradlab.watch.rerun import Rerun, as_inputs

FORMAT, VERSION = "gradlab-step", 1
_OUTLINE = "gradlab"  # the array that holds the JSON
_RANDOM, _PICKLED = "gradlab-random", ("numpy", "python")  # an early file has no random state
_MOST_WEIGHTS = 1 << 25  # a larger model's are left to its checkpoints


@dataclass(frozen=True)
class SavedStep:
    layer: str  # that the loop called
    on: Config
    outline: dict[str, Any]  # of "args", "kwargs", "target", "cotangents" and "state", with arrays by name
    arrays: dict[str, np.ndarray]
    loss: Any = None  # a file has none

    @classmethod
    def of(cls, rerun: Rerun, on: Config) -> Self:
        arrays: dict[str, np.ndarray] = {}
        framework, earlier = rerun.framework, {id(tensor): value for tensor, value in rerun.earlier}

        def outline(name: str, value: Any) -> Any:
            if isinstance(value, framework.tensor_type):
                value = (
                    array if (array := framework.array(earlier.get(id(value), value))) is not None else value
                )
            if hasattr(value, "__array_interface__") or hasattr(value, "__cuda_array_interface__"):
                arrays[name] = converted(
                    value, "cpu", widened(value.dtype) if is_float(value.dtype) else None, copy=True
                )
                return {"array": name}
            if isinstance(value, bytes):
                return {"bytes": outline(name, np.frombuffer(value, np.uint8))}
            if isinstance(value, Mapping):
                return {
                    "dict": {str(key): outline(join(name, str(key)), item) for key, item in value.items()}
                }
            if type(value) in (list, tuple):
                return {
                    type(value).__name__: [outline(join(name, str(n)), item) for n, item in enumerate(value)]
                }
            return value if isinstance(value, int | float | str | None) else {"lost": type(value).__name__}

        args, kwargs = rerun.arguments
        named = [outline(name, argument) for name, argument in named_arguments(args, kwargs).items()]
        state = _state(rerun.module) if count_weights(rerun.module) <= _MOST_WEIGHTS else {}
        parts = {"target": rerun.target, "cotangents": rerun.cotangents, "state": state}
        parts["training"] = {name: layer.training for name, layer in walk(rerun.module)}
        # As plain data, since a file must hold no pickle.
        parts[_RANDOM] = {
            key: pickle.loads(data) if key in _PICKLED else data
            for key, data in rerun.first.random_state().items()
        }
        outlines = {name: outline(name, part) for name, part in parts.items()}
        outlines |= {
            "args": {"tuple": named[: len(args)]},
            "kwargs": {"dict": dict(zip(kwargs, named[len(args) :], strict=True))},
        }
        return cls(rerun.name, on, outlines, arrays, rerun.loss)

    def save(self, path: Path) -> None:
        document = {"format": FORMAT, "version": VERSION, "layer": self.layer, "on": asdict(self.on)}
        text = np.frombuffer(json.dumps(document | {"outline": self.outline}).encode(), np.uint8)
        with zipfile.ZipFile(
            buffer := io.BytesIO(), "w"
        ) as archive:  # `np.savez` has a keyword "file" of its own
            for name, array in (self.arrays | {_OUTLINE: text}).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with np.load(path) as archive:
                arrays = dict(archive)
            document = json.loads(arrays.pop(_OUTLINE).tobytes())
            if document["version"] <= VERSION:
                return cls(document["layer"], Config(**document["on"]), document["outline"], arrays)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise ValueError(
                f"Cannot open {path}: it is damaged, or is no step that gl.watch saved."
            ) from None
        raise ValueError(f"Cannot open {path}: a newer gradlab wrote it. Update gradlab from its repository.")

    def random_state(self) -> State | None:
        states = self._filled(self.outline.get(_RANDOM))
        return states and {
            key: pickle.dumps(state) if key in _PICKLED else state for key, state in states.items()
        }

    def arguments(self, module: Any, loss: Any = None) -> dict[str, Any]:
        """`compare`'s, with a copy of the module that has the step's weights if they were saved."""
        framework = framework_for(module)
        parts = {name: self._filled(part) for name, part in self.outline.items()}
        module = placed_copy(framework, module, lambda _: AS_IT_IS, False)
        tensors = _state(module)
        if parts["state"] and (extra := [name for name in tensors if name not in parts["state"]]):
            raise ValueError(f"The step is of another model, which had no `{extra[0]}`.")
        weights = set(map(id, weights_of(module).values()))
        for name, array in parts["state"].items():
            if name not in tensors:
                raise ValueError(f"The step is of another model: this one has no `{name}`.")
            outline, form = framework.outline(tensors[name]), framework.meta_of(tensors[name])
            if id(tensors[name]) in weights and outline.shape != array.shape:  # a buffer may have grown
                raise ValueError(
                    f"The step is of another model: its `{name}` has the shape {array.shape}, and this one's "
                    f"has {outline.shape}."
                )
            values = converted(array, None, outline.dtype, copy=True)
            framework.restore(tensors[name], framework.leaf(values, False, form))
        args, kwargs, cotangents = parts["args"], parts["kwargs"], parts["cotangents"]
        inputs = as_inputs(args, kwargs)
        if "training" in parts:  # the model may have been left in another mode, or be a new one
            for name, layer in walk(module):
                layer.training = parts["training"].get(name, layer.training)
        found = {"model": module, "inputs": inputs, "on": self.on}
        if loss := loss or self.loss:
            return found | {"loss": loss, "target": parts["target"]}
        found["on"] = replace(self.on, loss_scale=1)  # the cotangents have it
        sizes = [cotangent.size for cotangent in cotangents.values() if np.isfinite(cotangent).all()]
        if len(sizes) < len(cotangents) or not sizes:
            return found
        if sizes == [1]:  # the model's own loss
            return found | {
                "on": replace(self.on, loss_scale=abs(next(iter(cotangents.values())).item()) or 1)
            }
        return found | {"loss": partial(saved_gradient, framework.tensor_type), "target": cotangents}

    def _filled(self, outline: Any) -> Any:
        match outline:
            case {"array": name}:
                return self.arrays[name]
            case {"bytes": array}:
                return self._filled(array).tobytes()
            case {"dict": items}:
                return {key: self._filled(item) for key, item in items.items()}
            case {"list": items} | {"tuple": items}:
                return (list if "list" in outline else tuple)(map(self._filled, items))
            case {"lost": kind}:
                raise ValueError(
                    f"The step's batch has a {kind}, which was not saved. Give gl.Lab the batch itself."
                )
        return outline


def _state(module: Any) -> dict[str, Any]:
    tables = ((name, table) for name, layer in walk(module) for table in (layer._parameters, layer._buffers))
    return {join(name, key): entry for name, table in tables for key, entry in entries(table)}


def saved_gradient(kind: type, result: Any, cotangents: dict[str, Any]) -> Any:
    """A loss that gives the results the gradients that they got."""
    results = leaves(result, kind)
    return sum((results[name] * cotangent).sum() for name, cotangent in cotangents.items())
