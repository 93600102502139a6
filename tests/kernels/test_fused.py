import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from gradlab import fused  # noqa: E402
from gradlab.backend.devices import DeviceError  # noqa: E402
from gradlab.fused import calls  # noqa: E402
from tests.kernels.steps import step  # noqa: E402

MODULES = [
    ("LayerNorm", ((5, 8),), {}, (3, 5, 8)),
    ("LayerNorm", (8,), {"bias": False, "eps": 0.1}, (3, 8)),
    ("RMSNorm", (8,), {}, (3, 8)),
    ("GroupNorm", (2, 6), {}, (3, 6, 5, 4)),
    ("BatchNorm1d", (6,), {"momentum": None}, (9, 6)),
    ("BatchNorm2d", (6,), {}, (3, 6, 5, 4)),
    ("BatchNorm3d", (6,), {"track_running_stats": False, "affine": False}, (3, 6, 2, 3, 2)),
    ("InstanceNorm1d", (6,), {}, (6, 9)),
    ("InstanceNorm2d", (6,), {"affine": True, "track_running_stats": True}, (3, 6, 5, 4)),
    ("InstanceNorm3d", (6,), {}, (3, 6, 2, 3, 2)),
    ("LeakyReLU", (0.2,), {"inplace": True}, (3, 8)),
    ("ELU", (0.5,), {}, (3, 8)),
    ("GELU", (), {"approximate": "tanh"}, (3, 8)),
    ("Softplus", (2.0,), {}, (3, 8)),
    ("Softmax", (1,), {}, (3, 8, 2)),
    ("LogSoftmax", (-1,), {}, (3, 8)),
    *((name, (), {}, (3, 8)) for name in ("ReLU", "GELU", "SiLU", "Mish", "Sigmoid", "Tanh")),
]


def test_the_table_has_every_drop_in():
    assert {row[0] for row in MODULES} == set(fused.__all__) - {"swap"}


@pytest.mark.parametrize(("name", "args", "options", "shape"), MODULES, ids=[row[0] for row in MODULES])
def test_trains_and_evaluates_as_the_original(device, name, args, options, shape):
    torch.manual_seed(0)
    theirs, ours = (
        getattr(package, name)(*args, **options).to(device, torch.float64) for package in (nn, fused)
    )
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    for training in (True, True, False):
        x, dy = torch.randn(2, *shape, dtype=torch.float64, device=device)
        torch.testing.assert_close(step(ours.train(training), x, dy), step(theirs.train(training), x, dy))


def test_rmsnorm_has_pytorchs_default_epsilon():
    x = torch.full((2, 8), 1e-3, dtype=torch.bfloat16)
    torch.testing.assert_close(fused.RMSNorm(8).bfloat16()(x), nn.RMSNorm(8).bfloat16()(x))


@pytest.mark.parametrize(
    ("activation", "after"), [("silu", nn.SiLU()), (nn.LeakyReLU(0.2), nn.LeakyReLU(0.2))]
)
def test_fused_activation_survives_copying(device, activation, after):
    ours = pickle.loads(pickle.dumps(copy.deepcopy(fused.GroupNorm(2, 4, activation=activation)))).to(device)
    x, dy = torch.randn(2, 3, 4, 9, device=device)
    torch.testing.assert_close(
        step(ours, x, dy), step(nn.Sequential(nn.GroupNorm(2, 4), after).to(device), x, dy)
    )


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_channels_last_under_autocast(device, half):
    torch.manual_seed(0)
    x, dy = (
        torch.randn(4, 8, 6, 6, device=device).to(half, memory_format=torch.channels_last) for _ in range(2)
    )
    with torch.autocast(device, half):
        ours, theirs = (step(package.BatchNorm2d(8).to(device), x, dy) for package in (fused, nn))
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0.02)
    assert ours[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_output_may_be_changed_in_place(device, dtype):
    x = torch.randn(3, 8, device=device, dtype=dtype, requires_grad=True)
    fused.LayerNorm(8, device=device, dtype=dtype)(x).relu_().sum().backward()
    assert x.grad.abs().sum() > 0


def test_an_empty_batch(device):
    x = torch.ones(0, 4, 3, device=device)
    ours, theirs = (
        step(nn.Sequential(p.LayerNorm(3), p.GELU(), p.Softmax(1)).to(device), x, x) for p in (fused, nn)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("name", "args", "options", "shape"), MODULES, ids=[row[0] for row in MODULES])
def test_compiles_into_one_graph(device, name, args, options, shape):
    torch.compiler.reset()
    options = options | {"momentum": 0.3} if "momentum" in options else options  # None reads the count
    theirs, ours = (getattr(it, name)(*args, **options).to(device, torch.float64) for it in (nn, fused))
    ours.compile(fullgraph=True, backend="aot_eager")
    for training in (True, False):
        x, dy = torch.randn(2, *shape, dtype=torch.float64, device=device)
        torch.testing.assert_close(step(ours.train(training), x, dy), step(theirs.train(training), x, dy))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"ends in \(8,\), not \(3, 7\)"):
        fused.LayerNorm(8, elementwise_affine=False)(torch.ones(3, 7))
    with pytest.raises(ValueError, match="one value"):
        fused.BatchNorm1d(3)(torch.ones(1, 3))
    with pytest.raises(TypeError, match="Cannot fuse Hardtanh"):
        fused.LayerNorm(8, activation=nn.Hardtanh())


