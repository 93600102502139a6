"""False alarms on healthy random chains, and faults found in mutated ones, beside PyTorch's own tools.

python -m benchmarks.detection --chains 2000 --jobs 2 [--device cuda] [--first SEED] [--large] [--stateful]
"""

import argparse
import copy
import multiprocessing
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import gradlab as gl
from benchmarks.mutants import (
    FORWARD,
    Kernel,
    copy_with_hooks,
    random_mutant,
    random_positions,
    random_stateful,
)
from benchmarks.random_chains import Case, healthy_chain

ROUNDOFF = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
RANGE_CAUSES = ("overflow", "underflow", "precision_loss", "saturation", "cancellation")
TOOLS = ["gradlab", "assert_close", "gradcheck"]


@dataclass
class Result:
    seed: int
    alarms: dict[str, bool]  # on the healthy chain, by tool
    verdict: str  # gradlab's, on the healthy chain
    mutation: str
    visible: bool  # the mutation's effect exceeds rounding
    found: dict[str, bool] = field(default_factory=dict)
    miss: str = ""
    healthy: bool = True
    warned: bool = False  # the healthy chain's report has a warning
    unjudged: bool = False  # it has a step marked `?`


@dataclass
class Twins:
    """A chain with a sound kernel, and the same chain with its mutant."""

    healthy: Any
    mutated: Any
    mutation: str
    description: str
    culprits: list[str]  # the values of `finding.layer` that are right
    is_visible: Callable[[], bool]
    needs_reference: bool = False


@torch.enable_grad()
def step(case: Case, model, device: str, dtype: str, inputs=None, cotangent=None, loss=True):
    """One plain step of a copy, in either engine: the output and all gradients, as PyTorch tensors."""
    native = isinstance(model, gl.nn.Module)
    ops, dtype = (gl, dtype) if native else (torch, getattr(torch, dtype))
    model, inputs = (
        copy_with_hooks(model).to(device=device, dtype=dtype),
        case.inputs if inputs is None else inputs,
    )

    def tensor(array):
        return ops.tensor(array, device=device, dtype=dtype if array.dtype.kind == "f" else None)

    ops.manual_seed(0)
    x = tensor(inputs).requires_grad_(inputs.dtype.kind == "f")
    y = model(x)
    if loss and case.loss:
        case.loss(y, tensor(case.target)).backward()
    else:
        y.backward(
            tensor(np.random.default_rng(0).normal(size=tuple(y.shape)) if cotangent is None else cotangent)
        )
    results = [y, x.grad, *(parameter.grad for parameter in model.parameters())]
    return [None if it is None else torch.from_dlpack(it.detach()).cpu() for it in results]


def assert_close_fails(case: Case, model, reference, device: str) -> bool:
    """Whole runs against float64, with the default tolerances of the tested dtype."""
    pairs = zip(step(case, model, device, case.dtype), step(case, reference, "cpu", "float64"), strict=True)
    try:
        for mine, theirs in pairs:
            torch.testing.assert_close(mine, theirs if mine is None else theirs.to(mine.dtype))
    except AssertionError:
        return True
    return False


def really_fails(case: Case, model, device: str) -> bool:
    """A chain of sound layers can still overflow, or lose its gradients. A plain step tells."""
    for mine, theirs in zip(
        step(case, model, device, case.dtype), step(case, model, device, "float64"), strict=True
    ):
        if mine is not None and theirs.norm() > 1e-13 and not (mine - theirs).norm() < theirs.norm() / 2:
            return True
    return False


