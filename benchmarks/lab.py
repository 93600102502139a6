"""The Lab's three latencies, in real JupyterLab and headless Chromium.

    python benchmarks/lab.py

Each is timed inside the page, from the click to the frame that shows its result.
"""

import argparse
import os
import platform
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.ui.jupyter import Notebook, Server, jupyterlab

DIGIT_MODELS = ("conv1d_norm", "mlp_batchnorm", "mish_mlp", "groupnorm_cnn")
DEEP = """
import numpy as np, gradlab as gl
from gradlab import nn
kinds = [lambda: nn.Linear(64, 64), lambda: nn.LayerNorm(64), nn.GELU, lambda: nn.Dropout(0.1)]
model = nn.Chain([kinds[i % 4]() for i in range(400)])
x = np.random.default_rng(0).normal(size=(16, 64)).astype("float32")
gl.Lab(gl.compare(model, x, on="cpu/float32", progress=False))
"""
# `start` and `shown` are expressions. The clock stops once the frame in which `shown` changed is painted.
TIMER = """async () => {{
    const shown = () => JSON.stringify({shown});
    const before = shown(), started = performance.now();
    {start};
    while (shown() === before) await new Promise((resolve) => setTimeout(resolve, 5));
    await new Promise(requestAnimationFrame);
    await new Promise((resolve) => setTimeout(resolve));
    return performance.now() - started;
}}"""
PLOTTED = "document.querySelector('.gl-plot.gl-backward')?.data?.map((trace) => trace.y)"


def timed(notebook: Notebook, start: str, shown: str) -> float:
    return notebook.page.evaluate(TIMER.format(start=start, shown=shown))


def click(within: str, label: str) -> str:
    buttons = f"[...document.querySelectorAll('{within} button')]"
    return f"{buttons}.find((it) => it.textContent === '{label}').click()"


def first_paint(server: Server) -> float:
    """In a new kernel and a new page, so imports, the example's data and plotly all count."""
    with server.notebook() as notebook:
        notebook.type("import gradlab as gl\ngl.Lab()")
        return timed(notebook, "jupyterapp.commands.execute('notebook:run-all-cells')", PLOTTED)


def toggles(notebook: Notebook, name: str, rounds: int) -> list[float]:
    lab, times = notebook.show(f"import gradlab as gl\ngl.Lab({name!r})"), []
    for dtype in ["f16", "bf16", "f32"] * rounds:
        times.append(timed(notebook, click(".gl-on", dtype), PLOTTED))
        lab.settle()
    return times


def steps(notebook: Notebook, count: int) -> list[float]:
    notebook.show(DEEP)
    times = []
    for _ in range(count):
        notebook.page.wait_for_timeout(100)
        times.append(
            timed(
                notebook,
                click(".gl-steps", "Next ▸"),
                "document.querySelector('.gl-inspector').dataset.index",
            )
        )
    return times


def say(label: str, times: list[float], goal: int) -> None:
    print(
        f"{label:<28}{statistics.median(times):>9.0f}{max(times):>9.0f}{len(times):>6}{goal:>8}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(f"{platform.machine()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    print(f"{'ms':<28}{'median':>9}{'slowest':>9}{'runs':>6}{'goal':>8}")
    with tempfile.TemporaryDirectory() as folder, jupyterlab(folder) as server:
        say("first paint of gl.Lab()", [first_paint(server) for _ in range(rounds)], 4000)
        with server.notebook() as notebook:
            for name in DIGIT_MODELS:
                say(f"toggle, {name}", toggles(notebook, name, rounds), 1000)
            say("step, 400 layers", steps(notebook, 15 * rounds), 100)


if __name__ == "__main__":
    main()
