"""False alarms on stock architectures, and faults found when they are planted in the same models.

python -m benchmarks.stock_models [--device cuda] [--held-out] [--jobs 8] [names]

A planted fault changes one layer's output or gradient, in every type but float64. It counts if that moves the
tensor by more than two roundings, and is found if the report's culprit is that layer.
"""

import argparse
import copy
import multiprocessing
import time
import warnings
import zlib
from collections import Counter
from functools import partial

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import gradlab as gl
from benchmarks.architectures import ARCHITECTURES, HELD_OUT

ROUNDOFF = {"float32": 2.0**-24, "autocast": 2.0**-8, "float16": 2.0**-11, "bfloat16": 2.0**-8}
HEALTHY, DOUBTFUL = "healthy runs", "healthy runs with a warning or a ? step"


def without_its_end(x):
    flat = x.flatten().clone()
    flat[-max(1, len(flat) // 64) :] = 0
    return flat.view(x.shape)


FAULTS = {
    "scaled": lambda x: x * 1.1,
    "unwritten end": without_its_end,
    "shifted": lambda x: x.roll(1, -1),
    "three bits": lambda x: torch.ldexp((x.frexp()[0] * 8).round() / 8, x.frexp()[1]).to(x.dtype),
}


def plant(layer, fault, phase):
    """Returns a list that gains the relative size of each change."""
    effects = []

    def spoil(x):
        if x.dtype == torch.float64:
            return x.clone()
        changed = FAULTS[fault](x)
        effects.append(float((changed - x).double().norm() / x.double().norm().clamp_min(1e-300)))
        return changed

    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (spoil(x) if phase == "forward" else x).clone())
        backward = staticmethod(lambda ctx, grad: spoil(grad) if phase == "backward" else grad)

    layer.register_forward_hook(lambda module, inputs, output: Faulty.apply(output))
    return effects


def plain_step(model, inputs, device, precision):
    """The first output and all gradients."""
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    model = copy.deepcopy(model).to(device, dtype)
    inputs = tree_map_only(
        torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), inputs
    )
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        result = (
            model(**inputs)
            if isinstance(inputs, dict)
            else model(*inputs if isinstance(inputs, tuple) else [inputs])
        )
    output = next(leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.requires_grad)
    weights = (
        torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        if output.ndim
        else torch.ones(())
    )
    output.backward((weights * min(1, 64 / output.numel() ** 0.5)).to(output))
    return output.detach().double(), [it.grad.double() for it in model.parameters() if it.grad is not None]


def really_fails(model, inputs, device, precision):
    """It raises, or gives NaN or Inf, or its output or a quarter of its gradients are half off float32's."""
    try:
        output, grads = plain_step(model, inputs, device, precision)
    except RuntimeError:
        return True
    true_output, true_grads = plain_step(model, inputs, device, "float32")
    off = [
        not (a - b).norm() <= b.norm() / 2
        for a, b in zip([output, *grads], [true_output, *true_grads], strict=True)
    ]
    return off[0] or 4 * sum(off) >= len(grads) or not all(it.isfinite().all() for it in grads)


def run(name, device, size, faults):
    """Tallies, and a line for all that is notable."""
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name](size)
    # Fresh running statistics normalise nothing, and cuDNN's RNNs have no backward in eval mode.
    model.train(
        any(
            isinstance(it, torch.nn.modules.batchnorm._BatchNorm | torch.nn.RNNBase) for it in model.modules()
        )
    )
    tally, lines, rng = Counter(), [], np.random.default_rng(zlib.crc32(name.encode()))

    def compare(model, precision):
        on = (
            gl.Config(device, autocast="bfloat16")
            if precision == "autocast"
            else gl.Config(device, precision)
        )
        comparer = partial(gl.compare, against=f"{device}/float64", progress=False)
        return comparer(model, inputs, on)

    sound = {}
    for precision in ROUNDOFF:
        report = compare(model, precision)
        tally.update(runs=1, steps=len(report.steps), unjudged=len(report.unjudged) * report.ok)
        tally.update(f"allowed for {it}" for step in report.steps for it in step.allowances)
        healthy = report.ok or not really_fails(model, inputs, device, precision)
        if healthy:
            warned = any(finding.severity == "warning" for finding in report.findings)
            tally.update({HEALTHY: 1, DOUBTFUL: int(warned or bool(report.unjudged))})
        if report.ok:
            sound[precision] = report
            notable = [
                *map(str, report.findings[:2]),
                *(f"? {it.layer}: {it.unjudged}" for it in report.unjudged[:1]),
            ]
            lines += [f"  {name} {precision}: {it}" for it in notable]
            continue
        verdict = "false alarm" if healthy else "confirmed" if report.culprit else "missed failure"
        tally[verdict] += 1
        lines.append(f"{verdict.upper()} {name} {precision}: {report.culprit or report.verdict}")

    for precision in rng.permutation(list(sound))[:faults].tolist():
        steps = [it for it in sound[precision].steps if it.layer and it.phase == "backward"]
        plain = {
            it.layer
            for it in sound[precision].steps
            if [t.name for t in it.tensors if t.role == "output"] == ["output"]
        }
        layers = sorted({it.layer for it in steps if it.layer in plain and not it.unjudged})
        layer, fault, phase = (str(rng.choice(it)) for it in (layers, list(FAULTS), ["forward", "backward"]))
        effects = plant((mutant := copy.deepcopy(model)).get_submodule(layer), fault, phase)
        plain_step(mutant, inputs, device, precision)
        if max(effects, default=0) > 2 * ROUNDOFF[precision]:
            report = compare(mutant, precision)
            found = report.culprit is not None and report.culprit.layer == layer
            tally.update(planted=1, found=found)
            lines += [f"MISSED {name} {precision} {layer} {phase} {fault}: {report.verdict}"] * (not found)
    return tally, lines


def _quiet_run(name, **options):
    torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"):
        try:
            tally, lines = run(name, **options)
            return tally, [*lines, f"done: {name}"]
        except Exception as error:
            return Counter({"did not run": 1}), [f"DID NOT RUN {name}: {type(error).__name__}: {error}"]
        finally:
            torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all that may be used for tuning")
    parser.add_argument("--held-out", action="store_true", help="the third that is kept out of tuning")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--faults", type=int, default=4, help="for each architecture, up to 4")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=86_400, help="stop early, and score what is done")
    options = parser.parse_args()
    names = options.names or [name for name in ARCHITECTURES if (name in HELD_OUT) == options.held_out]
    size = 16 if options.device == "cpu" else 256
    total, work = Counter(), partial(_quiet_run, device=options.device, size=size, faults=options.faults)
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        results, deadline = pool.imap_unordered(work, names), time.monotonic() + options.seconds
        for _ in names:
            try:
                tally, lines = results.next(max(deadline - time.monotonic(), 0))
            except multiprocessing.TimeoutError:
                break
            total.update(tally | Counter(architectures=1))
            print("".join(f"{line[:700]}\n" for line in lines), end="", flush=True)
    for label, count in sorted(total.items()):
        print(f"{label:60}{count:8,}")
    if total[HEALTHY]:
        print(f"{'share of ' + DOUBTFUL:60}{total[DOUBTFUL] / total[HEALTHY]:8.1%}")


if __name__ == "__main__":
    main()
