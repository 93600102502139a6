import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradlab as gl
from gradlab import nn
from gradlab.ui.chains import data, palette
from gradlab.ui.chains.layers import describe
from gradlab.ui.drawing import verdict
from gradlab.ui.state import editing, script, stepping, toggling
from gradlab.ui.state.session import Session
from tests.ui.sessions import broken, do, draw_all, empty, example, listed, opened, small, square_norm, values


def model_of(session):
    return session.prepared.example.model


def run(code, **names):
    exec(code, names)
    return names


def test_sizes_follow_the_layer_before():
    session = empty()
    do(session, editing.set_data, shape="3, 16, 16", batch=5)
    for kind in ("Conv2d", "GroupNorm", "MaxPool", "Flatten", "Linear"):
        do(session, editing.add, kind)
    assert list(listed(session, "shape").values()) == ["5×8×14×14", "5×8×14×14", "5×8×7×7", "5×392", "5×16"]
    do(session, editing.set_argument, "0", "out_channels", "4")
    assert (model_of(session)[1].num_channels, model_of(session)[4].in_features) == (4, 196)
    assert session.is_current and session.report.ok


@pytest.mark.parametrize("kind", [kind for kinds in palette.MENU.values() for kind in kinds])
def test_every_layer_of_the_palette_runs_as_added_and_so_does_its_code(kind):
    session = empty()
    shape = {"1d": "2, 8", "3d": "2, 4, 4, 4"}.get(kind[-2:], "4, 6" if "Attention" in kind else "2, 6, 6")
    do(session, editing.set_data, source="tokens" if kind == "Embedding" else "random", shape=shape, batch=2)
    do(session, editing.add, kind)
    assert session.is_current and session.report.ok, verdict.verdict(session)
    assert run(script.code(session))["report"] == session.report
    draw_all(session)


def test_the_palette_has_every_layer_that_fits_in_a_chain():
    classes = {cls for cls in vars(nn).values() if isinstance(cls, type) and issubclass(cls, nn.Module)}
    left = {
        cls.__name__ for cls in classes - set(palette.KINDS.values()) if not cls.__name__.endswith("Loss")
    }
    assert left == {"Module", "ModuleList", "Lambda", "MultiheadAttention"}


@pytest.mark.parametrize(
    ("argument", "text", "cause"),
    [
        ("in_features", "7", "7"),
        ("out_features", "0", "whole number of at least 1"),
        ("out_features", "", "out_features needs a value"),
        ("out_features", "3 +", "Cannot read '3 \\+'"),
        ("out_features", "print(1)", "Cannot read"),
        ("out_features", "10000000000", "above the limit"),
        ("bias", "maybe", "True or False"),
    ],
)
def test_an_invalid_edit_is_explained_at_its_row_and_loses_nothing(argument, text, cause):
    session = small()
    before, weights = session.report, model_of(session)[0].weight.numpy()
    do(session, editing.set_argument, "0", argument, text)
    problems = listed(session, "problem")
    assert [name for name, problem in problems.items() if problem] == ["0"]
    with pytest.raises(ValueError, match=cause):
        raise ValueError(problems["0"])
    assert session.setup.layers.find("0").arguments.get(argument, "") == text
    assert session.report is before and not session.is_current
    assert verdict.verdict(session).headline == "The chain does not run yet."

    do(session, Session.undo)
    assert session.report == before
    np.testing.assert_array_equal(model_of(session)[0].weight.numpy(), weights)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (" 3 ", 3),
        ("3,5", (3, 5)),
        ("[3, 5]", (3, 5)),
        ("3x5", (3, 5)),
        ("3 × 5", (3, 5)),
        ("1E-5", 1e-5),
        ("TRUE", True),
        ("none", None),
        ("same", "same"),
        ("'same'", "same"),
    ],
)
def test_values_are_read_as_people_type_them(text, value):
    assert palette.parse("padding", text) == value


