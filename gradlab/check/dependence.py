"""Which input positions and samples each layer's result depends on, for the Lab's Flow view."""

from dataclasses import dataclass

import numpy as np

from gradlab.check.leaks import Leaks
from gradlab.check.locate import baseline, observe
from gradlab.trace.call import CallKey

_MOST_POSITIONS, _MOST_SAMPLES = 24, 8  # each takes a run. More are taken in groups


@dataclass(frozen=True)
class Dependence:
    """Row i, column j: whether the layer's result in group i moves when the input's group j is replaced."""

    starts: tuple[int, ...]  # the first position or sample of each group
    depends: np.ndarray
    forbidden: np.ndarray  # where it must not


Maps = dict[CallKey, dict[str, Dependence]]  # by "samples" and "positions". A map is missing if its axis is


def dependence(leaks: Leaks) -> Maps:
    """The map of positions is that of one sample: the first with padding, if there is one."""
    maps: Maps = {}
    batch, kept = leaks.batch, baseline(leaks.runner, False)
    samples, positions = leaks.size(batch.data)
    real, documents = leaks.grid(batch.real), leaks.grid(batch.documents)
    sample = 0 if real is None else int(real.all(1).argmin())
    for name, size, most in (("samples", samples, _MOST_SAMPLES), ("positions", positions, _MOST_POSITIONS)):
        if size < 2:
            continue
        groups = np.array_split(np.arange(size), min(size, most))
        starts = np.array([group[0] for group in groups])
        forbidden = ~np.eye(len(groups), dtype=bool)
        if name == "positions":
            forbidden = np.triu(forbidden) & bool(batch.causal and batch.decoded is None)
            if real is not None:
                forbidden |= ~np.maximum.reduceat(real[sample], starts)
                forbidden &= np.minimum.reduceat(real[sample], starts)[:, None]
            if documents is not None:
                own = [set(documents[sample, group].tolist()) for group in groups]
                forbidden |= np.array([[a.isdisjoint(b) for b in own] for a in own])
        for column, group in enumerate(groups):
            replaced = np.zeros((samples, 1 if name == "samples" else positions), bool)
            replaced[group if name == "samples" else (sample, group)] = True
            probe = leaks.probe("batch_leak" if name == "samples" else "document_leak", replaced, ~replaced)
            probe = probe if name == "samples" else leaks.keeping_padding(probe)
            for key, seen in observe(leaks.runner, probe, kept, leaks.tolerance)[1].items():
                if seen.grid is not None:
                    blank = Dependence(tuple(starts.tolist()), np.zeros(forbidden.shape, bool), forbidden)
                    moved = seen.grid[:, 0] if name == "samples" else seen.grid[sample]
                    found = maps.setdefault(key, {}).setdefault(name, blank)
                    found.depends[:, column] = np.maximum.reduceat(moved, starts)
    return maps
