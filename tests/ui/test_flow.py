"""`gl.check` in the Lab: its findings in the report, and the Flow view."""

import threading

import numpy as np
import pytest

import gradlab as gl
from gradlab import nn
from gradlab.check.checker import Checker
from gradlab.ui.drawing import flow, verdict
from gradlab.ui.state import editing, stepping, studies, toggling
from gradlab.ui.state.session import Session
from tests.ui.sessions import do, draw_all, example, listed, opened, small, values

MISTAKES = {
    "mask_off_by_one": ("2.0", "future_leak"),
    "softmax_over_batch": ("1", "batch_leak"),
    "unmasked_padding": ("second", "padding_leak"),
    "double_softmax": ("loss", "double_softmax"),
    "broadcast_loss": ("loss", "broadcast"),
}


def marked(session, layer):
    do(session, stepping.select, layer)
    return "must not</span>" in (shown := flow.as_html(session)) and 'class="gl-leaks" title' in shown


@pytest.mark.parametrize("name", gl.examples.mistakes.BUILDERS)
def test_each_mistake_is_the_verdict_and_its_twin_is_clean(name):
    session, (layer, cause) = example(name), MISTAKES[name]
    assert [(found.layer, found.cause) for found in session.report.findings] == [(layer, cause)]
    assert (session.selected, listed(session, "forward")[layer]) == (layer, "error")
    assert marked(session, layer) == cause.endswith("leak")
    twin = gl.Lab(gl.examples.load(name, sound=True))
    assert not twin.report.findings
    assert not any(marked(twin._session, step.layer) for step in twin.report.steps)
    twin.close()


def test_stepping_shows_where_the_leak_enters():
    session = example("mask_off_by_one")
    assert [marked(session, layer) for layer in "01234"] == [False, False, True, True, True]
    assert "output at position 0 depends on the input at position 1" in flow.as_html(session)
    assert not marked(session, "loss") and "The loss has no map" in flow.as_html(session)


def test_the_check_starts_with_the_view_and_follows_edits():
    session = opened(nn.Chain(nn.Linear(6, 5, bias=False), nn.Softmax(0), nn.Linear(5, 2)), values(4, 6))
    assert session.report.ok and session.checked is None
    do(session, toggling.show_flow)
    assert session.report.culprit.cause == "batch_leak" and "No map of positions" in flow.as_html(session)
    checked = session.checked
    do(session, toggling.set_dtype, "on", "bfloat16")
    assert session.checked is checked and not session.report.ok
    do(session, studies.survey)
    assert not any(report.ok for report in session.overview.values())
    do(session, editing.set_argument, "1", "dim", "1")
    assert session.report.ok
    do(session, Session.undo)
    do(session, toggling.accept_culprit)
    assert session.report.ok and session.report.findings[0].accepted


def test_the_comparisons_verdict_does_not_wait_and_a_failed_check_keeps_it(monkeypatch):
    started, go_on = threading.Event(), threading.Event()

    def report(self):
        started.set()
        go_on.wait(60)
        raise MemoryError("Out of memory.")

    monkeypatch.setattr(Checker, "report", report)
    lab = gl.Lab("softmax_over_batch")
    try:
        assert started.wait(60)
        said = verdict.verdict(lab._session)
        assert said.status == "clean" and "still being checked" in " ".join(said.details)
    finally:
        go_on.set()
    assert "could not be checked: Out of memory." in lab.report.notes[0]
    assert "Out of memory." in flow.as_html(lab._session)
    lab.close()


def test_a_layer_that_never_runs_gets_a_step_and_one_finding():
    class Forgetful(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Linear(6, 2), nn.Linear(6, 2)

        def forward(self, x):
            return self.used(x)

    session = opened(Forgetful(), values(4, 6), check={})
    assert [(found.layer, found.severity) for found in session.report.findings] == [("unused", "error")]
    assert session.cursor.step.layer == "unused" and draw_all(session)
    do(session, stepping.step_into)
    assert session.notice.kind == "done" and session.report.tensors(session.cursor.step) == {}


def test_the_arguments_of_check(capsys):
    model, x, real = nn.Chain(nn.SelfAttention(4, 1, bias=False)), values(3, 5, 4), np.tri(3, 5, 2)
    for given, cause in [
        ({"causal": True}, "future_leak"),
        ({"attention_mask": real}, "padding_leak"),
        ({"document_ids": real.astype(int)}, "document_leak"),
        ({"batch_axis": 1}, "batch_leak"),
    ]:
        lab = gl.Lab(model, x, **given)
        assert lab.report.culprit.cause == cause
        exec(lab.code, {})
        assert cause in capsys.readouterr().out
        lab.close()
    with pytest.raises(ValueError, match="`attention_mask` has the shape"):
        gl.Lab(model, x, attention_mask=np.ones(7))


def test_a_mask_is_set_aside_with_the_data():
    session = opened(nn.Chain(nn.Linear(4, 4)), values(3, 5, 4), check={"attention_mask": np.tri(3, 5, 2)})
    do(session, editing.set_data, batch=2)
    assert "is set aside" in flow.as_html(session)


def test_a_leak_that_goes_nowhere_does_not_contradict_the_verdict():
    class Logging(nn.Module):
        def __init__(self):
            super().__init__()
            self.shares = nn.Softmax(0)

        def forward(self, x):
            self.shares(x)
            return x * 2

    session = opened(Logging(), values(4, 6), check={})
    assert session.report.ok and marked(session, "shares") and "may be harmless" in flow.as_html(session)


def test_a_name_stays_text():
    session = small()
    do(session, toggling.show_flow)
    do(session, stepping.select, "<img src=x>")
    assert "&lt;img" in flow.as_html(session) and "<img" not in flow.as_html(session)


def test_a_checks_report_shows_sizes():
    session = Session()
    do(session, Session.open_report, gl.check(nn.Chain(nn.Linear(6, 5), nn.Tanh()), values(4, 6)))
    assert session.plot == "size" and verdict.caption(session).startswith("A check of")
    for index in range(len(session.report.steps)):
        do(session, stepping.go, index)
        assert "rounding" not in draw_all(session)
