"""What is known of a model's input: its axes, its padding, its documents, and whether it is causal."""

import inspect
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, to_numpy
from gradlab.backend.dtypes import is_float
from gradlab.frameworks import frameworks
from gradlab.frameworks.modules import walk
from gradlab.frameworks.tree import arrays_in
from gradlab.replay.task import Task, as_arrays

# Inputs that say how to read the data. They are never replaced.
_DESCRIPTIONS = ("mask", "position", "label", "target", "length", "type_ids", "document")
_DECODED = ("tgt", "trg", "decoder_input")  # the usual names of a decoder's input


@dataclass
class Batch:
    named: dict[str, Array]  # every input, by the name of its parameter
    data: Array  # the first that holds data
    batch_axis: int | None = None
    time_axis: int | None = None
    causal: bool | None = None
    real: np.ndarray | None = None  # along the data's leading axes, like the next
    documents: np.ndarray | None = None
    decoded: Array | None = None  # what an encoder-decoder's decoder reads
    reads_mask: bool = False  # the model is given more than the data, so it can know of padding
    unclear: str = ""  # why there is no batch axis
    is_stated: bool = False  # the user named the batch axis

    @property
    def others(self) -> list[Array]:
        """More data for the same samples, such as a second sequence or an image."""
        found = (x for name, x in self.named.items() if x is not self.data and not is_description(name))
        return [
            x for x in found if x.ndim and (x is self.decoded or (is_float(x.dtype) and not is_binary(x)))
        ]


def is_description(name: str) -> bool:
    return any(word in name for word in _DESCRIPTIONS)


def is_binary(array: Array) -> bool:
    """As a mask is."""
    return len(np.unique(to_numpy(array).astype(np.float64))) <= 2


def named_inputs(task: Task) -> dict[str, Array]:
    names = [f"input{place or ''}" for place in range(len(task.args))]
    with suppress(ValueError):  # a built-in function has no signature
        function = vars(task.model).get("function", task.model.forward)
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        known = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names[: len(known)] = known[: len(names)]
    named: dict[str, Array] = {}
    for name, value in (dict(zip(names, task.args, strict=True)) | task.kwargs).items():
        for key, item in value.items() if isinstance(value, dict) else [(name, value)]:
            named |= {f"{key}.{place}" if place else str(key): x for place, x in enumerate(arrays_in(item))}
    return named


def describe(
    task: Task, causal: Any, attention_mask: Any, document_ids: Any, batch_axis: Any, time_axis: Any
) -> Batch:
    if causal not in (None, True, False):
        raise TypeError(f"`causal` must be True, False or None, not {causal!r}.")
    if not (named := named_inputs(task)):
        raise ValueError("gl.check needs an input that is a tensor or an array.")
    first = [x for name, x in named.items() if name in ("input_ids", "inputs_embeds")]
    data = next(iter(first or [x for name, x in named.items() if not is_description(name)] or named.values()))
    batch = Batch(named, data, reads_mask=len(named) > 1, is_stated=batch_axis is not None)
    batch.batch_axis, batch.time_axis = (
        _axis("batch_axis", batch_axis, data),
        _axis("time_axis", time_axis, data),
    )
    if batch.batch_axis is None and batch.time_axis == 0 and data.ndim > 1 + is_float(data.dtype):
        batch.batch_axis = 1
    elif batch.batch_axis is None:
        batch.unclear = _why_unclear(named, data) if batch.time_axis != 0 else "axis 0 holds positions"
        batch.batch_axis = None if batch.unclear else 0
    elif batch.batch_axis == batch.time_axis:
        raise ValueError(f"`batch_axis` and `time_axis` are both {batch.time_axis}. They must differ.")

    config = getattr(task.model, "config", None)
    if getattr(config, "is_encoder_decoder", False) is True:
        batch.decoded = named.get("decoder_input_ids", named.get("labels"))
    else:
        decoded = (x for name, x in named.items() if name.startswith(_DECODED) and not is_description(name))
        batch.decoded = next((x for x in decoded if x is not data), None)
    batch.causal = causal if causal is not None else _is_causal(task.model, batch)
    batch.real = _mask(batch, attention_mask)
    batch.documents = _documents(batch, document_ids)
    return batch


