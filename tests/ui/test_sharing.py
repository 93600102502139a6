import json
from pathlib import Path

import pytest

import gradlab as gl
from gradlab import nn
from gradlab.ui.chains import file
from gradlab.ui.drawing import verdict
from gradlab.ui.state import editing, sharing, toggling
from gradlab.ui.state.session import Session
from tests.ui.sessions import broken, do, draw_all, empty, listed, opened, small, square_norm, values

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
    assert session.past and session.report.steps == before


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
