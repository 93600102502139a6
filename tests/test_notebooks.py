"""The notebooks run, and reach the verdicts that their prose claims: live on a GPU, or from recordings."""

import re

import pytest

import gradlab as gl
from scripts.record import NOTEBOOKS, recordings_in

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

ALL = sorted(NOTEBOOKS.glob("*.ipynb"))
CLEAN = []
COLLECT = """
import gradlab as gl
for name, value in list(globals().items()):
    if isinstance(value, gl.Report) and not name.startswith("_"):
        value.save({folder!r} + "/" + name)
"""


@pytest.fixture
def run(tmp_path):
    """Runs a notebook, and then `afterwards`, and gives its reports by the names of their variables."""

    def run(name, without=None, afterwards=""):
        notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
        notebook.cells = [cell for cell in notebook.cells if without not in cell.metadata.get("tags", ())]
        notebook.cells.append(nbformat.v4.new_code_cell(COLLECT.format(folder=str(tmp_path)) + afterwards))
        nbclient.execute(notebook, cwd=str(NOTEBOOKS), timeout=900, store_widget_state=False)
        for cell in notebook.cells:
            if "widget" in cell.metadata.get("tags", ()):
                assert "application/vnd.jupyter.widget-view+json" in str(cell.outputs)
        return {path.name: gl.load(path) for path in tmp_path.iterdir()}

    return run


def verdicts(reports):
    return {
        name: [(it.layer, it.phase, it.cause) for it in report.findings if it.severity == "error"]
        for name, report in reports.items()
    }


def nans(report, layer=None):
    steps = [step for step in report.steps if layer in (None, step.layer)]
    return sum(tensor.tested.nans for step in steps for tensor in step.tensors)


def test_tour(run):
    in_float32 = "gl.assert_close(nn.Chain(*model[:3], rms_norm, model[4]), images, 'float32')"
    reports = run("tour", afterwards=in_float32)
    assert verdicts(reports) == {
        "report": [("3", "forward", "overflow")],
        "fixed": CLEAN,
        "gpu_against_cpu": CLEAN,
    }
    assert nans(reports["report"]) == 0 and reports["report"].steps[4].output.inherited > 0.1
    both = reports["gpu_against_cpu"]
    assert (str(both.on), str(both.against)) == ("cuda/float32", "cpu/float32")
    assert sum(step.worst.total > 0 for step in both.steps) > 0.8 * len(both.steps)


def test_five_models(run):
    reports = run("five_models")
    host_reads = reports.pop("host_reads")
    severity = "warning" if host_reads.on.device == "cpu" else "error"
    assert [(it.layer, it.cause, it.severity) for it in host_reads.findings] == [
        ("1", "host_transfer", severity)
    ]
    assert verdicts(reports) == {
        "cut_gradient": [("1", "backward", "wrong_backward")],
        "stray_epsilon": [("loss", "forward", "crash")],
        "leaked_float64": [("1", "forward", "dtype_leak")],
        "stray_statistics": [("1", "forward", "crash")],
        "cpu_only_mish": [("1", "forward", "crash")],
        "overflowing_mish": [("1", "backward", "overflow")],
        **{f"{name}_fixed": CLEAN for name in ("conv1d", "unet", "mlp", "mish", "cnn")},
    }
    assert sum(step.output is not None for step in reports["stray_epsilon"].steps) > 10


def test_half_precision(run):
    reports = run("half_precision")
    assert verdicts(reports) == {
        "overflow": [("0", "forward", "overflow")],
        "underflow": [("2", "backward", "underflow")],
        "accumulation": [("0", "forward", "accumulation")],
        **dict.fromkeys(["rounding", "in_range", "scaled", "widened"], CLEAN),
    }
    assert 1e-3 < reports["rounding"].steps[4].output.total < 1e-2
    assert 0.1 < max(it.input_grad.total for it in reports["rounding"].steps if it.input_grad) < 0.3
    assert nans(reports["overflow"], "1") > 0 == reports["overflow"].steps[0].output.tested.nans


def test_checking(run):
    assert verdicts(run("checking")) == {
        "compared": CLEAN,
        "leaking": [("2.0", "forward", "future_leak")],
        "fixed": CLEAN,
        "broadcast": [("loss", "forward", "broadcast")],
    }


def test_cuda_kernel(run):
    reports = run("cuda_kernel")
    assert verdicts(reports) == {
        "kernel_near_zero": CLEAN,
        "kernel_one_pass": [("0", "forward", "cancellation")],
        "kernel_two_passes": CLEAN,
    }
    assert all(report.on.device == "cuda" for report in reports.values())
    assert not any(report.unjudged for report in reports.values() if report.ok)
    near, far = (reports[name].steps[0].output.own for name in ("kernel_near_zero", "kernel_two_passes"))
    assert near < far


def test_pytorch(run):
    pytest.importorskip("torch")
    reports = run("pytorch", without="pretrained")
    clean = dict.fromkeys(["in_float32", "fixed", "mixed"], CLEAN)
    assert verdicts(reports) == {"in_float16": [("1", "forward", "overflow")], **clean}
    assert "scores.exp()" in reports["in_float16"].culprit.evidence and reports["in_float16"].culprit.source


@pytest.mark.pretrained
def test_pytorch_on_flan_t5(run):
    pytest.importorskip("transformers")
    report = run("pytorch", afterwards="assert 0.001 < abs(losses[1] / losses[0] - 1) < 0.2, losses")[
        "t5_report"
    ]
    errors = verdicts({"t5": report})["t5"]
    assert {(phase, cause) for _, phase, cause in errors} == {("forward", "overflow")}
    assert report.culprit.layer == "encoder.block.6.layer.1.DenseReluDense.wo"
    assert not any(step.output.tested.nans for step in report.steps if step.output)


@pytest.mark.pretrained
def test_porting(run):
    pytest.importorskip("transformers")
    found = verdicts(run("porting"))
    assert found["transposed"][0] == ("blocks.0.mix", "forward", "mismatch")
    assert (found["other_gelu"], found["fixed"]) == ([("blocks.0.gelu", "forward", "mismatch")], CLEAN)


@pytest.mark.parametrize("path", ALL, ids=lambda path: path.name)
def test_a_notebook_opens_with_no_question_and_its_links_lead_somewhere(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "python3"
    links = re.findall(r"\]\((\w+\.ipynb)\)", path.read_text("utf-8"))
    assert [link for link in links if not (NOTEBOOKS / link).exists()] == []


def test_the_recordings_are_those_in_use_and_are_small_and_labelled():
    paths = list(NOTEBOOKS.glob("recordings/*.gradlab"))
    assert {path.stem for path in paths} == {name for notebook in ALL for name in recordings_in(notebook)}
    for path in paths:
        report = gl.load(path)
        assert "a saved report, made on NVIDIA" in report.diagnosis and report.on.device == "cuda"
        assert path.stat().st_size < 100_000 and 'File \\"/' not in report.to_json()


def test_the_repair_notebook(run):
    claims = (
        "assert step > 200 and reproducer.inputs.size == 1 and plan.layers == {'1': "
        "'float64'} and final_loss < 0.5"
    )
    reports = run("repair", afterwards=claims)
    assert verdicts(reports) == {"caught": [("1", "backward", "overflow")], "planned_report": []}
