"""Watch a training loop, and diagnose the very step at which it goes wrong."""

from gradlab.watch.watcher import TrainingFault, Watch, watch

__all__ = ["TrainingFault", "Watch", "watch"]
