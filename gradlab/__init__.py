"""Find the layer where a model goes wrong on the GPU or in half precision."""

from gradlab import autograd, examples, nn, optim
from gradlab.autograd import *  # noqa: F403
from gradlab.backend import Config

__all__ = ["Config", "examples", "nn", "optim"]
__all__ += autograd.__all__
