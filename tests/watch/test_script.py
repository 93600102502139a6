"""`gradlab run`, `gl.watch()` with no arguments, and the cell magic."""

import math
import subprocess
import sys
import warnings

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn

import gradlab as gl
from tests.compare.torch_faults import Fn
from tests.watch.loops import batches, naive_softplus, network, train

TRAIN = """
import atexit, pickle, sys
print(sys.argv[1:], __name__, "torch" in sys.modules, sys.path[0])
import torch

class Net(torch.nn.Linear): ...

torch.manual_seed(0)
model = Net(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    if "--forget" not in sys.argv:
        optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    print(model.bias.item())
atexit.register(lambda: print(len(pickle.dumps(Net))))
sys.exit(3 * ("--fail" in sys.argv))
"""


def run(folder, *arguments, watched=True):
    command = [sys.executable, *["-m", "gradlab", "run"] * watched, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]], ids=str)
def test_a_program_keeps_its_arguments_output_and_status(program, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    arguments = [*program, "--steps", "2", "-h", "--fail"]
    plain, watched = run(tmp_path, *arguments, watched=False), run(tmp_path, *arguments)
    assert (watched.stdout, watched.returncode) == (plain.stdout, 3)
    assert "gradlab watched Net for 5 updates." in watched.stderr and "No fault found" in watched.stderr
    report = gl.load(tmp_path / "gradlab-run.gradlab")
    assert report.ok and "gradient flow" in report.checked
    gl.Lab(report).close()


def test_it_stops_after_some_updates_and_findings_can_fail_it(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    done = run(tmp_path, "--steps", "3", "--strict", "train.py", "--forget")
    assert done.returncode == 1 and "for 3 updates" in done.stderr and "(train.py:14)" in done.stderr
    assert gl.load(tmp_path / "gradlab-run.gradlab").culprit.cause == "stale_gradient"


def test_a_crash_has_the_programs_own_traceback_and_no_model_is_told_of(tmp_path):
    (tmp_path / "train.py").write_text("1 / 0")
    plain, watched = run(tmp_path, "train.py", watched=False), run(tmp_path, "train.py")
    assert (
        watched.returncode == 1 and watched.stderr.endswith(plain.stderr) and "saw no call" in watched.stderr
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_in_inference_the_first_layer_that_makes_a_nan_is_named(mode, tmp_path):
    model = network(middle=nn.Sequential(nn.Linear(8, 8), naive_softplus())).eval()
    with (
        pytest.warns(RuntimeWarning, match="Call 1 had"),
        gl.watch(folder=tmp_path) as watch,
        mode(),
    ):
        outputs = [model(torch.ones(2, 8) * size) for size in (1, 1e4, 1e4)]
    assert [(finding.layer, finding.cause) for finding in watch.findings] == [("0.1", "overflow")]
    assert gl.load(watch.path).culprit.layer == "0.1" and math.isnan(outputs[2].sum().item())


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (Fn(lambda x: x - x.mean(0)), "batch_leak"),
        (nn.Sequential(nn.Linear(8, 8), Fn(torch.detach)), "no_gradient"),
    ],
)
def test_the_first_batch_is_checked(middle, cause, tmp_path):
    model = network(middle=middle)
    with warnings.catch_warnings(action="ignore"), gl.watch(folder=tmp_path) as watch:
        train(model, torch.optim.SGD(model.parameters(), 0.1), batches(3))
    assert [finding.cause for finding in watch.findings] == [cause] == [gl.load(watch.path).culprit.cause]


def test_the_cell_magic(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    shell = InteractiveShell()
    gl.load_ipython_extension(shell)
    shell.user_ns.update(model=(model := network()), optimizer=torch.optim.SGD(model.parameters(), 0.1))
    cell = f"""%%gradlab --steps 3 --folder '{tmp_path}'
import torch
for step in range(9):
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
"""
    with warnings.catch_warnings(action="ignore"):
        shell.run_cell(cell, store_history=True).raise_error()
    [finding] = shell.user_ns["gradlab_watch"].findings
    assert (shell.user_ns["step"], finding.cause) == (2, "stale_gradient") and finding.source.endswith(":4")
    assert "for 3 updates" in capsys.readouterr().err


def test_a_fault_that_stops_a_program_is_told_once(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(2, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "model(torch.full((3, 2), torch.nan)).sum().backward()\n"
        "optimizer.step()\n"
    )
    done = run(tmp_path, "train.py")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.count("invalid_data") == 1 and "gradlab-step0.gradlab" in done.stderr
