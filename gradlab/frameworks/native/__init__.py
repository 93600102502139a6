"""gradlab's own autograd core as a framework."""

from gradlab.frameworks.native.framework import Native

__all__ = ["Native"]
