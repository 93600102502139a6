"""Optimizers, with PyTorch's names and arguments."""

from gradlab.optim.adam import Adam, AdamW, RAdam
from gradlab.optim.optimizer import Optimizer
from gradlab.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RAdam"]