def gradcheck_fails(case: Case, model) -> bool:
    """In float64, as its manual says. Integer inputs are replaced by their embedding."""
    inputs = case.inputs
    if inputs.dtype.kind != "f":
        inputs, model = step(case, model[:1], "cpu", "float64", loss=False)[0].numpy(), model[1:]

    class Model(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.numpy().copy()
            return step(case, model, "cpu", "float64", ctx.x, loss=False)[0].clone()

        @staticmethod
        def backward(ctx, dy):
            return step(case, model, "cpu", "float64", ctx.x, dy.numpy(), loss=False)[1]

    x = torch.tensor(inputs, dtype=torch.float64, requires_grad=True)
    # After a failure gradcheck builds the whole Jacobian, only for its message.
    with patch.object(
        sys.modules["torch.autograd.gradcheck"], "_run_slow_mode_and_get_error", return_value=""
    ):
        return not torch.autograd.gradcheck(
            Model.apply, x, fast_mode=True, raise_exception=False, check_undefined_grad=False
        )


def exceeds_rounding(case: Case, position: int, mutant: Kernel) -> bool:
    """Whether the mutation moves the layer's output or gradient by more than two roundings, in float64."""
    front = case.model[:position]
    x = step(case, front, "cpu", "float64", loss=False)[0] if position else torch.tensor(case.inputs).double()
    dy, sound = torch.randn(x.shape, dtype=x.dtype), Kernel(mutant.kind)
    pairs = [(mutant.forward(x, False), sound.forward(x, False))]
    pairs += [(mutant.backward(x, dy, False), sound.backward(x, dy, False))]
    # A result that is zero in exact arithmetic has no rounding to exceed.
    return any(
        (a - b).norm() > 2 * ROUNDOFF[case.dtype] * b.norm() > 1e-9 * ROUNDOFF[case.dtype] for a, b in pairs
    )


def moves_gradients(case: Case, healthy, mutated, device: str) -> bool:
    """Whether plain steps differ in a gradient by more than twice what rounding costs the healthy chain."""
    runs = [(mutated, case.dtype), (healthy, case.dtype), (healthy, "float64")]
    gradients = [step(case, model, device, dtype)[1:] for model, dtype in runs]
    for faulty, sound, exact in zip(*gradients, strict=True):
        if exact is None or not sound.isfinite().all():
            continue
        if not faulty.isfinite().all():
            return True
        rounding = (sound - exact).norm() + ROUNDOFF[case.dtype] * exact.norm()
        if exact.norm() > 1e-9 and (faulty.double() - sound).norm() > 2 * rounding:
            return True
    return False


def stateless_twins(case: Case, engine: str, rng) -> Twins:
    mutant = random_mutant(rng)
    position = int(rng.integers(case.inputs.dtype.kind != "f", len(case.model) + 1))
    healthy, mutated = copy.deepcopy(case.model), copy.deepcopy(case.model)
    healthy.insert(position, Kernel(mutant.kind).layer(engine))
    mutated.insert(position, mutant.layer(engine))
    return Twins(
        healthy,
        mutated,
        mutant.mutation,
        f"{mutant} at {position}",
        [str(position)],
        partial(exceeds_rounding, case, position, mutant),
        # Another function that is consistent with itself can be told only from a reference.
        needs_reference=mutant.mutation in FORWARD and not mutant.narrow_only,
    )


def stateful_twins(case: Case, engine: str, rng, device: str) -> Twins:
    mutant, positions = random_stateful(rng), random_positions(rng, case)
    healthy, mutated = mutant.twin().plant(case, engine, positions), mutant.plant(case, engine, positions)
    return Twins(
        healthy,
        mutated,
        mutant.mutation,
        f"{mutant} at {positions}",
        mutant.culprits(positions),
        partial(moves_gradients, case, healthy, mutated, device),
    )


def run(seed: int, device: str = "cpu", peers: bool = True, stateful: bool = False) -> Result:
    engine = ("gradlab", "torch")[seed % 2]
    case, rng = healthy_chain(engine, seed), np.random.default_rng([seed, 1])
    twins = stateful_twins(case, engine, rng, device) if stateful else stateless_twins(case, engine, rng)
    healthy, mutated = twins.healthy, twins.mutated

    compare = partial(
        gl.compare, on=f"{device}/{case.dtype}", loss=case.loss, target=case.target, progress=False
    )
    report = compare(healthy, case.inputs)
    result = Result(
        seed,
        {"gradlab": not report.ok},
        report.verdict,
        twins.mutation,
        twins.is_visible(),
        warned=any(finding.severity == "warning" for finding in report.findings),
        unjudged=bool(report.unjudged),
    )
    if report.culprit and report.culprit.cause in RANGE_CAUSES and really_fails(case, healthy, device):
        result.alarms["gradlab"] = result.healthy = result.visible = False
        return result
    if peers:
        result.alarms["assert_close"] = assert_close_fails(case, healthy, healthy, device)
        result.alarms["gradcheck"] = gradcheck_fails(case, healthy)
    if not result.visible:
        return result
    report = compare(mutated, case.inputs, reference_model=healthy if twins.needs_reference else None)
    result.found["gradlab"] = report.culprit is not None and report.culprit.layer in twins.culprits
    result.miss = f"{engine} {case.dtype} {twins.description}: {report.verdict}"
    if peers:
        result.found["assert_close"] = assert_close_fails(case, mutated, healthy, device)
        result.found["gradcheck"] = gradcheck_fails(case, mutated)
    return result


def _quiet_run(seed: int, large: bool, **options) -> Result:
    torch.set_num_threads(1)
    as_large = patch("gradlab.replay.engine.LARGE", 0) if large else nullcontext()
    with as_large, warnings.catch_warnings(action="ignore"):
        return run(seed, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--large", action="store_true", help="treat every model as a large one")
    parser.add_argument("--stateful", action="store_true", help="plant shared state, tied weights and hooks")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="stop early, and score what is done"
    )
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    work = partial(
        _quiet_run,
        device=options.device,
        peers=not options.no_peers,
        large=options.large,
        stateful=options.stateful,
    )
    results = []
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for result in pool.imap(work, range(options.first, options.first + options.chains)):
            if time.monotonic() > deadline:
                print(f"stopped before seed {result.seed}")
                break
            if not result.healthy:
                print(
                    f"chain {result.seed} is left out, since a plain step confirms this: {result.verdict}",
                    flush=True,
                )
                continue
            results.append(result)
            if result.alarms["gradlab"]:
                print(f"alarm on healthy chain {result.seed}: {result.verdict}", flush=True)
            if result.visible and not result.found["gradlab"]:
                print(f"missed in chain {result.seed}: {result.miss}", flush=True)

    visible = [result for result in results if result.visible]
    print(f"\n{len(results)} healthy chains on {options.device}; {len(visible)} mutations exceed rounding")
    print(f"{'tool':14}{'false alarms':>14}{'faults found':>14}{'found, and quiet on the healthy twin':>40}")
    for tool in TOOLS[: 1 if options.no_peers else None]:
        alarms, found = sum(it.alarms[tool] for it in results), sum(it.found[tool] for it in visible)
        told_apart = sum(it.found[tool] and not it.alarms[tool] for it in visible)
        print(f"{tool:14}{alarms:>14}{found / len(visible):>14.1%}{told_apart / len(visible):>40.1%}")
    warned, unjudged = sum(it.warned for it in results), sum(it.unjudged for it in results)
    either = sum(result.warned or result.unjudged for result in results)
    print(
        f"healthy chains with a warning or a ? step: {either} ({either / len(results):.1%}); "
        f"{warned} with a warning, {unjudged} with a ?"
    )
    totals = Counter(result.mutation for result in visible)
    for mutation, total in sorted(totals.items()):
        print(
            f"  {mutation}: {sum(it.found['gradlab'] for it in visible if it.mutation == mutation)} of "
            f"{total}"
        )


if __name__ == "__main__":
    main()
