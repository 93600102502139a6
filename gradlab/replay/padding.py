"""Distinguish the real positions of a padded batch from its padding, using the model's `attention_mask`."""

import inspect
from contextlib import suppress

import numpy as np

from gradlab.backend.devices import is_array, to_numpy
from gradlab.replay.task import Task


def real_positions(task: Task, shape: tuple[int, ...]) -> np.ndarray | None:
    """Booleans along the first two axes of an output. None if it has no padding that is known."""
    named = dict(task.kwargs)
    with suppress(ValueError):  # a built-in function has no signature
        function = vars(task.model).get("function", task.model.forward)
        named |= zip(inspect.signature(function).parameters, task.args, strict=False)
    # An encoder's mask says nothing of its decoder's positions.
    decodes = getattr(getattr(task.model, "config", None), "is_encoder_decoder", False) is True
    mask = named.get(
        "decoder_attention_mask" if decodes or "decoder_input_ids" in named else "attention_mask"
    )
    if mask is None or not is_array(mask) or len(shape) < 3 or mask.shape != shape[:2]:
        return None
    mask = to_numpy(mask)
    return mask == 1 if set(np.unique(mask).tolist()) == {0, 1} else None
