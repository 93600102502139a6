"""`gl.Lab` from Python, with its widgets but no browser."""

import subprocess
import sys

import ipywidgets
import numpy as np
import pytest

import gradlab as gl
from gradlab import nn
from gradlab.ui.state import stepping
from gradlab.ui.views.front import Library
from tests.ui.sessions import square_norm, values


@pytest.fixture
def open_lab():
    labs = []
    yield lambda *args, **options: labs.append(gl.Lab(*args, **options)) or labs[-1]
    for lab in labs:
        assert not (notice := lab.wait()._session.notice) or notice.kind == "done", notice
        lab.close()


def test_it_takes_the_arguments_of_compare_and_gives_the_steps_tensors(open_lab):
    model, x = nn.Chain(nn.Linear(4, 3), nn.Tanh()), values(5, 4)
    options = {"on": "cpu/float16", "loss": nn.mse_loss, "target": values(5, 3), "seed": 4, "exclude": "0"}
    lab = open_lab(model, x, **options)
    assert lab.report == gl.compare(model, x, **options)
    lab.go(1, "forward")
    assert lab.step.kind == "Tanh"
    expected = np.tanh(x.astype(float) @ model[0].weight.numpy().T + model[0].bias.numpy())
    np.testing.assert_allclose(lab.tensors()["output"].reference, expected, rtol=1e-12)


def test_training_the_model_afterwards_does_not_reach_the_lab(open_lab):
    model = nn.Chain(nn.Linear(4, 3))
    lab, weight = open_lab(model, values(5, 4)), model[0].weight.numpy().copy()
    model[0].weight.data[:] = 0
    np.testing.assert_array_equal(lab.model[0].weight.numpy(), weight)
    assert lab.tensors()["output"].tested.std(axis=0).all()


def test_it_opens_examples_reports_files_functions_and_other_modules(open_lab, tmp_path):
    report = open_lab("rmsnorm_overflow").report
    assert report.culprit.cause == "overflow"
    assert open_lab(gl.examples.load("rmsnorm_overflow", sound=True)).report.ok
    assert open_lab("rmsnorm_overflow", on="cpu/float32").report.ok
    report.save(tmp_path / "run.gradlab")
    for saved in (report, tmp_path / "run.gradlab"):
        assert open_lab(saved).step.layer == "0"
    assert open_lab(square_norm, values(2, 4, scale=999), on="cpu/float16").report.culprit.layer == ""
    x = values(3, 2, 4)
    assert open_lab(nn.MultiheadAttention(4, 2), (x, x, x)).report.ok


def test_own_layers_go_in_from_python_and_come_out_as_code(open_lab):
    lab = open_lab(inputs=values(3, 4), layers={"twice": lambda x: 2 * x})
    assert "An empty chain" in repr(lab.wait())
    lab.add(nn.Linear(4, 2))
    lab.add(square_norm)
    assert set(lab.layers) == {"twice", "square_norm"}
    names = {"lab": lab}
    exec(lab.code, names)
    assert [it.kind for it in names["report"].steps] == [it.kind for it in lab.report.steps]


def test_a_layer_that_raises_is_a_finding(open_lab):
    lab = open_lab(nn.Chain(nn.Linear(4, 3), nn.Linear(4, 3)), values(2, 4))
    assert (lab.step.layer, lab.report.culprit.cause) == ("1", "crash")


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        (["resnet"], {}, "no example 'resnet'"),
        ([nn.Linear(2, 2)], {}, "needs the model's inputs"),
        ([nn.Linear, values(2, 2)], {}, "the class Linear"),
        ([nn.Tanh(), values(2, 2)], {"on": "cpu/float8"}, "float8"),
        ([nn.Tanh(), values(2, 2)], {"on": "cuda:63"}, "no such GPU"),
        ([nn.Tanh(), values(2, 2)], {"include": "encoder"}, "No layer matches"),
        (["missing.chain.json"], {}, "missing.chain.json"),
    ],
)
def test_bad_arguments_raise_at_once_and_leave_no_widgets(args, options, cause):
    Library.shared()
    before = len(ipywidgets.widgets.widget._instances)
    with pytest.raises((ValueError, TypeError, RuntimeError, OSError), match=cause):
        gl.Lab(*args, **options)
    assert len(ipywidgets.widgets.widget._instances) == before


def test_without_the_extra_the_import_says_what_to_install():
    code = "import sys; sys.modules['anywidget'] = None; import gradlab; gradlab.Lab"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install '.[lab]'" in result.stderr


def test_a_container_shows_its_last_layer_and_a_layer_that_did_not_run_has_no_tensors():
    lab = gl.Lab(nn.Chain(nn.Tanh(), nn.Chain(nn.ReLU(), nn.Linear(2, 5)), nn.Tanh()), values(3, 2)).wait()
    with lab._session.changing():
        stepping.select(lab._session, "1")
    assert (lab.step.layer, lab.tensors()["output"].tested.shape) == ("1.1", (3, 5))
    with lab._session.changing():
        stepping.select(lab._session, "unused")
    with pytest.raises(ValueError, match="did not run"):
        lab.tensors()
    lab.close()


def test_what_was_built_in_one_lab_is_in_the_next_ones_menu():
    first = gl.Lab(inputs=values(3, 2))
    first.add(nn.Linear(2, 7))
    second = gl.Lab(inputs=values(3, 2))
    first.close()
    session = second._session
    with session.changing():
        session.resume(session.inherited[-1])
    assert second.model[0].weight.shape == (7, 2) and session.document.label.startswith("Earlier Lab")
    second.close()
