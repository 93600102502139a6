"""gradlab works once installed, away from its checkout. Its dependencies come from this environment."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, cwd=None, env=None, status=0):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository that holds the working tree as it is, committed or not."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("gradlab", "notebooks"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.org commit --no-gpg-sign -m all",
    ):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def site(request, source, tmp_path_factory):
    """The folder that gradlab was installed into."""
    pytest.importorskip("hatchling")
    folder, what = tmp_path_factory.mktemp(request.param), f"git+{source.as_uri()}"
    if request.param == "wheel":  # built by way of the source archive, so that is tested too
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
        (what,) = folder.glob("*.whl")
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        folder / "site",
        what,
    )
    return folder / "site"


@pytest.fixture
def env(site):
    return os.environ | {"PYTHONPATH": str(site)}


def test_every_file_is_carried(site, source):
    def files(folder):
        return {it.relative_to(folder) for it in folder.rglob("*.*") if it.suffix != ".pyc"}

    expected = files(source / "gradlab") | {"notebooks" / it for it in files(source / "notebooks")}
    assert {".cu", ".cuh", ".js", ".css", ".ipynb", ".gradlab"} <= {it.suffix for it in expected}
    assert files(site / "gradlab") == expected


def test_the_command_compares_and_exports(site, env, tmp_path, device):
    line = f"compare groupnorm_cnn --on {device}/bfloat16 --json --html run.html"
    report = json.loads(run(site / "bin" / "gradlab", *line.split(), cwd=tmp_path, env=env))
    assert report["ok"] and len(report["steps"]) > 10
    assert "GroupNorm" in (tmp_path / "run.html").read_text("utf-8")


def test_the_installed_copy_finds_a_fault_and_builds_a_lab(site, env, tmp_path):
    pytest.importorskip("anywidget")
    code = """
import gradlab as gl
example = gl.examples.load("rmsnorm_overflow")
report = gl.load(gl.compare(example.model, example.inputs, example.on).save("run.gradlab"))
gl.Lab(report)
print(report.culprit.cause, gl.__file__, sep="\\n")
"""
    cause, path = run(sys.executable, "-c", code, cwd=tmp_path, env=env).splitlines()[-2:]
    assert cause == "overflow" and Path(path).is_relative_to(site)


@pytest.mark.parametrize("site", ["wheel"], indirect=True)
def test_lab_serves_the_tour(site, env, tmp_path):
    pytest.importorskip("jupyterlab")
    env |= {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("RUNTIME", "CONFIG", "DATA")}
    command = [site / "bin" / "gradlab", "lab", "--no-browser", "--ip=127.0.0.1"]
    with subprocess.Popen(command, cwd=tmp_path, env=env) as server:
        try:
            deadline = time.monotonic() + 120
            # The server writes this page last, once it has its port.
            while not (pages := list(tmp_path.glob("RUNTIME/jpserver-*-open.html"))):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            info = json.loads(next(tmp_path.glob("RUNTIME/jpserver-*.json")).read_bytes())
            url = f"{info['url']}api/contents/tour.ipynb?token={info['token']}"
            for _ in range(50):
                try:
                    tour = json.load(build_opener(ProxyHandler({})).open(url, timeout=60))
                    break
                except OSError:
                    time.sleep(0.2)
            assert "/lab/tree/tour.ipynb" in pages[0].read_text()
        finally:
            server.send_signal(signal.SIGTERM)
    assert "gl.Lab(" in str(tour["content"]) and (tmp_path / "gradlab-notebooks" / "recordings").is_dir()
