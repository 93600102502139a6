import math
from xml.etree import ElementTree

import numpy as np
import plotly.graph_objects as go
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradlab as gl
from gradlab import nn
from gradlab.backend.devices import why_no_gpu
from gradlab.compare.comparer import Drift
from gradlab.report import notation, plot, text
from gradlab.report.figure import svg
from gradlab.report.plot import LogScale
from gradlab.ui.drawing import axes, inspector, layer_plots, training, verdict
from gradlab.ui.state import stepping, toggling
from gradlab.ui.views import front
from tests.ui.sessions import broken, do, draw_all, example, listed, opened, small, values


def trace(figure, name):
    return next(it for it in figure["data"] if it.get("name") == name)


@pytest.mark.parametrize("name", [it for it in gl.examples.names() if it not in ("unet", "groupnorm_cnn")])
def test_every_step_of_every_example_can_be_drawn(name):
    session = example(name)
    if session.setup.on.device != "cpu" and why_no_gpu():
        do(session, toggling.set_device, "on", "cpu")
    for index, step in enumerate(session.report.steps):
        do(session, stepping.go, index)
        for tensor in step.tensors:
            do(session, stepping.choose_tensor, tensor.name)
            assert f'"tensor": "{tensor.name}"' in draw_all(session)


def test_the_figures_are_valid_plotly():
    def recolored(value):
        if isinstance(value, dict):
            return {key: recolored(it) for key, it in value.items()}
        if isinstance(value, list | tuple):
            return [recolored(it) for it in value]
        return "red" if isinstance(value, str) and value.startswith("--gl-") else value

    session = example("linear_overflow")
    drawn = inspector.inspect(session.cursor)
    figures = [layer_plots.by_layer(session.report, {}, "forward", it) for it in ("error", "size")]
    for figure in [*figures, drawn["histogram"], drawn["map"], *training.drift(())]:
        assert go.Figure(recolored(figure["data"]), recolored(figure["layout"])).data


def test_the_plots_show_the_reports_figures_and_the_run_before():
    session = small()
    before = [step.output.total for step in session.report.steps[:4]]
    do(session, toggling.set_dtype, "on", "float16")
    figure = layer_plots.by_layer(session.report, session.previous, "forward", "error")
    own = [step.output.own for step in session.report.steps[:4]]
    np.testing.assert_allclose(10.0 ** np.array(trace(figure, "own")["y"]), own, rtol=0.01)
    np.testing.assert_allclose(10.0 ** np.array(trace(figure, "before")["y"]), before, rtol=0.01)


@given(st.lists(st.floats(1e-300, 1e300), max_size=5))
def test_nan_inf_and_an_exact_match_each_have_a_place_and_a_marker_of_their_own(finite):
    points = [0.0, math.inf, math.nan, *finite]
    scale = LogScale(points, True)
    drawn = axes.trace(scale, range(len(points)), points, "red")
    zero, inf, nan, *rest = drawn["y"]
    assert scale.bottom < zero < inf < nan < scale.top and all(zero < it < inf for it in rest)
    assert len({*drawn["marker"]["symbol"][:3], "circle"}) == 4


def test_an_overflow_is_inf_where_it_starts_and_nan_where_that_is_inherited():
    figure = layer_plots.by_layer(example("linear_overflow").report, {}, "forward", "error")
    assert trace(figure, "own")["marker"]["symbol"][0] == "triangle-up"
    assert trace(figure, "inherited points")["marker"]["symbol"][1] == "x"
    assert trace(figure, "own")["y"][1] is None and trace(figure, "error")["x"] == [0]


def test_the_map_shows_where_the_error_lies_along_any_two_axes():
    x = values(3, 4, 5)
    x[2, 1, 3] = 300
    session = opened(nn.Chain(lambda x: x * x), x, "cpu/float16")
    for chosen, cell in [((0, 1), [2, 1]), ((2, 0), [3, 2])]:
        do(session, stepping.choose_axes, *chosen)
        drawn = inspector.inspect(session.cursor)
        assert np.argwhere(np.array(drawn["map"]["data"][1]["z"]) == 1).tolist() == [cell]
    assert drawn["worst"][0][:3] == ["[2, 1, 3]", "Inf", "90,000"]


def test_the_histogram_shades_what_float16_cannot_hold():
    zones = inspector.inspect(broken().cursor)["histogram"]["layout"]["shapes"]
    assert (2 ** zones[0]["x1"], round(2 ** zones[-1]["x0"])) == (2**-24, 65504)


def test_a_layers_name_stays_text():
    model = nn.Chain({"<img src=x>": lambda x: x * x})
    session = opened(model, values(2, 3, scale=1000), "cpu/float16")
    assert "&lt;img" in verdict.as_html(verdict.verdict(session))
    assert "<img" not in str(layer_plots.by_layer(session.report, {}, "forward", "error"))


