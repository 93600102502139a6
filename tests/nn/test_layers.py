import copy

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import gradlab as gl
from gradlab import nn
from tests.autograd.oracle import assert_near, check, every_dtype, exact, normal

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


def synchronized(ours, theirs, device="cpu", dtype="float64"):
    """Give both layers the same random state, and pair their parameters."""
    state = theirs.double().state_dict()
    for seed, (name, value) in enumerate(state.items()):
        if value.is_floating_point():
            values = normal(*value.shape, seed=seed) / 2
            value.copy_(torch.from_numpy(np.abs(values) + 0.5 if name.endswith("var") else values))
    ours.to(device, dtype).load_state_dict(state)
    theirs.load_state_dict(
        {name: torch.from_numpy(exact(value)) for name, value in ours.state_dict().items()}
    )
    return list(zip(ours.parameters(), theirs.parameters(), strict=True))


def check_layer(name, args, options, arrays, device="cpu", dtype="float64", training=True, **tolerance):
    ours, theirs = (getattr(library, name)(*args, **options).train(training) for library in (nn, torch.nn))
    check(ours, theirs, arrays, device, dtype, state=synchronized(ours, theirs, device, dtype), **tolerance)
    for key, value in theirs.state_dict().items():
        assert_near(ours.state_dict()[key], value, dtype, roundings=3)


def case(name, shape, *args, **options):
    label = f"{name}({', '.join([*map(str, args), *(f'{k}={v}' for k, v in options.items())])})"
    return pytest.param(name, args, options, shape, id=label)


LINE, IMAGE, VOLUME = (3, 4, 11), (2, 4, 7, 9), (2, 4, 5, 3, 6)
ACTIVATIONS = [
    *(case(name, LINE) for name in ["ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Mish", "Sigmoid", "Tanh"]),
    case("LeakyReLU", LINE, 0.2),
    case("ELU", LINE, 0.5),
    case("GELU", LINE, "tanh"),
    case("Softplus", LINE),
    case("Softplus", LINE, 2.0, 1.0),
]
NORMS = [
    case("BatchNorm1d", (5, 4), 4),
    case("BatchNorm1d", LINE, 4, momentum=None),
    case("BatchNorm2d", IMAGE, 4, eps=0.1, momentum=0.3, affine=False),
    case("BatchNorm3d", VOLUME, 4, track_running_stats=False),
    case("InstanceNorm1d", LINE, 4),
    case("InstanceNorm2d", IMAGE, 4, affine=True, track_running_stats=True),
    case("GroupNorm", VOLUME, 2, 4),
    case("GroupNorm", (3, 12), 2, 12, affine=False),
    case("LayerNorm", LINE, 11),
    case("LayerNorm", IMAGE, (7, 9), bias=False),
    case("RMSNorm", LINE, 11, eps=1e-3),
    case("RMSNorm", IMAGE, [7, 9], elementwise_affine=False),
]
OTHERS = [
    case("Linear", LINE, 11, 5),
    case("Linear", (11,), 11, 1, bias=False),
    case("Linear", (0, 3), 3, 2),
    case("Conv1d", LINE, 4, 3, 3, padding=1),
    case("Conv1d", LINE, 4, 6, 4, padding="same", dilation=3, groups=2),
    case("Conv1d", (4, 11), 4, 3, 3, padding=2, padding_mode="circular"),
    case("Conv2d", IMAGE, 4, 5, 3, padding=1),
    case("Conv2d", IMAGE, 4, 5, 1, bias=False),
    case("Conv2d", IMAGE, 4, 8, (3, 2), stride=(2, 3), padding=(3, 1), dilation=(1, 2), groups=4),
    case("Conv2d", IMAGE, 4, 3, 3, padding=1, padding_mode="replicate"),
    case("Conv2d", (2, 32, 41, 37), 32, 2, 3, padding=1),  # unfolded in several blocks
    case("Conv2d", (2, 4, 41, 37), 4, 64, 3, padding=1, groups=2),  # and so is its gradient
    case("Conv1d", (1, 32, 1500), 32, 32, 5, padding=2),  # blocks that split a row
    case("Conv2d", (0, 4, 3, 3), 4, 3, 3),
    case("Conv3d", VOLUME, 4, 2, (2, 3, 3), padding="valid", groups=2),
    case("ConvTranspose1d", LINE, 4, 6, 3, stride=3, padding=1, output_padding=2, groups=2),
    case("ConvTranspose2d", IMAGE, 4, 3, 2, stride=2),
    case("ConvTranspose2d", IMAGE, 4, 3, 3, output_padding=1, dilation=2),
    case("ConvTranspose3d", VOLUME, 4, 2, 3, stride=(1, 2, 1), padding=1, bias=False),
    case("MaxPool1d", LINE, 3, 2, 1, 2),
    case("MaxPool2d", IMAGE, 2),
    case("MaxPool2d", IMAGE, (3, 2), padding=1, ceil_mode=True),
    case("MaxPool2d", LINE, 2),
    case("MaxPool3d", VOLUME, 2, 1),
    case("AvgPool1d", LINE, 4, 3, 2, ceil_mode=True),
    case("AvgPool2d", IMAGE, 3, 2, 1, count_include_pad=False),
    case("AvgPool3d", VOLUME, 2),
    case("AdaptiveAvgPool1d", LINE, 4),
    case("AdaptiveAvgPool2d", IMAGE, 1),
    case("AdaptiveAvgPool2d", LINE, 3),
    case("AdaptiveAvgPool3d", VOLUME, (2, None, 7)),
    case("Upsample", IMAGE, scale_factor=2),
    case("Upsample", LINE, size=17),
    case("Upsample", LINE, scale_factor=1.7, mode="linear"),
    case("Upsample", IMAGE, size=(10, 4), mode="bilinear", align_corners=True),
    case("Upsample", VOLUME, scale_factor=2, mode="trilinear"),
    case("Flatten", VOLUME),
    case("Flatten", VOLUME, 0, 2),
    case("Identity", LINE),
]


