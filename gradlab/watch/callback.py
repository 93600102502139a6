"""What the trainers' callbacks share."""

import inspect
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradlab.watch.fault import TrainingFault
from gradlab.watch.watcher import Watch, watch


class Callback:
    def __init__(self, **options: Any) -> None:
        inspect.signature(watch).bind(None, None, **options)  # a misspelt option is an error now
        self._options = options
        self.watch: Watch | None = None  # from the start of training

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options, "watch": None}

    def start(self, model: Any, optimizers: Any, folder: Any, count: Callable[[], int]) -> Watch:
        self.finish(KeyboardInterrupt())  # an earlier run may have been cut short
        self.watch = watch(model, optimizers, **{"folder": folder} | self._options)
        self.watch.log.count_updates = count
        return self.watch

    def finish(self, error: BaseException | None = None) -> None:
        if self.watch:
            self.watch.__exit__(type(error) if error else None)

    def end_with_method(self, name: str) -> None:
        """For a trainer that tells its callbacks of no exception. `name` is a method that is running."""
        assert self.watch
        running = next(
            ((id(frame), frame.f_code) for frame in _frames() if frame.f_code.co_name == name), None
        )

        def has_ended() -> bool:
            if ended := bool(running) and all((id(frame), frame.f_code) != running for frame in _frames()):
                self.finish(KeyboardInterrupt())
            return ended

        def on_error(error: BaseException | None) -> None:
            if isinstance(error, KeyboardInterrupt | TrainingFault):
                self.finish(KeyboardInterrupt())

        self.watch.has_ended, self.watch.on_error = has_ended, on_error


def _frames() -> list[FrameType]:
    """Of every thread, since `DataParallel` calls a model in others."""
    return [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
