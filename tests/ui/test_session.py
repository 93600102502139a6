import threading
from dataclasses import replace

import pytest

import gradlab as gl
from gradlab import nn
from gradlab.backend.devices import DeviceError, why_no_gpu
from gradlab.ui.drawing import verdict
from gradlab.ui.state import editing, stepping, studies, toggling
from gradlab.ui.state.session import Session
from tests.ui.sessions import broken, do, draw_all, example, listed, opened, small, values


def where(session):
    return session.cursor.step.layer, session.cursor.step.phase


def test_one_cursor_runs_forward_through_the_loss_and_back():
    session = opened(
        nn.Chain(nn.Linear(3, 3), nn.Tanh()), values(2, 3), loss=nn.mse_loss, target=values(2, 3)
    )
    seen = []
    for _ in range(7):
        seen.append((session.selected, session.cursor.step.phase[0]))
        do(session, stepping.move, 1)
    assert seen == [("0", "f"), ("1", "f"), ("loss", "f"), ("loss", "b"), ("1", "b"), ("0", "b"), ("0", "b")]


def test_a_toggle_keeps_the_cursor_and_the_run_before():
    session = small()
    do(session, stepping.select, "1", "backward")
    before = session.cursor.step
    do(session, toggling.set_dtype, "on", "bfloat16")
    assert where(session) == ("1", "backward") and session.cursor.step.dtype == "bfloat16"
    assert session.previous["1", 0, "backward"] is before
    do(session, toggling.set_dtype, "against", "float32")
    assert str(session.report.against) == "cpu/float32"


def test_the_device_toggles(device):
    session = small()
    do(session, toggling.set_device, "on", device)
    assert session.report.on.device == device and session.report.ok


@pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
def test_an_absent_gpu_is_never_a_quiet_run_on_the_cpu():
    with pytest.raises(DeviceError):
        do(small(), toggling.set_device, "on", "cuda")
    session = example("tf32_identity")
    assert session.report is None and "no such GPU" in verdict.verdict(session).details[0]


def test_it_opens_at_the_culprit_and_steps_through_its_ops():
    session = broken()
    assert where(session) == ("1", "forward")
    do(session, stepping.step_into)
    assert session.cursor.ops[session.cursor.op].code == "x * x"
    do(session, stepping.move, 1)
    assert session.cursor.ops[session.cursor.op].name == "mean"
    do(session, stepping.step_out)
    do(session, stepping.move, 1)
    do(session, stepping.step_into)  # a sound layer's ops are recomputed
    assert [op.name for op in session.cursor.ops] == ["linear"]
    do(session, stepping.next_finding)
    assert where(session) == ("1", "forward") and session.cursor.op is None


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("rmsnorm_overflow", "dtype"),
        ("rmsnorm_overflow", "builtin"),
        ("one_pass_variance", "builtin"),
        ("naive_mish", "builtin"),
        ("vanishing_gradients", "loss_scale"),
        ("length_at_zero", "epsilon"),
    ],
)
def test_a_fix_mends_the_model_and_undo_breaks_it_again(name, kind):
    session = example(name)
    do(session, toggling.apply_fix, next(it for it in toggling.fixes(session) if it.remedy.kind == kind))
    assert session.is_current and session.report.ok, verdict.verdict(session)
    do(session, Session.undo)
    assert not session.report.ok


def test_a_result_that_must_stay_wide_takes_a_precision_plan():
    session = example("linear_overflow")
    assert toggling.fixes(session) == []
    do(session, studies.plan_precision)
    assert session.is_current and session.report.ok and session.setup.on.keep_wide == ("0",)
    assert "gl.with_precision" in session.notice.code


def test_a_plan_that_cannot_mend_changes_nothing():
    session = example("atan2_backward")
    do(session, studies.plan_precision)
    assert session.notice.kind == "failed" and not session.past


def test_shrinking_saves_a_new_test_each_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = broken()
    for name in ("test_repro.py", "test_repro_2.py"):
        do(session, studies.shrink)
        assert name in session.notice.text and "overflow" in (tmp_path / name).read_text()


