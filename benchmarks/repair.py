"""How long shrinking takes from a million elements.

python -m benchmarks.repair [CASE ...]
"""

import runpy
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import gradlab as gl
from gradlab.frameworks.tree import leaves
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
        try:
            reproducer = gl.shrink(example.model, example.inputs, **cases.arguments(example), progress=False)
        except ValueError as error:
            print(f"{name:22}not shrunk: {error}", flush=True)
            continue
        seconds = time.perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            test = runpy.run_path(str(reproducer.save(Path(folder) / "test_repro.py", quiet=True)))
            try:
                test[f"test_{reproducer.finding.cause}"]()
                outcome = "passes"
            except AssertionError:
                outcome = "fails, as it should"
        size = sum(array.size for array in leaves(reproducer.inputs, np.ndarray).values())
        sizes = f"{example.inputs.size:,} → {size}"
        print(
            f"{name:22}{reproducer.finding.cause:16}{seconds:6.1f} s  {sizes:17} its file {outcome}",
            flush=True,
        )


if __name__ == "__main__":
    shrink(sys.argv[1:])
