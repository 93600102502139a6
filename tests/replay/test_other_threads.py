"""A comparison draws from generators of its own, whatever the model does and whichever thread runs it."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import uniform

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import manual_seed, nn
from torch.utils.checkpoint import checkpoint

from gradlab.frameworks.redirect import redirected
from tests.compare.models import assert_judged_and_clean, compare, randn, wrong_tanh
from tests.compare.torch_faults import Fn


def reseeding(x):
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        manual_seed(3), np.random.seed(3), random.seed(3)
        scale = torch.randint(1, 4, (8,), device=x.device)
    return x * scale * np.random.uniform(1, 2)


def checkpointed(x, reentrant=False):
    return checkpoint(lambda h: F.dropout(h.sin()).sin(), x, use_reentrant=reentrant)


def compiled(function):
    return torch.compile(Fn(function), backend="aot_eager", fullgraph=True)


LAYERS = {
    "no draws": nn.Tanh,
    "dropout": nn.Dropout,
    "numpy": lambda: Fn(lambda x: x * np.random.uniform(1, 2)),
    "python": lambda: Fn(lambda x: x * (1 + random.random())),
    "an imported function": lambda: Fn(lambda x: x * uniform(1, 2)),
    "by another name": lambda: Fn(lambda x: x * sys.modules["numpy.random"].uniform(1, 2)),
    "reseeding": lambda: Fn(reseeding),
    "checkpoint": lambda: Fn(checkpointed),
    "reentrant checkpoint": lambda: Fn(lambda x: checkpointed(x, reentrant=True)),
    "compiled dropout": lambda: compiled(lambda x: F.dropout(x.sin())),
    "compiled python": lambda: compiled(lambda x: x * random.uniform(1, 2)),
}


def draw():
    return float(torch.rand((), dtype=torch.float64)), np.random.rand(), random.random()


def seed():
    torch.manual_seed(5), np.random.seed(5), random.seed(5)


@contextmanager
def drawing_in_another_thread():
    done, drawn = threading.Event(), []

    def keep_drawing():
        while not done.wait(0.0005):
            drawn.append(draw())

    (thread := threading.Thread(target=keep_drawing)).start()
    try:
        yield drawn
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("name", LAYERS)
def test_a_comparison_in_the_background_leaves_other_draws_alone(name, device):
    model, x = nn.Sequential(nn.Linear(8, 8), LAYERS[name](), nn.Linear(8, 2)), randn(16, 8)
    seed()
    with drawing_in_another_thread() as drawn, ThreadPoolExecutor(1) as pool:
        report = pool.submit(compare, model, x, f"{device}/float32").result()
    drawn.append(draw())
    seed()
    assert len(drawn) > 1 and drawn == [draw() for _ in drawn]
    assert_judged_and_clean(report)
    assert max(tensor.total for step in report.steps for tensor in step.tensors) < 1e-4


def test_the_same_seed_gives_the_same_report_beside_another_thread():
    model = nn.Sequential(nn.Linear(8, 8), LAYERS["checkpoint"](), LAYERS["numpy"](), LAYERS["python"]())
    alone = compare(model, randn(16, 8), "cpu/float16")
    with drawing_in_another_thread():
        assert compare(model, randn(16, 8), "cpu/float16").steps == alone.steps


def test_a_compiled_checkpoint_recomputes_the_same_mask(device):
    report = compare(
        nn.Sequential(nn.Linear(8, 8), compiled(checkpointed)), randn(16, 8), f"{device}/float32"
    )
    assert report.ok and report.whole.gradients < 1e-4


@pytest.mark.parametrize("name", ["numpy", "checkpoint"])
def test_a_fault_behind_a_random_layer_is_found(name, device):
    model = nn.Sequential(nn.Linear(8, 8), LAYERS[name](), wrong_tanh())
    with drawing_in_another_thread():
        report = compare(model, randn(16, 8), f"{device}/float32")
    assert (report.culprit.layer, report.culprit.cause) == ("2", "wrong_backward")


def test_a_library_that_holds_the_global_generator():
    stats = pytest.importorskip("scipy.stats")
    model = nn.Sequential(nn.Linear(8, 8), Fn(lambda x: x * float(stats.uniform.rvs(1, 1))))
    seed()
    assert_judged_and_clean(compare(model, randn(16, 8), "cpu/float32"))
    drawn = draw()
    seed()
    assert drawn == draw()


def test_the_libraries_get_their_functions_back():
    def functions():
        return np.random.rand, random.random, torch.random.default_generator, torch.cuda.get_rng_state

    before = functions()
    compare(LAYERS["numpy"](), randn(4), "cpu/float32")
    assert all(now is then for now, then in zip(functions(), before, strict=True))


def test_a_redirect_holds_in_its_own_thread_only():
    with redirected({(random, "random"): lambda: 2.0}), ThreadPoolExecutor(1) as pool:
        assert random.random() == 2.0
        assert pool.submit(random.random).result() < 1.0


@pytest.mark.gpu
def test_a_cuda_graph_draws_from_the_runs_generator():
    layer = torch.compile(Fn(lambda x: F.dropout(x.sin())), mode="reduce-overhead")
    model, x = nn.Sequential(nn.Linear(8, 8), layer).cuda(), randn(16, 8).cuda()
    before = torch.cuda.get_rng_state()
    assert compare(model, x, "cuda/float32").ok
    assert torch.equal(torch.cuda.get_rng_state(), before)