@every_dtype
@pytest.mark.parametrize(("name", "args", "options", "shape"), ACTIVATIONS + OTHERS)
def test_layer_matches_pytorch(name, args, options, shape, dtype, device):
    roundings = 2 if "padding_mode" in options else 1  # such padding is an op of its own
    check_layer(name, args, options, [2 * normal(*shape)], device, dtype, roundings=roundings)


@every_dtype
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("name", "args", "options", "shape"), NORMS)
def test_norm_matches_pytorch(name, args, options, shape, training, dtype, device):
    check_layer(name, args, options, [2 * normal(*shape) + 1], device, dtype, training)


@every_dtype
@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax"])
def test_softmax_matches_pytorch(name, dtype, device):
    check_layer(name, (1,), {}, [normal(*LINE)], device, dtype, roundings=4)


@every_dtype
def test_embedding_matches_pytorch(dtype, device):
    check_layer("Embedding", (5, 3), {"padding_idx": -1}, [np.array([[0, 4, 2], [2, 2, 0]])], device, dtype)


@every_dtype
def test_max_pool_gives_a_tie_to_its_first_element(dtype, device):
    check_layer("MaxPool2d", (3, 2, 1), {}, [np.round(normal(*IMAGE))], device, dtype)


def test_pooling_passes_nan_on_and_spreads_no_infinity(device):
    x = gl.tensor([[[1, 2, np.nan, 4]]], requires_grad=True, device=device)
    y = nn.MaxPool(2)(x)
    y.backward([[[np.inf, 1]]])
    np.testing.assert_array_equal(y.numpy(), [[[2, np.nan]]])
    assert x.grad.tolist() == [[[0, np.inf, 1, 0]]]


@every_dtype
@pytest.mark.parametrize(
    ("activation", "twin"),
    [("relu", torch.nn.ReLU()), (nn.swish, torch.nn.SiLU()), (nn.LeakyReLU(0.3), torch.nn.LeakyReLU(0.3))],
)
def test_a_norm_at_six_axes_with_a_fused_activation(activation, twin, dtype, device):
    ours, theirs = nn.BatchNorm(3, activation=activation), torch.nn.BatchNorm1d(3)
    state = synchronized(ours, theirs, device, dtype)
    x = normal(2, 3, 2, 1, 3, 5)
    check(ours, lambda x: twin(theirs(x.flatten(2))).reshape(x.shape), [x], device, dtype, state=state)
    assert list(ours.children()) == []


