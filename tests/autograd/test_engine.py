import gc
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradlab as gl
from gradlab.autograd.engine import grad
from tests.autograd.oracle import check, normal


def leaf(*values):
    return gl.tensor(values, requires_grad=True, dtype="float64")


def test_a_graph_ten_thousand_deep_runs_and_is_freed_without_the_collector():
    gc.disable()
    try:
        x = leaf(1.0)
        y = x * 1.0
        first = weakref.ref(y.data)
        for _ in range(10_000):
            y = y * 1.0001
        y.backward()
        assert x.grad.item() == pytest.approx(1.0001**10_000)
        assert first() is not None
        del y
        assert first() is None
    finally:
        gc.enable()


def test_each_op_of_a_branching_graph_runs_once():
    y = x = leaf(1.0)
    for _ in range(200):
        y = y + y
    y.backward()
    assert x.grad.item() == 2.0**200


STEPS = [
    lambda a, b: a + b,
    lambda a, b: (a * b).sin(),
    lambda a, b: a - b.mean(),
    lambda a, b: a * b.detach().cos(),
]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0), st.integers(0)), min_size=1, max_size=12))
def test_any_graph_matches_pytorch(program):
    def run(*values):
        values = list(values)
        for step, a, b in program:
            values.append(step(values[a % len(values)], values[b % len(values)]))
        return values[-1]

    check(run, run, [normal(3), normal(3, seed=1)], scale=10)


def test_gradients_add_up_over_calls():
    x = leaf(3.0)
    y = x * x
    y.backward()
    first = x.grad
    y.backward()
    assert (first.item(), x.grad.item()) == (6, 12)


def test_no_two_gradients_share_memory(device):
    a, b, c = (gl.ones(2, device=device, requires_grad=True) for _ in range(3))
    cotangent = gl.ones(2, device=device)
    ((a + b.reshape(2)) * 1 + c).backward(cotangent)
    a.grad *= 2
    c.grad *= 3
    assert [t.tolist() for t in (a.grad, b.grad, c.grad, cotangent)] == [[2, 2], [1, 1], [3, 3], [1, 1]]


def test_a_fresh_gradient_lands_without_a_copy(device):
    x, seen = gl.ones(2, 3, device=device, requires_grad=True), []
    x.register_hook(seen.append)
    x.relu().backward(gl.ones(2, 3, device=device))
    assert x.grad.data is seen[0]


def test_grad_touches_no_grad_and_can_be_repeated():
    x, unused = leaf(1.0, 2.0), leaf(0.0)
    hidden = x * x
    outputs = [hidden * 3, hidden]
    for _ in range(2):
        dx, dhidden, missing, constant = grad(outputs, [x, hidden, unused, gl.ones(1)], [np.ones(2)] * 2)
        assert (dx.tolist(), dhidden.tolist(), missing, constant) == ([8, 16], [4, 4], None, None)
    assert x.grad is None
    assert grad([x], [x], [np.ones(2)])[0].tolist() == [1, 1]


def test_grad_runs_only_the_ops_that_it_needs():
    class NoBackward(gl.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

    hidden = NoBackward.apply(leaf(1.0))
    assert grad([hidden * 2], [hidden], [np.ones(1)])[0].tolist() == [2]
    with pytest.raises(NotImplementedError, match="NoBackward has no gradient"):
        hidden.backward()


def test_hooks_see_total_gradients_in_backward_order():
    x, weight, seen = leaf(1.0), leaf(5.0), []
    hidden = x * 2
    y = hidden * weight + hidden
    for name, value in {"x": x, "hidden": hidden, "weight": weight}.items():
        value.register_hook(lambda gradient, name=name: seen.append((name, gradient.item())))
    y.register_hook(seen.append).remove()
    y.backward()
    assert seen == [("weight", 2), ("hidden", 6), ("x", 12)]


def test_a_hook_may_replace_the_gradient_and_a_result_may_keep_it():
    x = leaf(1.0)
    hidden = x * 2
    hidden.register_hook(lambda gradient: gradient * 10)
    hidden.retain_grad()
    (hidden * 3).backward()
    assert (hidden.grad.item(), x.grad.item()) == (30, 60)


def test_no_grad_nests_decorates_and_stays_in_its_thread():
    x, elsewhere = leaf(1.0), []
    with gl.no_grad():
        assert not (x * 2).requires_grad
        with gl.set_grad_enabled(True):
            assert (x * 2).requires_grad
    thread = threading.Thread(target=lambda: (gl.no_grad().__enter__(), elsewhere.append(1)))
    thread.start()
    thread.join()
    double = gl.no_grad()(lambda: x * 2)
    assert [double().requires_grad, double().requires_grad, elsewhere] == [False, False, [1]]
    assert gl.is_grad_enabled()


def test_backward_explains_what_is_missing():
    with pytest.raises(RuntimeError, match="requires_grad=True"):
        gl.ones(1).backward()
    with pytest.raises(ValueError, match=r"needs a gradient for a result of shape \(2,\)"):
        leaf(1.0, 2.0).backward()
    with pytest.raises(ValueError, match=r"gradient of shape \(3,\)"):
        leaf(1.0, 2.0).backward(np.ones(3))
