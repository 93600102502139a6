"""Forward plus backward of gradlab's layers beside PyTorch's, as a share of the memory floor's speed.

    python benchmarks/kernels.py [main] [odd] [statistics] [host] [--no-compile] [--only TEXT]

The floor is five passes over the tensor at the bandwidth of an elementwise kernel. Each time is the median
of 25 replays of a CUDA graph, and gradlab's results are checked against float64 first.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch

import gradlab as gl
from gradlab import fused
from gradlab.backend.devices import require_device
from gradlab.fused.streams import alongside, as_array, as_tensor
from gradlab.stats.array_stats import examine
from gradlab.stats.statistics import pair_statistics
from gradlab.stats.statistics_gpu import pair_rows

PARTS = ("main", "odd", "statistics", "host")
REPLAYS = 25
DTYPES = (torch.bfloat16, torch.float32)
ACTIVATIONS = {None: "Identity", "relu": "ReLU", "leaky_relu": "LeakyReLU", "silu": "SiLU", "mish": "Mish"}


class Case(NamedTuple):
    name: str
    layer: str
    shape: tuple[int, ...]
    activation: str | None = None
    groups: int = 0


MAIN = [
    Case("layernorm", "LayerNorm", (65536, 1024)),
    Case("layernorm-wide", "LayerNorm", (16384, 8192)),
    Case("rmsnorm", "RMSNorm", (32768, 4096)),
    Case("mish", "Mish", (32768, 4096)),
    Case("gelu", "GELU", (32768, 4096)),
    Case("softmax", "Softmax", (32768, 4096)),
    Case("groupnorm32+silu", "GroupNorm", (64, 320, 64, 64), "silu", 32),
    Case("groupnorm4+relu", "GroupNorm", (128, 32, 128, 128), "relu", 4),
    Case("batchnorm2d+relu", "BatchNorm", (128, 256, 56, 56), "relu"),
    Case("batchnorm1d+mish", "BatchNorm", (256, 64, 4096), "mish"),
    Case("batchnorm-dense+relu", "BatchNorm", (65536, 1024), "relu"),
    Case("instancenorm3d+leaky", "InstanceNorm", (4, 32, 96, 96, 96), "leaky_relu"),
]
ODD = [
    *(
        Case(layer.lower(), layer, (40_000_000 // width, width))
        for layer in ("LayerNorm", "RMSNorm", "Softmax")
        for width in (7, 33, 200, 1027, 5000, 50_257, 100_000)
    ),
    Case("gelu", "GELU", (39_001, 1027)),
    Case("groupnorm8+silu", "GroupNorm", (301, 120, 33, 33), "silu", 8),
    Case("batchnorm2d+relu", "BatchNorm", (500, 1500, 7, 7), "relu"),
    Case("batchnorm2d", "BatchNorm", (250, 3, 225, 225)),
    Case("batchnorm-dense", "BatchNorm", (39_001, 1027)),
    Case("batchnorm-dense", "BatchNorm", (31_251, 1280)),
    Case("batchnorm-dense", "BatchNorm", (3_000_001, 7)),
    Case("instancenorm1d", "InstanceNorm", (99, 401, 1001)),
]


def arguments(case):
    if case.layer in ("LayerNorm", "RMSNorm"):
        return (case.shape[-1],), {}
    if case.layer == "GroupNorm":
        return (case.groups, case.shape[1]), {}
    if case.layer.endswith("Norm"):
        return (case.shape[1],), {"affine": True}
    return ((-1,) if case.layer == "Softmax" else ()), {}


def peer(case, dtype):
    args, options = arguments(case)
    rank = f"{max(1, len(case.shape) - 2)}d" if case.layer in ("BatchNorm", "InstanceNorm") else ""
    layer = getattr(torch.nn, case.layer + rank)(*args, **options)
    torch.manual_seed(0)
    for parameter in layer.parameters():
        parameter.data = (1 + 0.3 * torch.randn_like(parameter)).bfloat16().float()  # the same in every dtype
    return torch.nn.Sequential(layer, getattr(torch.nn, ACTIVATIONS[case.activation])()).to("cuda", dtype)


def liger_peer(case, dtype):
    """Liger-Kernel's layer, if it is installed and has one for the whole case."""
    if not (find_spec("liger_kernel") and case in MAIN and case.layer in ("LayerNorm", "RMSNorm", "Softmax")):
        return None
    from liger_kernel import transformers as liger

    width = case.shape[-1]
    make = {
        "LayerNorm": partial(liger.LigerLayerNorm, width, bias=True),
        "RMSNorm": partial(liger.LigerRMSNorm, width, in_place=False),
        "Softmax": liger.LigerSoftmax,
    }
    return make[case.layer]().to("cuda", dtype)


