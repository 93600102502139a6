"""The Lab's plan for a tolerance, and the plot of its trade-off."""

import json

import gradlab as gl
from gradlab import nn
from gradlab.ui.drawing import plan as drawing
from gradlab.ui.state import studies, toggling
from gradlab.ui.views import front
from tests.ui.sessions import do, opened, values


def healthy():
    gl.manual_seed(0)
    model = nn.Chain(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8))
    return opened(model, values(32, 16), "cpu/bfloat16")


def test_a_healthy_model_gets_a_plan_and_its_plot():
    session = healthy()
    do(session, studies.plan_precision, 0.003)
    plan = session.document.current_plan.plan
    assert plan.layers and session.setup.on == plan.config and session.report.ok
    plots = front.Plots(session=session)
    plots.draw(session)
    assert plots.figures["plot"] == "plan" and json.dumps(plots.figures, allow_nan=False)
    (trace,) = plots.figures["pair"][0]["data"]
    assert trace["y"] == [point.error for point in plan.tradeoff]
    assert trace["text"] == ["as it is", *(f"+ layer {point.added[0]}" for point in plan.tradeoff[1:])]

    do(session, toggling.set_seed, 1)
    plots.draw(session)
    assert plots.figures["plot"] == "error" and not plots.figures["planned"]


def test_a_looser_tolerance_drops_layers_again():
    session = healthy()
    do(session, studies.plan_precision, 0.003)
    do(session, studies.plan_precision, 0.5)
    assert not session.setup.on.layers
    assert len(drawing.tradeoff(session.document.current_plan.plan)["data"][0]["x"]) == 1


def test_a_tolerance_that_is_not_met_or_not_valid_changes_nothing():
    session = healthy()
    for tolerance, words in ((0.0, "meets this tolerance"), (-1.0, "0 or more")):
        do(session, studies.plan_precision, tolerance)
        assert session.notice.kind == "failed" and words in session.notice.text and not session.past
