"""What a run's inputs say about the rows of its tensors: which are padding, and where documents begin."""

from dataclasses import dataclass

import numpy as np

from gradlab.trace import RecordedCall, Recording

_BESIDE = 3  # positions that count as next to padding


@dataclass(frozen=True)
class Layout:
    """Of one pass. Each array has the shape (batch, positions)."""

    padding: np.ndarray
    later_document: np.ndarray

    @classmethod
    def of(cls, recording: Recording, call: RecordedCall) -> "Layout | None":
        given = {port: recording.arrays[number] for port, number in call.inputs.items()}
        mask, places = (given.get(port, np.empty(0)) for port in ("attention_mask", "position_ids"))
        if mask.ndim == 2 and mask.dtype.kind in "biu" and not mask.all():
            return cls(mask == 0, np.zeros(mask.shape, bool))
        if places.ndim == 2 and (restarts := np.diff(places, prepend=places[:, :1]) < 0).any():
            return cls(np.zeros(places.shape, bool), restarts.cumsum(1) > 0)
        return None

    @property
    def beside_padding(self) -> np.ndarray:
        padded = np.pad(self.padding, ((0, 0), (_BESIDE, _BESIDE)))
        return np.asarray(np.lib.stride_tricks.sliding_window_view(padded, 2 * _BESIDE + 1, axis=1).any(-1))

    @property
    def padded_sample(self) -> np.ndarray:
        return np.broadcast_to(self.padding.any(1, keepdims=True), self.padding.shape)

    def flags(self, kind: str, leading: tuple[int, ...]) -> np.ndarray | None:
        """One for each row of a tensor whose other axes are `leading`. None if its rows are no positions."""
        flags = getattr(self, kind)
        return flags.ravel() if leading in (flags.shape, (flags.size,)) else None