@pytest.mark.parametrize(
    ("kind", "argument"),
    [("ELU", "alpha"), ("Softmax", "dim"), ("Reshape", "shape"), ("Embedding", "padding_idx")],
)
def test_a_word_where_a_number_belongs_is_refused_by_name(kind, argument):
    session = empty()
    do(session, editing.add, kind)
    do(session, editing.set_argument, "0", argument, "two")
    assert listed(session, "problem")["0"].startswith(f"{argument} must be")


def test_a_given_target_that_no_longer_fits_is_explained_at_the_loss():
    session = example("mish_mlp")
    do(session, editing.set_argument, "2", "out_features", "3")
    assert "choose a loss under Setup" in listed(session, "problem")["loss"]
    do(session, editing.set_loss, "mse_loss")
    assert session.is_current


def test_edits_keep_the_weights_that_still_fit_and_never_touch_the_users_model():
    model = nn.Chain(nn.Linear(6, 5), nn.BatchNorm(5), nn.Linear(5, 3))
    model[1].weight.data[:] = 2
    state = {name: value.numpy().copy() for name, value in model.state_dict().items()}
    session = opened(model, values(4, 6))
    do(session, editing.set_argument, "1", "eps", "1e-3")
    do(session, editing.set_argument, "2", "out_features", "2")
    do(session, toggling.set_training, False)
    edited = model_of(session)
    assert (edited[1].eps, edited[1].training, edited[2].weight.shape) == (1e-3, False, (2, 5))
    for name in ("0.weight", "1.weight", "1.running_mean"):
        np.testing.assert_array_equal(edited.state_dict()[name].numpy(), state[name])
    assert (len(model), model[1].eps, model[1].training) == (3, 1e-5, True)
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(value.numpy(), state[name])


def test_blocks_take_layers_and_a_residual_must_keep_its_shape():
    session = small()
    do(session, stepping.select, "0")
    do(session, editing.add, "Residual")
    do(session, editing.add, "Linear", inside=True)
    assert "must keep its input's shape" in listed(session, "problem")["1"]
    do(session, editing.set_argument, "1.0", "out_features", "5")
    do(session, editing.move, "2", -1)
    assert [type(layer).__name__ for layer in model_of(session)[1]] == ["Linear", "LayerNorm"]
    assert listed(session, "forward")["1.1"] == "clean"


def test_a_layers_dtype_and_the_selection_follow_it_through_edits():
    session = small()
    do(session, toggling.set_layer_dtype, "1", "float64")
    do(session, stepping.select, "1")
    do(session, editing.move, "1", 1)
    assert (session.setup.on.layers, session.selected, session.cursor.step.kind) == (
        {"2": "float64"},
        "2",
        "LayerNorm",
    )
    do(session, editing.remove, "2")
    assert session.setup.on.layers == {} and session.is_current


@given(st.lists(st.tuples(st.integers(0, 6), st.sampled_from([-1, 1])), max_size=12))
def test_a_move_loses_no_layer_and_the_opposite_move_takes_it_back(moves):
    root = describe(
        nn.Chain(nn.ReLU(), nn.Residual(nn.Tanh(), nn.Chain()), nn.GELU(), nn.SkipConcat(nn.ELU()))
    )
    for index, by in moves:
        layer = next(layer for _, layer in root.walk() if layer.key == index + 1)
        moved = root.moved(layer, by)
        assert sorted(layer.key for _, layer in moved.walk()) == list(range(8))
        assert moved is root or moved.moved(layer, -by) == root
        root = moved


def test_own_layers_can_be_added_again_and_named_chains_keep_their_names():
    session = opened(nn.Chain({"first": nn.Linear(6, 4), "it's <b>": square_norm}), values(3, 6))
    do(session, editing.add, "square_norm", own=True)
    assert listed(session, "kind") == {"first": "Linear", "layer3": "square_norm", "it's <b>": "square_norm"}
    assert run(script.code(session))["report"].steps == session.report.steps


