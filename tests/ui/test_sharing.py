import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradlab as gl
from gradlab import nn
from gradlab.ui.chains import file, weights
from gradlab.ui.drawing import verdict
from gradlab.ui.state import editing, script, sharing, studies, toggling
from gradlab.ui.state.session import Session
from tests.ui.sessions import broken, do, draw_all, empty, example, listed, opened, small, square_norm, values

SAMPLE = Path(__file__).parent / "samples" / "version1.chain.json"


def test_saving_never_replaces_a_file(tmp_path):
    session = broken()
    (tmp_path / "run.html").write_text("mine")
    names = [do(session, sharing.save, what, str(tmp_path / "run")).name for what in sharing.SUFFIXES]
    assert names == ["run.gradlab", "run_2.html", "run.json", "run.md", "run.chain.json"]
    assert do(session, sharing.save, "report", f' "{tmp_path}/run.gradlab" ').name == "run_2.gradlab"
    assert (tmp_path / "run.html").read_text() == "mine"
    assert gl.load(tmp_path / "run.gradlab").findings == session.report.findings
    assert all("overflow" in (tmp_path / name).read_text() for name in names[1:4])


def test_a_missing_folder_and_a_stale_report_are_refused(tmp_path):
    session = small()
    with pytest.raises(ValueError, match="there is no folder"):
        do(session, sharing.save, "report", str(tmp_path / "none" / "run"))
    do(session, editing.set_argument, "0", "in_features", "9")
    with pytest.raises(ValueError, match="no report of these settings"):
        do(session, sharing.save, "report", str(tmp_path / "run"))
    assert not list(tmp_path.iterdir())


def test_a_saved_report_opens_as_a_recording(tmp_path):
    report = broken().report
    report.environment["gpu"] = "Some Card"
    report.save(tmp_path / "run.gradlab")
    session = Session()
    do(session, sharing.load, str(tmp_path / "run.gradlab"))
    assert verdict.caption(session).startswith("A saved report, made on Some Card")
    assert session.selected == "1" and "x * x" in draw_all(session) and not toggling.fixes(session)
    with pytest.raises(ValueError, match="cannot be run again"):
        do(session, toggling.set_dtype, "on", "float32")


def test_a_chain_comes_back_with_its_data_and_gives_the_same_report(tmp_path):
    session = empty()
    for kind in ("Flatten", "Linear", "Dropout", "Linear"):
        do(session, editing.add, kind)
    do(session, editing.move, "3", -1)
    do(session, editing.set_loss, "cross_entropy")
    do(session, toggling.set_seed, 3)
    other = empty()
    do(other, sharing.load, str(do(session, sharing.save, "chain", str(tmp_path / "net"))))
    assert other.report.steps == session.report.steps


def test_own_layers_of_one_class_each_come_back_in_their_place(tmp_path):
    session = opened(nn.Chain(lambda x: x * 2, lambda x: x + 1), values(2, 3))
    before = session.report.steps
    do(session, sharing.load, str(do(session, sharing.save, "chain", str(tmp_path / "net"))))
    assert len(session.documents) == 2 and session.report.steps == before


def test_the_first_version_of_the_format_still_opens_and_asks_for_own_layers():
    session = empty()
    do(session, sharing.load, str(SAMPLE))
    assert "layers={'square_norm': ...}" in listed(session, "problem")["3"]
    do(session, editing.offer, {"square_norm": square_norm})
    do(session, sharing.load, str(SAMPLE))
    model = session.prepared.example.model
    assert session.report.ok and session.setup.seed == 2 and not model.training
    assert isinstance(model[1], nn.Residual) and model[1].norm.activation == "relu"
    assert listed(session, "shape")["4"] == "6×10"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_chain_that_an_editor_saved_again_opens(tmp_path, encoding):
    path = tmp_path / "net.json"
    path.write_text(SAMPLE.read_text().replace('"10"', "10"), encoding, newline="\r\n")
    assert file.dumps(file.load(path, lambda *_: None), False) == file.dumps(
        file.load(SAMPLE, lambda *_: None), False
    )


def changed(**fields):
    return json.dumps(json.loads(SAMPLE.read_text()) | fields)


