"""Try each fix that can be run, on the faulty layer alone."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import float32, float64, is_float, limits
from gradlab.backend.seeds import private_generator
from gradlab.judge.causes import BY_ROUNDING
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.thresholds import LIMIT
from gradlab.kernels.activations import Activation, activate, activate_backward
from gradlab.kernels.layout import converted
from gradlab.kernels.norms import Norm, normalize, normalize_backward
from gradlab.kernels.softmax import softmax, softmax_backward
from gradlab.report.findings import Cause, Remedy
from gradlab.report.steps import Phase
from gradlab.stats.arrays import is_finite, noise, relative_error, wide
from gradlab.trace.call import Outcome

Builtin = Callable[
    ..., tuple[Array, Array]
]  # from x, weight, bias and dy, to y and dx. All but x may be None

BY_PRECISION = {*BY_ROUNDING, "overflow", "unknown"}
_ACTIVATIONS = {
    f"{kind}()": kind.lower() for kind in ("Mish", "Softplus", "SiLU", "Sigmoid", "Tanh", "ELU", "GELU")
}
_ACTIVATIONS["GELU(approximate='tanh')"] = "gelu_tanh"


def find_remedies(facts: Measurement, phase: Phase, cause: Cause) -> tuple[Remedy, ...]:
    """Each was run on this layer alone."""
    remedies: list[Remedy | None] = []
    if facts.oracle and cause in BY_PRECISION:
        # A sigmoid that saturates does so whoever wrote it.
        remedies += [*_wider_dtypes(facts, phase), None if cause == "saturation" else _stable_builtin(facts)]
    if facts.oracle and cause in ("singularity", "underflow"):
        remedies.append(_larger_epsilon(facts, phase))
    return tuple(filter(None, remedies))


def _wider_dtypes(facts: Measurement, phase: Phase) -> list[Remedy]:
    """The narrowest that works. Otherwise the widest that ran, and the narrowest that raised."""
    ran: list[Remedy] = []
    raised: list[Remedy] = []
    for dtype in (float32, float64):
        if limits(dtype).roundoff >= limits(facts.dtype(phase)).roundoff:
            continue
        outcome = facts.rerun(dtype=dtype, like=facts.op_summary, backward=phase == "backward")
        if outcome.crash:
            raised.append(Remedy("dtype", dtype.name, False, outcome.crash.summary))
            continue
        results = {name: x for name, x in outcome.of(phase).items() if name in facts.tested(phase)}
        finite = all(is_finite(x) or facts.is_mask(phase, name) for name, x in results.items())
        if finite and facts.budgets_of(outcome, phase) <= LIMIT:
            return [Remedy("dtype", dtype.name, True)]
        ran.append(Remedy("dtype", dtype.name, False))
    return ran[-1:] + raised[:1]


def epsilon_name(attributes: Mapping[str, Any]) -> str | None:
    numbers = (key for key, value in attributes.items() if isinstance(value, int | float))
    return next((key for key in numbers if "eps" in key), None)


def _larger_epsilon(facts: Measurement, phase: Phase) -> Remedy | None:
    attributes = facts.sides.tested.attributes(facts.call)
    if (key := epsilon_name(attributes)) is None:
        return None
    failure = None
    for value in [value for value in (1e-6, 1e-5, 1e-4, 1e-3) if value > attributes[key]]:
        variant = facts.with_feed(facts.feed, **{key: value})
        finite = all(map(is_finite, variant.tested(phase).values()))
        if finite and variant.budgets_of(variant.actual, phase) <= LIMIT:
            return Remedy("epsilon", value, True)
        crash = variant.actual.crash
        failure = Remedy("epsilon", value, False, crash.summary if crash else None)
    return failure


def _stable_builtin(facts: Measurement) -> Remedy | None:
    """A built-in layer that equals this one in float64, whatever this one is called."""
    feed = facts.feed
    x, y = feed.inputs.get("input"), facts.exact.outputs.get("output")
    if (
        facts.call.builtin
        or facts.call.children
        or facts.call.unhooked
        or not facts.oracle
        or x is None
        or y is None
    ):
        return None
    affine = list(feed.params.values())
    if x.shape != y.shape or not (x.ndim and is_float(x.dtype)):
        return None
    if len(affine) > 2 or any(array.shape != x.shape[-1:] for array in affine):
        return None
    # Compare them on ordinary values: far out in their tails, many functions agree.
    probe = 2 * noise(wide(x, facts.home), private_generator(facts.sides.seed))
    exact = facts.oracle(replace(feed, inputs=feed.inputs | {"input": probe}), backward=False).outputs
    given = [*[*affine, None, None][:2], feed.cotangents.get("output")]
    weight, bias = (None if array is None else wide(array, facts.home) for array in given[:2])
    for name, builtin in _builtins(x.shape[-1], facts.op_summary.scalars, bool(affine)) if exact else ():
        if relative_error(builtin(probe, weight, bias, None)[0], exact["output"]) > 1e-7:
            continue
        y, dx = builtin(x, *(None if array is None else converted(array, None, x.dtype) for array in given))
        comparable = dx is not None and is_finite(facts.exact.input_grads.get("input", dx))
        outcome = Outcome(outputs={"output": y}, input_grads={"input": dx} if comparable else {})
        if max(facts.budgets_of(outcome, "forward"), facts.budgets_of(outcome, "backward")) <= LIMIT:
            return Remedy("builtin", name, True)
    return None


def _builtins(width: int, scalars: set[float], affine: bool) -> Iterator[tuple[str, Builtin]]:
    # With no epsilon at all, a row of zeros would be NaN.
    for eps in sorted({value for value in scalars if 0 < value <= 1e-2} | {1e-12})[::-1]:
        yield f"LayerNorm({width}, eps={eps:g})", partial(_norm, Norm("layer", eps))
        yield f"RMSNorm({width}, eps={eps:g})", partial(_norm, Norm("rms", eps))
    if not affine:
        yield "Softmax(dim=-1)", partial(_softmax, False)
        yield "LogSoftmax(dim=-1)", partial(_softmax, True)
        for name, activation in _ACTIVATIONS.items():
            yield name, partial(_activation, Activation(activation))


def _norm(norm: Norm, x: Array, weight: Array, bias: Array, dy: Array) -> tuple[Array, Array]:
    y, stats = normalize(x, weight, bias, norm)
    return y, None if dy is None else normalize_backward(x, dy, weight, bias, norm, stats)[0]


def _softmax(log: bool, x: Array, weight: None, bias: None, dy: Array) -> tuple[Array, Array]:
    y = softmax(x, -1, log)
    return y, None if dy is None else softmax_backward(y, dy, -1, log)


def _activation(kind: Activation, x: Array, weight: None, bias: None, dy: Array) -> tuple[Array, Array]:
    return activate(x, kind), None if dy is None else activate_backward(x, dy, kind)
