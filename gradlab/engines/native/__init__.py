"""gradlab's own autograd core as a framework."""

from gradlab.engines.native.framework import Native

__all__ = ["Native"]
