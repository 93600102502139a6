"""Which layers are judged, and which findings the user knows of."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import get_args

from gradlab.report import Finding
from gradlab.report.findings import Cause

Patterns = str | Iterable[str] | None
Accept = Mapping[str, str | Iterable[str]] | Iterable[Finding | tuple[str, str] | str] | Finding | str | None
_CAUSES = get_args(Cause)


def _listed(patterns: Patterns) -> list[str]:
    return [] if patterns is None else [patterns] if isinstance(patterns, str) else list(map(str, patterns))


def _covers(pattern: str, layer: str) -> bool:
    """A pattern covers the layers that it matches, and all that is inside them."""
    parts = layer.split(".")
    names = (".".join(parts[: length + 1]) for length in range(len(parts)))
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


class Selection:
    def __init__(self, layers: list[str], include: Patterns, exclude: Patterns, accept: Accept) -> None:
        self._layers, self._include, self._exclude = layers, _listed(include), _listed(exclude)
        self._accepted = accepted_pairs(accept)
        for pattern in [*self._include, *self._exclude, *(layer for layer, _ in self._accepted)]:
            if not any(_covers(pattern, layer) for layer in layers):
                raise self._unknown(pattern)
        for _, cause in self._accepted:
            if cause not in (*_CAUSES, "*"):
                raise ValueError(f"Cannot accept the cause {cause!r}. The causes are {', '.join(_CAUSES)}.")

    def require_layers(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._layers:
                raise self._unknown(name)

    def _unknown(self, pattern: str) -> ValueError:
        near = difflib.get_close_matches(pattern, self._layers, n=5, cutoff=0.3) or self._layers[1:6]
        return ValueError(
            f"No layer matches {pattern!r}. The model has layers such as "
            f"{', '.join(map(repr, near or ['']))}."
        )

    def accepting_nothing(self) -> "Selection":
        return Selection(self._layers, self._include, self._exclude, None)

    def judges(self, layer: str) -> bool:
        included = not self._include or any(_covers(pattern, layer) for pattern in self._include)
        return included and not any(_covers(pattern, layer) for pattern in self._exclude)

    def mark(self, finding: Finding) -> Finding:
        known = any(
            (layer == finding.layer or fnmatchcase(finding.layer, layer)) and cause in (finding.cause, "*")
            for layer, cause in self._accepted
        )
        return replace(finding, severity="warning", accepted=True) if known else finding


def accepted_pairs(accept: Accept) -> list[tuple[str, str]]:
    """Pairs of a layer pattern and a cause."""
    if accept is None:
        return []
    if isinstance(accept, Mapping):
        return [(str(layer), cause) for layer, causes in accept.items() for cause in _listed(causes)]
    pairs: list[tuple[str, str]] = []
    for entry in [accept] if isinstance(accept, Finding | str) else accept:
        if isinstance(entry, Finding):
            pairs.append((entry.layer, entry.cause))
        elif isinstance(entry, str):
            layer, colon, cause = entry.rpartition(":")
            pairs.append((layer, cause) if colon else ("*", cause) if cause in _CAUSES else (cause, "*"))
        else:
            pairs.append((str(entry[0]), entry[1]))
    return pairs
