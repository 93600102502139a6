"""Checks a function's value and gradients against PyTorch's in float64, from the same rounded inputs."""

import numpy as np
import pytest
import torch

import gradlab as gl
from gradlab.backend.devices import to_device, to_numpy
from gradlab.backend.dtypes import as_dtype, is_float, limits
from gradlab.kernels.cast import cast

every_dtype = pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape))


def place(array, device, dtype, contiguous=True):
    """If not contiguous, its axes are reversed in memory, with a gap after each value."""
    array = np.asarray(array)
    array = cast(array, as_dtype(dtype)) if is_float(array.dtype) else array
    if contiguous:
        return to_device(array.copy(), device)
    return to_device(np.ascontiguousarray(np.stack([array.T, array.T], -1)), device)[..., 0].T


def exact(value):
    array = value.detach().numpy() if isinstance(value, torch.Tensor) else to_numpy(gl.Tensor(value).data)
    return array.astype(np.float64) if is_float(array.dtype) else array.copy()


def to_torch(value):
    result = torch.from_numpy(exact(value))
    return result.requires_grad_(result.is_floating_point())


def assert_near(got, expected, dtype, roundings=1, scale=0):
    """Half types may round `roundings` times. There is also the error of the wider arithmetic."""
    got, expected, info = exact(got), exact(expected), limits(dtype)
    assert got.shape == expected.shape
    size = max(scale, np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0))
    arithmetic = 64 * min(info.roundoff, limits("float32").roundoff) * size
    cancelled = (roundings - 1) * info.roundoff * size
    np.testing.assert_allclose(
        got, expected, rtol=info.roundoff, atol=arithmetic + cancelled + info.smallest_subnormal
    )


def check(ours, theirs, arrays, device="cpu", dtype="float64", roundings=1, state=(), scale=0):
    """`state` pairs our parameters with PyTorch's, whose gradients are compared too."""
    for contiguous in (True, False):
        placed = [place(array, device, dtype, contiguous) for array in arrays]
        inputs = [gl.Tensor(array, is_float(array.dtype)) for array in placed]
        twins = [to_torch(array) for array in placed]
        for parameter, twin in state:
            parameter.grad = twin.grad = None

        y, expected = ours(*inputs), theirs(*twins)
        assert y.device == device
        assert y.dtype == (as_dtype(dtype) if expected.is_floating_point() else exact(expected).dtype)
        assert_near(y, expected, dtype, roundings, scale)
        assert y.requires_grad == expected.requires_grad
        if y.requires_grad:
            cotangent = place(normal(*y.shape, seed=99), device, dtype, contiguous)
            before = exact(cotangent)
            y.backward(cotangent)
            expected.backward(torch.from_numpy(before))
            np.testing.assert_array_equal(exact(cotangent), before)
        for x, twin in [*zip(inputs, twins, strict=True), *state]:
            np.testing.assert_array_equal(exact(x), exact(twin), "an input was changed")
            assert (x.grad is None) == (twin.grad is None)
            if x.grad is not None:
                assert (x.grad.dtype, x.grad.device) == (x.dtype, device)
                assert_near(x.grad, twin.grad, dtype, roundings, scale)
