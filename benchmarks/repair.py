"""How long shrinking takes from a million elements, and what watching costs.

python -m benchmarks.repair shrink
python -m benchmarks.repair watch [BATCH ...]     (needs a GPU)
"""

import itertools
import runpy
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import gradlab as gl
from benchmarks import pretrained, real_size
from tests.compare import cases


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


@contextmanager
def waiting(optimizer):
    """Only waits for the gradients before each update, as anything must that can stop a bad one."""
    with optimizer.register_step_pre_hook(lambda *_: torch.cuda.synchronize()):
        yield


@contextmanager
def watching(model, optimizer):
    with tempfile.TemporaryDirectory() as folder, gl.watch(model, optimizer, folder=folder):
        yield


def training_loops(batches):
    """Each with its label, model, optimizer, a function that gives the loss, and whether autocast is on."""
    model = pretrained.from_config("resnet-50")[0].cuda().train().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    for batch, autocast in itertools.product(map(int, batches or (128, 256)), (False, True)):
        x = torch.randn(batch, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
        y = torch.randint(1000, (batch,), device="cuda")
        label = f"ResNet-50, batch {batch}, {'bfloat16 autocast' if autocast else 'float32'}"
        yield label, model, optimizer, lambda x=x, y=y: F.cross_entropy(model(x).logits, y), autocast
    if not batches:
        decoder = real_size.llama("1B", "cuda").float()
        words = {name: it.view(2, -1) for name, it in real_size.batch_for(decoder, 4096).items()}
        adam = torch.optim.AdamW(decoder.parameters(), 1e-6, fused=True)
        yield (
            "1B decoder, 2 × 2,048 tokens, bfloat16 autocast",
            decoder,
            adam,
            lambda: decoder(**words).loss,
            True,
        )


def watch(batches):
    def loop(context, steps, optimizer, forward, autocast):
        """A step's milliseconds, and those that the host takes to launch forward and backward."""
        launching, start = [], time.perf_counter()
        with context:
            for _ in range(steps):
                began = time.perf_counter()
                optimizer.zero_grad()
                with torch.autocast("cuda", torch.bfloat16, autocast):
                    loss = forward()
                loss.backward()
                launching.append(time.perf_counter() - began)
                optimizer.step()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start) / steps, 1e3 * np.median(launching)

    print("| Step | Host, ms | Plain, ms | Only waiting | Watched |\n|---|---|---|---|---|")
    for label, model, optimizer, *work in training_loops(batches):
        loop(watching(model, optimizer), 3, optimizer, *work)
        plain, _ = loop(nullcontext(), 20, optimizer, *work)
        waited, host = loop(waiting(optimizer), 10, optimizer, *work)
        # 100 steps hold one sampled step, as they do in a long run.
        watched, _ = loop(watching(model, optimizer), 100, optimizer, *work)
        costs = f"{waited / plain - 1:+.1%} | {watched / plain - 1:+.1%}"
        print(f"| {label} | {host:.1f} | {plain:.1f} | {costs} |", flush=True)


if __name__ == "__main__":
    {"shrink": shrink, "watch": watch}[sys.argv[1]](sys.argv[2:])
