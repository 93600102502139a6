import copy
import pickle

import numpy as np
import pytest
import torch

import gradlab as gl
from gradlab import nn
from gradlab.backend.devices import DeviceError


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(2, 2), nn.Chain(nn.BatchNorm(2), nn.Linear(2, 2))])
        self.blocks[1][1].weight = self.blocks[0].weight
        self.register_buffer("steps", np.arange(2))
        self.constant = gl.ones(2)

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


def test_names_and_ties():
    model = Tied()
    assert [name for name, _ in model.named_modules()] == [
        "",
        "blocks",
        "blocks.0",
        "blocks.1",
        "blocks.1.0",
        "blocks.1.1",
    ]
    assert "blocks.1.1.weight" in model.state_dict().keys() - dict(model.named_parameters()).keys()
    assert list(dict(model.named_buffers())) == ["steps", "blocks.1.0.running_mean", "blocks.1.0.running_var"]


def test_a_shared_parameter_gets_every_gradient():
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data[...] = 3
    nn.Chain(layer, layer)(gl.ones(1, 1)).backward()
    assert layer.weight.grad.item() == 6


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_ties_and_is_independent(clone, device):
    model = Tied().to(device)
    twin = clone(model)
    assert twin.blocks[1][1].weight is twin.blocks[0].weight
    assert isinstance(twin.blocks[0].weight, nn.Parameter)
    twin(gl.randn(4, 2, device=device)).sum().backward()
    assert all(p.grad is None for p in model.parameters())
    assert all(p.grad is not None for p in twin.parameters())
    assert not model.blocks[1][0].running_mean.any()


def test_to_converts_parameters_and_buffers_in_place(device):
    model = Tied()
    weight = model.blocks[0].weight
    model(gl.randn(4, 2)).sum().backward()
    assert model.to(device, "bf16") is model
    assert model.blocks[0].weight is weight
    for value in (weight, weight.grad, model.blocks[1][0].running_var):
        assert (value.device, value.dtype) == (device, gl.bfloat16)
    assert (model.steps.device, model.steps.dtype) == (device, np.int64)
    assert (model.constant.device, model.constant.dtype) == ("cpu", gl.float32)


def test_running_statistics_change_in_place_and_only_in_training(device):
    layer, x = nn.BatchNorm(2).to(device), gl.ones(3, 2, device=device)
    memory = layer.running_mean.data
    layer(x), layer.eval()(x)
    assert layer.running_mean.data is memory
    assert memory.tolist() == pytest.approx([0.1, 0.1])


def test_attributes_are_read_from_the_registries():
    layer = nn.Linear(1, 1)
    layer._parameters |= {"weight": gl.full((1, 1), 2.0), "bias": None}
    assert layer(np.ones((1, 1), "float32")).item() == 2
    layer._call_impl = lambda x: "intercepted"
    assert layer(None) == "intercepted"
    with pytest.raises(TypeError, match=r"Use nn\.Parameter"):
        layer.weight = gl.ones(1, 1)


def test_a_state_that_does_not_fit_changes_nothing():
    layer = nn.Linear(2, 2)
    before = layer.bias.tolist()
    with pytest.raises(ValueError, match=r"'weight' has shape \(3,\), not \(2, 2\); 'x' is not in the model"):
        layer.load_state_dict({"bias": np.zeros(2), "weight": np.zeros(3), "x": 1})
    assert layer.bias.tolist() == before
    layer.load_state_dict({"bias": [1, 2]}, strict=False)
    assert layer.bias.tolist() == [1, 2]


def test_a_chain_is_edited_like_a_list():
    chain = nn.Chain(nn.ReLU(), nn.Tanh()).append(nn.Linear(2, 3, bias=False))
    chain.insert(0, nn.Residual(gl.exp))
    del chain[1]
    chain[1] = nn.GELU("tanh")
    assert repr(chain) == (
        "Chain(\n  (0): Residual(\n    (0): Lambda(exp)\n  )\n  (1): GELU(approximate='tanh')\n"
        "  (2): Linear(2, 3, bias=False)\n)"
    )
    assert list(chain[1:]) == [chain[1], chain[-1]]
    assert isinstance(nn.Chain({"squash": nn.Tanh()}).squash, nn.Tanh)


