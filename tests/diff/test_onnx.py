"""An exported graph against a recording of its original."""

import json
import sys

import pytest
import torch
from torch import nn

import gradlab as gl
from gradlab import cli
from gradlab.diff.onnx import run_graph

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.arange(12).reshape(2, 6)
SHIFT, SCALE = torch.randn(2, 2, 6, 16, generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 16)
        self.body = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16), nn.Tanh())
        self.head = nn.Linear(16, 5)

    def forward(self, ids, shift, scale):
        hidden = self.body(self.embed(ids) * scale + shift)
        return self.head(hidden), hidden


def recorded(model, *args, path=None, whole=False, **kwargs):
    with gl.record(model, path, whole=whole) as recording:
        model(*args, **kwargs)
    return recording


def exported(model, path, args=(IDS, SHIFT, SCALE), dynamo=False, **options):
    if dynamo:
        pytest.importorskip("onnxscript")
    torch.onnx.export(model.eval(), args, path, dynamo=dynamo, **options)
    return path


def spoil(path, which):
    proto = onnx.load(path)
    node = [node for node in proto.graph.node if node.op_type == "Tanh"][which]
    node.op_type = "Softsign"
    onnx.save(proto, path)
    return node.name


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("which", [0, 1])  # the second is also an output of the graph
def test_the_first_node_that_differs_is_named(which, dynamo, tmp_path):
    path = exported(model := Net(), tmp_path / "net.onnx", dynamo=dynamo)
    recording = recorded(model, IDS, SHIFT, SCALE)
    assert gl.diff(path, recording).ok and gl.diff(recording, path).ok
    node = spoil(path, which)
    report = gl.diff(path, recording)
    assert (report.model, report.culprit.layer) == ("net.onnx", node), report.diagnosis
    assert next(step.kind for step in report.steps if step.layer == node) == "Softsign"


@pytest.mark.parametrize("which", [0, 1])
def test_with_the_graph_as_the_reference_the_layer_is_named(which, tmp_path):
    spoil(path := exported(model := Net(), tmp_path / "net.onnx"), which)
    assert gl.diff(recorded(model, IDS, SHIFT, SCALE), path).culprit.layer == f"body.{2 * which + 1}"


def test_inputs_are_matched_by_name_and_then_by_type(tmp_path):
    model = Net()
    named = exported(model, tmp_path / "named.onnx", input_names=["ids", "shift", "scale"])
    assert gl.diff(named, recorded(model, scale=SCALE, shift=SHIFT, ids=IDS.int())).ok
    unnamed = exported(model, tmp_path / "unnamed.onnx", input_names=["a", "b", "input"])
    assert gl.diff(unnamed, recorded(model, IDS, SHIFT, SCALE)).ok
    assert gl.diff(unnamed, recorded(model, shift=SHIFT, scale=SCALE, ids=IDS)).ok


def test_every_pass_is_run_and_its_outputs_come_last(tmp_path):
    path = exported(model := Net(), tmp_path / "net.onnx")
    with gl.record(model) as recording:
        model(IDS, SHIFT, SCALE)
        outputs = model(IDS + 1, SCALE, SHIFT)
    dump = run_graph(path, recording)
    for call, output in zip(dump.calls[-2:], outputs, strict=True):
        torch.testing.assert_close(torch.tensor(dump.arrays[call.outputs["output"]]), output)
    assert gl.diff(path, recording).ok


def test_the_command_with_external_data(tmp_path, capsys):
    path, run = str(exported(model := Net(), tmp_path / "net.onnx")), str(tmp_path / "run.gradrun")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    recorded(model, IDS, SHIFT, SCALE, path=run)
    assert cli.main(["diff", path, run]) == cli.main(["diff", run, path]) == 0
    assert cli.main(["diff", path, run, "--save", str(tmp_path / "weights.bin")]) == 2
    (tmp_path / "weights.bin").unlink()
    capsys.readouterr()
    assert cli.main(["diff", path, run, "--json"]) == 2
    assert "weights.bin" in json.loads(capsys.readouterr().out)["error"]


def test_a_large_input_must_be_kept_whole(tmp_path):
    model, x = nn.Sequential(nn.Linear(512, 4)), torch.randn(300, 512)
    path = exported(model, tmp_path / "net.onnx", (x,))
    with pytest.raises(ValueError, match="whole=True"):
        gl.diff(path, recorded(model, x))
    assert gl.diff(path, recorded(model, x, whole=True)).ok


def test_what_cannot_be_run_gets_a_clear_error(tmp_path, monkeypatch):
    path = exported(model := Net(), tmp_path / "net.onnx", input_names=["ids", "shift", "scale"])
    (junk := tmp_path / "junk.onnx").write_text("some text")
    recording = recorded(model, IDS, SHIFT, 2.0)
    for sides, words in [
        ((path, recording), r"nothing for its input 'scale', float32 \(2, 6, 16\)"),
        ((path, recorded(model, IDS[:1], SHIFT, SCALE)), r"input 'ids'.*int64 \(1, 6\)"),
        ((path, {"x": SHIFT}), "no recorded inputs"),
        ((path, path), "needs inputs"),
        ((junk, recording), "not an ONNX graph"),
    ]:
        with pytest.raises(ValueError, match=words):
            gl.diff(*sides)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(RuntimeError, match="pip install onnx onnxruntime"):
        gl.diff(path, recording)
