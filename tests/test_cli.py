import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gradlab as gl
from gradlab import cli
from gradlab.backend.devices import gpu_count

ROOT = Path(__file__).parents[1]
MODELS = """
import sys
import numpy as np
import gradlab as gl
from gradlab import nn

def rms_norm(x):
    return x / (x * x).mean(axis=-1, keepdims=True).sqrt()

def pair():
    return nn.Chain(nn.ReLU(), nn.Lambda(rms_norm)), np.array([[300, 1, 2, 3]], np.float32)

def arguments():
    return dict(zip(["model", "inputs"], pair()), on="cpu/float16", seed=5)

def example():
    return gl.examples.load("mish_mlp")

def over_positions():
    return nn.Chain(nn.Softmax(1)), np.random.default_rng(0).normal(size=(3, 5, 4))

def causal():
    return dict(zip(["model", "inputs"], over_positions()), causal=True)

def only_the_model():
    return pair()[0]

def misspelt():
    return {"model": pair()[0], "input": pair()[1]}

def raises():
    return {}["weights"]

def exits():
    sys.exit(0)
"""
NOISY = """
import argparse, atexit, ctypes, os, subprocess, sys
from my_models import pair

argparse.ArgumentParser().parse_args()
print("on import")
atexit.register(print, "at exit")

def build():
    os.write(1, b"by descriptor")
    sys.__stdout__.write("by the first stream")
    ctypes.CDLL(None).printf(b"from C")
    subprocess.run([sys.executable, "-c", "print('from a child')"])
    return pair()
"""


@pytest.fixture
def gradlab(tmp_path, monkeypatch, capfd):
    """Runs the command in a folder that holds my_models.py, and gives its status, stdout and stderr."""
    (tmp_path / "my_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", ["gradlab"])

    def run(line):
        try:
            status = cli.main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    yield run
    sys.modules.pop("my_models", None)


@pytest.fixture
def launched(monkeypatch):
    labapp = pytest.importorskip("jupyterlab.labapp")
    options = []
    monkeypatch.setattr(labapp.LabApp, "launch_instance", options.extend)
    return options


@pytest.mark.parametrize(
    "line, status, words",
    [
        ("my_models:pair --on cpu/float32", 0, "No fault"),
        ("my_models:pair --on cpu/fp16", 1, "Layer 1, forward: overflow"),
        ("./my_models.py:pair() --on cpu/fp16 --against cpu/float32", 1, "against cpu/float32"),
        ("my_models:example --on cpu/bfloat16", 0, "mse_loss"),
        ("my_models:arguments", 1, "on cpu/float16"),
        ("my_models:arguments --on cpu/bfloat16", 0, "on cpu/bfloat16"),
        ("my_models:arguments --accept 1:overflow", 0, "[accepted]"),
        ("my_models:arguments --exclude 1", 0, "excludes"),
        ("my_models:arguments --include 0 --include 1", 1, "overflow"),
        ("my_models:arguments --exclude *", 1, "No verdict"),
        ("vanishing_gradients", 1, "underflow"),
        ("vanishing_gradients --loss-scale 32768", 0, "loss scale 32768"),
    ],
)
def test_the_exit_status_is_the_verdict(gradlab, line, status, words):
    got, out, err = gradlab(f"compare {line}")
    assert got == status and words in out, out + err


@pytest.mark.parametrize(
    "line, cause",
    [
        ("compare my_models", "module:function"),
        ("compare absent:pair", "No module named 'absent'"),
        ("compare absent.py:pair", "no file absent.py"),
        ("compare my_models:pear", "It defines: rms_norm, pair"),
        ("compare my_models:only_the_model", "returned a Chain"),
        ("compare my_models:misspelt", "'inputs'"),
        ("compare my_models:raises", "KeyError: 'weights'"),
        ("compare my_models:exits", "SystemExit"),
        ("compare my_models:pair --on cpu/float8", "float8"),
        (f"compare my_models:pair --on cuda:{gpu_count()}/float32", "no such GPU"),
        ("compare my_models:pair --include encoder", "No layer matches"),
        ("compare my_models:raises --save absent/run.gradlab", "no folder absent"),
        ("compare my_models:pair --save a --html ./a", "named twice"),
        ("view absent.gradlab", "absent.gradlab"),
        ("view my_models.py", "my_models.py: it is not a gradlab report"),
    ],
)
def test_what_cannot_be_compared_exits_2_with_the_cause(gradlab, line, cause):
    status, out, err = gradlab(f"{line} --json")
    assert status == 2 and cause in err and "cli.py" not in err
    assert cause in json.loads(out)["error"]


@pytest.mark.parametrize("line", ["", "compare", "compare my_models:pair --onn cpu", "view a --port 1"])
def test_bad_usage_exits_2(gradlab, line):
    status, out, err = gradlab(line)
    assert (status, out) == (2, "") and "usage:" in err


