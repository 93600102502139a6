"""Why a gradient is not the function's derivative: a wrong rule, a cut, or a deliberate estimator."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gradlab.judge.alarm import ADVICE, IF_INTENDED, Alarm, alarm, capitalised
from gradlab.judge.measure.measurement import Measurement
from gradlab.judge.measure.probe import trips_through_host
from gradlab.judge.measure.tracing import OpTrace, TracedOp

_ESTIMATOR = ", as in a straight-through estimator. Otherwise, correct the backward formula."


class Proof(NamedTuple):
    evidence: str
    claimed: float
    measured: float


class Cut(NamedTuple):
    """An op that takes a value out of the autograd graph."""

    traced: TracedOp
    how: str = ""
    explicit: bool = False  # `detach` and `no_grad` exist to stop a gradient; the others do so in passing


def wrong_backward(facts: Measurement, proof: Proof) -> Alarm:
    trace, evidence, op_summary = OpTrace(facts, "backward"), capitalised(proof.evidence), facts.op_summary
    backward = (traced for traced in trace.all_ops if traced.op.phase == "backward")
    blamed = next((traced for traced in backward if traced.written or not traced.op.builtin), None)
    forward = [traced for traced in trace.all_ops if traced.op.phase == "forward"]
    cut = min(_cuts(facts, forward), key=lambda cut: (cut.traced.op.in_function, cut.explicit), default=None)
    fix, if_meant, estimates = ADVICE["wrong_backward"], None, _is_estimator(facts, proof, forward)
    if blamed or not cut:
        evidence += (
            f" The gradient is computed by {blamed.label}." if blamed and not blamed.op.builtin else ""
        )
        if_meant = _ESTIMATOR if estimates and (blamed or op_summary.quantises) else None
    elif (blamed := cut.traced).op.in_function and op_summary.own_rules:
        evidence += f" {blamed.label} is in a Function whose backward computes nothing."
        if (
            estimates
            or op_summary.steps
            or op_summary.has_kinks
            or not proof.claimed
            or (cut.explicit and blamed.op.name == "detach")
        ):
            if_meant = _ESTIMATOR
    else:
        evidence += f" {blamed.label} cuts the gradient{cut.how}."
        fix = (
            "Compute it with tensor ops, or wrap it in an autograd Function that defines `backward`. "
            ""
            f"{IF_INTENDED}"
        )
        if_meant = ". Otherwise, remove the `detach` or `no_grad`." if cut.explicit else None
    error = abs(proof.claimed - proof.measured) / max(abs(proof.claimed), abs(proof.measured))
    raised = (
        alarm(facts, "backward", "wrong_backward", evidence, fix, numeric=False)
        .at(trace, blamed)
        .but(error=error)
    )
    if not if_meant:
        return raised
    raised = raised.but(severity="warning", fix=f"No change is needed if this is intended{if_meant}")
    return replace(raised, group=f"cut at {blamed.site.source}" if blamed else "estimators", is_cut=True)


def _is_estimator(facts: Measurement, proof: Proof, forward: list[TracedOp]) -> bool:
    """A step function or a sampled choice has no useful derivative, so any gradient for it is an estimate."""
    if not proof.measured and (facts.op_summary.steps or len(facts.call.differentiable) == 1):
        return True
    # The step may be all that the layer's Functions compute, as in a spiking neuron.
    ops = (traced.op for traced in forward)
    inside = [op for op in ops if op.in_function and not (op.view or op.name == "cast")]
    return (bool(inside) and all(op.is_step for op in inside)) or _samples_an_index(forward)


def _samples_an_index(forward: list[TracedOp]) -> bool:
    """Whether indices are computed from random numbers, as in Gumbel sampling. Dropout does not count."""
    drawn: set[TracedOp] = set()
    for traced in forward:
        is_draw = traced.op.random and traced.op.name not in ("dropout_mask", "bernoulli")
        from_draw = not drawn.isdisjoint(traced.producers)
        if (is_draw or from_draw) and any(array.dtype.kind == "i" for array in traced.op.results):
            return traced.op.name == "multinomial" or (from_draw and bool(traced.operands))
        if (is_draw or from_draw) and traced.result is not None:
            drawn.add(traced)
    return False


def _cuts(facts: Measurement, forward: list[TracedOp]) -> Iterator[Cut]:
    through_host = trips_through_host(facts)
    for traced, after in zip(forward, [*forward[1:], None], strict=False):
        op, copies = traced.op, after and after.site == traced.site and after.op.name != "detach"
        # PyTorch also detaches the result of an op or a Function, to save it for backward.
        saves = any(
            maker.site == traced.site or maker.op.in_function > op.in_function for maker in traced.producers
        )
        if not traced.written or (op.name == "detach" and saves):
            continue
        # `numpy()` shows as a detach of a tensor that is detached already.
        to_numpy = op.name == "detach" and through_host and not (op.untracked or copies)
        if to_numpy or op.name == "numpy" or (op.name == "item" and traced.operands):
            yield Cut(traced, ", since the value is converted to NumPy or a Python number")
        elif op.untracked and op.name == "detach":
            how = ", since a newly constructed tensor has no autograd history" if copies else ""
            yield Cut(traced, how, explicit=not (copies or traced.site.is_attribute))
        elif op.untracked and op.results and not op.view:
            yield Cut(traced, ", since it runs under `no_grad`", explicit=True)
