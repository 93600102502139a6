"""A write in place between forward and backward gives the right gradient, or an error."""

import numpy as np
import pytest

import gradlab as gl
from gradlab import nn
from gradlab.autograd import writes


def add(x):
    x += 1


def assign(x):
    x[0] = 5


def scale_a_view(x):
    view = x.detach().reshape(-1, 1)[1:]
    view *= 3


@pytest.mark.parametrize("write", [add, assign, scale_a_view])
def test_a_write_to_a_saved_tensor_is_an_error(write):
    w, x = gl.ones(2, requires_grad=True), gl.tensor([1.0, 2.0])
    stale = (w * x).sum()
    write(x)
    with pytest.raises(RuntimeError, match=r"`mul` saved a float32 tensor of shape \(2,\).*x \+= y"):
        stale.backward()
    (w * x).sum().backward()
    assert w.grad.tolist() == x.tolist()


def test_indices_masks_and_results_are_protected_too():
    w, index, mask = gl.ones(2, requires_grad=True), gl.tensor([0]), gl.tensor([True, False])
    probabilities = w.softmax()
    for result, saved in [(w[index], index), (gl.where(mask, w, 0), mask), (probabilities, probabilities)]:
        with gl.no_grad():
            saved[0] = 0
        with pytest.raises(RuntimeError, match="modified it in place"):
            result.sum().backward()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("cause", ["optimizer.step", "load_state_dict"])
def test_new_weights_between_forward_and_backward_are_an_error(dtype, cause):
    model = nn.Chain(nn.Linear(2, 2), nn.Linear(2, 1)).to(dtype)
    loss = model(gl.ones(1, 2, dtype=dtype)).sum()
    loss.backward()
    if cause == "load_state_dict":
        model.load_state_dict(model.state_dict())
    else:
        gl.optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match=f"`linear` saved .* {cause}"):
        loss.backward()


def test_a_write_to_what_backward_does_not_need_is_allowed():
    w, mean, scale = gl.ones(2, requires_grad=True), gl.zeros(2), gl.tensor([1.0, 2.0])
    y = (w - mean + mean) * scale.copy()
    mean += 1
    scale += 1
    y *= 2
    y.sum().backward()
    assert w.grad.tolist() == [2, 4]


def test_running_statistics_may_change_after_a_forward_pass_in_eval_mode():
    norm, x = nn.BatchNorm(2, dtype="float64").eval(), gl.randn(4, 2, dtype="float64")
    y = norm(x).sum()
    norm.train()(x + 5)
    y.backward()
    np.testing.assert_allclose(norm.weight.grad.data, x.data.sum(0), rtol=1e-4)


def test_a_freed_tensor_is_forgotten():
    x = gl.zeros(2)
    x += 1
    key = id(x.data)
    assert key in writes._writes
    del x
    assert key not in writes._writes
