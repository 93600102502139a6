"""Compare a model under two configurations."""

from gradlab.compare.api import assert_close, compare

__all__ = ["assert_close", "compare"]
