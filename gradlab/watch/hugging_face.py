"""`gl.TrainerCallback`."""

from typing import Any

import transformers

from gradlab.watch.callback import Callback


class TrainerCallback(Callback, transformers.TrainerCallback):
    """Runs `gl.watch` during the training of a Hugging Face `Trainer`.

    Args:
        **options: The keyword arguments of `gl.watch`: folder, every, spike, stop, stop_on_spike, keep, check
            and summary. By default, reports are saved in the trainer's output folder.

    Attributes:
        watch: The `Watch`, with its findings and history. None until training starts.

    Example:
        >>> callback = gl.TrainerCallback(every=50)
        >>> Trainer(model, args, train_dataset=data, callbacks=[callback]).train()  # doctest: +SKIP
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        watch = self.start(given["model"], given["optimizer"], args.output_dir, lambda: state.global_step)
        self.end_with_method("_inner_training_loop")
        watch.__enter__()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.finish()
