"""Set up as Binder does, in a clean environment; run its notebooks in Chromium; and measure the memory.

    python scripts/check_binder.py [--keep FOLDER]

It takes the last commit, needs Linux, and runs in the development environment.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from playwright.sync_api import Page, sync_playwright

ROOT = Path(__file__).resolve().parents[1]
OFFERED = ["tour", "five_models", "half_precision", "cuda_kernel", "repair"]
LIMIT = 1000  # MB
READY = """(name) => {
    const panel = window.jupyterapp?.shell.currentWidget, kernel = panel?.sessionContext?.session?.kernel;
    const idle = kernel?.connectionStatus === "connected" && kernel.status === "idle";
    return idle && panel.title.label === name;
}"""
OUTPUTS = "jupyterapp.shell.currentWidget.model.toJSON().cells.flatMap((cell) => cell.outputs ?? [])"


def build(folder: Path) -> dict[str, str]:
    """Follow repo2docker's steps, and return the environment to start in."""
    repository, venv = folder / "repository", folder / "venv"
    subprocess.run(["git", "clone", "--quiet", ROOT, repository], check=True)
    python = (repository / "binder/runtime.txt").read_text().strip().replace("-", "")
    subprocess.run([python, "-m", "venv", venv], check=True)
    env = os.environ | {"PATH": f"{venv / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": ""}
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        env[name] = str(folder / name)
    for command in (["pip", "install", "--quiet", "-r", "binder/requirements.txt"], ["binder/postBuild"]):
        subprocess.run(command, cwd=repository, env=env, check=True)
    return env


def megabytes(server: psutil.Process) -> float:
    """What the server and its kernels hold. Shared pages count once, as in a container's limit."""
    total = 0
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 1e6


def run_all(page: Page, name: str, server: psutil.Process) -> float:
    """Run the notebook that is in front, and return the peak memory."""
    page.wait_for_function(READY, arg=f"{name}.ipynb")
    page.evaluate(
        "done = false; jupyterapp.commands.execute('notebook:run-all-cells').finally(() => done = true); 0"
    )
    peak, deadline = 0.0, time.monotonic() + 600
    while not page.evaluate("done") or page.locator(".gl-working:visible").count():
        assert time.monotonic() < deadline, f"{name} did not finish"
        peak = max(peak, megabytes(server))
        page.wait_for_timeout(50)
    outputs = page.evaluate(OUTPUTS)
    errors = [f"{it['ename']}: {it['evalue']}" for it in outputs if it["output_type"] == "error"]
    assert outputs and not errors, f"{name}: {errors}"
    return peak


def check(folder: Path) -> float:
    env, peak = build(folder), 0.0
    command = ["binder/start", "jupyter", "lab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--log-level=ERROR",
    ]
    server = psutil.Popen(command, cwd=folder / "repository", env=env)
    try:
        while not list(folder.glob("JUPYTER_RUNTIME_DIR/jpserver-*-open.html")):
            assert server.poll() is None, "JupyterLab did not start"
            time.sleep(0.5)
        info = json.loads(next(folder.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json")).read_bytes())
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1300, "height": 1400})
            page.set_default_timeout(120_000)
            page.goto(f"{info['url']}lab?token={info['token']}")  # the tour must open by itself
            for name in OFFERED:
                if name != "tour":
                    opening = (
                        "path => jupyterapp.commands.execute('docmanager:open', { path }).then(() => {})"
                    )
                    page.evaluate(opening, f"notebooks/{name}.ipynb")
                peak = max(peak, run_all(page, name, server))
                page.screenshot(path=folder / f"{name}.png")
                print(f"{name:16} peak so far {peak:4.0f} MB", flush=True)
    finally:
        server.terminate()
        server.wait(60)
    return peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--keep", type=Path, help="work in this new folder, and leave the screenshots there")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(check(Path(keep or scratch).resolve()) > LIMIT)