def torch_step(model, x, dy):
    x = x.detach().requires_grad_()

    def step():
        y = model(x)
        return y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], dy)

    return step


def gradlab_step(case, x, dy):
    args, options = arguments(case)
    options |= {"activation": case.activation} if case.activation else {}
    layer = getattr(gl.nn, case.layer)(*args, **options)
    layer.load_state_dict(peer(case, torch.float32)[0].cpu().state_dict())
    layer.to(device="cuda", dtype=x.dtype)
    leaves = [gl.tensor(as_array(x), requires_grad=True), *layer.parameters()]

    def step():
        for leaf in leaves:
            leaf.grad = None
        with alongside(x):
            y = layer(leaves[0])
            y.backward(as_array(dy))
            return [as_tensor(result.data) for result in (y, *(leaf.grad for leaf in leaves))]

    return step


def seconds(step):
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks)) / 1000


def bandwidth():
    a, b = torch.randn(2, 1 << 27, device="cuda")
    out = torch.empty_like(a)
    return 3 * a.nbytes / seconds(lambda: torch.add(a, b, out=out))


def operands(case, dtype):
    torch.manual_seed(1)
    return [torch.randn(case.shape, device="cuda", dtype=dtype) for _ in range(2)]


def check(case, x, dy):
    exact = peer(case, torch.float64)
    if case.activation in ("relu", "leaky_relu"):  # rounding decides on which side of the kink these fall
        with torch.no_grad():
            dy = dy.masked_fill(exact[0](x.double()).abs() < 1e-4, 0)
    limit = 2.0**-8 if x.dtype == torch.bfloat16 else 16 * 2.0**-24
    answers = torch_step(exact, x.double(), dy.double())()
    for got, want in zip(gradlab_step(case, x, dy)(), answers, strict=True):
        error = float((got - want).norm() / want.norm())
        if not error < limit:
            raise AssertionError(
                f"{case} in {x.dtype} has a relative error of {error:.2g}, above {limit:.2g}."
            )


COMPILED = {}


def compile_peer(case, dtype):
    torch._dynamo.config.recompile_limit = 100  # or the later cases of a process would quietly run eagerly
    COMPILED[case, dtype] = torch.compile(peer(case, dtype), dynamic=False, fullgraph=True)
    torch_step(COMPILED[case, dtype], *operands(case, dtype))()
    torch.cuda.empty_cache()


def warm(case, dtype, compiled):
    check(case, *operands(case, dtype))
    if layer := liger_peer(case, dtype):
        torch_step(layer, *operands(case, dtype))()
    torch.cuda.empty_cache()
    if compiled:
        compile_peer(case, dtype)


def measure(case, dtype):
    """Bytes per second of gradlab, PyTorch eager and torch.compile, and then Liger-Kernel's or None."""
    x, dy = operands(case, dtype)
    steps = [gradlab_step(case, x, dy), torch_step(peer(case, dtype), x, dy)]
    if (case, dtype) in COMPILED:
        steps.append(torch_step(COMPILED.pop((case, dtype)), x, dy))
    speeds = [5 * x.nbytes / seconds(step) for step in steps]
    layer = liger_peer(case, dtype)
    liger = layer and 5 * x.nbytes / seconds(torch_step(layer, x, dy))
    del steps, x, dy
    torch.cuda.empty_cache()
    return speeds, liger


