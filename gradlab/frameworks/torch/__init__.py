"""PyTorch as a framework. Imported only when the user has imported PyTorch."""

from gradlab.frameworks.torch.framework import Torch

__all__ = ["Torch"]