@every_dtype
def test_rmsnorm_takes_pytorchs_default_epsilon(dtype, device):
    x = torch.full((1, 4), 1e-8 if dtype == "float64" else 2e-4, dtype=getattr(torch, dtype))
    y = nn.RMSNorm(4, device=device, dtype=dtype)(gl.tensor(x, device=device))
    assert_near(y, torch.nn.functional.rms_norm(x, (4,)).double(), dtype, roundings=2)


@pytest.mark.parametrize(
    ("name", "arguments", "shape"), [("AvgPool", [48], (2, 3, 48, 48)), ("Linear", [2**16, 3], (2, 2**16))]
)
def test_long_float32_sums_stay_accurate(name, arguments, shape, device):
    layer = getattr(nn, name)(*arguments).to(device)  # here, where the weights are seeded
    x = gl.tensor(np.abs(normal(*shape)), device=device, dtype="float32")
    for parameter in layer.parameters():
        parameter.data = abs(parameter.data)
    np.testing.assert_allclose(layer(x).numpy(), layer.double()(x.double()).numpy(), rtol=4e-7)


@st.composite
def geometries(draw):
    rank = draw(st.integers(1, 3))
    sizes, kernel, stride, padding, dilation = (
        draw(st.tuples(*[st.integers(low, high)] * rank))
        for low, high in [(1, 8), (1, 4), (1, 3), (0, 3), (1, 2)]
    )
    sizes = [
        max(n, d * (k - 1) + 1 - 2 * p) for n, k, p, d in zip(sizes, kernel, padding, dilation, strict=True)
    ]
    return rank, sizes, kernel, {"stride": stride, "padding": padding, "dilation": dilation}


@given(geometries(), st.integers(1, 2), st.integers(1, 3), st.integers(1, 3))
def test_any_convolution(geometry, groups, inputs, outputs):
    rank, sizes, kernel, options = geometry
    args, x = (inputs * groups, outputs * groups, kernel), normal(2, inputs * groups, *sizes)
    check_layer(f"Conv{rank}d", args, options | {"groups": groups}, [x], scale=1)
    x = normal(2, inputs * groups, *(size + 2 * p for size, p in zip(sizes, options["padding"], strict=True)))
    check_layer(f"ConvTranspose{rank}d", args, options | {"groups": groups}, [x], scale=1)


@given(geometries(), st.booleans(), st.booleans())
def test_any_pooling(geometry, ceil_mode, count_include_pad):
    rank, sizes, kernel, options = geometry
    x, dilation = normal(1, 2, *(size + 6 for size in sizes)), options.pop("dilation")
    padding = tuple(min(p, k // 2) for p, k in zip(options["padding"], kernel, strict=True))
    options |= {"padding": padding, "ceil_mode": ceil_mode}
    check_layer(f"MaxPool{rank}d", (kernel,), options | {"dilation": dilation}, [x])
    check_layer(f"AvgPool{rank}d", (kernel,), options | {"count_include_pad": count_include_pad}, [x])


@given(st.integers(1, 20), st.integers(1, 40), st.sampled_from(["nearest", "linear"]))
def test_any_resizing(size, new_size, mode):
    assume(size * new_size > 1)
    check_layer("Upsample", (new_size,), {"mode": mode}, [normal(1, 2, size)], scale=10)
    check_layer("AdaptiveAvgPool1d", (new_size,), {}, [normal(1, 2, size)], scale=1)


PADDING = np.arange(5) >= np.array([[5], [3]])
ATTENTION = {
    "plain": ({}, [(3, 2, 6), (5, 2, 6), (5, 2, 6)], {}),
    "masks": (
        {"batch_first": True, "bias": False},
        [(2, 3, 6), (2, 5, 6), (2, 5, 6)],
        {"key_padding_mask": PADDING, "attn_mask": ~np.tri(3, 5, dtype=bool)},
    ),
    "a float mask for each head": ({}, [(3, 2, 6), (5, 2, 6), (5, 2, 6)], {"attn_mask": normal(4, 3, 5)}),
    "unbatched, with other sizes and extra keys": (
        {"kdim": 4, "vdim": 3, "add_bias_kv": True, "add_zero_attn": True},
        [(3, 6), (5, 4), (5, 3)],
        {"key_padding_mask": PADDING[1]},
    ),
}


@every_dtype
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_matches_pytorch(name, dtype, device):
    options, shapes, masks = ATTENTION[name]
    ours, theirs = nn.MultiheadAttention(6, 2, **options), torch.nn.MultiheadAttention(6, 2, **options)
    state = synchronized(ours, theirs, device, dtype)
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)] + list(masks.values())

    def call(layer, result, **more):
        return lambda *x: layer(*x[:3], **dict(zip(masks, x[3:], strict=True)), **more)[result]

    for result, more in [(0, {}), (1, {}), (1, {"average_attn_weights": False})]:
        check(call(ours, result, **more), call(theirs, result, **more), arrays, device, dtype, 8, state)