def test_a_saved_report_can_be_viewed_and_exported(gradlab):
    _, printed, _ = gradlab("compare my_models:arguments --seed 0 --save run.gradlab --html run.html")
    report = gl.load("run.gradlab")
    assert report.seed == 0 and Path("run.html").read_text("utf-8") == report.to_html()
    assert gradlab("view run.gradlab --markdown run.md")[:2] == (0, printed)
    assert Path("run.md").read_text("utf-8") == report.to_markdown()
    assert json.loads(gradlab("view run.gradlab --json")[1])["culprit"]["layer"] == "1"
    assert gradlab("view run.gradlab --html run.gradlab")[0] == 2 and gl.load("run.gradlab").seed == 0


def test_stdout_is_only_json_however_the_users_code_prints(tmp_path):
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "my_models.py").write_text(MODELS)
    (script := folder / "train.py").write_text(NOISY)
    command = [sys.executable, "-m", "gradlab", "compare", f"{script}:build", "--on", "cpu/float16", "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["culprit"]["cause"]) == (1, "overflow")
    for noise in ["on import", "at exit", "by descriptor", "by the first stream", "from C", "from a child"]:
        assert noise in done.stderr


def test_a_console_without_unicode_gets_the_report():
    command = [sys.executable, "-m", "gradlab", "view", "tests/report/version1.gradlab"]
    out = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert b"overflow" in out


def test_lab_copies_the_notebooks_and_keeps_the_users_edits(gradlab, launched):
    Path("mine").mkdir()
    Path("mine/tour.ipynb").write_text("edited")
    assert gradlab("lab --dir mine --no-browser --port 9999")[0] == 0
    assert Path("mine/tour.ipynb").read_text() == "edited" and Path("mine/five_models.ipynb").exists()
    assert any(Path("mine/recordings").glob("*.gradlab"))
    expected = {
        f"--ServerApp.root_dir={Path('mine').resolve()}",
        "--LabApp.default_url=/lab/tree/tour.ipynb",
        "9999",
    }
    assert expected <= set(launched)


def test_view_opens_a_notebook_that_loads_the_file(gradlab, launched, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    name = "it's\"+1.gradlab"
    gradlab(f"compare my_models:arguments --save {name}")
    assert gradlab(f"view {name} --lab")[0] == 0
    (notebook,) = Path(launched[0].partition("=")[2]).glob("*.ipynb")
    opened = []
    monkeypatch.setitem(vars(gl), "Lab", opened.append)
    exec("".join(json.loads(notebook.read_bytes())["cells"][0]["source"]), {})
    assert opened[0].culprit.cause == "overflow"


@pytest.mark.parametrize("option", ["--save", "--html", "--markdown"])
@pytest.mark.parametrize(
    "line",
    [
        "compare my_models:raises --against old.gradrun {} ./old.gradrun",
        "compare my_models:raises --against link.gradrun {} old.gradrun",
        "compare against_a_file.py:build {} old.gradrun",
        "diff absent.gradrun old.gradrun {} old.gradrun",
        "diff . absent.gradrun {} layer.npy",
    ],
)
def test_no_output_overwrites_an_input(gradlab, line, option):
    inputs = [Path("old.gradrun"), Path("layer.npy")]
    for path in inputs:
        path.write_text("precious")
    Path("link.gradrun").symlink_to("old.gradrun")
    Path("against_a_file.py").write_text("def build(): return dict(model=0, inputs=0, against='old.gradrun')")
    status, _, err = gradlab(line.format(option))
    assert status == 2 and f"{option} would overwrite it" in err
    assert all(path.read_text() == "precious" for path in inputs)


@pytest.mark.parametrize(
    "line, status, words",
    [
        ("mask_off_by_one", 1, "Layer 2.0, forward: future_leak"),
        ("mask_off_by_one --no-causal", 0, "No fault found"),
        ("mask_off_by_one --accept 2.0:future_leak --seed 3 --on cpu", 0, "[accepted]"),
        ("unmasked_padding", 1, "padding_leak"),
        ("my_models:over_positions", 0, "No fault found"),
        ("my_models:over_positions --causal", 1, "future_leak"),
        ("my_models:over_positions --causal --time-axis 2", 0, "leaks from later positions"),
        ("my_models:over_positions --batch-axis 1", 1, "batch_leak"),
        ("my_models:causal", 1, "future_leak"),
        ("my_models:over_positions --batch-axis 7", 2, "Give one of its axes"),
        ("my_models:misspelt", 2, "does not fit gl.check"),
    ],
)
def test_check(gradlab, line, status, words):
    found, out, err = gradlab(f"check {line}")
    assert found == status and words in (err if status == 2 else out)


def test_check_has_the_exports_of_compare(gradlab):
    status, out, _ = gradlab("check double_softmax --json --save a.gradlab --html a.html --markdown a.md")
    assert status == 1 and json.loads(out)["findings"][0]["cause"] == "double_softmax"
    for shown in (
        Path("a.html").read_text("utf-8"),
        Path("a.md").read_text("utf-8"),
        repr(gl.load("a.gradlab")),
    ):
        assert "rms" in shown and not any(word in shown for word in ("rounding", "inherited", "Relative"))
