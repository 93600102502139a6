from dataclasses import replace

import numpy as np
import pytest

import gradlab as gl
from gradlab import nn
from gradlab.autograd.observe import observing
from gradlab.backend.devices import is_array, namespace
from gradlab.backend.dtypes import is_float
from tests.autograd.oracle import check, normal


class Polar(gl.Function):
    @staticmethod
    def forward(ctx, angle, radius):
        ctx.save_for_backward(angle)
        ctx.radius = radius
        xp = namespace(angle)
        return radius * xp.cos(angle), gl.Tensor(radius * xp.sin(angle)), angle > 0

    @staticmethod
    def backward(ctx, dx, dy, dsign):
        assert (ctx.needs_input_grad, dsign) == ((True, False), None)
        (angle,) = ctx.saved_tensors
        xp = namespace(angle)
        return ctx.radius * (dy * xp.cos(angle) - dx * xp.sin(angle)), None


def with_backward(rule):
    class Custom(gl.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, dy: rule(dy))

    return Custom.apply


def test_a_function_may_have_several_results_used_or_not(device):
    check(lambda a: Polar.apply(a, 2.0)[1], lambda a: 2 * a.sin(), [normal(3, 5)], device)
    check(lambda a: sum(Polar.apply(a, 2.0)[:2]), lambda a: 2 * (a.sin() + a.cos()), [normal(3, 5)], device)
    assert not Polar.apply(gl.ones(1, requires_grad=True), 1.0)[2].requires_grad


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda dy: (dy, dy), "Custom.backward returned 2 gradient.*took 1 argument"),
        (lambda dy: (), "returned 0 gradient"),
        (lambda dy: dy.T, r"shape \(3, 2\) for argument 0, which has shape \(2, 3\)"),
        (lambda dy: dy[0], r"shape \(3,\) for argument 0"),
        (lambda dy: 1.0, "arrays or None, not float"),
    ],
)
def test_a_wrong_gradient_is_explained(rule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        with_backward(rule)(gl.ones(2, 3, requires_grad=True)).sum().backward()


def test_a_tensor_that_would_get_no_gradient_is_refused():
    x = gl.ones(1, requires_grad=True)
    with pytest.raises(TypeError, match="positional"):
        Polar.apply(x, radius=x)


def test_a_rule_that_overwrites_its_gradient_spoils_the_skip_path(device):
    def doubled_in_place(dy):
        dy += dy
        return dy

    x = gl.ones(2, requires_grad=True, device=device, dtype="float16")
    nn.Residual(with_backward(doubled_in_place))(x).sum().backward()
    assert x.grad.tolist() == [4, 4]  # and not 3


def recording(calls):
    def observer(call, proceed):
        calls.append(call)
        return proceed(call)

    return observing(observer)


def test_every_op_is_observed():
    calls = []
    with recording(calls):
        x = gl.tensor([1.0, 2.0], requires_grad=True)
        y = (Polar.apply(x, 1.0)[0] * 2 + x).sum()
        y.backward()
        float(y.detach()), np.asarray(x), gl.zeros(1), gl.full(1, 2.0), gl.arange(2), gl.rand(1), gl.randn(1)
    assert " ".join(call.name + "'" * (call.phase == "backward") for call in calls) == (
        "tensor Polar mul add sum sum' add' mul' Polar' accumulate' detach item numpy "
        "zeros full arange rand randn"
    )
    assert [call.name for call in calls if not call.builtin] == ["Polar", "Polar"]
    assert calls[2].node is calls[7].node is not None
    assert [type(arg) for arg in calls[2].args] == [np.ndarray, int]
    assert type(calls[5].args[0]) is np.ndarray


def test_the_innermost_observer_comes_first_and_may_change_the_call():
    calls = []
    with recording(calls), observing(lambda call, proceed: proceed(replace(call, args=(call.args[0], 5)))):
        y = gl.Tensor(np.ones(1)) * 2
    assert (y.item(), calls[0].args[1], len(calls)) == (5, 5, 1)


def test_an_observer_can_lift_a_whole_run_to_float64():
    def lifted(value):
        if isinstance(value, np.dtype) and is_float(value):
            return gl.float64
        return value.astype(np.float64) if is_array(value) and is_float(value.dtype) else value

    model = nn.Chain(
        nn.Linear(4, 4), lambda x: x.half() * gl.tensor(0.1), nn.RMSNorm(4), nn.SelfAttention(4, 2)
    )
    with observing(lambda call, proceed: proceed(replace(call, args=tuple(map(lifted, call.args))))):
        x = gl.tensor(normal(3, 4), requires_grad=True)
        y = model(x)
        y.backward(cotangent := normal(3, 4, seed=1))
        step = 1e-6 * normal(3, 4, seed=2)
        change = ((model(x + step) - model(x - step)) * cotangent).sum() / 2
    assert y.dtype == gl.float64
    assert change.item() == pytest.approx((x.grad * step).sum().item(), rel=1e-6)