def test_a_pytorch_model_is_a_tree_that_takes_fixes_on_a_copy():
    torch = pytest.importorskip("torch")

    class Norm(torch.nn.Module):
        def forward(self, x):
            return x / ((x * x).mean(-1, keepdim=True) + 1e-6).sqrt()

    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.ReLU(), Norm()), torch.nn.Linear(8, 2))
    session = opened(model, torch.from_numpy(values(4, 8, scale=400)), "cpu/float16")
    assert list(listed(session, "kind")) == ["0", "0.0", "0.1", "1"]
    assert listed(session, "inside")["0"] == "error"
    with pytest.raises(ValueError, match="can be edited"):
        do(session, editing.add, "ReLU")
    do(session, toggling.apply_fix, next(it for it in toggling.fixes(session) if it.remedy.kind == "builtin"))
    do(session, toggling.set_training, False)
    assert session.report.ok and listed(session, "kind")["0.1"] == "RMSNorm"
    assert isinstance(model[0][1], Norm) and model.training
    do(session, toggling.toggle_autocast)
    do(session, toggling.set_dtype, "on", "bfloat16")
    assert (session.report.on.dtype, session.report.on.autocast) == ("float32", "bfloat16")


def test_the_mode_toggle_shows_a_fault_of_eval_mode():
    session = example("dropout_in_eval")
    assert session.report.culprit.cause == "nondeterminism"
    do(session, toggling.set_training, True)
    assert session.report.ok


def test_the_overview_agrees_with_compare_and_outlasts_a_toggle():
    session = broken()
    do(session, studies.survey)
    given = session.subject.given
    for dtype in toggling.DTYPES:
        expected = gl.compare(given.model, given.inputs, on=f"cpu/{dtype}")
        assert session.overview["cpu", dtype].ok == expected.ok == (dtype != "float16")
    do(session, toggling.set_dtype, "on", "float32")
    assert len(session.overview) >= 4
    do(session, editing.remove, "1")
    assert session.overview == {}


def test_training_drifts_further_in_a_narrower_type():
    session, gaps = example("mish_mlp"), []
    for dtype in ("float32", "bfloat16"):
        do(session, toggling.set_dtype, "on", dtype)
        do(session, studies.train, 12, "Adam", 0.01)
        assert (
            len(session.trained.points) == 12
            and session.trained.points[-1].tested_loss < session.trained.points[0].tested_loss
        )
        gaps.append(session.trained.points[-1].weights)
        draw_all(session)
    assert gaps[0] < 1e-5 < gaps[1]


def test_a_lab_that_gave_up_its_recorded_runs_still_gives_tensors():
    first, second = small(), small()
    assert (
        first.prepared.comparer._runs._tested is None and second.prepared.comparer._runs._tested is not None
    )
    assert first.report.tensors(first.cursor.step)["output"].tested.shape == (4, 5)


def gated():
    """A session whose first layer waits at a gate."""
    reached, gate = threading.Event(), threading.Event()

    def wait_here(x):
        reached.set()
        gate.wait(60)
        return x * 2

    gate.set()
    session = opened(nn.Chain(wait_here, nn.Tanh()), values(2, 3))
    gate.clear()
    reached.clear()
    with session.changing():
        toggling.set_dtype(session, "on", "float16")
    assert reached.wait(60)
    return session, gate


def test_a_run_that_a_later_toggle_replaced_is_never_shown():
    session, gate = gated()
    shown = set()
    session.listeners.append(lambda: shown.add(session.report.on.dtype))
    with session.changing():
        toggling.set_dtype(session, "on", "bfloat16")
    gate.set()
    session.wait(60)
    assert shown == {"float32", "bfloat16"}


def test_cancel_keeps_the_report_before_and_the_run_can_be_taken_up_again():
    session, gate = gated()
    with pytest.raises(TimeoutError):
        session.wait(0.01)
    session.attempt(session.cancel)
    gate.set()
    session.wait(60)
    assert session.report.on.dtype == "float32" and verdict.verdict(session).headline == "Cancelled."
    do(session, Session.run)
    assert session.report.on.dtype == "float16"


