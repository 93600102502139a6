"""Whether a watch stays quiet on rough but healthy training loops, and leaves their results alone.

python -m benchmarks.healthy_training [tuning|held-out] [STEPS]
"""

import contextlib
import io
import random
import sys
import tempfile
import warnings

import numpy as np
import torch

import gradlab as gl
from benchmarks.healthy_loops import HELD_OUT, TUNING

HALVES = {"tuning": TUNING, "held-out": HELD_OUT}


def final_bits(kind, steps):
    """The final weights and torch's random state, as bytes, since 0.0 and -0.0 compare equal as numbers."""
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    tensors = [tensor for module in kind(steps) for tensor in module.state_dict().values()]
    return [it.flatten().view(torch.uint8).numpy().tobytes() for it in (*tensors, torch.get_rng_state())]


def compare(kind, steps):
    """Whether the watch stopped the run, its causes, the other warnings it added, and if the bits held."""
    with warnings.catch_warnings(record=True, action="always") as usual:
        expected = final_bits(kind, steps)
    stopped, bits = False, None
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(record=True, action="always") as told,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        try:
            with gl.watch(folder=folder) as watch:
                bits = final_bits(kind, steps)
        except gl.TrainingFault:
            stopped = True
    causes = sorted({str(finding.cause) for finding in watch.findings})
    added = {str(warning.message) for warning in told} - {str(warning.message) for warning in usual}
    others = [text for text in sorted(added) if not any(str(finding) in text for finding in watch.findings)]
    return stopped, causes, others, bits == expected


def cell(texts):
    return " ".join("; ".join(texts).split()).replace("|", r"\|") or "none"


def main(half="tuning", steps="60"):
    if half not in HALVES or not steps.isdecimal():
        sys.exit(__doc__)
    print("| Kind | Stopped | Findings | Other warnings | Same bits |\n|---|---|---|---|---|")
    results = []
    for name, kind in HALVES[half].items():
        stopped, causes, others, same = result = compare(kind, int(steps))
        results.append(result)
        row = name, "yes" if stopped else "no", cell(causes), cell(others), "yes" if same else "no"
        print(f"| {' | '.join(row)} |", flush=True)
    stopped, found, warned, same = (sum(map(bool, column)) for column in zip(*results, strict=True))
    print(
        f"\nOf {len(results)} {half} kinds at {steps} steps: {stopped} stopped, {found} with findings, "
        f"{warned} with other warnings, {same} bit-identical."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
