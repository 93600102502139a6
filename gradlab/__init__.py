"""Find the layer where a model goes wrong on the GPU or in half precision."""

import sys
from importlib import import_module
from typing import Any

from gradlab import autograd, examples, nn, optim
from gradlab.autograd import *  # noqa: F403
from gradlab.backend import Config
from gradlab.backend.devices import gpu_count
from gradlab.capture.api import record
from gradlab.check import check
from gradlab.compare import assert_close, compare
from gradlab.diff import diff
from gradlab.repair import plan_precision, shrink, with_precision
from gradlab.report import Finding, Report, Step
from gradlab.report.report import load as load
from gradlab.watch import TrainingFault, watch

__all__ = ["Config", "Finding", "Report", "Step", "assert_close", "compare", "examples", "nn", "optim"]
__all__ += ["TrainingFault", "gpu_count", "plan_precision", "shrink", "watch", "with_precision"]
__all__ += ["check", "diff", "record"]
__all__ += autograd.__all__

# Loaded on first use, since each needs packages that may not be there.
_LAZY = {
    "Lab": ("gradlab.ui", "'.[lab]'"),
    "plot_watch": ("gradlab.ui.watch_plot", "'.[lab]'"),
    "TrainerCallback": ("gradlab.watch.hugging_face", "transformers"),
    "LightningCallback": ("gradlab.watch.lightning", "lightning"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'gradlab' has no attribute {name!r}")
    module, requirement = _LAZY[name]
    try:
        return getattr(import_module(module), name)
    except ImportError as error:
        raise AttributeError(
            f"gl.{name} needs more packages: `pip install {requirement}`. {error}"
        ) from error


def load_ipython_extension(shell: Any) -> None:
    """Add the `%%gradlab` cell magic. Importing gradlab in a notebook does this too."""
    from gradlab.watch.magic import register

    register(shell)


if _shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
    load_ipython_extension(_shell)


def __dir__() -> list[str]:
    return [*globals(), *_LAZY]