def _axis(name: str, axis: Any, data: Array) -> int | None:
    if axis is None:
        return None
    if not isinstance(axis, int) or not -data.ndim <= axis < data.ndim:
        raise ValueError(
            f"`{name}` is {axis!r}, but the input has the shape {data.shape}. Give one of its axes."
        )
    return axis % data.ndim


def _why_unclear(named: dict[str, Array], data: Array) -> str:
    if data.ndim < 2 - (not is_float(data.dtype)):
        return f"the input has the shape {data.shape}"
    for name, other in named.items():
        shared = not other.ndim or other.shape[0] == 1 or set(other.shape) <= set(data.shape[1:])
        shared |= "mask" in name or (other.ndim == 3 and other.shape[1] == len(data))  # or a recurrent state
        per_head = other.ndim == 3 and other.shape[0] % data.shape[0] == 0
        links_rows = data.ndim == 2 and other.shape == (len(data),) * 2 != data.shape  # as in a graph
        if links_rows or not (shared or per_head or other.shape[0] == data.shape[0] or "past" in name):
            return f"the input has the shape {data.shape}, and `{name}` has {other.shape}"
    return ""


def _is_causal(model: Any, batch: Batch) -> bool | None:
    """What a transformers model says of itself."""
    config = getattr(model, "config", None)
    if not hasattr(config, "model_type"):
        return None
    if batch.decoded is not None:
        return True
    if not batch.named.keys() & {"input_ids", "inputs_embeds"} and batch.data.dtype.kind not in "iu":
        return False
    if (stated := getattr(config, "is_causal", getattr(config, "causal", None))) is not None:
        return bool(stated)
    flags = {vars(module)["is_causal"] for _, module in walk(model) if "is_causal" in vars(module)}
    return True if True in flags else False if flags else getattr(model, "can_generate", bool)() or None


def _along_leading_axes(name: str, value: Any, data: Array) -> np.ndarray:
    try:
        array = to_numpy(
            next(iter(arrays_in(as_arrays(frameworks(), value)[0])), None)
            if hasattr(value, "shape")
            else np.asarray(value)
        )
    except ValueError:
        raise ValueError(f"The rows of `{name}` differ in length. Pad them like the input.") from None
    if not array.ndim or array.dtype.kind in "OSU" or array.shape != data.shape[: array.ndim]:
        if array.ndim == 2 and data.ndim == 3 and array.shape == data.shape[::2]:  # channels first
            return array[:, None]
        raise ValueError(
            f"`{name}` has the shape {array.shape}, but the input has {data.shape}. It must match the "
            "input's "
            f"leading axes, such as {data.shape[:2]}."
        )
    return array


def _mask(batch: Batch, given: Any) -> np.ndarray | None:
    if given is None:
        found = batch.named.get("attention_mask")
        if (
            found is None
            or found.shape != batch.data.shape[:2]
            or not set(np.unique(to_numpy(found))) <= {0, 1}
        ):
            return None
        return to_numpy(found) == 1
    mask = _along_leading_axes("attention_mask", given, batch.data)
    if not set(np.unique(mask.astype(np.float64)).tolist()) <= {0, 1}:
        raise ValueError(
            "`attention_mask` must hold only 1 or True for a real element, and 0 or False for padding."
        )
    if not mask.any():
        raise ValueError("`attention_mask` has no real element. It must be true where an element is real.")
    return mask == 1


def _documents(batch: Batch, given: Any) -> np.ndarray | None:
    if given is not None:
        return _along_leading_axes("document_ids", given, batch.data)
    places = batch.named.get("position_ids")
    if places is None or places.ndim != 2 or places.shape[1:] != batch.data.shape[1:2]:
        return None
    places = np.broadcast_to(to_numpy(places), batch.data.shape[:2])
    restarts = np.diff(places, prepend=places[:, :1]) < 0
    if batch.real is not None and batch.real.shape == places.shape:
        restarts &= batch.real & np.roll(batch.real, 1, 1)
    return restarts.cumsum(1) if restarts.any() else None
