"""The `golden` fixture, in pytest runs of its own."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]
ROOT = Path(__file__).parents[2]
HEAD = """
import os
import numpy as np
import pytest
import gradlab as gl
from gradlab import nn

gl.manual_seed(0)
model = nn.Chain(nn.Linear(8, 8), nn.Tanh() if "FAULT" in os.environ else nn.ReLU(), nn.Linear(8, 4))
x = gl.tensor(np.random.default_rng(0).normal(size=(6, 8)).astype("float32"))
"""
STEP = """
def test_step(golden):
    with golden(model):
        model(x).sum().backward()
        assert "RAISE" not in os.environ
"""


@pytest.fixture
def run(pytester):
    def run(tests, *options):
        pytester.makepyfile(test_model=HEAD + tests)
        return pytester.runpytest_subprocess("-p", "pytest_gradlab", *options)

    return run


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def test_the_life_of_a_golden_file(run, pytester, monkeypatch):
    path = pytester.path / "golden/test_model/test_step.gradrun"
    missing = run(STEP)
    missing.assert_outcomes(failed=1)
    missing.stdout.fnmatch_lines(["*pytest test_model.py::test_step --update-golden*"])
    assert not path.parent.exists()
    run(STEP, "--update-golden").assert_outcomes(passed=1)
    run(STEP).assert_outcomes(passed=1)

    first = path.read_bytes()
    monkeypatch.setenv("FAULT", "1")
    changed = run(STEP)
    changed.assert_outcomes(failed=1)
    changed.stdout.fnmatch_lines(
        ["*does not match the golden recording*", "Layer 1, forward: mismatch*", "*--update-golden*"]
    )
    monkeypatch.setenv("RAISE", "1")
    run(STEP, "--update-golden").assert_outcomes(failed=1)
    assert path.read_bytes() == first
    monkeypatch.delenv("RAISE")
    run(STEP, "--update-golden").assert_outcomes(passed=1)
    assert path.read_bytes() != first


def test_each_block_has_a_file_of_its_own(run, pytester):
    tests = """
class TestModel:
    @pytest.mark.parametrize("case", ["a/b", "a:b", "A:b", "../..", "é" * 300])
    def test_two(self, golden, case):
        for name in (None, "again"):
            with golden(model, name):
                model(x)

def test_twice(golden):
    for _ in range(2):
        with golden(model):
            model(x)
"""
    result = run(tests, "--update-golden")
    result.assert_outcomes(passed=5, failed=1)
    result.stdout.fnmatch_lines(["*Two blocks of this test would share test_twice.gradrun*"])
    names = {path.name.lower() for path in (pytester.path / "golden/test_model").iterdir()}
    assert len(names) == 11 and not set("".join(names)) & set('<>:"/\\|?*')


def test_options_are_passed_on(run):
    tests = """
def test_whole(golden):
    with golden(model, whole=True) as recording:
        model(gl.tensor(np.ones((20_000, 8), "float32")))
    assert {value.kept for value in recording.values} == {"whole"}

def test_names(golden):
    with golden(model, names={"absent": "0"}):
        model(x)
"""
    run(tests, "--update-golden").assert_outcomes(passed=2)
    result = run(tests)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*ValueError*absent*"])


def test_once_installed_it_is_registered_once(run, pytester):
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"]
    (info := pytester.path / "installed-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: installed\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[pytest11]\n" + "".join(f"{k} = {v}\n" for k, v in points.items())
    )
    run(STEP, "--update-golden").assert_outcomes(passed=1)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_loading_it_imports_nothing_heavy():
    code = "import sys, pytest_gradlab; assert not {'gradlab', 'numpy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
