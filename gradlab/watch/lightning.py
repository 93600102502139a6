"""`gl.LightningCallback`."""

import sys
from importlib.util import find_spec
from typing import Any

from gradlab.watch.callback import Callback

if ("pytorch_lightning" in sys.modules and "lightning" not in sys.modules) or not find_spec("lightning"):
    import pytorch_lightning as lightning
else:
    import lightning.pytorch as lightning  # type: ignore[no-redef, unused-ignore]


class LightningCallback(Callback, lightning.Callback):
    """Runs `gl.watch` during Lightning's `Trainer.fit`.

    Args:
        **options: The keyword arguments of `gl.watch`: folder, every, spike, stop, stop_on_spike, keep, check
            and summary. By default, reports are saved in the trainer's output folder.

    Attributes:
        watch: The `Watch`, with its findings and history. None until training starts.

    Example:
        >>> callback = gl.LightningCallback(every=50)
        >>> Trainer(callbacks=[callback]).fit(module, loader)  # doctest: +SKIP
    """

    def on_train_start(self, trainer: Any, module: Any) -> None:
        model, folder = trainer.strategy.model, trainer.default_root_dir  # with its distributed wrapper
        self.start(model, trainer.optimizers, folder, lambda: trainer.global_step).__enter__()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.finish()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.finish(exception)
