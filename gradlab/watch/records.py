"""A training loop's backward passes and updates, as its checks see them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradlab.frameworks.protocols import Module, Tensor
from gradlab.frameworks.training import Guard, Reading, Scalar, Squares
from gradlab.judge.measure.source import Site
from gradlab.watch.tape import Call, Entry, Source

SAMPLE_SIZE = 1024  # elements of each weight


@dataclass(eq=False)
class Pass:
    """One backward pass, with the forward passes that it reached."""

    step: int
    site: Site
    source: Source | None = None  # of the loss, if the tape has it
    entries: list[Entry] = field(default_factory=list)  # that lead to the loss
    loss: Scalar | None = None
    scale: Scalar = 1.0
    cotangents: dict[Call, dict[str, Tensor]] = field(default_factory=dict)  # of each call's results
    is_logged: bool = False  # it has its pulse
    is_applied: bool = False
    is_finite: bool = True  # its loss and outputs

    @property
    def calls(self) -> list[Call]:
        return sorted(self.cotangents, key=lambda call: call.number)

    @property
    def modules(self) -> list[Module]:
        return list({id(call.function): call.function for call in self.calls}.values())


@dataclass(frozen=True)
class Inspection:
    """Samples of the weights that an update steps, and of their gradients."""

    gradients: list[np.ndarray]
    before: list[np.ndarray]
    after: list[np.ndarray] = field(default_factory=list)


@dataclass(eq=False)
class Step:
    """One update by one optimizer."""

    optimizer: Any
    number: int  # among this optimizer's
    label: int  # the number that the user knows it by
    step: int
    site: Site
    held: list[Tensor]
    weights: list[Tensor]  # those that have a gradient
    latest: Pass | None
    gradients: Squares
    unclipped: Scalar | None  # the norm, if the loop has clipped the gradients since
    is_midway: bool  # the optimizer has moved the weights already, and calls its closure again
    inspection: Inspection | None = None
    guard: Guard | None = None
    results: Squares | None = None  # of the weights afterwards
    reading: Reading | None = None
    # Once they have been read:
    loss: float | None = None
    checksum: float | None = None  # of the batch
    weight_norm: float = 0.0
