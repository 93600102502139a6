"""Size and time of recording a Llama-shaped model's training step, and of diffing two recordings.

python -m benchmarks.diff 1B --device cuda --dtype bfloat16
python -m benchmarks.diff --growth

The second recording has a fault two thirds down, and the diff must find it. The diff runs on the CPU.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

import gradlab as gl
from benchmarks.real_size import SHAPES, batch_for, llama


def timed(work, *arguments):
    start = time.perf_counter()
    result = work(*arguments)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def step(model, batch):
    model.zero_grad()
    model(**batch).loss.backward()


def recorded_step(model, batch, path):
    with gl.record(model, path):
        step(model, batch)


def at_size(options, folder):
    model = llama(options.size, options.device).to(getattr(torch, options.dtype))
    batch, (old, new) = batch_for(model, options.tokens), (folder / "old.gradrun", folder / "new.gradrun")
    if options.device == "cuda":
        recorded_step(model, batch, old)  # compiles the kernels
    rounds = range(7 if options.device == "cuda" else 1)
    plain = statistics.median(timed(step, model, batch)[1] for _ in rounds)
    for label, path in {"recorded": None, "recorded and saved": old}.items():
        seconds = statistics.median(timed(recorded_step, model, batch, path)[1] for _ in rounds)
        print(f"{label} {seconds:.3f} s = {seconds / plain:.1f} steps of {plain:.3f} s")
    print(f"{old.stat().st_size / 1e6:.0f} MB")
    layer = f"model.layers.{len(model.model.layers) * 2 // 3}.mlp.up_proj"
    model.get_submodule(layer).weight.data *= 2
    recorded_step(model, batch, new)
    for label, tested, culprit in [("alike", old, None), ("with a fault", new, layer)]:
        report, seconds = timed(gl.diff, tested, old)
        assert (report.culprit and report.culprit.layer) == culprit, report.diagnosis
        print(f"diff, {label}: {seconds:.1f} s. {report.verdict}")


def growth():
    """Under other names, so that each tensor has to be searched for."""
    for depth in (100, 1000):
        torch.manual_seed(0)
        layers = [it for _ in range(depth // 2) for it in (torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))]
        x, recordings = torch.randn(32, 64), []
        for model in (torch.nn.Sequential(*layers), torch.nn.Sequential(torch.nn.Sequential(*layers))):
            with gl.record(model) as recording:
                model(x).square().sum().backward()
            recordings.append(recording)
        report, seconds = timed(gl.diff, *recordings)
        assert report.ok, report.diagnosis
        print(f"{depth} layers: {seconds:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SHAPES, nargs="?", default="1B")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--growth", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        growth() if options.growth else at_size(options, Path(folder))


if __name__ == "__main__":
    main()
