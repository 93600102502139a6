"""Sentences about a tensor's error. Each quotes the values that it was read from."""

from typing import NamedTuple

from gradlab.backend.devices import Array, device_of, namespace
from gradlab.judge import thresholds
from gradlab.judge.alarm import describe
from gradlab.judge.measure.excess import Excess
from gradlab.report.text import percent
from gradlab.stats.arrays import finite_part, in_place_of, position, relative, wide
from gradlab.stats.statistics import PairStatistics


def largest_gap(what: str, got: Array, exact: Array, scores: Array | None = None) -> str:
    """The element with the highest score, or else with the largest error."""
    got, exact = wide(got, device_of(exact)), wide(exact)
    index = position(finite_part(abs(got - exact)) if scores is None else scores)
    return f"{what}{f' at {list(index)}' if index else ''} is {in_place_of(got[index], exact[index])}"


class Factor(NamedTuple):
    value: float
    residual: float  # the sum of squares of the error that it does not explain


def constant_factor(pair: PairStatistics) -> Factor | None:
    """The ratio of two tensors, if it is the same for all elements."""
    if not (pair.squares and pair.count > 1):
        return None
    factor = 1 + pair.error_dot / pair.squares
    rest = pair.error_squares - (factor - 1) * pair.error_dot
    # The factor must fit the values too. If they are mostly zero, the error alone fits a factor of −1.
    fits = rest < 0.1 * min(pair.error_squares, factor * factor * pair.squares)
    return Factor(factor, rest) if fits and factor else None


def over_the_limit(excess: Excess) -> str:
    scores, pair, allowed = excess.element_scores(), excess.pair, thresholds.LIMIT * excess.budget
    tested = excess.facts.tested(excess.phase)[excess.name]
    sentence = (
        "As a result, "
        f"{largest_gap(describe(excess.facts.call, excess.phase, excess.name), tested, excess.exact, scores)}"
    )
    if pair.error_rms > allowed and pair.rms:
        measured = excess.facts.scores[excess.phase, excess.name].budget  # as in the report's table
        error, limit = percent(relative(pair)), percent(thresholds.LIMIT * measured / pair.rms)
        sentence += f". The tensor's relative error is {error}, while rounding allows {limit}"
    else:
        sentence += ", a larger error than rounding can explain"
    if fit := constant_factor(pair):
        factor, rest = fit
        is_exact = (
            rest <= pair.count * (excess.roundoff * thresholds.LIMIT * pair.rms * max(abs(factor), 1)) ** 2
        )
        times = f"Every value is {factor:.6g}" if is_exact else f"On average, a value is {factor:.3g}"
        sentence += f". {times} times the exact value"
    return f"{sentence}{_location(scores > thresholds.LIMIT)}."


def _location(wrong: Array) -> str:
    """Where the wrong elements lie, if they are confined to a part of the tensor."""
    count = int(wrong.sum())
    if not 0 < count <= wrong.size // 2:
        return ""
    slices = []
    for axis, length in enumerate(wrong.shape):
        hit = namespace(wrong).flatnonzero(wrong.any(axis=tuple(set(range(wrong.ndim)) - {axis})))
        first, last = int(hit[0]), int(hit[-1])
        span = str(first) if first == last else f"{first}:{last + 1}"
        slices.append(":" if last - first + 1 > max(length // 2, 1) else span)
    inside = f", all in [{', '.join(slices)}]" if set(slices) != {":"} and count > 1 else ""
    return f". {count:,} of {wrong.size:,} elements {'is' if count == 1 else 'are'} wrong{inside}"
