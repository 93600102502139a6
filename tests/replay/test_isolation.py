"""A comparison and the rest of the process leave each other alone."""

import random
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.utils.checkpoint import checkpoint

import gradlab as gl
from gradlab.frameworks.torch import devices, switches
from tests.compare.models import assert_judged_and_clean, compare
from tests.compare.torch_faults import Fn


def dropping():
    noisy = Fn(lambda x: x + torch.randn_like(x) * torch.rand(8, dtype=x.dtype))
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), noisy, nn.Linear(8, 2))


def process_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        dict(torch.nn.modules.module._global_forward_pre_hooks),
        np.geterr(),
        type(eval_frame._stance),
    )


def by_another_name(x):
    return x * getattr(sys.modules["numpy.random"], "uniform")(1, 2)  # noqa: B009


GLOBAL_DRAWS = {
    "numpy": lambda x: x * np.random.uniform(1, 2),
    "python": lambda x: x * random.uniform(1, 2),
    "by another name": by_another_name,
    "reseeding": lambda x: (torch.manual_seed(3), x + torch.rand_like(x))[1],
    "checkpoint": lambda x: checkpoint(nn.functional.dropout, x.sin(), use_reentrant=False),
}


@pytest.mark.parametrize("name", GLOBAL_DRAWS)
def test_a_model_that_uses_the_processes_generators_leaves_them_unchanged(name):
    model, x = nn.Sequential(nn.Linear(8, 8), Fn(GLOBAL_DRAWS[name])), torch.randn(16, 8)
    compare(nn.Tanh(), x, "cpu")
    before = process_state()
    report = compare(model, x, "cpu/float32")
    assert_judged_and_clean(report)
    assert process_state() == before
    assert max(tensor.total for step in report.steps for tensor in step.tensors) < 1e-5


def interrupt_at_many_lines():
    layer = Fn(GLOBAL_DRAWS["numpy"])
    model, x, on = nn.Sequential(dropping(), layer), torch.randn(4, 8), gl.Config("cpu", autocast="bfloat16")

    def run(stop_at):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += event == "line"
            if lines == stop_at:
                raise KeyboardInterrupt
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            compare(model, x, on)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
        return lines

    compare(model, x, on)
    before, total = process_state(), run(-1)
    for stop_at in np.random.default_rng(0).integers(1, total, 25):
        run(stop_at)
        assert process_state() == before, stop_at
    assert compare(model, x, on).ok


def test_an_interrupt_at_any_line_leaves_nothing_behind():
    # In its own process: raised by a tracer, unlike by a signal, the interrupt can skip the
    # release of a lock in the standard library, and a later test's thread would wait for ever.
    code = f"import {__name__} as tests; tests.interrupt_at_many_lines()"
    root = Path(__file__).parents[2]
    child = subprocess.run(
        [sys.executable, "-c", code], cwd=root, capture_output=True, text=True, timeout=600
    )
    assert child.returncode == 0, child.stderr


def test_another_threads_compiled_function_stays_compiled():
    ran, seen = [], []
    compiled = torch.compile(
        lambda x: x + 1, backend=lambda graph, _: lambda *a: (ran.append(1), graph(*a))[1]
    )
    compiled(torch.ones(2))

    def in_another_thread(x):
        thread = threading.Thread(target=compiled_runs)
        thread.start()
        thread.join()
        return x.sin()

    def compiled_runs():
        count = len(ran)
        compiled(torch.ones(2))
        seen.append(len(ran) > count)

    compare(nn.Sequential(Fn(in_another_thread)), torch.randn(4), "cpu/float16")
    assert len(seen) > 3 and all(seen)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_older_tf32_switches_can_still_be_read(enabled):
    def read():
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        return (
            matmul.allow_tf32,
            cudnn.allow_tf32,
            torch.get_float32_matmul_precision(),
            getattr(matmul, "fp32_precision", None),
        )

    before = read()
    with switches.using_tf32(enabled):
        assert read()[:2] == (enabled, enabled)
        with torch.backends.cudnn.flags(enabled=False):
            pass
    assert read() == before


def test_a_device_without_float64_is_named(monkeypatch):
    monkeypatch.setattr(devices, "has_float64", lambda device: False)
    with pytest.raises(RuntimeError, match="has no float64"):
        compare(nn.Tanh(), torch.ones(3), "cpu/float16")


def test_a_device_that_is_absent_is_named():
    with pytest.raises(RuntimeError, match=r"'xpu:7'.*PyTorch"):
        compare(nn.Tanh(), torch.ones(3), "xpu:7/float16")
    with pytest.raises(RuntimeError, match="Only a PyTorch model runs on 'mps'"):
        compare(gl.nn.Tanh(), np.ones(3), "mps")