def test_errors_in_callbacks_and_in_the_background_are_shown():
    session = small()
    session.attempt(studies.train, session, 3, "SGD", 0.1)
    assert session.notice.kind == "failed" and "Choose one under Setup" in session.notice.text
    session = opened(nn.Tanh(), values(2, 2))
    do(session, studies.train, 3, "SGD", 0.1)
    assert "no parameters" in session.notice.text


def test_a_toggle_that_brings_a_fault_goes_to_it():
    session = broken()
    do(session, toggling.set_dtype, "on", "float32")
    do(session, stepping.select, "2", "backward")
    do(session, toggling.set_dtype, "on", "float16")
    assert where(session) == ("1", "forward") and session.selected == "1"


def test_training_shows_the_loss_after_its_steps_and_no_drift_of_a_bias_that_has_no_gradient():
    session, given = example("mlp_batchnorm"), gl.examples.load("mlp_batchnorm")
    do(session, studies.train, 3, "Adam", 0.001)
    optimizer, x = gl.optim.Adam(given.model.parameters(), lr=0.001), gl.tensor(given.inputs)
    for _ in range(4):
        optimizer.zero_grad()
        (loss := given.loss(given.model(x), gl.tensor(given.target))).backward()
        optimizer.step()
    assert session.trained.points[-1].tested_loss == pytest.approx(float(loss), rel=1e-4)
    assert session.trained.points[-1].weights < 0.01 and not session.trained.findings


def test_training_shows_the_watchs_findings_and_says_when_it_was_stopped():
    session = example("mish_mlp")
    do(session, toggling.set_dtype, "on", "bfloat16")
    do(session, studies.train, 2, "Adam", 1e-5)
    assert "of Adam's update is lost" in verdict.training(session, False)[1]
    session.document.trained = replace(session.trained, steps=30)
    assert verdict.training(session, False)[0].startswith("Stopped after 2 of 30 steps")


def test_the_verdict_is_shown_before_the_fixes_are_tried(monkeypatch):
    shown, show = [], Session._show
    monkeypatch.setattr(Session, "_show", lambda *args: (shown.append(args[1].culprit), show(*args)))
    broken()
    assert [(culprit.cause, bool(culprit.remedies)) for culprit in shown] == [
        ("overflow", False),
        ("overflow", True),
    ]


def test_a_parameters_hook_is_judged_in_the_lab():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())
    model[0].weight.register_hook(lambda gradient: gradient * float("nan"))
    session = opened(model, values(2, 3))
    assert where(session) == ("0.weight", "backward") and session.report.culprit.layer == "0.weight"
    draw_all(session)


def test_a_training_outlasts_a_toggle_and_stays_with_its_model():
    session = example("mish_mlp")
    do(session, studies.train, 2, "SGD", 0.01)
    trained, document = session.trained, session.document
    do(session, toggling.set_dtype, "on", "float16")
    assert session.trained is trained and "before your latest changes" in verdict.training(session, False)[1]
    do(session, studies.train, 2, "SGD", 0.01)
    do(session, Session.open_example, "naive_mish")
    assert (session.plot, session.trained) == ("error", None)
    do(session, Session.resume, document)
    assert len(session.trained.points) == 2


def test_a_layer_opens_while_training_goes_on():
    session, opened_it = example("mish_mlp"), threading.Event()
    session.listeners.append(lambda: session.cursor.op is not None and opened_it.set())
    with session.changing():
        studies.train(session, 10_000, "SGD", 0.0)
        stepping.step_into(session)
    assert opened_it.wait(60) and session.is_busy_with(studies.TRAINING)
    do(session, Session.cancel)


def test_add_undo_add_goes_on_where_it_was_and_undo_stays_in_its_model():
    session = small()
    do(session, Session.open_empty)
    for kind in ("Flatten", "ReLU", "Tanh"):
        do(session, editing.add, kind)
    do(session, Session.undo)
    do(session, editing.add, "GELU")
    assert list(listed(session, "kind").values()) == ["Flatten", "ReLU", "GELU"]
    for _ in range(5):
        do(session, Session.undo)
    do(session, Session.redo)
    assert list(listed(session, "kind").values()) == ["Flatten"]