def holding(**layer):
    return changed(chain={"id": 0, "kind": "Chain", "layers": [{"id": 1} | layer]})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        ("", "not JSON"),
        (SAMPLE.read_text()[:200], "damaged"),
        ("[" * 100_000, "not JSON"),
        ('{"cells": []}', "not a chain that the Lab saved"),
        (" " * (file.MOST_BYTES + 1), "larger than the limit"),
        (changed(version=4), "version 4.*Update gradlab"),
        (changed(seed="many"), "damaged at seed"),
        (changed(loss="exit"), "'exit' is not one of"),
        (holding(kind="Parameter"), "no layer 'Parameter'"),
        (holding(kind="ReLU", id=0), "same id"),
        (holding(kind="ReLU", state={"same_as": 1}), "no earlier layer"),
        (holding(kind="ReLU", built={}, state={"tied": {"weight": [1, "bias"]}}), "cannot be tied"),
        (holding(kind="ReLU", state={"dtypes": {"weight": "int8"}}), "damaged at"),
        (holding(kind="Linear", arguments={"device": "cuda"}), "no argument 'device'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_by_name_and_the_chain_stays(tmp_path, content, cause):
    session, path = small(), tmp_path / "net.chain.json"
    setup = session.setup
    if content is not None:
        path.write_text(content)
    with pytest.raises((ValueError, OSError), match=rf"net\.chain\.json.*{cause}"):
        do(session, sharing.load, str(path))
    assert session.setup is setup and session.is_current


def test_an_argument_in_a_file_is_never_run(tmp_path):
    made, path = tmp_path / "made", tmp_path / "net.chain.json"
    path.write_text(holding(kind="Dropout", arguments={"p": f"open({str(made)!r}, 'w')"}))
    session = empty()
    do(session, sharing.load, str(path))
    assert "Cannot read" in listed(session, "problem")["0"] and not made.exists()


def reopened(session, tmp_path, into=None):
    other = into or example("mish_mlp")
    do(other, sharing.load, str(do(session, sharing.save, "chain", str(tmp_path / "net"))))
    return other


def test_a_chain_keeps_both_sides_and_its_code_does_too(tmp_path, device):
    session = empty()
    for kind in ("Flatten", "Linear", "Tanh"):
        do(session, editing.add, kind)
    do(session, editing.set_data, source="random", scale=30_000)
    do(
        session,
        toggling.configure,
        "on",
        device=device,
        dtype="float16",
        loss_scale=4,
        layers={"2": "float32"},
    )
    do(session, toggling.configure, "against", device=device, dtype="float32")
    other = reopened(session, tmp_path)
    assert not session.report.ok and other.report.to_json() == session.report.to_json()
    exec(script.code(other), names := {})
    assert names["report"].to_json() == session.report.to_json()
    do(other, studies.survey)
    assert [other.overview[device, dtype].ok for dtype in ("float32", "float16")] == [True, False]


@pytest.mark.parametrize(
    "name",
    ["linear_overflow", "vanishing_gradients", "unbiased_layernorm", "dropout_in_eval", "mlp_batchnorm"],
)
def test_an_examples_chain_keeps_its_data_weights_and_loss(name, tmp_path):
    session = example(name)
    assert reopened(session, tmp_path).report.to_json() == session.report.to_json()


def test_the_users_chain_keeps_its_data_weights_and_what_was_accepted(tmp_path):
    model = nn.Chain(nn.Linear(8, 8), nn.BatchNorm(8), lambda x: x * x.detach().numpy(), nn.Linear(8, 3))
    session = opened(
        model, values(4, 8), "cpu/float16", loss=nn.cross_entropy, target=[0, 1, 2, 0] * np.ones(4, int)
    )
    do(session, toggling.accept_culprit)
    fresh = example("mish_mlp")
    do(fresh, editing.offer, editing.own_layers(session))
    assert session.report.findings[0].accepted and reopened(session, tmp_path, fresh).report == session.report


def test_a_file_says_what_it_could_not_hold(tmp_path):
    model = nn.Chain(nn.Linear(6, 3))
    session = opened(model, values(4, 6), loss=lambda y: y.sum(), reference_model=model)
    other = reopened(session, tmp_path)
    assert "`reference_model`" in session.notice.text and "`reference_model`" in other.notice.text
    assert "your loss" in session.notice.text and "loss=...)" in session.notice.text
    assert "loss=...)" in listed(other, "problem")["loss"]
    do(other, editing.set_loss, "mse_loss")
    assert other.is_current and reopened(session, tmp_path, session).is_current


def test_the_second_version_of_the_format_opens():
    session = empty()
    do(session, sharing.load, str(SAMPLE.with_name("version2.chain.json")))
    assert (
        str(session.report.on) == "cpu/float16 (loss scale 8)" and session.report.culprit.cause == "overflow"
    )
    assert session.prepared.example.model[0].weight.numpy().tolist() == [[300, 300]]


def test_opening_a_report_and_a_chain_loses_no_chain_and_no_history(tmp_path):
    session = empty()
    for kind in ("Flatten", "Linear"):
        do(session, editing.add, kind)
    first = session.document
    do(session, sharing.load, str(broken().report.save(tmp_path / "run.gradlab")))
    do(session, sharing.load, str(SAMPLE))
    do(session, Session.open_empty)
    assert [document.label for document in session.documents] == [
        "Chain",
        "run.gradlab",
        SAMPLE.name,
        "Chain 2",
    ]
    do(session, Session.resume, first)
    assert session.document is first and len(session.report.steps) == 4
    do(session, Session.undo)
    assert listed(session, "kind") == {"0": "Flatten"}


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.norm = nn.Parameter(values(4)), nn.BatchNorm(4)

    def forward(self, x):
        return self.norm(x) * self.gain


LEAVES = [lambda: nn.Linear(4, 4), lambda: nn.BatchNorm(4), lambda: nn.Dropout(0.25), nn.Tanh, Scale]


@st.composite
def chains(draw):
    """With layers and blocks that are used twice, tied and frozen weights, and mixed modes and dtypes."""
    gl.manual_seed(0)
    made = []

    def layer(depth):
        kind = draw(st.sampled_from(["leaf", "leaf", "again", "block"]))
        if kind == "again" and made:
            return draw(st.sampled_from(made))
        if kind == "block" and depth < 2:
            module = draw(st.sampled_from([nn.Chain, nn.Residual]))(layers(depth + 1))
        else:
            module = draw(st.sampled_from(LEAVES))().to(draw(dtypes))
        made.append(module)
        return module

    def layers(depth):
        return [layer(depth) for _ in range(draw(st.integers(1, 2) if depth else st.integers(2, 4)))]

    dtypes = st.sampled_from(["float32", "float64", "float16", "bfloat16"])
    model, random = nn.Chain(*layers(0), nn.Linear(4, 4), nn.LeakyReLU()), np.random.default_rng(0)
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if draw(st.booleans()):
        linears[-1].weight = linears[0].weight
    for module in model.modules():
        module.training = draw(st.booleans())
    for weight in model.parameters():
        weight.requires_grad = draw(st.booleans())
    for buffer in model.buffers():
        weights.set_dtype(buffer, draw(dtypes))
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data[...] = random.uniform(0.5, 1, tensor.shape)
    return model


def state_of(model):
    """Each module and tensor, with the first name of the same object."""
    first, tensors = {}, weights.tensors_of(model)
    modules = model.named_modules(remove_duplicate=False)
    return {name: (first.setdefault(id(module), name), module.training) for name, module in modules} | {
        name: (first.setdefault(id(tensor), name), tensor.requires_grad, tensor.dtype, tensor.tolist())
        for name, tensor in sorted(tensors.items())
    }


def regenerated(session):
    """The model and the report that the Python code makes."""
    code = script.code(session).replace("return gl.compare(", "return model, gl.compare(")
    exec(code.removesuffix("print(report.diagnosis)\n"), names := {})
    return names["report"]


def assert_survives(session, expected, folder):
    assert state_of(session.prepared.example.model) == expected
    fresh = empty()
    do(fresh, editing.offer, {"any label": Scale()})
    for source in (session, reopened(session, folder, fresh)):
        for model, report in ((source.prepared.example.model, source.report), regenerated(source)):
            assert state_of(model) == expected
            assert report.to_json() == session.report.to_json()


@settings(max_examples=15)
@given(chains(), st.booleans())
def test_modes_frozen_weights_sharing_and_dtypes_survive_a_file_the_code_and_an_edit(
    tmp_path_factory, model, edit
):
    session = opened(model, values(6, 4))
    if edit:
        do(session, editing.set_argument, str(len(model) - 1), "negative_slope", "0.5")
    assert_survives(session, state_of(model), tmp_path_factory.mktemp("chain"))


def test_a_resized_layer_stays_shared_frozen_and_in_its_dtype_and_mode(tmp_path):
    norm = nn.BatchNorm(4).double().eval().requires_grad_(False)
    session = opened(nn.Chain(nn.Linear(4, 4), norm, nn.Tanh(), norm), values(6, 4))
    do(session, editing.set_argument, "0", "out_features", "3")
    model = session.prepared.example.model
    assert model[1] is model[3] and not (model[1].training or model[1].weight.requires_grad)
    assert model[1].weight.dtype == "float64"
    assert_survives(session, state_of(model), tmp_path)
    do(session, toggling.set_training, True)
    assert_survives(session, state_of(session.prepared.example.model), tmp_path)


def test_the_third_version_of_the_format_opens_with_the_overflow_of_a_norm_in_eval_mode():
    session = empty()
    do(session, editing.offer, {"square_norm": square_norm})
    do(session, sharing.load, str(SAMPLE.with_name("version3.chain.json")))
    model = session.prepared.example.model
    assert model.training and not model[0].training and session.report.culprit.cause == "overflow"
    assert model[1] is model[3] and model[1].weight.dtype == "float64" and not model[1].bias.requires_grad


def test_a_file_has_the_lowest_version_that_holds_its_chain(tmp_path):
    mixed = opened(nn.Chain(nn.Dropout().eval()), values(2, 3))
    paths = [do(session, sharing.save, "chain", str(tmp_path / "net")) for session in (small(), mixed)]
    assert [json.loads(path.read_text())["version"] for path in paths] == [2, 3]


def times(factor):
    return lambda x: x * factor


@pytest.mark.parametrize("old", [False, True])
def test_another_models_lambda_is_not_used_unless_it_is_passed_by_label(tmp_path, old):
    x = values(2, 3)
    session = opened(nn.Chain(times(2)), x, loss=lambda y: y.sum())
    path = do(session, sharing.save, "chain", str(tmp_path / "net"))
    assert "layers={'Lambda': ...}, loss=...)" in session.notice.text
    if old:
        content = json.loads(path.read_text()) | {"version": 2}
        del content["loss_fingerprint"], content["chain"]["layers"][0]["fingerprint"]
        path.write_text(json.dumps(content))
    added = empty()
    do(added, editing.add_module, times(3))
    for other in (added, opened(nn.Chain(times(3)), x, loss=lambda y: y.mean())):
        do(other, sharing.load, str(path))
        problems = listed(other, "problem")
        assert "layers={'Lambda': ...}" in problems["0"] and "loss=..." in problems["loss"]
    do(other, editing.offer, {"Lambda": lambda x: x + x})
    do(other, sharing.load, str(path), {"loss": session.subject.given.loss})
    assert other.is_current and other.prepared.example.model(gl.tensor([1.0])).item() == 2


def test_an_old_file_says_that_it_matched_a_layer_by_name_only():
    session = broken()
    do(session, sharing.load, str(SAMPLE))
    assert "'square_norm' was matched by name only" in session.notice.text


def test_a_fingerprint_is_the_same_in_another_process_and_follows_the_code():
    code = """
from gradlab import nn
from gradlab.ui.chains.fingerprint import fingerprint
POWER = 2
def helper(x, mode="a"):
    return x**POWER if mode in {"a", "b", "c"} else x
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(2, 2), 5
    def forward(self, x):
        return helper(self.linear(x)) * self.gain
found = fingerprint(Block(), weights=False)
"""

    def found(code):
        exec(code, names := {"__name__": "__main__"})
        return names["found"]

    fresh = subprocess.run([sys.executable, "-c", f"\n\n{code}print(found)"], capture_output=True, text=True)
    assert fresh.stdout.strip() == found(code)
    for old, new in [("POWER = 2", "POWER = 3"), ("x**", "x*"), (", 5", ", 6"), ("Block", "Other")]:
        assert found(code.replace(old, new)) != found(code)


def test_save_as_takes_the_typed_suffix_or_else_the_edited_model(tmp_path):
    session = broken()
    assert do(session, sharing.save_as, str(tmp_path / "a")).name == "a.gradlab"
    do(session, editing.add, "Tanh")
    names = [do(session, sharing.save_as, str(tmp_path / name)).name for name in ("a", "a.html", "b.gradlab")]
    assert names == ["a.chain.json", "a.html", "b.gradlab"]
