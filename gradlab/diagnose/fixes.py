"""Try each fix that can be run, and say how it went."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from gradlab.backend.devices import Array
from gradlab.backend.dtypes import float32, float64, is_float, limits
from gradlab.backend.seeds import private_generator
from gradlab.diagnose.arrays import is_finite, largest, noise, number, relative_error, wide
from gradlab.diagnose.budget import LIMIT
from gradlab.diagnose.trial import Trial
from gradlab.engines.protocol import Outcome
from gradlab.kernels.activations import Activation, activate, activate_backward
from gradlab.kernels.layout import converted
from gradlab.kernels.norms import Norm, normalize, normalize_backward
from gradlab.kernels.softmax import softmax, softmax_backward
from gradlab.report.findings import Cause, Remedy
from gradlab.report.steps import Phase

Attempt = tuple[Remedy, str]
Builtin = Callable[[Array, Array | None, Array | None, Array | None], tuple[Array, Array | None]]

ADVICE: dict[Cause, str] = {
    "overflow": "Scale the values down before that op, or rewrite it so that they stay small.",
    "underflow": "Scale the values up before that op, or compute it in a wider type.",
    "cancellation": "Subtract first and square afterwards, or use a form that avoids the subtraction.",
    "accumulation": "Add the terms in float32 and round once at the end.",
    "saturation": "Keep the logits: use a loss that takes them, such as binary_cross_entropy_with_logits.",
    "singularity": (
        "Keep that op away from its singular point: add an epsilon, or mask its input, not its result."
    ),
    "precision_loss": "Keep that value in a wider type.",
    "wrong_backward": "Correct the backward rule. If the gradient is meant to differ, accept this finding.",
    "mismatch": "Make the two compute the same function. If the difference is meant, accept this finding.",
    "unknown": "Look at where the error lies, and at the ops of this step.",
}
BY_PRECISION = {
    "overflow",
    "underflow",
    "cancellation",
    "accumulation",
    "saturation",
    "precision_loss",
    "unknown",
}
_ACTIVATIONS = {
    "Mish()": "mish",
    "Softplus()": "softplus",
    "SiLU()": "silu",
    "Sigmoid()": "sigmoid",
    "Tanh()": "tanh",
    "ELU()": "elu",
    "GELU()": "gelu",
    "GELU(approximate='tanh')": "gelu_tanh",
}


def find_fix(trial: Trial, phase: Phase, cause: Cause) -> tuple[str, tuple[Remedy, ...]]:
    attempts: list[Attempt | None] = []
    if trial.sides.try_fixes and trial.oracle:
        if cause in BY_PRECISION:
            attempts += [_wider_dtype(trial, phase), _stable_builtin(trial)]
        if cause in ("singularity", "underflow"):
            attempts.append(_larger_epsilon(trial, phase))
    tried = sorted(filter(None, attempts), key=lambda attempt: not attempt[0].worked)
    sentences = [sentence for _, sentence in tried]
    if not any(remedy.worked for remedy, _ in tried) or cause == "saturation":
        sentences.insert(0, ADVICE[cause])
    return " ".join(sentences), tuple(remedy for remedy, _ in tried)


def _wider_dtype(trial: Trial, phase: Phase) -> Attempt | None:
    failure = None
    for dtype in (float32, float64):
        if limits(dtype).roundoff >= limits(trial.dtype(phase)).roundoff:
            continue
        outcome = trial.rerun(dtype=dtype, like=trial.survey, backward=phase == "backward")
        results = outcome.of(phase)
        if trial.budgets_of(outcome, phase) > LIMIT or any(
            not is_finite(results[n]) and not trial.is_mask(phase, n)
            for n in trial.tested(phase)
            if n in results
        ):
            failure = (
                Remedy("dtype", dtype.name, False),
                f"Running this layer in {dtype} was tried, and does not help.",
            )
            continue
        narrow = trial.tested(phase)
        too_large = [
            largest(results[n])
            for n in narrow
            if n in results and largest(results[n]) > limits(narrow[n].dtype).largest
        ]
        if not too_large:
            return Remedy(
                "dtype", dtype.name, True
            ), f"Run this layer in {dtype}: tried, and its error is then within budget."
        sentence = (
            f"Run this layer in {dtype}: tried, and its error is then within budget. Its result, "
            f"{number(max(too_large))}, "
            f"must stay in {dtype} until a later layer brings it back into range; "
            "gl.plan_precision finds that layer."
        )
        return Remedy("dtype", dtype.name, True), sentence
    return failure


def _larger_epsilon(trial: Trial, phase: Phase) -> Attempt | None:
    attributes = trial.sides.tested.attributes(trial.call)
    key = next(
        (key for key, value in attributes.items() if "eps" in key and isinstance(value, int | float)), None
    )
    if key is None:
        return None
    larger = [value for value in (1e-6, 1e-5, 1e-4, 1e-3) if value > attributes[key]]
    for value in larger:
        variant = trial.with_feed(trial.feed, **{key: value})
        finite = all(map(is_finite, variant.tested(phase).values()))
        if finite and variant.budgets_of(variant.replayed, phase) <= LIMIT:
            sentence = (
                f"Raise `{key}` from {attributes[key]:g} to {value:g}: tried, and the layer is then sound."
            )
            return Remedy("epsilon", value, True), sentence
    return (
        (Remedy("epsilon", larger[-1], False), f"A larger `{key}` was tried, and does not help.")
        if larger
        else None
    )


def _stable_builtin(trial: Trial) -> Attempt | None:
    """A built-in layer that equals this one in float64, whatever this one is called."""
    feed = trial.feed
    x, y = feed.inputs.get("input"), trial.exact.outputs.get("output")
    if trial.call.stock or trial.call.children:
        return None
    if x is None or y is None or x.shape != y.shape or not is_float(x.dtype):
        return None
    affine = [array for array in feed.params.values() if array.shape == x.shape[-1:]]
    if not (x.ndim and trial.oracle) or len(affine) != len(feed.params) or len(affine) > 2:
        return None
    weight, bias = [*affine, None, None][:2]
    # On ordinary values: far out in their tails, many functions agree.
    probe = 2 * noise(wide(x, trial.home), private_generator(trial.sides.seed))
    exact = trial.oracle(replace(feed, inputs=feed.inputs | {"input": probe}), backward=False).outputs.get(
        "output"
    )
    for name, builtin in (
        _builtins(x.shape[-1], trial.survey.scalars, bool(affine)) if exact is not None else ()
    ):
        scale, shift = (None if array is None else wide(array, trial.home) for array in (weight, bias))
        if relative_error(builtin(probe, scale, shift, None)[0], exact) > 1e-7:
            continue
        same = [
            None if a is None else converted(a, None, x.dtype)
            for a in (weight, bias, feed.cotangents.get("output"))
        ]
        y, dx = builtin(x, same[0], same[1], same[2])
        outcome = Outcome(outputs={"output": y}, input_grads={} if dx is None else {"input": dx})
        exact_dx = trial.exact.input_grads.get("input")
        comparable = dx is not None and exact_dx is not None and is_finite(exact_dx)
        if trial.budgets_of(outcome, "forward") <= LIMIT and (
            not comparable or trial.budgets_of(outcome, "backward") <= LIMIT
        ):
            sentence = f"Use the built-in {name}, which is the same function: tried, and it is within budget."
            return Remedy("builtin", name, True), sentence
    return None


def _builtins(width: int, scalars: set[float], affine: bool) -> Iterator[tuple[str, Builtin]]:
    for eps in sorted({value for value in scalars if 0 < value <= 1e-2} | {0.0})[::-1]:
        yield f"LayerNorm({width}, eps={eps:g})", partial(_norm, Norm("layer", eps))
        yield f"RMSNorm({width}, eps={eps:g})", partial(_norm, Norm("rms", eps))
    if not affine:
        yield "Softmax(dim=-1)", partial(_softmax, False)
        yield "LogSoftmax(dim=-1)", partial(_softmax, True)
        for name, activation in _ACTIVATIONS.items():
            yield name, partial(_activation, Activation(activation))


def _norm(
    norm: Norm, x: Array, weight: Array | None, bias: Array | None, dy: Array | None
) -> tuple[Array, Array | None]:
    y, stats = normalize(x, weight, bias, norm)
    return y, None if dy is None else normalize_backward(x, dy, weight, bias, norm, stats)[0]


def _softmax(
    log: bool, x: Array, weight: object, bias: object, dy: Array | None
) -> tuple[Array, Array | None]:
    y = softmax(x, -1, log)
    return y, None if dy is None else softmax_backward(y, dy, -1, log)


def _activation(
    kind: Activation, x: Array, weight: object, bias: object, dy: Array | None
) -> tuple[Array, Array | None]:
    return activate(x, kind), None if dy is None else activate_backward(x, dy, kind)
