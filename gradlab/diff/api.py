"""`gl.diff`."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from gradlab.backend.devices import to_numpy
from gradlab.diff import onnx
from gradlab.diff.dumps import in_running_order
from gradlab.diff.pipeline import diff_recordings
from gradlab.frameworks import frameworks
from gradlab.report import Report
from gradlab.trace import Recording, file
from gradlab.trace.dump import from_arrays
from gradlab.trace.dump_files import flattened

Run = Recording | str | PathLike[str] | Mapping[str, Any]


def diff(tested: Run, reference: Run, *, names: Mapping[str, str] | None = None) -> Report:
    """Find the first layer where two runs differ.

    Args:
        tested: A recording or its file; a dump, which is a dict of tensors, a file from `torch.save`,
            NumPy or safetensors, or a folder of `.npy` files; or an `.onnx` graph, which is run on the
            inputs that the other side recorded.
        reference: The same, for the run that is trusted.
        names: Layers of the tested side and their twins, where values alone do not line them up.

    Returns:
        A `Report`, with the tested side's layer names.

    Example:
        >>> model, x = gl.nn.Linear(4, 2), gl.tensor([[1.0, 2.0, 3.0, 4.0]])
        >>> with gl.record(model) as before:
        ...     _ = model(x)
        >>> with gl.record(model) as after:
        ...     _ = model(x)
        >>> gl.diff(after, before).ok
        True
    """
    twins = dict(names or {})
    with np.errstate(all="ignore"):
        if onnx.is_graph(tested):
            theirs = as_recording(reference)
            mine: Recording = onnx.run_graph(tested, theirs)
        else:
            mine = as_recording(tested)
            theirs = onnx.run_graph(reference, mine) if onnx.is_graph(reference) else as_recording(reference)
        return diff_recordings(*in_running_order(mine, theirs, twins), twins)


def as_recording(source: Any) -> Recording:
    if isinstance(source, Recording):
        return source
    if onnx.is_graph(source):
        raise ValueError(
            f"{source} is a graph, and needs inputs to run on. Record the original model with gl.record, "
            "and give gl.diff the graph and that recording."
        )
    if isinstance(source, str | PathLike):
        return file.load(source)
    if not isinstance(source, Mapping):
        raise TypeError(
            f"Cannot diff a {type(source).__name__}. Give a recording, its file, or a dict of arrays."
        )

    def array(value: Any) -> np.ndarray:
        owner = next((owner for owner in frameworks() if isinstance(value, owner.tensor_type)), None)
        return to_numpy(owner.array(value)) if owner else np.asarray(value)

    try:
        return from_arrays({name: array(value) for name, value in flattened(source)}, "arrays")
    except ValueError as error:
        raise ValueError(f"Cannot diff this dict: {error}") from None
