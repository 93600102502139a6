"""A verdict on one step: the cause, the evidence and the fix."""

from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class Finding:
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
    accepted: bool = False  # the user knows of it; it is then only a warning
    error: float | None = None  # relative: the figure behind it, where that is not a tensor's own error

    @property
    def place(self) -> str:
        own = "The training loop" if self.phase == "update" else "The model's own code"
        return {"": own, "loss": "The loss"}.get(self.layer, f"Layer {self.layer}")

    @property
    def position(self) -> tuple[str, int, Phase]:
        """That of its step. An update has no step of its own, and is shown with the gradients."""
        return self.layer, self.call, "backward" if self.phase == "update" else self.phase

    def __str__(self) -> str:
        label = "accepted" if self.accepted else self.severity
        where = f" ({self.source})" if self.source else ""
        return (
            f"{self.place}, {self.phase}: {self.cause} [{label}]{where}\n  {self.evidence}\n  Fix: {self.fix}"
        )


@dataclass(frozen=True)
class Whole:
    """How far the two runs end up apart, relatively. Inf stands for NaN too, and None for not measured."""

    output: float | None = None
    gradients: float | None = None  # all parameters' together
    layers: dict[str, float] = field(default_factory=dict)  # those that add most error, with their shares
    reason: str | None = (
        None  # why correct layers add up to results that are far off, or why a figure is missing
    )
    output_name: str | None = None  # of the worst output, if there are several
    padded: bool = False  # the output's figure leaves out the padding
