import copy
import math
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradlab as gl
from gradlab import fused
from gradlab.fused import functions
from tests.kernels.steps import step


class Residual(nn.Module):
    """As torchvision's, with one ReLU for two places."""

    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.ReLU(inplace=True)
        self.first, self.second = nn.BatchNorm2d(8), nn.BatchNorm2d(8)

    def forward(self, x):
        y = self.second(self.conv(self.relu(self.first(x))))
        y += x
        return self.relu(y)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.other, self.act, self.relu = (
            nn.BatchNorm2d(8),
            nn.BatchNorm2d(8),
            nn.SiLU(),
            nn.ReLU(True),
        )
        self.features, self.seen = nn.Sequential(nn.GroupNorm(2, 8), nn.ReLU(), nn.Tanh()), []


class Nested(Parent):
    def forward(self, x):
        self.seen.append(x.shape[0] + torch.rand(1).item())
        return F.relu(x + self.other(self.act(self.norm(x))), inplace=True)


class Projected(Parent):
    def forward(self, x):
        y = self.norm(x)
        if x.sum() > -1e9:
            x = self.other(x)
        y = y + x
        return self.relu(y)


class TwoNorms(Parent):
    def forward(self, x):
        return self.relu(self.norm(x) + self.other(x))


class Broadcast(Parent):
    def forward(self, x):
        y = self.norm(x)
        y += x[:1]
        y = self.relu(y)
        return self.act(self.other(y) + y)


class ReadTwice(Parent):
    def forward(self, x):
        y = self.norm(x)
        z = self.relu(y)
        return z + y


class Sometimes(Parent):
    def forward(self, x):
        y = self.norm(x)
        if self.training:
            y = self.act(y)
        z = self.other(y)
        z = self.act(z) if x.ndim > 9 else 1
        return y * z


class Sliced(Parent):
    def forward(self, x):
        return self.features[:1](x) + self.features(x)


PARENTS = {
    Nested: ["silu", "+relu"],
    Projected: ["identity", "+relu"],
    TwoNorms: ["identity", "+relu"],
    Broadcast: ["identity", "identity"],
    ReadTwice: ["identity"],
    Sometimes: ["identity", "identity"],
    Sliced: ["identity", "relu"],
}


def network(device):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), Residual(), nn.LayerNorm(6), nn.GELU("tanh")
    return nn.Sequential(*layers).to(device)


def kernels(model, *inputs):
    """The activation of each norm kernel that a call runs, with a + if it adds a residual."""
    seen, normalize = [], functions.normalize

    def spy(x, weight, bias, spec, *rest, residual=None):
        seen.append("+" * (residual is not None) + spec[3])
        return normalize(x, weight, bias, spec, *rest, residual=residual)

    with mock.patch.object(functions, "normalize", spy):
        model(*inputs)
    return seen


@pytest.mark.parametrize("compiled", [False, True])
def test_a_swapped_model_trains_as_the_original(device, compiled):
    theirs, ours = network(device).double(), fused.swap(network(device).double())
    x = torch.randn(4, 3, 8, 8, dtype=torch.float64, device=device)
    assert kernels(copy.deepcopy(ours), x) == ["silu", "relu", "+relu", "gelu_tanh"]
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours = pickle.loads(pickle.dumps(ours))
    if compiled:
        ours.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    x, dy = (torch.randn(4, *it, dtype=torch.float64, device=device) for it in ((3, 8, 8), (8, 6, 6)))
    for training in (True, False)[: 2 - compiled]:
        torch.testing.assert_close(step(ours.train(training), x, dy), step(theirs.train(training), x, dy))


@pytest.mark.parametrize("kind", PARENTS)
def test_only_a_result_that_nothing_else_reads_is_fused(kind, device):
    theirs, before = kind().to(device).double(), torch.get_rng_state()
    ours = fused.swap(copy.deepcopy(theirs))
    assert ours.seen == [] and torch.equal(before, torch.get_rng_state())
    x, dy = torch.randn(2, 4, 8, 5, 5, dtype=torch.float64, device=device)
    for training in (True, False):
        torch.testing.assert_close(step(ours.train(training), x, dy), step(theirs.train(training), x, dy))
    assert kernels(ours, x) == PARENTS[kind]


def hook_before(model, name, seen):
    model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0].clone()))


def hook_after(model, name, seen):
    model.get_submodule(name).register_forward_hook(lambda _, args, y: y * 1.5)


def replace_it(model, name, seen):
    parent, _, key = name.rpartition(".")
    setattr(model.get_submodule(parent), key, nn.Identity() if "conv" not in key else nn.Hardtanh())


def call_alone(model, name, seen):
    shape = (2, 8, 6, 6)
    seen.append(model.get_submodule(name)(torch.linspace(-2, 2, math.prod(shape)).double().view(shape)))


def slice_out(model, name, seen):
    seen.append(model[: int(name[0]) + 1](torch.linspace(-2, 2, 384).double().view(2, 3, 8, 8)))


NAMES = [name for name, _ in network("cpu").named_modules()][2:]
CHANGES = [hook_before, hook_after, replace_it, call_alone, slice_out]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(CHANGES), st.sampled_from(NAMES)), max_size=3), st.booleans())
def test_after_a_swap_every_module_behaves_as_before(changes, training):
    results = []
    for model in (network("cpu").double(), fused.swap(network("cpu").double())):
        seen, _ = [], torch.manual_seed(1)
        for change, name in changes:
            if name in dict(model.named_modules()):
                change(model.train(training), name, seen)
        x, dy = (torch.randn(4, *shape, dtype=torch.float64) for shape in ((3, 8, 8), (8, 6, 6)))
        results.append([*step(model, x, dy), *seen])
    torch.testing.assert_close(*results)