def test_float64_input_names_the_layer_and_the_fix(device):
    with pytest.raises(TypeError) as error:
        Tied().to(device)(gl.tensor(np.ones((4, 2)), device=device))
    assert str(error.value) == (
        "In layer 'blocks.0' (Linear): `linear` got a float64 input but float32 weights. Cast the input with "
        "x.astype('float32'), or the model with model.to(dtype='float64')."
    )


@pytest.mark.gpu
def test_mixed_devices_name_the_layer_and_the_fix():
    model = Tied().to("cuda")
    model.blocks[1][0].running_mean = gl.zeros(2)
    with pytest.raises(DeviceError, match=r"In layer 'blocks.1.0' \(BatchNorm\).*model.to\('cuda'\)"):
        model(gl.ones(4, 2, device="cuda"))
    with pytest.raises(DeviceError, match=r"In layer '0' \(Lambda\): `add` got values on two devices"):
        nn.Chain(lambda x: x + gl.tensor(1e-7))(gl.ones(2, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer", [nn.BatchNorm(8, activation="relu"), nn.LayerNorm(64), nn.Mish(), nn.Softmax()]
)
def test_norms_and_activations_can_be_captured_in_a_graph(layer):
    import cupy

    layer, x = layer.to("cuda"), gl.randn(4, 8, 64, device="cuda", requires_grad=True)
    cotangent = gl.randn(4, 8, 64, device="cuda")
    cupy.cuda.Device().synchronize()

    def step():
        x.grad = None
        layer.zero_grad()
        layer(x).backward(cotangent)

    with cupy.cuda.Stream(non_blocking=True) as stream:
        step()
        expected = x.grad.tolist()
        stream.begin_capture()
        step()
        graph = stream.end_capture()
        x.grad.data.fill(0)
        graph.launch()
        assert x.grad.tolist() == expected


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.Linear(3, 2), (2, 4), "needs 3 features"),
        (nn.Conv2d(3, 2, 3), (1, 4, 5, 5), r"shape \(N, 3, H, W\)"),
        (nn.Conv2d(3, 2, 3), (1, 3, 2, 5), "does not fit"),
        (nn.MaxPool(2), (2, 4), "at least 3 axes"),
        (nn.MaxPool((2, 2)), (2, 4, 4), "kernel_size"),
        (nn.BatchNorm(3), (1, 3), "one value for each mean"),
        (nn.GroupNorm(1, 3), (2, 4), "num_channels"),
        (nn.LayerNorm(3), (2, 4), "normalized_shape"),
        (nn.Reshape(2, 4), (2, 4), "keeps the batch axis"),
        (nn.Residual(nn.Linear(4, 1)), (2, 4), "keep its input's shape"),
        (nn.Embedding(3, 2), (2,), "integer indices"),
        (nn.Softmax(2), (2, 4), "axis 2"),
    ],
)
def test_a_wrong_input_names_the_layer(layer, shape, message):
    with pytest.raises(
        (TypeError, ValueError), match=rf"In layer '1' \({type(layer).__name__}\): .*{message}"
    ):
        nn.Chain(nn.Identity(), layer)(gl.ones(shape))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(0, 2), "in_features must be a whole number"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "divisible by groups"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), "each of 2 axes"),
        (lambda: nn.Conv1d(3, 4, 3, 2, "same"), "stride of 1"),
        (lambda: nn.ConvTranspose1d(3, 4, 3, output_padding=1), "output_padding"),
        (lambda: nn.MaxPool(2, padding=2), "at most half"),
        (lambda: nn.GroupNorm(3, 4), "divisible by num_groups"),
        (lambda: nn.LayerNorm(3, activation="rellu"), "Unknown activation 'rellu'"),
        (lambda: nn.Dropout(1.5), "from 0 to 1"),
        (lambda: nn.Upsample(), "size or scale_factor"),
        (lambda: nn.MultiheadAttention(5, 2), "divisible by num_heads"),
        (lambda: nn.Chain(nn.ReLU), r"Write ReLU\(...\)"),
        (lambda: nn.Chain(torch.nn.ReLU()), "PyTorch's"),
        (lambda: nn.Linear(1, 1).to("int32"), "not a float type"),
    ],
)
def test_a_wrong_argument_is_explained(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
