"""Mistakes in the loss: operands that broadcast, a softmax that is applied twice, and labels in the input."""

import math
from collections.abc import Iterator

import numpy as np

from gradlab.backend.devices import Array, to_numpy
from gradlab.check.batch import Batch
from gradlab.check.provenance import Provenance
from gradlab.check.runner import Visit
from gradlab.judge.measure.source import Site, current_site
from gradlab.report import Finding
from gradlab.report.findings import Cause, Severity
from gradlab.stats.arrays import wide
from gradlab.trace.call import Op

TAKE_LOGITS = ("log_softmax", "cross_entropy", "binary_cross_entropy_with_logits", "log_sigmoid_forward")
_TAKE_LABELS = ("nll_loss_forward", "nll_loss2d_forward", "nll_loss", "cross_entropy")
_DIFFERENCES = ("sub", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_ROUNDED_ZERO = 1e-2  # a log-probability may pass zero by an epsilon
_FEWEST_LABELS = 4  # fewer may equal the input by chance


def check_op(op: Op, visit: Visit, in_loss: bool, provenance: Provenance, batch: Batch) -> Iterator[Finding]:
    """Call it before the op is noted in `provenance`."""

    def finding(
        severity: Severity, cause: Cause, evidence: str, fix: str, other: Site | None = None
    ) -> Finding:
        site = current_site() or other or Site()
        return Finding(
            visit.layer, "forward", severity, cause, evidence, fix, visit.index, op.name, site.source or None
        )

    first = provenance.of(op.operands[0]).squashed if op.operands else None
    if first and (op.name in TAKE_LOGITS or op.name == first.op):
        where = f" ({first.site.source})" if first.site.source else ""
        place = {"": "the model's own code", "loss": "the loss"}.get(first.layer, f"layer `{first.layer}`")
        yield finding(
            "error" if in_loss or op.name in TAKE_LOGITS else "warning",
            "double_softmax",
            *double_softmax_words(op.name, first.op, place + where),
            first.site,
        )
    if op.name.startswith("nll_loss") and op.operands and float(wide(op.operands[0]).max()) > _ROUNDED_ZERO:
        given = f"the result of a {first.op}" if first else "positive values"
        yield finding("error" if first else "warning", "double_softmax", *nll_words(given))
    if (in_loss or op.name in _DIFFERENCES) and (shapes := _broadcast(op, provenance, in_loss)):
        yield finding("error", "broadcast", *broadcast_words(op.name, *shapes))
    if op.name in _TAKE_LABELS and len(op.operands) > 1 and _labels_are_the_input(op.operands[1], batch):
        yield finding(
            "error" if batch.causal else "warning",
            "future_leak",
            "Each position's label is the token that the model receives at that position, so the model "
            "only has to copy its input.",
            "Shift the labels by one: compare `logits[:, :-1]` with `tokens[:, 1:]`.",
        )


def _broadcast(op: Op, provenance: Provenance, in_loss: bool) -> tuple[tuple[int, ...], ...] | None:
    """The two shapes, if a missing axis makes each element of one operand meet every one of the other.

    A loss over all pairs adds the axes itself, so its operands have the same number of them.
    """
    if (
        len(op.operands) != 2
        or op.is_product
        or op.view
        or not (op.name in (*_DIFFERENCES, "mul", "add", "div") or "loss" in op.name)
    ):
        return None
    sources = [provenance.of(array) for array in op.operands]
    shapes = [
        tuple(1 if not stride else size for size, stride in zip(x.shape, x.strides, strict=True))[
            -(source.rank or 0) :
        ]
        for x, source in zip(op.operands, sources, strict=True)
    ]
    if not sources[0].layers:
        sources, shapes = sources[::-1], shapes[::-1]
    is_target = not sources[1].layers and (in_loss or sources[1].varies)
    return tuple(shapes) if sources[0].layers and is_target and pairs_all(*shapes) else None


def pairs_all(prediction: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether shapes of equal size, such as (N, 1) and (N,), broadcast to something larger."""
    same_size = math.prod(prediction) == math.prod(target) > 1
    differ = any(a != b for a, b in zip(prediction[::-1], target[::-1], strict=False))
    return same_size and differ and len(prediction) != len(target)


def broadcast_words(op: str, prediction: tuple[int, ...], target: tuple[int, ...]) -> tuple[str, str]:
    """The evidence and the fix."""
    return (
        f"`{op}` broadcasts a prediction of shape {prediction} against a target of shape {target}. "
        "As a result, each prediction is compared with every sample's target.",
        "Give both the same shape, with `squeeze(-1)` on one or `unsqueeze(-1)` on the other.",
    )


def double_softmax_words(op: str, first: str, place: str) -> tuple[str, str]:
    known_as = ", the first part of a cross-entropy," * (op == "log_softmax")
    return (
        f"`{op}`{known_as} expects logits, but it receives the result of a {first} in {place}. Those values "
        "lie between 0 and 1, so the model can never become confident, and its gradients are small.",
        f"Remove the first {first}, and pass the logits.",
    )


def nll_words(given: str) -> tuple[str, str]:
    return (
        f"`nll_loss` expects log-probabilities, which are never positive, but it receives {given}.",
        "Use `cross_entropy` on the logits, or `log_softmax` before `nll_loss`.",
    )


def _labels_are_the_input(labels: Array, batch: Batch) -> bool:
    tokens = batch.data if batch.decoded is None else batch.named.get("decoder_input_ids")
    if tokens is None or tokens.dtype.kind not in "iu" or labels.dtype.kind not in "iu":
        return False
    tokens, labels = to_numpy(tokens), to_numpy(labels).ravel()
    for given in (tokens, tokens[..., :-1]):
        if given.size == labels.size:
            counted = labels >= 0
            if len(np.unique(labels[counted])) >= _FEWEST_LABELS and (given.ravel() == labels)[counted].all():
                return True
    return False
