"""The recording file, which is safetensors, and the dumps of other engines."""

import json
import math
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gradlab.backend.dtypes import FLOATS, as_dtype
from gradlab.report.atomic import StrPath, replace_atomically
from gradlab.report.file import plain
from gradlab.stats.summary_queue import CHUNK, SUMS
from gradlab.trace.recording import Contents, RecordedCall, Recording, Value
from gradlab.trace.summaries import summarised

FORMAT, VERSION = "gradlab-recording", 1
_CONTENTS = "gradlab"  # the tensor that holds the JSON, as bytes
_CODES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "U8": "uint8",
}
_CODES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


def save(recording: Recording, path: StrPath) -> Path:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    contents = {member.name: getattr(recording, member.name) for member in fields(Contents)}
    document = json.dumps(plain({"format": FORMAT, "version": VERSION} | contents), allow_nan=False)
    tensors = {
        str(number): np.array(array, order="C", copy=None) for number, array in recording.arrays.items()
    }
    tensors[_CONTENTS] = np.frombuffer(document.encode(), np.uint8)
    try:
        return replace_atomically(path, partial(save_file, tensors))
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from None


def load(path: StrPath) -> Recording:
    """A recording, or an .npz or .safetensors dump. It needs no framework, and runs no code."""
    path = Path(path).expanduser()
    try:
        arrays = _read_zip(path) if zipfile.is_zipfile(path) else _read_safetensors(path)
        if _CONTENTS in arrays:
            return _validated(json.loads(arrays.pop(_CONTENTS).tobytes()), arrays)
        return from_arrays(arrays, path.name)
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot open {path}: {error}") from None


def _read_zip(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is damaged ({error}). Copy or save it again.") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError("it is a zip, but no .npz. Open a report with gl.load; save tensors with np.savez.")
    # NumPy writes bfloat16 as two bytes of no type.
    return {
        name: array.view(as_dtype("bfloat16")) if array.dtype.str == "|V2" else array
        for name, array in arrays.items()
    }


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError, deserialize

    try:
        tensors = dict(deserialize(path.read_bytes()))
    except SafetensorError as error:
        raise ValueError(
            f"it is damaged, or is no recording, .npz or .safetensors file ({error}). gl.record writes one."
        ) from None
    if strange := {tensor["dtype"] for tensor in tensors.values()} - _CODES.keys():
        raise ValueError(f"it has tensors of type {', '.join(sorted(strange))}. Save them as floats.")
    # The format keeps no order. Names that count up are the best guess.
    names = sorted(tensors, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))
    return {
        n: np.frombuffer(tensors[n]["data"], as_dtype(_CODES[tensors[n]["dtype"]])).reshape(
            tensors[n]["shape"]
        )
        for n in names
    }


def from_arrays(arrays: Mapping[str, np.ndarray], name: str) -> Recording:
    """Each tensor counts as a layer's output."""
    recording = Recording(name, is_dump=True)
    for key, array in arrays.items():
        if array.dtype in FLOATS and array.size:
            number = recording.add(*summarised(array, True, -1))
            recording.calls.append(RecordedCall(str(key), "tensor", outputs={"output": number}))
    if not recording.calls:
        raise ValueError("it holds no tensor of floats.")
    return recording


def _validated(document: Any, arrays: dict[str, np.ndarray]) -> Recording:
    from pydantic import TypeAdapter, ValidationError

    if (
        not isinstance(document, dict)
        or document.get("format") != FORMAT
        or type(document.get("version")) is not int
    ):
        raise ValueError("it is damaged (it names no format or version). Copy or record it again.")
    if document["version"] > VERSION:
        raise ValueError(
            f"a newer gradlab wrote it, in format version {document['version']}, and this one reads up to "
            f"{VERSION}. Update gradlab from its repository."
        )
    try:
        recording = Recording(**vars(TypeAdapter(Contents).validate_python(document)))
    except ValidationError as error:
        raise ValueError(f"it is damaged ({error.errors()[0]['msg']}). Copy or record it again.") from None
    recording.arrays = {n: arrays[str(n)] for n in range(len(recording.values)) if str(n) in arrays}
    used = [n for call in recording.calls for n in (*call.inputs.values(), *call.outputs.values())]
    used += [*recording.gradients, *recording.gradients.values(), *recording.weights.values()]
    nested = all(
        call.parent is None or 0 <= call.parent < place for place, call in enumerate(recording.calls)
    )
    if not (
        nested
        and all(n in recording.arrays and _fits(recording.values[n], recording.arrays[n]) for n in used)
    ):
        raise ValueError("it is damaged (its calls do not fit its tensors). Copy or record it again.")
    return recording


def _fits(value: Value, array: np.ndarray) -> bool:
    if value.kept != "rows":
        return value.kept == "sample" or (array.shape, array.dtype.name) == (value.shape, value.dtype)
    if value.dtype not in map(str, FLOATS) or not -len(value.shape) <= value.axis < len(value.shape):
        return False
    width = max(value.shape[value.axis], 1)
    return array.shape == (math.prod(value.shape) // width, SUMS * -(-width // CHUNK))