def test_converting_or_tracing_a_swapped_model_keeps_its_activations():
    x, original = torch.randn(4, 3, 8, 8), network("cpu").eval()
    for convert in (
        nn.SyncBatchNorm.convert_sync_batchnorm,
        torch.fx.symbolic_trace,
        partial(torch.jit.trace, example_inputs=x),
    ):
        torch.testing.assert_close(convert(fused.swap(copy.deepcopy(original))).eval()(x), original(x))


def test_torch_func_and_second_derivatives(device):
    results = []
    for model in (network(device).double().eval(), fused.swap(network(device).double().eval())):
        torch.manual_seed(1)
        x = torch.randn(2, 3, 8, 8, dtype=torch.float64, device=device, requires_grad=True)
        per_sample = torch.func.vmap(
            torch.func.grad(lambda row, model=model: model(row[None]).square().sum())
        )(x)
        results.append([per_sample])
        for training in (False, True):
            (slope,) = torch.autograd.grad(model.train(training)(x).square().sum(), x, create_graph=True)
            results[-1] += torch.autograd.grad(slope.square().sum(), [x, model[3].second.weight])
    torch.testing.assert_close(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "shape", [(3, 8, 5, 5), (64, 256, 28, 28), (50, 24, 33, 33), (500, 96, 7, 7)], ids=str
)
def test_the_residual_kernel_in_every_method(shape, layout, dtype):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.act = nn.BatchNorm2d(shape[1]), nn.LeakyReLU(0.1)

        def forward(self, x, residual):
            return self.act(self.norm(x) + residual)

    x, residual = (torch.randn(shape, device="cuda").to(dtype, memory_format=layout) for _ in range(2))
    ours, exact = fused.swap(Block().cuda()), Block().cuda().double()(x.double(), residual.double())
    assert kernels(ours, x, residual) == ["+leaky_relu"]
    torch.testing.assert_close(ours(x, residual), exact.to(dtype))


@pytest.mark.parametrize(("family", "swapped"), [("Llama", True), ("Qwen3", True), ("Gemma", False)])
def test_a_handwritten_rmsnorm_is_swapped_only_if_it_is_the_same_function(family, swapped, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=20, num_attention_heads=2, num_key_value_heads=2, **sizes
    )
    theirs, tokens = (
        transformers.AutoModel.from_config(config).to(device),
        torch.randint(20, (2, 5), device=device),
    )
    nn.init.normal_(theirs.norm.weight)
    ours = pickle.loads(pickle.dumps(fused.swap(copy.deepcopy(theirs))))
    assert bool(kernels(ours, tokens)) == swapped and isinstance(ours.norm, type(theirs.norm))
    torch.testing.assert_close(ours(tokens)[0], theirs(tokens)[0])
    assert (
        ours.norm(torch.ones(16, device=device).bfloat16()).dtype
        == theirs.norm(torch.ones(16, device=device).bfloat16()).dtype
    )


def test_observing_a_swapped_model_keeps_its_kernels(tmp_path):
    model, x = fused.swap(network("cpu")), torch.randn(4, 3, 8, 8)
    for observer in (gl.record(model), gl.watch(model, folder=tmp_path)):
        with observer:
            assert kernels(model, x) == ["silu", "relu", "+relu", "gelu_tanh"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_comparison_finds_it_clean_against_the_original(device, dtype):
    original, x = network("cpu"), torch.randn(4, 3, 8, 8)
    ours = fused.swap(copy.deepcopy(original))
    for reference in (None, original):
        report = gl.compare(ours, x, f"{device}/{dtype}", reference_model=reference)
        assert report.ok and not report.unjudged, report.diagnosis
    ours[3].first.eps = 0.1
    assert gl.compare(ours, x, f"{device}/{dtype}", reference_model=original).culprit.layer == "3"


class Overwriting(Parent):
    def forward(self, x):
        return self.relu(self.norm(x) + x.relu_())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_input_that_is_overwritten_before_the_addition(mode):
    theirs = Overwriting()
    ours = fused.swap(copy.deepcopy(theirs))
    with mode():
        x = torch.randn(4, 8, 5, 5)
        torch.testing.assert_close(ours(x.clone()), theirs(x.clone()))


def test_sync_batch_norm_cannot_drop_an_activation():
    with pytest.raises(TypeError, match="separate activation module"):
        nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(fused.BatchNorm2d(3, activation="relu")))
    assert not hasattr(fused.BatchNorm2d(3, activation="relu"), "qconfig")


def test_a_swapped_model_exports_with_stock_ops_and_runs_on_meta():
    original = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.GroupNorm(2, 4), nn.SiLU()).eval()
    model, x = fused.swap(copy.deepcopy(original)), torch.randn(2, 4, 3, 3)
    assert "FusedGroupNorm" in repr(model)
    program = torch.export.export(model, (x,))
    assert not [node for node in program.graph.nodes if "gradlab" in str(node.target)]
    torch.testing.assert_close(program.module()(x), original(x))
    assert model.to("meta")(x.to("meta")).shape == x.shape
