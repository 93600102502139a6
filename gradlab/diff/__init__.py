"""Record any run of a model, line two such runs up, and find where they part."""

from gradlab.diff.api import diff

__all__ = ["diff"]