@pytest.mark.parametrize("name", ["unet", "mlp_batchnorm", "linear_overflow", "unbiased_layernorm"])
def test_an_examples_code_gives_the_same_report(name):
    session = example(name)
    report = run(script.code(session))["report"]
    assert report.findings == session.report.findings
    assert [step.output.tested for step in report.steps if step.output] == [
        step.output.tested for step in session.report.steps if step.output
    ]


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("source", ["digits", "photographs", "random"])
def test_each_loss_gets_a_target_that_its_code_makes_too(source, width):
    session = opened(nn.Chain(nn.Linear(16, width), nn.Sigmoid()), values(6, 16))
    do(session, editing.set_data, source=source, mean=0.5, scale=2.0)
    for loss in list(data.LOSSES)[2:]:
        do(session, editing.set_loss, loss)
        if width == 1 and loss.startswith(("cross_entropy", "nll")):
            assert "needs at least two" in verdict.verdict(session).details[0]
            continue
        assert session.is_current, verdict.verdict(session)
        again = run(script.code(session))["report"]
        losses = [
            next(step.output.tested for step in r.steps if step.layer == "loss")
            for r in (again, session.report)
        ]
        assert losses[0] == losses[1]


def test_the_data_is_real_and_follows_the_batch_and_the_seed():
    session = empty()
    do(session, editing.add, "ReLU")
    do(session, editing.set_data, shape="784", batch=3)
    do(session, toggling.set_seed, 7)
    np.testing.assert_array_equal(
        session.prepared.example.inputs, gl.examples.digits(28, 1, 3, 7)[0].reshape(3, 784)
    )
    do(session, editing.set_data, shape="5, 7")
    assert "square" in verdict.verdict(session).details[0]


def test_the_given_batch_can_be_cut_but_not_grown():
    session = opened(nn.Chain(nn.Linear(6, 3)), values(4, 6), loss=nn.cross_entropy, target=np.arange(4) % 3)
    do(session, editing.set_data, batch=2)
    assert session.report.steps[0].output.shape == (2, 3)
    do(session, editing.set_data, batch=5)
    assert "has 4 samples" in verdict.verdict(session).details[0]


def test_a_reference_model_is_set_aside_once_the_layers_no_longer_line_up():
    session = example("unbiased_layernorm")
    assert session.report.culprit.cause == "mismatch"
    do(session, editing.add, "Tanh")
    assert "`reference_model` is set aside" in session.report.notes[-1]


def test_the_code_draws_the_labs_weights_and_leaves_the_notebooks_names(capsys):
    session = empty()
    for kind in ("Conv2d", "GroupNorm", "ReLU", "Flatten", "Linear"):
        do(session, editing.add, kind)
    do(session, toggling.configure, "on", dtype="float16", loss_scale=8192)
    names = run(script.code(session), model="mine", x="mine")
    assert names["report"] == session.report and names["model"] == names["x"] == "mine"
    assert session.report.diagnosis in capsys.readouterr().out


def test_the_code_takes_own_layers_weights_and_fixes_from_the_lab_that_wrote_it():
    session, other = broken(), small()
    do(session, editing.add_module, nn.Linear(3, 2))
    code, _ = script.code(session), script.code(other)
    assert run(code)["report"] == session.report and not session.report.ok
    do(
        session,
        toggling.apply_fix,
        next(fix for fix in toggling.fixes(session) if fix.remedy.kind == "builtin"),
    )
    assert run(script.code(session))["report"] == session.report and session.report.ok
    do(session, Session.clear)
    with pytest.raises(LookupError, match="not open in this kernel"):
        run(code)


def test_a_mistake_in_a_layer_does_not_mark_the_loss():
    session = small()
    do(session, editing.set_loss, "cross_entropy")
    do(session, editing.set_argument, "0", "in_features", "9")
    assert [name for name, problem in listed(session, "problem").items() if problem] == ["0"]


class Double(gl.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def test_an_autograd_function_stands_for_its_apply():
    session = opened(nn.Chain(Double, Double()), values(2, 3))
    do(session, editing.add_module, Double)
    do(session, editing.offer, {"twice": Double})
    do(session, editing.add, "twice", own=True)
    assert list(listed(session, "kind").values()) == ["Double", "Double (2)", "Double (3)", "twice"]
    assert session.report.ok and model_of(session)(gl.tensor([1.0])).item() == 16
