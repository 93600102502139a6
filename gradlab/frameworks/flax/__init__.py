"""Record a Flax model, NNX or linen. Imported only when the user's model is one."""

from gradlab.frameworks.flax.recorder import FlaxRecorder

__all__ = ["FlaxRecorder"]
