"""A run as plain data, and its file. It holds no live module."""

from gradlab.trace.recording import RecordedCall, Recording, Value

__all__ = ["RecordedCall", "Recording", "Value"]
