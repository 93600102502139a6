"""Compare two runs of a model, layer by layer, and tell faults from rounding."""

from gradlab.diagnose.api import assert_close, compare

__all__ = ["assert_close", "compare"]
