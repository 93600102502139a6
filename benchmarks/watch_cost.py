"""What watching costs.

python -m benchmarks.watch_cost time [BATCH ...]     (needs a GPU)
python -m benchmarks.watch_cost memory [STEPS]
"""

import gc
import itertools
import sys
import tempfile
import time
import tracemalloc
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F

import gradlab as gl
from benchmarks import pretrained, real_size

STEPS, ROUNDS = 50, 2  # together they hold one step that takes the layers' statistics, as a long run does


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


def run(context, steps, optimizer, forward, autocast):
    """A step's milliseconds, and those that the host takes to launch forward and backward."""
    torch.cuda.synchronize()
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
    return 1e3 * (time.perf_counter() - start) / steps, 1e3 * np.min(launching)


def measure_time(*batches):
    print("| Step | Host, ms | Plain, ms | Watched |\n|---|---|---|---|")
    for label, model, optimizer, *work in training_loops(batches):
        with tempfile.TemporaryDirectory() as folder:
            watch = gl.watch(model, optimizer, folder=folder)
            run(watch, 5, optimizer, *work)  # the first updates are all inspected
            plain, watched = [], []
            for _ in range(ROUNDS):  # in turns, since the host's speed wanders
                plain.append(run(nullcontext(), STEPS // 2, optimizer, *work))
                watched.append(run(watch, STEPS, optimizer, *work))
        (step, host), cost = np.mean(plain, 0), np.mean(watched, 0)[0] / np.mean(plain, 0)[0] - 1
        print(f"| {label} | {host:.1f} | {step:.1f} | {cost:+.1%} |", flush=True)


def measure_memory(steps="10000"):
    layers = torch.nn.Linear(32, 64), torch.nn.BatchNorm1d(64), torch.nn.ReLU(), torch.nn.Linear(64, 4)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters())
    tracemalloc.start()
    print("| Step | Python's memory, kB | Tensors |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, gl.watch(model, optimizer, folder=folder):
        for step in range(1, int(steps) + 1):
            x = torch.randn(16, 32)
            optimizer.zero_grad()
            F.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
            optimizer.step()
            if step % (int(steps) // 5) == 0:
                gc.collect()
                tensors = sum(type(value) is torch.Tensor for value in gc.get_objects())
                print(
                    f"| {step:,} | {tracemalloc.get_traced_memory()[0] / 1e3:,.0f} | {tensors} |", flush=True
                )


if __name__ == "__main__":
    {"time": measure_time, "memory": measure_memory}[sys.argv[1]](*sys.argv[2:])
