"""The recording file, which is safetensors with a checksum."""

import hashlib
import json
import math
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gradlab.backend.dtypes import FLOATS
from gradlab.report.atomic import StrPath, replace_atomically
from gradlab.report.file import plain
from gradlab.stats.summary_queue import CHUNK, SUMS
from gradlab.trace.dump import from_arrays
from gradlab.trace.dump_files import Arrays, damaged, read_arrays
from gradlab.trace.recording import Contents, Recording, Value

FORMAT, VERSION = "gradlab-recording", 2
_CONTENTS, _CHECKSUM = "gradlab", "gradlab.sha256"  # tensors of bytes: the JSON, and a digest of all others


def save(recording: Recording, path: StrPath) -> Path:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    contents = {member.name: getattr(recording, member.name) for member in fields(Contents)}
    document = json.dumps(plain({"format": FORMAT, "version": VERSION} | contents), allow_nan=False)
    tensors = {
        str(number): np.array(array, order="C", copy=None) for number, array in recording.arrays.items()
    }
    tensors[_CONTENTS] = np.frombuffer(document.encode(), np.uint8)
    tensors[_CHECKSUM] = np.frombuffer(_checksum(tensors), np.uint8)
    try:
        return replace_atomically(path, partial(save_file, tensors))
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from None


def load(path: StrPath) -> Recording:
    """A recording or a dump. It runs no code, and only a file from `torch.save` needs a framework."""
    path = Path(path).expanduser()
    try:
        arrays, keeps_order = read_arrays(path)
        if _CONTENTS in arrays or _CHECKSUM in arrays:
            return _validated(_document(arrays), arrays)
        return from_arrays(arrays, path.name, "saved" if keeps_order else "guessed")
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot open {path}: {error}") from None


def _checksum(tensors: Arrays) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(tensors.keys() - {_CHECKSUM}):
        array = tensors[name]
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.digest()


def _document(arrays: Arrays) -> dict[str, Any]:
    # Verify the checksum first, so that a corrupted version number is not mistaken for a newer file.
    if _CHECKSUM in arrays and arrays[_CHECKSUM].tobytes() != _checksum(arrays):
        raise damaged("its checksum is wrong")
    try:
        document = json.loads(arrays[_CONTENTS].tobytes())
    except (KeyError, ValueError):
        raise damaged("its table of contents cannot be read") from None
    if (
        not isinstance(document, dict)
        or document.get("format") != FORMAT
        or type(document.get("version")) is not int
    ):
        raise damaged("it names no format or version")
    if document["version"] > VERSION:
        raise ValueError(
            f"It comes from a newer gradlab, in format version {document['version']}, and this one reads "
            f"up to {VERSION}. Update gradlab from its repository."
        )
    if document["version"] != 1 and _CHECKSUM not in arrays:
        raise damaged("it has no checksum")
    return document


def _validated(document: dict[str, Any], arrays: Arrays) -> Recording:
    from pydantic import TypeAdapter, ValidationError

    try:
        recording = Recording(**vars(TypeAdapter(Contents).validate_python(document)))
    except ValidationError as error:
        raise damaged(error.errors()[0]["msg"]) from None
    recording.arrays = {n: arrays[str(n)] for n in range(len(recording.values)) if str(n) in arrays}
    used = [n for call in recording.calls for n in (*call.inputs.values(), *call.outputs.values())]
    used += [*recording.gradients, *recording.gradients.values(), *recording.weights.values()]
    used += [n for passes in recording.pass_gradients.values() for n in passes]
    used += [
        *recording.updated_weights.values(),
        *recording.earlier_gradients.values(),
        *(recording.final_gradients or {}).values(),
    ]
    nested = all(
        call.parent is None or 0 <= call.parent < place for place, call in enumerate(recording.calls)
    )
    if not (
        nested
        and all(n in recording.arrays and _fits(recording.values[n], recording.arrays[n]) for n in used)
    ):
        raise damaged("its calls do not fit its tensors")
    if not all(
        value.nans >= 0 and 0 <= (value.negative_infs or 0) <= value.infs for value in recording.values
    ):
        raise damaged("its counts of NaN and Inf are impossible")
    return recording


def _fits(value: Value, array: np.ndarray) -> bool:
    if value.kept != "rows":
        return value.kept == "sample" or (array.shape, array.dtype.name) == (value.shape, value.dtype)
    if value.dtype not in map(str, FLOATS) or not -len(value.shape) <= value.axis < len(value.shape):
        return False
    width = max(value.shape[value.axis], 1)
    return array.shape == (math.prod(value.shape) // width, SUMS * -(-width // CHUNK))