def test_causal_self_attention(device):
    ours, theirs = nn.SelfAttention(6, 3, is_causal=True), torch.nn.MultiheadAttention(6, 3, batch_first=True)
    state, future = synchronized(ours, theirs, device), torch.ones(5, 5, dtype=bool).triu(1)
    check(ours, lambda x: theirs(x, x, x, attn_mask=future)[0], [normal(2, 5, 6)], device, state=state)


def test_skips_and_reshape(device):
    ours = nn.Chain(nn.Residual(nn.Tanh()), nn.SkipConcat(nn.Lambda(gl.exp)), nn.Reshape(2, -1))

    def theirs(x):
        x = x + x.tanh()
        return torch.cat([x.exp(), x], 1).reshape(3, 2, -1)

    check(ours, theirs, [normal(*LINE)], device)


@every_dtype
def test_dropout(dtype, device):
    gl.manual_seed(0)
    x, layer = gl.ones(10_000, requires_grad=True, device=device, dtype=dtype), nn.Dropout(0.75)
    y = layer(x)
    y.sum().backward()
    assert set(y.tolist()) == {0, 4}
    assert y.mean().item() == pytest.approx(1, abs=0.06)
    assert x.grad.tolist() == y.tolist()
    assert layer.eval()(x) is x
    assert not nn.Dropout(1)(x).any()


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Linear", (90, 80)),
        ("Conv2d", (20, 60, 3)),
        ("ConvTranspose2d", (20, 60, 3)),
        ("Embedding", (50, 50)),
        ("MultiheadAttention", (64, 2)),
        ("BatchNorm2d", (3,)),
    ],
)
def test_initial_weights_are_spread_like_pytorchs(name, args):
    gl.manual_seed(0), torch.manual_seed(0)
    ours, theirs = (getattr(library, name)(*args).state_dict() for library in (nn, torch.nn))
    assert list(ours) == list(theirs)
    for key, value in theirs.items():
        tolerance = 0.2 if key == "bias" else 0.05
        assert np.mean(exact(ours[key]) ** 2) ** 0.5 == pytest.approx(
            np.mean(exact(value) ** 2) ** 0.5, tolerance
        )


@pytest.mark.parametrize(("name", "args", "options", "shape"), ACTIVATIONS + NORMS + OTHERS)
def test_a_layer_prints_as_code_that_builds_it(name, args, options, shape):
    layer = getattr(nn, name)(*args, **options)
    rebuilt, x = eval(repr(layer), vars(nn).copy()), gl.randn(shape)
    rebuilt.load_state_dict(layer.state_dict())
    assert rebuilt(x).tolist() == copy.deepcopy(layer)(x).tolist()


def test_an_infinite_input_reaches_only_the_weights_that_read_it():
    layer, x = nn.Conv1d(1, 1, 3, padding=1), gl.tensor([[[np.inf, 1.0, 2.0]]], requires_grad=True)
    layer(x).sum().backward()
    assert layer.weight.grad.data.ravel().tolist() == [np.inf, np.inf, 3.0]