@pytest.mark.parametrize(
    "layer", [fused.GELU(), fused.Softmax(-1), fused.LogSoftmax(0), fused.RMSNorm(8)], ids=str
)
def test_a_second_derivative(layer):
    x = torch.randn(3, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(layer.double(), x)


ONE_OF_EACH = {
    "layer": lambda: fused.LayerNorm(64),
    "group": lambda: fused.GroupNorm(2, 8),
    "batch": lambda: fused.BatchNorm2d(8),
    "batch-eval": lambda: fused.BatchNorm2d(8).eval(),
    "instance": lambda: fused.InstanceNorm2d(8, affine=True, track_running_stats=True),
    "gelu": fused.GELU,
    "softmax": lambda: fused.Softmax(-1),
}
LAYOUTS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "unaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
}


def gradients(module, x, dy):
    """Unlike `step`, this leaves the input where it lies."""
    x = x.detach().requires_grad_()
    y = module(x)
    return [y, *torch.autograd.grad(y, [x, *module.parameters()], dy), *module.buffers()]


@pytest.mark.gpu
@pytest.mark.parametrize("make", ONE_OF_EACH.values(), ids=ONE_OF_EACH)
def test_the_short_way_gives_the_bits_of_the_array_functions(make, monkeypatch):
    x, dy = torch.randn(2, 16, 8, 64, 64, device="cuda", dtype=torch.bfloat16)
    with monkeypatch.context() as patch:
        patch.delattr(calls, "as_array")
        short = gradients(make().cuda(), x, dy)
    for name in ("for_activation", "for_softmax", "for_norm"):
        monkeypatch.setattr(calls, name, lambda *_: None)
    torch.testing.assert_close(short, gradients(make().cuda(), x, dy), rtol=0, atol=0)


@pytest.mark.parametrize("make", ONE_OF_EACH.values(), ids=ONE_OF_EACH)
def test_any_layout_of_input_and_gradient(device, make):
    x, dy = torch.randn(2, 3, 8, 5, 64, device=device)
    want = gradients(make().to(device), x, dy)
    for lay in LAYOUTS.values():
        for operands in ((lay(x), dy), (x, lay(dy)), (lay(x), lay(dy))):
            torch.testing.assert_close(gradients(make().to(device), *operands), want, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_operands_that_a_kernel_would_misread_are_named():
    x = torch.ones(2, 4, 8, device="cuda")
    with pytest.raises(DeviceError, match="weight on cpu"):
        fused.LayerNorm(8)(x)
    with pytest.raises(TypeError, match="parameters are float64"):
        fused.LayerNorm(8).cuda().double()(x)
    with pytest.raises(ValueError, match=r"weight of shape \(4,\)"):
        fused.GroupNorm(2, 2).cuda()(x)
    with pytest.raises(ValueError, match=r"running_mean of shape \(4,\)"):
        fused.BatchNorm1d(2, affine=False).cuda()(x)
    with pytest.raises(TypeError, match="float input"):
        fused.ReLU()(x.int())


@pytest.mark.gpu
def test_runs_on_the_current_stream_and_in_a_graph():
    ours, theirs = fused.BatchNorm2d(4).cuda(), nn.BatchNorm2d(4).cuda()
    x, dy = torch.randn(2, 16, 4, 64, 64, device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(ours, x, dy)
    with torch.cuda.graph(graph, stream=side):  # records only what is launched on that stream
        results = step(ours, x, dy)
    x.normal_(3)
    graph.replay()
    torch.testing.assert_close(results[:4], step(theirs, x, dy)[:4], atol=1e-3, rtol=1e-4)


@pytest.mark.gpu
def test_allocates_only_the_output_and_only_from_pytorch():
    import cupy

    layer, x = fused.LayerNorm(1024).cuda(), torch.randn(4096, 1024, device="cuda")
    before, pool = torch.cuda.memory_allocated(), cupy.get_default_memory_pool().used_bytes()
    torch.cuda.reset_peak_memory_stats()
    y = layer(x)
    assert y.nbytes <= torch.cuda.max_memory_allocated() - before < 1.1 * y.nbytes
    assert cupy.get_default_memory_pool().used_bytes() <= pool
    del y
    assert torch.cuda.memory_allocated() <= before
