"""How long shrinking takes from a million elements, and what watching costs.

python -m benchmarks.repair shrink
python -m benchmarks.repair watch     (needs a GPU)
"""

import runpy
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import gradlab as gl
from benchmarks import pretrained
from tests.diagnose import cases


def enlarged(name):
    """The fault among ten healthy layers, with its rows repeated to a million elements."""
    example, _ = cases.bury("gradlab", cases.load("gradlab", name))
    copies = -(-1_000_000 // example.inputs.size)
    if name == "batch_of_one":  # which must still see one row
        example.model.insert(0, lambda x: x.mean(axis=0, keepdims=True))
    target = None if example.target is None else np.concatenate([example.target] * copies)
    return replace(example, inputs=np.concatenate([example.inputs] * copies), target=target)


def shrink(names):
    for name in names or cases.EXPECTED:
        example, start = enlarged(name), time.perf_counter()
        reproducer = gl.shrink(example.model, example.inputs, **cases.arguments(example), progress=False)
        seconds = time.perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            test = runpy.run_path(str(reproducer.save(Path(folder) / "test_repro.py")))
            try:
                test[f"test_{reproducer.finding.cause}"]()
                outcome = "passes"
            except AssertionError:
                outcome = "fails, as it should"
        sizes = f"{example.inputs.size:,} → {reproducer.inputs.size}"
        print(
            f"{name:22}{reproducer.finding.cause:16}{seconds:6.1f} s  {sizes:17} its file {outcome}",
            flush=True,
        )


def watch(_, batch=128, steps=100, rounds=2):
    model = pretrained.from_config("resnet-50")[0].cuda().train().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    x = torch.randn(batch, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
    y = torch.randint(1000, (batch,), device="cuda")

    def loop(watched, autocast, steps):
        start = time.perf_counter()
        with (
            tempfile.TemporaryDirectory() as folder,
            gl.watch(model, optimizer, folder=folder) if watched else nullcontext(),
        ):
            for _ in range(steps):
                optimizer.zero_grad()
                with torch.autocast("cuda", torch.bfloat16, autocast):
                    loss = torch.nn.functional.cross_entropy(model(x).logits, y)
                loss.backward()
                optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    for autocast in (False, True):
        loop(True, autocast, 3)
        plain, watched = np.min(
            [[loop(it, autocast, steps) for it in (False, True)] for _ in range(rounds)], axis=0
        )
        kind = "bfloat16 autocast" if autocast else "float32"
        print(
            f"ResNet-50, batch {batch}, {kind}: {plain * 1e3:.1f} ms a step, "
            f"{watched * 1e3:.1f} ms watched: {watched / plain - 1:+.1%}"
        )


if __name__ == "__main__":
    {"shrink": shrink, "watch": watch}[sys.argv[1]](sys.argv[2:])
