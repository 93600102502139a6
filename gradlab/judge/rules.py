"""Why a gradient is not the function's: a wrong rule, a cut, or an estimator that is meant."""

import re
from dataclasses import replace
from typing import NamedTuple

from gradlab.judge.alarm import ADVICE, Alarm, alarm
from gradlab.judge.measure.facts import Measurement
from gradlab.judge.measure.tracing import OpTrace, TracedOp

_SPELLINGS = {
    "host": r"\.(numpy|item|tolist)\b|\b(np|numpy)\.|^float\(.+\)$",
    "data": r"\.data\b",
    "detach": "detach",
}
_CUTS = {
    "host": "cuts the gradient on a trip through the host",
    "data": "cuts the gradient",
    "detach": "cuts the gradient",
    "copy": "cuts the gradient, since a new tensor has no history",
    "no_grad": "cuts the gradient, since it runs under `no_grad`",
}
_MEANT = ("detach", "no_grad")  # people write these on purpose
_ESTIMATOR = ", as in a straight-through estimator. Otherwise correct the rule."


class Proof(NamedTuple):
    evidence: str
    claimed: float
    measured: float

    @property
    def error(self) -> float:
        return abs(self.claimed - self.measured) / max(abs(self.claimed), abs(self.measured))


def wrong_backward(facts: Measurement, proof: Proof) -> Alarm:
    trace, evidence = OpTrace(facts, "backward"), proof.evidence[0].upper() + proof.evidence[1:]
    rule = next(
        (it for it in trace.all_ops if it.op.phase == "backward" and (it.written or not it.op.builtin)), None
    )
    cuts = [it for it in trace.all_ops if it.op.phase == "forward" and _cut_by(it)]
    cuts.sort(key=lambda it: (it.op.in_function, _cut_by(it) in _MEANT))
    survey, surrogate = facts.survey, _is_surrogate(facts, proof, trace)
    fix, if_meant = ADVICE["wrong_backward"], None
    if rule or not cuts:
        blamed, if_meant = rule, _ESTIMATOR if surrogate and (rule or survey.quantises) else None
        evidence += f" The rule is {rule.label}." if rule and not rule.op.builtin else ""
    elif (blamed := cuts[0]).op.in_function and survey.own_rules:
        evidence += f" {blamed.label} is in a Function whose backward computes nothing."
        if surrogate or survey.steps or survey.has_kinks or not proof.claimed or _cut_by(blamed) == "detach":
            if_meant = _ESTIMATOR
    else:
        evidence += f" {blamed.label} {_CUTS[_cut_by(blamed) or 'data']}."
        fix = (
            "Compute it with tensor ops, or wrap it in a Function with a backward rule. "
            "If the cut is meant, accept this finding."
        )
        if_meant = ". Otherwise let the gradient through." if _cut_by(blamed) in _MEANT else None
    raised = alarm(facts, "backward", "wrong_backward", evidence, fix, numeric=False)
    raised = raised.at(trace, blamed).but(error=proof.error)
    if not if_meant:
        return raised
    raised = raised.but(severity="warning", fix=f"Nothing is wrong if that is meant{if_meant}")
    return replace(raised, group=f"cut at {blamed.source}" if blamed else "estimators", is_cut=True)


def _is_surrogate(facts: Measurement, proof: Proof, trace: OpTrace) -> bool:
    """A step has no slope to learn from, so any gradient that it is given is a stand-in.

    The step is the whole layer, or all that the layer's Functions compute, as in a spiking neuron.
    """
    if not proof.measured and (facts.survey.steps or len(facts.call.differentiable) == 1):
        return True
    inside = [it.op for it in trace.all_ops if it.op.phase == "forward" and it.op.in_function]
    computed = [op for op in inside if not (op.view or op.name == "cast")]
    return bool(computed) and all(op.is_step for op in computed)


def _cut_by(traced: TracedOp) -> str | None:
    """How an op leaves the graph. PyTorch detaches what it saves, too, so the code must say so."""
    if traced.op.name == "detach" and not traced.op.untracked:  # it had no gradient to lose, or has lost it
        return "host" if re.search(_SPELLINGS["host"], traced.code) else None
    if traced.op.name == "detach" and re.match(r"[\w.]*tensor\(", traced.code):
        return "copy"
    if traced.op.name in ("detach", "numpy", "item"):
        return next((kind for kind, words in _SPELLINGS.items() if re.search(words, traced.code)), None)
    return (
        "no_grad"
        if traced.op.untracked and traced.written and traced.op.results and not traced.op.view
        else None
    )
