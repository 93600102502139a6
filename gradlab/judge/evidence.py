"""Sentences about a tensor's error. Each quotes the values that it was read from."""

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.judge import thresholds
from gradlab.judge.alarm import describe
from gradlab.judge.measure.excess import Excess
from gradlab.judge.measure.facts import Measurement
from gradlab.report.steps import Phase
from gradlab.report.text import percent
from gradlab.stats.arrays import finite_part, in_place_of, position, relative, wide
from gradlab.stats.statistics import PairStatistics


def _element(what: str, got: Array, exact: Array, index: tuple[int, ...]) -> str:
    return f"{what}{f' at {list(index)}' if index else ''} is {in_place_of(got[index], exact[index])}"


def largest_gap(what: str, got: Array, exact: Array) -> str:
    got, exact = wide(got, device_of(exact)), wide(exact)
    return _element(what, got, exact, position(finite_part(abs(got - exact))))


def worst_element(facts: Measurement, phase: Phase, name: str) -> str:
    exact = facts.counterpart(facts.exact, phase, name)
    return f"So {largest_gap(describe(phase, name), facts.tested(phase)[name], exact)}"


def constant_factor(pair: PairStatistics) -> float | None:
    """The ratio of two tensors, if it is the same throughout."""
    if not (pair.squares and pair.count > 1):
        return None
    factor = 1 + pair.error_dot / pair.squares
    rest = pair.error_squares - (factor - 1) * pair.error_dot
    # It must explain the tensor too. One that is mostly zero has an error that is nearly −1 times the other.
    return factor if rest < 0.1 * min(pair.error_squares, factor * factor * pair.squares) else None


def over_the_limit(excess: Excess) -> str:
    scores, pair = excess.element_scores(), excess.score.pair
    index, allowed = position(scores), thresholds.LIMIT * excess.score.budget
    sentence = f"So {_element(describe(excess.phase, excess.name), excess.tested, excess.exact, index)}"
    if pair.error_rms > allowed and pair.rms:
        error, limit = percent(relative(pair)), percent(allowed / pair.rms)
        sentence += f". All of it is {error} off, where rounding allows {limit}"
    else:
        sentence += ", which is more than rounding allows there"
    if factor := constant_factor(pair):
        sentence += f". It is {factor:.6g} times the exact value throughout"
    return f"{sentence}{_whereabouts(scores > thresholds.LIMIT)}."


def _whereabouts(wrong: Array) -> str:
    """Where the wrong elements lie, if they keep to a part of the tensor."""
    count = int(wrong.sum())
    if not 0 < count <= wrong.size // 2:
        return ""
    slices = []
    for axis, length in enumerate(wrong.shape):
        hit = namespace(wrong).flatnonzero(wrong.any(axis=tuple(set(range(wrong.ndim)) - {axis})))
        first, last = int(hit[0]), int(hit[-1])
        slices.append(
            ":"
            if last - first + 1 > length // 2 and last > first
            else str(first)
            if first == last
            else f"{first}:{last + 1}"
        )
    inside = f", all in [{', '.join(slices)}]" if set(slices) != {":"} and count > 1 else ""
    return f". {count:,} of {wrong.size:,} elements {'is' if count == 1 else 'are'} wrong{inside}"
