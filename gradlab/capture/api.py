"""`gl.record`."""

import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradlab.capture.live import LiveRecorder
from gradlab.frameworks import framework_for
from gradlab.report.atomic import StrPath, require_writable
from gradlab.trace import Recording, file


@contextmanager
def record(model: Any, path: StrPath | None = None, *, whole: bool = False) -> Iterator[Recording]:
    """Record every layer of `model` while a `with` block runs it, for `gl.diff`.

    The block may run a forward pass, `generate`, or a training step with its gradients. Recording does not
    change the results.

    Args:
        model: A PyTorch, gradlab or Flax module.
        path: A file to save the recording to when the block ends.
        whole: Whether to keep every tensor in full. By default, large tensors are summarized.

    Returns:
        A context manager that yields the `Recording`.

    Example:
        >>> model, x = nn.Linear(4, 2), gl.randn(3, 4)
        >>> with gl.record(model) as run:
        ...     model(x).sum().backward()
        >>> gl.diff(run, run).ok
        True
    """
    target = None if path is None else require_writable(path)
    recording = Recording("")
    with _recorder(model, recording, whole).attached(model):
        yield recording
    if not any(call.outputs for call in recording.calls):
        raise ValueError(
            "Nothing was recorded: no layer of this model ran inside the block. Call the model there. "
            "A function under jax.jit must be traced there too: call jax.clear_caches() first. "
            "An NNX model is identified by its weights, so it must hold the ones that run: see nnx.update."
        )
    packages = {type(model).__module__.partition(".")[0], "numpy"} - {"gradlab"}
    versions = {
        package: str(version)
        for package in sorted(packages)
        if (version := getattr(sys.modules.get(package), "__version__", None))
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
