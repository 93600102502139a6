from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from gradlab.backend.devices import DeviceError
from gradlab.backend.dtypes import bfloat16, float16, float32, float64
from gradlab.kernels.activations import Activation
from gradlab.kernels.norms import Norm, normalize, update_running
from tests.kernels.reference import (
    ACTIVATIONS,
    assert_rounded,
    check_norm,
    draw,
    host,
    norm_operands,
    run_norm,
    send,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LAYER, RMS, BATCH, INSTANCE = (Norm(kind, 1e-5) for kind in ("layer", "rms", "batch", "instance"))
GROUP = Norm("group", 1e-5, 2)

# For each layout: teams within a warp, within a block and of several blocks, with packs and without.
CASES = [
    (LAYER, (301, 7)),
    (LAYER, (37, 1027)),
    (LAYER, (67, 1024)),
    (LAYER, (5, 12_000)),
    (Norm("layer", 1e-3, 2), (3, 10, 7001)),
    (RMS, (3, 5, 17)),
    (RMS, (3, 80_000)),
    (GROUP, (9, 12)),
    (GROUP, (5, 6, 7, 7)),
    (GROUP, (3, 10, 48, 48)),
    (GROUP, (2, 6, 20_002)),
    (INSTANCE, (3, 5, 17)),
    (INSTANCE, (2, 3, 40, 40, 48)),
    (BATCH, (17, 3)),
    (BATCH, (40, 1027)),
    (BATCH, (3001, 136)),
    (BATCH, (5, 3, 7, 7)),
    (BATCH, (33, 3, 56, 56)),
]
ONE_OF_EACH = [(LAYER, (9, 600)), (RMS, (9, 600)), (GROUP, (4, 6, 96)), (INSTANCE, (4, 6, 96))]
ONE_OF_EACH += [(BATCH, (4, 6, 96)), (BATCH, (300, 12))]


def cases(table):
    return pytest.mark.parametrize(("norm", "shape"), table, ids=[f"{n.kind}{shape}" for n, shape in table])


@cases(CASES)
def test_matches_pytorch(any_card, dtype, norm, shape):
    norm = replace(norm, activation=Activation("silu"))
    check_norm(norm, *send(any_card, *norm_operands(norm, shape, dtype)))


@given(
    norm=st.sampled_from([LAYER, RMS, BATCH, INSTANCE, GROUP]),
    shape=st.tuples(st.integers(1, 5), st.sampled_from([2, 4, 6]), st.integers(1, 4), st.integers(5, 9)),
    activation=st.sampled_from(list(ACTIVATIONS)),
)
def test_any_shape_and_activation(norm, shape, activation):
    norm = replace(norm, activation=activation)
    check_norm(norm, *norm_operands(norm, shape, float64))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: f"{a.name}-{a.parameter}")
def test_every_activation_fuses(device, activation):
    norm = replace(GROUP, activation=activation)
    check_norm(norm, *send(device, *norm_operands(norm, (3, 4, 24), float32)))


@cases(ONE_OF_EACH)
@pytest.mark.parametrize("given", ["", "weight", "bias"])
def test_weight_and_bias_are_optional(device, norm, shape, given):
    x, dy, weight, bias = send(device, *norm_operands(norm, shape, float32))
    check_norm(norm, x, dy, weight if given == "weight" else None, bias if given == "bias" else None)


@cases(ONE_OF_EACH)
def test_float32_parameters_with_a_half_input(device, norm, shape):
    x, dy, weight, bias = norm_operands(norm, shape, float32)
    check_norm(norm, *send(device, x.astype(bfloat16), dy.astype(bfloat16), weight, bias))


@cases([(BATCH, (33, 3, 56, 56)), (BATCH, (3001, 136)), (INSTANCE, (4, 6, 17))])
def test_eval_mode(any_card, dtype, norm, shape):
    fixed = send(any_card, draw(shape[1], dtype, 5), draw(shape[1], dtype, 6, 3.0, 0.3))
    check_norm(norm, *send(any_card, *norm_operands(norm, shape, dtype)), fixed=fixed)


@cases(ONE_OF_EACH)
def test_strided_and_unaligned_views(device, norm, shape):
    x, dy, weight, bias = norm_operands(norm, shape, float16)
    shifted = [np.concatenate([a.ravel()[:1], a.ravel()]) for a in (x, weight)]
    x_buffer, weight, dy, bias = send(device, *shifted, np.asfortranarray(dy), bias.repeat(2))
    check_norm(norm, x_buffer[1:].reshape(shape), dy, weight[1:], bias[::2])
    assert np.array_equal(host(x_buffer), host(shifted[0]))


