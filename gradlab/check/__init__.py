"""Find leaks, dead gradients and mistakes in the loss, with no reference to compare with."""

from gradlab.check.api import check

__all__ = ["check"]
