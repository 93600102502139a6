"""What a comparison costs, in plain float64 steps of the same model, and how that grows.

python -m benchmarks.compare_cost [--device cuda] [--growth]

On the CPU each figure is taken in a process of its own, so that peak memory is that figure's alone.
"""

import argparse
import gc
import multiprocessing
import resource
import time

import numpy as np
import torch

import gradlab as gl
from benchmarks import pretrained


def chain(depth, batch):
    torch.manual_seed(0)
    block = [(torch.nn.Linear(256, 256), torch.nn.LayerNorm(256), torch.nn.GELU()) for _ in range(depth)]
    return torch.nn.Sequential(*sum(block, ())), {"input": torch.randn(batch, 256)}


WORKLOADS = {
    "cpu": {
        "ResNet-50, 1 photograph": (pretrained.load, "resnet-50"),
        "distilgpt2, 64 tokens": (pretrained.load, "distilgpt2"),
    },
    "cuda": {
        "ResNet-50, batch 32": (pretrained.from_config, "resnet-50", 32),
        "GPT-2, 8×512 tokens": (pretrained.from_config, "gpt2", 8, 512),
    },
}
GROWTH = {
    f"{3 * depth} layers, batch {batch}": (chain, depth, batch)
    for depth, batch in [(4, 1024), (40, 1024), (4, 10_240)]
}


class GpuPeak:
    """PyTorch and CuPy each have a pool. This is the most that the two hold at one time."""

    def __enter__(self):
        import cupy

        gc.collect()  # the last model
        self.cupy, self.pool, self.bytes = cupy, cupy.get_default_memory_pool(), 0
        self.cupy_bytes = self.pool.used_bytes()
        torch.cuda.reset_peak_memory_stats()
        cupy.cuda.set_allocator(self.allocate)
        return self

    def allocate(self, size):
        self.note()
        memory = self.pool.malloc(size)
        self.cupy_bytes = self.pool.used_bytes()
        return memory

    def note(self):
        """Since its last allocation CuPy can only have given memory back, so this may overstate."""
        self.bytes = max(self.bytes, self.cupy_bytes + torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    def __exit__(self, *error):
        self.note()
        self.cupy.cuda.set_allocator(self.pool.malloc)


def measure(workload, device, dtype):
    """Seconds and peak bytes of a comparison in `dtype`, or of a plain float64 step if that is None."""
    model, inputs = workload[0](*workload[1:])
    model.eval().to(device)
    inputs = {name: x.to(device) for name, x in inputs.items()}
    if dtype is None:
        model.double()
        inputs = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}

    def work():
        if dtype is not None:
            report = gl.compare(
                model, inputs, on=f"{device}/{dtype}", against=f"{device}/float64", progress=False
            )
            assert report.ok, report.diagnosis
            return
        model.zero_grad()
        result = model(**inputs)
        (result if torch.is_tensor(result) else result[0]).square().mean().backward()

    def timed():
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    if device == "cpu":
        seconds = min(timed() for _ in range(1 if dtype else 3))
        return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    with GpuPeak() as peak:
        work()  # compiles the kernels, too
    return np.median([timed() for _ in range(5)]), peak.bytes


def measure_apart(*arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=WORKLOADS)
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--growth", action="store_true", help="ten times the depth, and ten times the batch")
    options = parser.parse_args()
    take = measure if options.device == "cuda" else measure_apart
    for name, workload in (GROWTH if options.growth else WORKLOADS[options.device]).items():
        step, step_bytes = take(workload, options.device, None)
        for dtype in options.dtypes:
            seconds, size = take(workload, options.device, dtype)
            print(
                f"{name:26}{dtype:10}{seconds:7.2f} s = {seconds / step:5.1f} steps of {step:.3f} s;"
                f"{size / 1e9:7.2f} GB = {size / step_bytes:4.2f} times the step's",
                flush=True,
            )


if __name__ == "__main__":
    main()