@pytest.mark.parametrize("norm", [BATCH, GROUP, INSTANCE], ids=lambda norm: norm.kind)
def test_channels_last(device, norm):
    x, *others = norm_operands(norm, (5, 8, 9, 7), float32)
    check_norm(norm, *send(device, x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2), *others))


@cases([(LAYER, (4, 50_000)), (GROUP, (2, 4, 9000)), (BATCH, (100_000, 4)), (BATCH, (50, 2, 999))])
@pytest.mark.parametrize("trap", ["large mean", "outlier first"])
def test_statistics_are_sound(device, norm, shape, trap):
    x = draw(shape, float32, mean=1e4 if trap == "large mean" else 0)
    x.flat[0] = 1e4
    _, stats = normalize(*send(device, x), None, None, norm)
    sets, axes = host(x).reshape(norm.layout(shape)), (0, 2, 3) if norm is BATCH else (2, 3)
    mean, var = sets.mean(axes), sets.var(axes)
    assert_rounded(stats.mean, mean, float32, slack=4, scale=np.abs(mean) + np.sqrt(var))
    assert np.allclose(host(stats.var), var, rtol=5e-5 if trap == "large mean" else 1e-6, atol=0)


def test_subnormal_gradients_are_kept(device):
    x, dy, _, _ = norm_operands(LAYER, (4, 64), float32)
    dx, tiny_dx = (host(run_norm(LAYER, *send(device, x, d), None, None)[1]) for d in (dy, dy * 2.0**-130))
    assert np.allclose(tiny_dx * 2.0**130, dx, atol=1e-3)


@cases([(LAYER, (3, 40_000)), (BATCH, (9000, 3)), (GROUP, (3, 4, 9000))])
def test_a_nan_spoils_its_own_set_only(device, norm, shape):
    x = draw(shape, float32)
    x.reshape(-1).view(np.int32)[0] = -1  # the very NaN that marks an empty mailbox
    y, dx, _, _ = run_norm(norm, *send(device, x, x), None, None)
    count = normalize(x, None, None, norm)[1].count
    assert np.isnan(host(y)).sum() == np.isnan(host(dx)).sum() == count


@cases([(LAYER, (0, 4)), (RMS, (4, 0)), (BATCH, (0, 4)), (GROUP, (0, 4, 3)), (INSTANCE, (2, 4, 0))])
def test_empty(device, dtype, norm, shape):
    y, dx, dweight, dbias = run_norm(norm, *send(device, *norm_operands(norm, shape, dtype)))
    assert y.shape == dx.shape == shape and y.dtype == dx.dtype == dweight.dtype == dtype
    assert not host(dweight).any() and not host(dbias).any()


def test_a_set_of_one_element_gives_the_bias(device):
    x, dy, weight, bias = send(device, *norm_operands(LAYER, (5, 1), float32))
    y, dx, _, _ = run_norm(LAYER, x, dy, weight, bias)
    assert (host(y) == host(bias)).all() and np.abs(host(dx)).max() < 1e-4


@pytest.mark.parametrize(("norm", "peer"), [(BATCH, F.batch_norm), (INSTANCE, F.instance_norm)])
def test_running_statistics_move_as_pytorchs(device, dtype, norm, peer):
    x, mean, var = send(device, draw((4, 3, 5), dtype), draw(3, dtype, 1), draw(3, dtype, 2, 3.0))
    want = [torch.tensor(host(array)) for array in (mean, var)]
    peer(torch.tensor(host(x)), *want, None, None, True, 0.3)
    update_running(mean, var, normalize(x, None, None, norm)[1], 0.3)
    assert_rounded(mean, want[0].numpy(), dtype)
    assert_rounded(var, want[1].numpy(), dtype)


def test_bad_arguments_are_named():
    x = np.ones((2, 3, 4), float32)
    with pytest.raises(ValueError, match="3 channels into 2 equal groups"):
        normalize(x, None, None, GROUP)
    with pytest.raises(ValueError, match=r"weight of shape \(4,\), not \(3,\)"):
        normalize(x, np.ones(3, float32), None, LAYER)
    with pytest.raises(TypeError, match="input is float32 and its parameters are float64"):
        normalize(x, np.ones(3), None, BATCH)
    with pytest.raises(ValueError, match=r"shape \(N, C, ...\)"):
        normalize(x[0, 0], None, None, BATCH)


@pytest.mark.gpu
def test_a_weight_left_on_the_cpu_is_named():
    with pytest.raises(DeviceError, match="weight on cpu"):
        normalize(*send("cuda", np.ones((2, 3))), np.ones(3), None, BATCH)