@given(st.floats(allow_nan=False, allow_infinity=False, min_value=-1e300, max_value=1e300))
def test_a_number_reads_back_to_three_digits(value):
    assert float(notation.number(value).replace(",", "")) == pytest.approx(value, rel=6e-3, abs=1e-320)


@pytest.mark.parametrize("loss", [lambda y: y.mean(), lambda y: (y * y).mean()], ids=["mean", "square"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_loss_that_receives_inf_is_not_ticked_and_the_inf_is_named(sign, loss):
    x = abs(values(4, 8))
    x[0, 0] = 0
    session = opened(nn.Chain(lambda x: sign * x.log()), x, loss=loss)
    report = session.report
    assert (report.culprit.layer, report.culprit.cause) == ("0", "singularity")
    assert [listed(session, phase)["loss"] for phase in ("forward", "backward")] == ["unjudged"] * 2
    plots = front.Plots(session=session)
    plots.draw(session)
    for legend in (plots.figures["star"], text.legend(report), svg(report)):
        assert "NaN or Inf starts here" in legend and "another" not in legend


def test_a_loss_that_receives_a_mask_is_judged():
    mask = gl.tensor(np.where(np.arange(8) < 6, 0, -np.inf).astype(np.float32))
    model = nn.Chain(nn.Linear(8, 8), lambda x: x + mask.to(x.dtype))
    session = opened(model, values(4, 8), loss=nn.cross_entropy, target=np.arange(4))
    assert session.report.ok and not session.report.unjudged


@pytest.mark.parametrize("name", gl.examples.faults.BUILDERS)
def test_no_culprit_is_drawn_within_rounding(name):
    session = example(name)
    if not (culprit := session.report and session.report.culprit):
        assert name in ("only_rounding", "tf32_identity")
        return
    report, column = session.report, plot.layers(session.report)[culprit.layer, culprit.call]
    drawn = layer_plots.by_layer(report, {}, culprit.phase, "error")
    dots = [line["y"][column] for line in drawn["data"] if line.get("name") == "own"]
    outline = zip(drawn["data"][0]["x"], drawn["data"][0]["y"], strict=True)
    bars = [y for x, y in outline if abs(x - column) < 0.5]
    is_starred = column in trace(drawn, "fault")["x"]
    assert is_starred != any(dot is not None and dot > min(bars[1::4], default=-99) for dot in dots)
    if culprit.cause in ("wrong_backward", "underflow") and is_starred:
        assert 0.01 < culprit.error <= 2 and f"★ {text.percent(culprit.error)}" in text.table(report)
        assert "★ fault found by another test" in text.legend(report)

    # The picture and the table say the same.
    groups = ElementTree.fromstring(svg(report)).iterfind("{*}g/{*}g[{*}title]")
    group = next(group for group in groups if "✖" in "".join(group.itertext()))
    [step] = [step for step in report.steps if culprit in report.findings_at(step)]
    assert ("★" in str(text.rows(report, step))) == (is_starred and bool(step.tensors))
    if len(report.findings) == 1:
        assert ("★" in "".join(group.itertext())) == is_starred


def test_the_picture_draws_no_nan_as_an_error_of_zero():
    report = example("linear_overflow").report
    tensors = [tensor for step in report.steps for tensor in step.tensors]
    rows = [row for step in report.steps for row in text.rows(report, step)]
    spoiled = [(tensor, row) for tensor, row in zip(tensors, rows, strict=True) if tensor.tested.nans]
    assert spoiled and all(plot.point(tensor).own != 0 and row[7] != "0%" for tensor, row in spoiled)


def test_a_long_training_is_thinned_and_a_small_fall_of_the_loss_fills_its_axis():
    points = [Drift(2.3 - step * 1e-5, 2.3 - step * 1e-5, 0.0) for step in range(10_000)]
    loss = training.drift(points)[0]
    assert len(loss["data"][0]["x"]) <= 301 and loss["data"][0]["x"][-1] == 10_000
    assert loss["data"][0]["y"][0] == 2.3 and "range" not in loss["layout"]["yaxis"]


def test_layers_that_lose_their_gradients_are_not_ticked():
    marks = listed(example("vanishing_gradients"), "backward")
    assert (marks["2"], marks["0"]) == ("error", "affected")


def test_a_row_has_its_own_shape_name_and_dtype():
    session = broken()
    assert "Layer 1 (square_norm)" in verdict.verdict(session).headline
    do(session, toggling.set_layer_dtype, "1", "float32")
    assert session.cursor.step.dtype == "float32"
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=50, n_embd=8, n_head=2, n_layer=1)
    )
    shapes = listed(opened(model.eval(), np.arange(10)[None]), "shape")
    assert shapes["lm_head"] == "1×10×50" and shapes.get("") in (None, "1×10×50")


def test_the_verdict_explains_a_sound_step_that_lies_above_its_band():
    torch = pytest.importorskip("torch")
    said = verdict.verdict(opened(torch.nn.LayerNorm(2), values(64, 2, scale=30)))
    assert said.status == "clean" and any(it.startswith("Tolerance raised") for it in said.details)
