"""Add to a call's alarms the fixes that were tried on it, and keep the statistics of its ops."""

from dataclasses import replace

from gradlab.explain.fixes import epsilon_name, find_remedies
from gradlab.judge.alarm import Alarm
from gradlab.report.steps import OpStats, Phase


def explain(alarms: list[Alarm], try_fixes: bool) -> tuple[list[Alarm], dict[Phase, tuple[OpStats, ...]]]:
    """What comes back holds no tensors."""
    explained: list[Alarm] = []
    ops: dict[Phase, tuple[OpStats, ...]] = {}
    for alarm in alarms:
        phase, trace = alarm.finding.phase, alarm.trace
        if trace and (phase not in ops or alarm.finding.severity == "error"):
            ops[phase] = trace.statistics(phase, alarm.guilty)
        if trace and alarm.fixable and try_fixes:
            facts = trace.facts
            alarm = alarm.but(remedies=find_remedies(facts, phase, alarm.finding.cause))
            alarm = replace(alarm, epsilon=epsilon_name(facts.sides.tested.attributes(facts.call)))
        explained.append(replace(alarm, trace=None, guilty=None))
    return explained, ops
