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
    """Watches `Trainer.fit`. It takes the options of `gl.watch`."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        model, folder = trainer.strategy.model, trainer.default_root_dir  # with its distributed wrapper
        self.start(model, trainer.optimizers, folder, lambda: trainer.global_step).__enter__()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.finish()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.finish(exception)
