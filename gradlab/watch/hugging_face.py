"""`gl.TrainerCallback`."""

from typing import Any

import transformers

from gradlab.watch.callback import Callback


class TrainerCallback(Callback, transformers.TrainerCallback):
    """Watches Hugging Face's `Trainer`. It takes the options of `gl.watch`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        watch = self.start(given["model"], given["optimizer"], args.output_dir, lambda: state.global_step)
        self.end_with_method("_inner_training_loop")
        watch.__enter__()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.finish()
