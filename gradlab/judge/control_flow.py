"""Runs that crashed, or that called other layers than the other run."""

import itertools
import traceback
from collections.abc import Iterator
from dataclasses import replace

from gradlab.backend.devices import device_of
from gradlab.backend.dtypes import is_float
from gradlab.judge.alarm import Alarm, capitalised
from gradlab.judge.measure.sides import Sides
from gradlab.judge.measure.source import is_users, source_label
from gradlab.report import Finding
from gradlab.report.findings import traceback_text
from gradlab.trace.call import Crash

FORK = "the runs call different layers"


def crash_alarm(crash: Crash, where: str) -> Alarm:
    call = crash.call
    assert call is not None
    evidence, fix = (
        f"{capitalised(where)}, this layer raised {crash.summary.rstrip('.')}.",
        "See the traceback.",
    )
    places = {
        name: f"{device_of(x)} in {x.dtype}" for name, x in call.feed.inputs.items() if is_float(x.dtype)
    }
    usual = next(iter(places.values()), None)
    if stray := next((name for name in places if name.startswith("self.") and places[name] != usual), None):
        evidence += f" `{stray}` is on {places[stray]}: a plain attribute does not move with the model."
        fix = "Register that tensor as a buffer, so that `.to()` moves it."
    source, text = None, traceback_text(crash.error)
    for frame, line in traceback.walk_tb(crash.error.__traceback__):
        if is_users(frame.f_globals.get("__name__", "")):
            source = source_label(frame.f_code.co_filename, line)
    finding = Finding(call.layer, crash.phase, "error", "crash", evidence, fix, call.index)
    return Alarm(replace(finding, source=source, traceback=text), call.ended or 2**62, numeric=False)


def crashes(sides: Sides, located: bool) -> Iterator[Alarm]:
    """`located` says that a layer's check has reported the tested run's crash already."""
    for crash in sides.crashes:
        if crash.call is None:
            raise crash.error
    tested, reference, layers = (
        sides.tested,
        sides.reference,
        [crash.call and crash.call.layer for crash in sides.crashes],
    )
    both = len(layers) == 2 and layers[0] == layers[1]
    if tested.crash and not located:
        yield crash_alarm(tested.crash, "in both runs" if both else f"on {tested.config} only")
    if reference.crash and not both:
        yield crash_alarm(reference.crash, f"in the reference run on {reference.config}")


def fallback_notes(sides: Sides) -> Iterator[str]:
    if refusal := sides.tested.refusal:
        yield (
            f"The model's inputs cannot require gradients ({refusal.rstrip('.')}), "
            "so backward is not examined before its first trainable weight."
        )
    for name, (crash, place) in sides.reference.fallbacks.items():
        what = f"{name or 'The model'} cannot run on {sides.against} ({crash.summary})"
        yield f"{what}; the reference ran it on {place}."


def first_divergence(sides: Sides) -> Alarm | None:
    calls = sorted(sides.tested.calls, key=lambda call: call.started)
    paths = [call.key for call in calls], sides.reference.order
    if paths[0] == paths[1] or sides.crashes:
        return None
    fork = next(index for index, (a, b) in enumerate(itertools.zip_longest(*paths)) if a != b)
    tested, reference = (f"`{path[fork][0]}`" if fork < len(path) else "nothing more" for path in paths)
    call, last = calls[min(fork, len(calls) - 1)], calls[fork - 1].layer or "the start"
    evidence = f"After `{last}`, the tested run calls {tested}, and the reference calls {reference}."
    fix = "Look for a branch on a value or a dtype. The layers that both runs call are still compared."
    finding = Finding(call.layer, "forward", "warning", "mismatch", evidence, fix, call.index)
    return Alarm(finding, call.started, may_be_inherited=True, group=FORK)