def table(cases, compiled, workers):
    """Workers compile side by side. Only when all have finished are the rows timed, one at a time."""
    jobs = [(case, dtype) for case in cases for dtype in DTYPES]
    jobs = [(workers[index % len(workers)], *job) for index, job in enumerate(jobs)]
    for future in [worker.submit(warm, case, dtype, compiled) for worker, case, dtype in jobs]:
        future.result()
    floor = bandwidth()
    names = ["gradlab", "eager", "compiled"][: 2 + compiled]
    print(f"\nAt {floor / 1e12:.2f} TB/s:")
    print(f"\n| Case | Shape | bfloat16: {' | '.join(names)} | float32: {' | '.join(names)} |")
    print("|---" * (2 + 2 * len(names)) + "|")
    rows, leads = [], []
    for worker, case, dtype in jobs:
        speeds, liger = worker.submit(measure, case, dtype).result()
        rows.append([speed / floor for speed in speeds])
        leads += (
            [f"| {case.name} | {dtype} | {speeds[0] / floor:.0%} | {liger / floor:.0%} |"] if liger else []
        )
        if dtype == DTYPES[-1]:
            shares = " | ".join(f"{share:.0%}" for row in rows[-len(DTYPES) :] for share in row)
            print(f"| {case.name} | {', '.join(map(str, case.shape))} | {shares} |", flush=True)
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    print(
        "Geometric means:", ", ".join(f"{name} {mean:.1%}" for name, mean in zip(names, means, strict=True))
    )
    lead, name = min((ours / max(peers), job[1].name) for job, (ours, *peers) in zip(jobs, rows, strict=True))
    print(f"Worst row against the faster peer: {name}, {lead:.3f}×")
    if leads:
        print("\n| Case | dtype | gradlab | Liger-Kernel |\n|---|---|---|---|", *leads, sep="\n")


def wall_seconds(call):
    return statistics.median(timeit.repeat(call, number=1, repeat=8 * REPLAYS))


def time_statistics(floor):
    """The floor is reading both tensors once. A whole call also brings the figures to the host."""
    print("\n| pair_statistics, 2²⁷ elements | Kernel | Whole call | examine |\n|---|---|---|---|")
    for left, right in [("bfloat16",) * 2, ("float32",) * 2, ("bfloat16", "float64"), ("float32", "float64")]:
        a, b = (torch.randn(1 << 27, device="cuda", dtype=getattr(torch, name)) for name in (left, right))
        arrays = as_array(a), as_array(b)
        want = float((a.double() - b.double()).square().sum())
        assert abs(pair_statistics(*arrays).error_squares - want) < 1e-12 * want
        kernel = seconds(partial(launch_statistics, a, b))
        call = wall_seconds(partial(pair_statistics, *arrays))
        least = (a.nbytes + b.nbytes) / floor
        everything = seconds(partial(launch_examine, a.view(-1, 512, 1024), b.view(-1, 512, 1024)))
        print(f"| {left}, {right} | {least / kernel:.0%} | {least / call:.0%} | {least / everything:.0%} |")


def launch_examine(a, b):
    with alongside(a):
        examine(as_array(a), as_array(b))


def launch_statistics(a, b):
    with alongside(a):
        pair_rows(as_array(a), as_array(b))


def time_host():
    """On a tiny tensor, with no graph, the time is Python's."""
    x, dy = torch.randn(2, 8, 64, device="cuda")
    print("\n| Host time, µs | gradlab.fused | torch.nn |\n|---|---|---|")
    for name, args in {"LayerNorm": [64], "BatchNorm1d": [64], "GELU": [], "Softmax": [-1]}.items():
        steps = [torch_step(getattr(package, name)(*args).cuda(), x, dy) for package in (fused, torch.nn)]
        with torch.autograd.set_multithreading_enabled(False):  # waking a thread would swamp both
            rounds = [[wall_seconds(step) for step in steps] for _ in range(5)]
        times = (f"{statistics.median(column) * 1e6:.0f}" for column in zip(*rounds, strict=True))
        print(f"| {name} | {' | '.join(times)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which is slow to start"
    )
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    options = parser.parse_args()
    parts = options.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}")
    require_device("cuda")

    # A worker's float64 check takes up to 8 GB.
    count = max(1, min(os.cpu_count(), torch.cuda.mem_get_info()[0] // (9 << 30)))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    workers = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(count)]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for part, cases in {"main": MAIN, "odd": ODD}.items():
        if part in parts and (cases := [case for case in cases if options.only in case.name]):
            table(cases, part == "main" and not options.no_compile, workers)
    for worker in workers:
        worker.shutdown()
    if "host" in parts:
        time_host()
    if "statistics" in parts:
        time_statistics(bandwidth())


if __name__ == "__main__":
    main()
