"""Return freed memory to the operating system."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Release freed blocks, which glibc keeps up to 32 MB each. Those of upcast weights would add up."""
    if _trim:
        _trim(0)
