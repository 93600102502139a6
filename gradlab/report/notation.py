"""One notation for each quantity, in sentences, tables and plots alike."""

import math
import re


def _short(words: str) -> str:
    """1.0e-07 as 1e-7."""
    return re.sub(r"(\.0+)?e\+?(-?)0*(?=\d)", r"e\2", words)


def percent(share: float) -> str:
    """As one would say it: 0.8%, 76% and 3,100%. Far from those, as 5.3e-6%."""
    if share >= 1e4 or 0 < share < 1e-6:
        return _short(f"{100 * share:.1e}%")
    digits = max(0, 1 - math.floor(math.log10(100 * share))) if share else 0
    words = f"{100 * share:,.{digits}f}"
    return f"{words.rstrip('0').rstrip('.') if digits else words}%"


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "–"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "−Inf"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e6 else _short(f"{value:.{digits}g}")


def error(value: float | None) -> str:
    """A relative error."""
    return percent(value) if value is not None and math.isfinite(value) else number(value)


def power(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -2 <= exponent <= 3 else f"1e{exponent}"


def shape(sizes: tuple[int, ...] | None) -> str:
    return "" if sizes is None else "×".join(map(str, sizes)) or "scalar"
