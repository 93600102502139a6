"""Findings, the fixes that were tried for them, and the errors of the whole model."""

import re
from dataclasses import dataclass, field
from traceback import format_exception
from typing import Literal

from gradlab.report.steps import Phase

Severity = Literal["error", "warning"]
Cause = Literal[
    "overflow",
    "underflow",
    "cancellation",
    "accumulation",
    "saturation",
    "singularity",
    "precision_loss",
    "wrong_backward",
    "mismatch",
    "mutation",
    "nondeterminism",
    "crash",
    "host_transfer",
    "dtype_leak",
    "tf32",
    "unknown",
    "no_gradient",
    "uneven_weighting",
    "batch_leak",
    "future_leak",
    "padding_leak",
    "document_leak",
    "broadcast",
    "double_softmax",
    "dead_units",
    "vanishing_gradient",
    "exploding_gradient",
    "not_optimized",
    "stale_gradient",
    "not_updated",
    "replica_drift",
    "repeated_batch",
    "eval_mode",
    "divergence",
    "spike",
    "invalid_data",
]


@dataclass(frozen=True)
class Remedy:
    """A fix that was run, and whether it worked.

    kind        value
    dtype       the wider dtype for the finding's layer
    loss_scale  the scale
    tf32        "off"
    epsilon     the larger value for the layer's `eps`
    builtin     the stable layer that computes the same function, as in "LayerNorm(64, eps=1e-05)"
    """

    kind: Literal["dtype", "loss_scale", "tf32", "epsilon", "builtin"]
    value: str | float
    worked: bool
    crash: str | None = None  # what was raised, if the fix could not be run


@dataclass(frozen=True)
class Finding:
    """A problem in one layer, with its cause, the evidence and a fix. See `Report.findings`.

    Attributes:
        layer: The layer's name. "" is the model's own code, and "loss" is the loss.
        phase: "forward", "backward", or "update" for an optimizer step.
        severity: "error" or "warning".
        cause: A short name, such as "overflow" or "wrong_backward".
        evidence: What was measured, in words.
        fix: What to change, in words.
        call: Which call of the layer, counted from 0.
        op: The op that fails, if it is known.
        source: The line of your code, such as "model.py:12".
        remedies: The fixes that were tried, and whether each worked.
        traceback: The traceback, if the layer raised an exception.
        accepted: Whether `accept=` turned this error into a warning.
        error: The relative error behind the finding, if that is not the own error of a tensor.

    Example:
        >>> finding = gl.check(nn.Chain(nn.Softmax(dim=0)), gl.randn(4, 8)).culprit
        >>> finding.layer, finding.phase, finding.cause
        ('0', 'forward', 'batch_leak')
    """

    layer: str
    phase: Phase
    severity: Severity
    cause: Cause
    evidence: str
    fix: str
    call: int = 0  # which call of the layer
    op: str | None = None  # the op that fails
    source: str | None = None  # the user's line, as "model.py:12"
    remedies: tuple[Remedy, ...] = ()
    traceback: str | None = None
    accepted: bool = False  # listed in `accept=`, and therefore only a warning
    error: float | None = None  # the relative error behind it, if not a tensor's own error

    @property
    def place(self) -> str:
        """The layer in words, such as "Layer encoder.0" or "The loss"."""
        own = "The training loop" if self.phase == "update" else "The model's own code"
        return {"": own, "loss": "The loss"}.get(self.layer, f"Layer {self.layer}")

    @property
    def position(self) -> tuple[str, int, Phase]:
        """The layer, call and phase of its `Step`. An update is listed under the backward pass."""
        return self.layer, self.call, "backward" if self.phase == "update" else self.phase

    def __str__(self) -> str:
        label = "accepted" if self.accepted else self.severity
        where = f" ({self.source})" if self.source else ""
        return (
            f"{self.place}, {self.phase}: {self.cause} [{label}]{where}\n  {self.evidence}\n  Fix: {self.fix}"
        )


@dataclass(frozen=True)
class Whole:
    """The relative errors of the whole model. Inf also stands for NaN, and None for not measured."""

    output: float | None = None
    gradients: float | None = None  # of all parameters together
    layers: dict[str, float] = field(
        default_factory=dict
    )  # the layers that add most error, with their shares
    # Why the results are far off although each layer is correct, or why an error was not measured.
    reason: str | None = None
    output_name: str | None = None  # of the worst output, if there are several
    padded: bool = False  # the output's error excludes padded positions


def traceback_text(error: BaseException) -> str:
    """With file names only. Reports are shared, and a folder may name a user or a project."""
    text = "".join(format_exception(error))
    return re.sub(r'^([ |]*File ")[^"\n]*[/\\]', r"\1", text, flags=re.MULTILINE)
