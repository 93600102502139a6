"""`gl.record` and `gl.diff`."""

import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any

import numpy as np

from gradlab.backend.devices import to_numpy
from gradlab.capture.live import LiveRecorder
from gradlab.diff.parting import parting
from gradlab.frameworks import framework_for, frameworks
from gradlab.report import Report
from gradlab.report.atomic import StrPath, require_writable
from gradlab.trace import Recording, file


@contextmanager
def record(model: Any, path: StrPath | None = None, *, whole: bool = False) -> Iterator[Recording]:
    """Record whatever the block runs of `model`: a forward, `generate`, or a step with its gradients.

    model: a PyTorch, gradlab or Flax module. Its results keep their bits.
    path: where the recording is saved when the block ends.
    whole: keep every tensor whole. By default, large ones are summarised.
    """
    target = None if path is None else require_writable(path)
    recording = Recording("")
    with _recorder(model, recording, whole).attached(model):
        yield recording
    if not any(call.outputs for call in recording.calls):
        raise ValueError(
            "Nothing was recorded: no layer of this model ran inside the block. Run it there. "
            "A function under jax.jit must be traced there too: call jax.clear_caches() first."
        )
    packages = {type(model).__module__.partition(".")[0], "numpy"} - {"gradlab"}
    versions = {
        it: str(version)
        for it in sorted(packages)
        if (version := getattr(sys.modules.get(it), "__version__", None))
    }
    recording.environment |= versions | {"python": platform.python_version(), "machine": platform.machine()}
    if target:
        file.save(recording, target)


def _recorder(model: Any, recording: Recording, whole: bool) -> Any:
    if any(base.__module__.startswith("flax.") for base in type(model).__mro__):
        from gradlab.frameworks.flax import FlaxRecorder

        return FlaxRecorder(recording, whole)
    framework = framework_for(model)
    if not isinstance(model, framework.module_type):
        raise TypeError("gl.record needs the module itself. Call your function inside the block.")
    return LiveRecorder(framework, recording, whole)


def diff(tested: Any, reference: Any, *, names: Mapping[str, str] | None = None) -> Report:
    """Find where two runs part. The report has the tested side's layer names.

    tested, reference: a recording or its file, an .npz or .safetensors dump, or a dict of arrays in order.
    names: layers of the tested side and their twins, where values alone do not line them up.
    """
    with np.errstate(all="ignore"):
        return parting(as_recording(tested), as_recording(reference), dict(names or {}))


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
