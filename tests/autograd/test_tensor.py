import copy
import pickle

import numpy as np
import pytest
import torch

import gradlab as gl
from gradlab import nn
from gradlab.autograd.random import using_generator
from gradlab.backend.devices import DeviceError, why_no_gpu
from tests.autograd.oracle import every_dtype, normal


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, "float32"),
        ([[1, 2.5]], "float32"),
        ([1, 2], "int64"),
        ([True], "bool"),
        (np.ones(2), "float64"),
        ([np.ones(2)], "float64"),
        (np.ones(2, ">f4"), "float32"),
        (torch.ones(2, dtype=torch.bfloat16, requires_grad=True), "bfloat16"),
        (gl.ones(2, dtype="fp16"), "float16"),
    ],
)
def test_dtype_follows_the_data(data, dtype, device):
    x = gl.tensor(data, device=device)
    assert (x.dtype.name, x.device, x.requires_grad) == (dtype, device, False)
    assert x.tolist() == (data.tolist() if hasattr(data, "tolist") else np.array(data).tolist())


def test_tensor_copies_and_the_class_wraps():
    array = normal(2, 3).T
    assert gl.Tensor(array).data is array
    assert not np.shares_memory(gl.tensor(array).data, array)
    assert gl.tensor(array).data.strides == copy.deepcopy(gl.Tensor(array)).data.strides == array.strides


@every_dtype
def test_creation(dtype, device):
    options = {"device": device, "dtype": dtype}
    made = [gl.zeros(2, **options), gl.ones((2,), **options), gl.full(2, 2.5, **options)]
    made += [gl.arange(1, 4, 2, **options), gl.linspace(0, 1, 2, **options), gl.eye(2, **options)[1]]
    made.append(gl.ones_like(made[0]))
    assert [x.tolist() for x in made] == [[0, 0], [1, 1], [2.5, 2.5], [1, 3], [0, 1], [0, 1], [1, 1]]
    assert {(x.device, x.dtype.name) for x in made} == {(device, dtype)}


@every_dtype
def test_draws_do_not_depend_on_device_or_dtype(dtype, device):
    def draws(**options):
        gl.manual_seed(3)
        return gl.randn(9, **options), nn.dropout(gl.ones(99, **options)), gl.rand(9999, **options)

    ours, reference = draws(device=device, dtype=dtype), draws()
    assert [x.tolist() for x in ours[:2]] == [x.astype(dtype).tolist() for x in reference[:2]]
    np.testing.assert_allclose(ours[2].tolist(), reference[2].tolist(), atol=0.004)
    assert ours[2].max() < 1


def test_an_overriding_generator_leaves_the_others_alone():
    before = np.random.get_state()[1].copy()
    gl.manual_seed(0)
    expected = gl.randn(3).tolist()
    gl.manual_seed(0)
    with using_generator(np.random.default_rng(1)):
        gl.manual_seed(7)
        nn.Linear(2, 2)
    assert gl.randn(3).tolist() == expected
    np.testing.assert_array_equal(np.random.get_state()[1], before)


@every_dtype
def test_dlpack_shares_memory_both_ways(dtype, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("This PyTorch has no CUDA.")
    source = torch.arange(6, dtype=getattr(torch, dtype), device=device).reshape(2, 3).T
    x = gl.from_dlpack(source)
    back = torch.from_dlpack(x)
    assert (x.dtype.name, x.device, x.tolist()) == (dtype, device, source.tolist())
    assert (back.dtype, back.data_ptr(), back.stride()) == (source.dtype, source.data_ptr(), source.stride())
    assert torch.from_dlpack(x[::-1]).tolist() == source.flip(0).tolist()


def test_numpy_on_the_left_still_gives_a_tensor():
    x = gl.ones(2, requires_grad=True, dtype="float64")
    (np.eye(2) @ (np.float64(2) * (np.ones(2) - x))).sum().backward()
    assert x.grad.tolist() == [-2, -2]


def test_updates_in_place():
    weight = nn.Parameter([1.0, 2.0])
    memory = weight.data
    (weight * weight).sum().backward()
    with gl.no_grad():
        weight -= 0.25 * weight.grad
        weight[0] = 7
    assert (weight.data is memory, weight.tolist(), weight.requires_grad) == (True, [7, 1], True)
    weight.data -= weight.grad
    assert type(weight.data) is np.ndarray
    with pytest.raises(RuntimeError, match="no_grad"):
        weight[0] = 1


def test_an_update_does_not_spoil_what_backward_needs():
    x = gl.tensor([3.0], requires_grad=True)
    hidden = x * 1
    square = hidden * hidden
    hidden += 100
    (square + hidden).backward()
    assert x.grad.item() == 7


def test_printing_and_pickling():
    x = gl.tensor([1.5, 2], dtype="bfloat16", requires_grad=True)
    assert repr(pickle.loads(pickle.dumps(x))) == "tensor([1.5, 2. ], dtype=bfloat16, requires_grad=True)"
    assert f"{x[0]:.2f}" == "1.50"


def test_bad_data_is_explained():
    with pytest.raises(TypeError, match="real numbers"):
        gl.tensor(["a"])
    with pytest.raises(TypeError, match="Only floats have gradients"):
        gl.tensor([1], requires_grad=True)
    with pytest.raises(TypeError, match=r"gl\.tensor"):
        gl.Tensor([1.0])
    with pytest.raises(DeviceError, match="no such GPU"):
        gl.ones(1).to("cuda" if why_no_gpu() else "cuda:99")
