"""Distinguish an exception in the model, which is a finding, from one that ends the comparison."""

from gradlab.backend.devices import lost_the_gpu
from gradlab.frameworks.protocols import OpHooks
from gradlab.trace.call import Refusal


def reraise_if_fatal(error: Exception) -> None:
    """Re-raise if the device is out of memory or has failed. Neither is a fault of the current layer."""
    if lost_the_gpu(error) or isinstance(error, Refusal):
        raise error
    if (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or "can't allocate memory" in str(error)
    ):
        raise MemoryError(str(error)) from None


def reraise_unless_the_models(error: Exception, hooks: OpHooks) -> None:
    reraise_if_fatal(error)
    if hooks.failure is not None:
        raise RuntimeError(
            f"gradlab itself failed while it recorded the model ({type(hooks.failure).__name__}: "
            f"{hooks.failure}). This is not a fault of the model. Please report it, with this traceback."
        ) from hooks.failure
