import json
from pathlib import Path

import numpy as np
import pytest

import gradlab as gl
from gradlab import nn
from gradlab.ui.chains import file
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
    assert verdict.caption(session).startswith("A recording, made on Some Card")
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
    do(other, Session.undo)
    assert listed(other, "kind") == {}


def test_own_layers_of_one_class_each_come_back_in_their_place(tmp_path):
    session = opened(nn.Chain(lambda x: x * 2, lambda x: x + 1), values(2, 3))
    before = session.report.steps
    do(session, sharing.load, str(do(session, sharing.save, "chain", str(tmp_path / "net"))))
    assert session.document.before and session.report.steps == before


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
    assert file.load(path, {}) == file.load(SAMPLE, {})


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
        (changed(version=3), "version 3.*Update gradlab"),
        (changed(seed="many"), "damaged at seed"),
        (changed(loss="exit"), "'exit' is not one of"),
        (holding(kind="Parameter"), "no layer 'Parameter'"),
        (holding(kind="ReLU", id=0), "same id"),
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
    assert [other.overview[device, it].ok for it in ("float32", "float16")] == [True, False]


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
    said = reopened(session, tmp_path).notice.text
    assert (
        "`reference_model`" in session.notice.text and "`reference_model`" in said and "another loss" in said
    )
    assert "another loss" not in reopened(session, tmp_path, session).notice.text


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
    assert [it.label for it in session.documents] == ["Chain", "run.gradlab", SAMPLE.name, "Chain 2"]
    for _ in range(3):
        do(session, Session.undo)
    assert session.document is first and len(session.report.steps) == 4
    do(session, Session.undo)
    assert listed(session, "kind") == {"0": "Flatten"}
