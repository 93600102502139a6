"""Watch a training loop, and diagnose the very step at which it goes wrong."""

from gradlab.watch.fault import TrainingFault
from gradlab.watch.watcher import Watch, watch

__all__ = ["TrainingFault", "Watch", "watch"]
