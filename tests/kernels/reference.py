"""Answers from PyTorch in float64, and errors counted in roundings."""

import numpy as np
import torch
import torch.nn.functional as F

from gradlab.backend.devices import to_device, to_numpy
from gradlab.backend.dtypes import limits
from gradlab.kernels.activations import Activation
from gradlab.kernels.norms import normalize, normalize_backward
from gradlab.kernels.softmax import softmax, softmax_backward

# PyTorch's own formulas, except where those cancel in a tail even in float64.
ACTIVATIONS = {
    Activation("identity"): lambda x: x * 1,
    Activation("relu"): F.relu,
    Activation("leaky_relu"): F.leaky_relu,
    Activation("leaky_relu", 1.5): lambda x: F.leaky_relu(x, 1.5),
    Activation("elu"): F.elu,
    Activation("elu", 0.3): lambda x: F.elu(x, 0.3),
    Activation("gelu"): lambda x: x * (torch.erfc(-x * 0.5**0.5) / 2),
    Activation("gelu_tanh"): lambda x: x * _logistic((8 / np.pi) ** 0.5 * _cubic(x.clamp(-50, 50))),
    Activation("silu"): lambda x: x * _logistic(x),
    Activation("mish"): F.mish,
    Activation("softplus"): lambda x: -F.logsigmoid(-x),
    Activation("softplus", 2.0): lambda x: -F.logsigmoid(-2 * x) / 2,
    Activation("sigmoid"): lambda x: _logistic(x),
    Activation("tanh"): lambda x: torch.where(
        x.abs() < 1, x.tanh(), x.sign() * (1 - 2 * _logistic(-2 * x.abs()))
    ),
}


def _logistic(x):
    return F.logsigmoid(x).exp()


def _cubic(x):
    return x + 0.044715 * x**3


def draw(shape, dtype, seed=0, mean=0.0, scale=1.0):
    return np.asarray(np.random.default_rng(seed).normal(mean, scale, shape)).astype(dtype)


def host(array):
    return to_numpy(array).astype(np.float64)


def send(device, *arrays):
    return [None if array is None else to_device(array, device) for array in arrays]


def exact(function, dy, *inputs):
    """The value, then the gradient of each input."""
    leaves = [None if a is None else torch.tensor(host(a), requires_grad=True) for a in inputs]
    y = function(*leaves)
    y.backward(torch.tensor(host(dy)))
    return [y.detach().numpy(), *(None if leaf is None else leaf.grad.numpy() for leaf in leaves)]


def assert_rounded(got, want, dtype, slack=8.0, scale=None):
    """Each element is within one rounding to `dtype`, plus `slack` of the arithmetic's on `scale`."""
    assert got.dtype == dtype and got.shape == want.shape
    scale = np.abs(want) + np.sqrt(np.mean(np.square(want))) if scale is None else scale
    wide = limits("float64" if dtype == np.float64 else "float32")
    if dtype == np.float64:
        slack *= 8  # the answer is float64 too, and PyTorch's long sums drift further than ours
    elif dtype.itemsize == 2:
        slack = max(slack, 64)  # quicker exponentials, still under 1% of a rounding to 16 bits
    allowed = limits(dtype).roundoff * np.abs(want) + limits(dtype).smallest_subnormal
    allowed = allowed + slack * (wide.roundoff * scale + wide.smallest_subnormal)
    ratio = np.abs(host(got) - want) / allowed
    worst = np.unravel_index(np.argmax(ratio), ratio.shape)
    assert ratio[worst] <= 1, (
        f"{ratio[worst]:.3g} times the limit at {worst}: {host(got)[worst]}, not {want[worst]}"
    )


def norm_formula(norm, fixed=None):
    def formula(x, weight, bias):
        mean, var = (None, None) if fixed is None else (torch.tensor(host(moment)) for moment in fixed)
        shape = x.shape[x.ndim - norm.size :]
        if norm.kind == "group":
            y = F.group_norm(x, norm.size, eps=norm.eps)
        elif norm.kind == "layer":
            y = F.layer_norm(x, shape, eps=norm.eps)
        elif norm.kind == "rms":
            y = F.rms_norm(x, shape, eps=norm.eps)
        else:
            function = F.batch_norm if norm.kind == "batch" else F.instance_norm
            y = function(x, mean, var, None, None, fixed is None, 0.0, norm.eps)
        if norm.kind not in ("layer", "rms"):
            shape = (-1,) + (1,) * (x.ndim - 2)
        y = y if weight is None else y * weight.reshape(shape)
        return ACTIVATIONS[norm.activation](y if bias is None else y + bias.reshape(shape))

    return formula


def norm_operands(norm, shape, dtype, mean=0.5):
    """x, dy, weight and bias."""
    sizes = shape[len(shape) - norm.size :] if norm.kind in ("layer", "rms") else shape[1:2]
    x, dy = draw(shape, dtype, 1, mean, 2.0), draw(shape, dtype, 2)
    return x, dy, draw(sizes, dtype, 3, 1.0, 0.3), draw(sizes, dtype, 4)


def run_norm(norm, x, dy, weight, bias, fixed=None):
    y, stats = normalize(x, weight, bias, norm, fixed)
    return y, *normalize_backward(x, dy, weight, bias, norm, stats)


def check_norm(norm, x, dy, weight, bias, fixed=None, slack=32.0):
    results = run_norm(norm, x, dy, weight, bias, fixed)
    answers = exact(norm_formula(norm, fixed), dy, x, weight, bias)
    for got, want, like in zip(results, answers, (x, x, weight, bias), strict=True):
        if like is None:
            assert got is None
        else:
            # Gradients are sums that may cancel, so their error goes by the size of the terms.
            terms = np.sqrt(x.size / like.size)
            assert_rounded(got, want, like.dtype, slack, np.abs(want) + np.sqrt(np.mean(want**2)) + terms)


def check_softmax(x, dy, axis, log):
    y = softmax(x, axis, log)
    wide = torch.tensor(host(x))
    want = (F.log_softmax if log else F.softmax)(wide, axis).numpy()
    below_peak = (wide.amax(axis, keepdim=True) - wide).numpy()  # exp enlarges the rounding of its argument
    assert_rounded(y, want, x.dtype, scale=1 + np.abs(want) if log else want * (2 + below_peak))

    backward = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    want = backward(torch.tensor(host(dy)), torch.tensor(host(y)), axis, torch.float64).numpy()
    spread = np.exp(host(y)) * np.sqrt(x.shape[axis]) * (1 - host(y)) + 1 if log else host(y)
    assert_rounded(softmax_backward(y, dy, axis, log), want, x.dtype, scale=np.abs(want) + 2 * spread)
