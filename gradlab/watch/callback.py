"""What the trainers' callbacks share."""

import inspect
from collections.abc import Callable
from typing import Any

from gradlab.watch.watcher import Watch, watch


class Callback:
    def __init__(self, **options: Any) -> None:
        inspect.signature(watch).bind(None, None, **options)  # a misspelt option is an error now
        self._options = options
        self.watch: Watch | None = None  # from the start of training

    def start(self, model: Any, optimizers: Any, folder: Any, count: Callable[[], int]) -> None:
        self.finish(RuntimeError("an earlier run was cut short"))
        self.watch = watch(model, optimizers, **{"folder": folder} | self._options)
        self.watch.count_updates = count
        self.watch.__enter__()

    def finish(self, error: BaseException | None = None) -> None:
        if self.watch:
            self.watch.__exit__(type(error) if error else None)
