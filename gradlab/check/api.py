"""`gl.check`."""

from typing import Any

from gradlab.backend import Config
from gradlab.check.checker import Checker
from gradlab.compare.selection import Accept
from gradlab.report import Report


def check(
    model: Any,
    inputs: Any,
    loss: Any = None,
    target: Any = None,
    causal: bool | None = None,
    attention_mask: Any = None,
    document_ids: Any = None,
    *,
    batch_axis: int | None = None,
    time_axis: int | None = None,
    on: Config | str | None = None,
    seed: int = 0,
    accept: Accept = None,
) -> Report:
    """Find the mistakes that are wrong in every precision: leaks, missing gradients and a wrong loss.

    A copy of the model runs several times in float64, with a part of the input replaced each time. Outputs
    that must not depend on that part must not move.

    Args:
        model: A PyTorch or gradlab module, or a function. It is not changed.
        inputs: An array or tensor, a tuple of them, or a dict of keyword arguments.
        loss: A function `loss(output, target)`.
        target: The second argument of `loss`.
        causal: Whether outputs must not depend on later positions. A transformers model says so itself.
        attention_mask: True where an element is real, along the input's leading axes. By default, the input
            of that name.
        document_ids: The document of each position, for packed sequences. By default, `position_ids` tell.
        batch_axis: The input's axis of samples. By default 0, unless the inputs or outputs make that unclear.
        time_axis: The input's axis of positions. By default, the one beside the batch axis, or the last one
            if the input goes into a 1-D convolution.
        on: The device to run on. By default, the best one.
        seed: Seeds the replaced values and the random gradient.
        accept: Findings that are intended, as {"layer pattern": "cause"}. They become warnings.

    Returns:
        A `Report`. Its `checked` lists the tests that ran, and its notes say how to switch the others on.

    Example:
        >>> model = gl.nn.Sequential(gl.nn.Linear(8, 8), gl.nn.Softmax(dim=0))
        >>> gl.check(model, gl.randn(4, 8)).culprit.cause
        'batch_leak'
    """
    checker = Checker(
        model,
        inputs,
        loss,
        target,
        causal,
        attention_mask,
        document_ids,
        batch_axis=batch_axis,
        time_axis=time_axis,
        on=on,
        seed=seed,
        accept=accept,
    )
    return checker.report()
