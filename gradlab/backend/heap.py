"""Keep the process's memory near what is in use."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MB. Those of each layer's widened weights would add up."""
    if _trim:
        _trim(0)
