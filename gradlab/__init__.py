"""Find the layer where a model goes wrong on the GPU or in half precision."""

from gradlab.backend import Config

__all__ = ["Config"]
