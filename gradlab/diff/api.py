"""`gl.diff`."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from gradlab.backend.devices import to_numpy
from gradlab.diff.pipeline import diff_recordings
from gradlab.frameworks import frameworks
from gradlab.report import Report
from gradlab.trace import Recording, file


def diff(tested: Any, reference: Any, *, names: Mapping[str, str] | None = None) -> Report:
    """Find where two runs part. The report has the tested side's layer names.

    tested, reference: a recording or its file, an .npz or .safetensors dump, or a dict of arrays in order.
    names: layers of the tested side and their twins, where values alone do not line them up.
    """
    with np.errstate(all="ignore"):
        return diff_recordings(as_recording(tested), as_recording(reference), dict(names or {}))


def as_recording(source: Any) -> Recording:
    if isinstance(source, Recording):
        return source
    if isinstance(source, str | PathLike):
        return file.load(source)
    if not isinstance(source, Mapping):
        raise TypeError(
            f"Cannot diff a {type(source).__name__}. Give a recording, its file, or a dict of arrays."
        )

    def array(value: Any) -> np.ndarray:
        owner = next((it for it in frameworks() if isinstance(value, it.tensor_type)), None)
        return to_numpy(owner.array(value)) if owner else np.asarray(value)

    try:
        return file.from_arrays({name: array(value) for name, value in source.items()}, "arrays")
    except ValueError as error:
        raise ValueError(f"Cannot diff this dict: {error}") from None
