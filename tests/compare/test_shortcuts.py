"""Work that a trial spares itself must change no result."""

import numpy as np
import pytest
import torch
from torch import nn

from gradlab.backend import Config
from gradlab.backend.devices import to_device
from gradlab.kernels.layout import differing
from gradlab.replay.run import Run
from tests.compare.cases import errors
from tests.compare.models import HEALTHY, assert_clean, compare, randn
from tests.compare.torch_faults import Fn


def tensors(report, layer, phase):
    return report.tensors(next(it for it in report.steps if (it.layer, it.phase) == (layer, phase)))


def test_a_float32_constant_is_lifted_in_backward_too(device):
    matrix, x = randn(8, 8).to(device), randn(4, 8)
    model = nn.Sequential(Fn(lambda x: x.float() @ matrix))
    report = compare(model, x, device, against=device, loss=lambda y: y.sum())
    assert_clean(report)
    exact = tensors(report, "0", "backward")["input"].exact
    np.testing.assert_allclose(exact, matrix.double().sum(1).expand(4, 8).cpu(), rtol=1e-13)


def test_a_hook_that_rounds_the_gradient_is_found(device):
    def hooked(x):
        y = x.sin()
        y.register_hook(lambda grad: grad.bfloat16().to(grad.dtype))
        return y * 3

    report = compare(nn.Sequential(nn.Linear(8, 8), Fn(hooked)), randn(4, 8), device)
    assert errors(report) == [("1", "backward", "precision_loss")]


@pytest.mark.parametrize("idle", [nn.Identity(), nn.Dropout().eval(), nn.Flatten()], ids=str)
def test_an_idle_layer_shows_the_values_that_pass_through_it(idle, device):
    x = randn(4, 8)
    model = nn.Sequential(nn.Tanh(), idle)
    report = compare(model, x, f"{device}/float16", loss=lambda y: y.square().sum())
    assert_clean(report)
    for phase, name, factor in (("forward", "output", 1), ("backward", "input", 2)):
        values = tensors(report, "1", phase)[name]
        np.testing.assert_array_equal(values.tested, factor * x.half().to(device).tanh().cpu())
        np.testing.assert_array_equal(values.exact, values.tested)
        np.testing.assert_allclose(values.reference, factor * x.double().tanh(), rtol=1e-13)


@pytest.mark.parametrize("name", ["language", "post-norm", "channels last", "recurrent"])
def test_a_healthy_layer_of_autograds_own_ops_is_never_replayed_as_tested(name, device, monkeypatch):
    dtypes, replay = set(), Run.replay

    def counted(run, call, feed, options):
        dtypes.add(options.dtype if call.builtin else np.dtype("float64"))
        return replay(run, call, feed, options)

    monkeypatch.setattr(Run, "replay", counted)
    model, inputs = HEALTHY[name]()
    assert_clean(compare(model, inputs, f"{device}/bfloat16"))
    assert dtypes == {np.dtype("float64")}


def test_differing_pairs_are_named_in_order(device):
    a = np.arange(12.0).reshape(3, 4)
    pairs = {
        "same": (a, a.copy()),
        "sign of zero": (a, np.where(a == 0, -0.0, a)),
        "another layout": (a, np.asfortranarray(a)),
        "another dtype": (a, a.astype(np.float32)),
        "NaN in both": (a * np.nan, a * np.nan),
        "empty": (a[:0], a[:0].copy()),
        "last element": (a, np.minimum(a, 10)),
    }
    sent = {name: tuple(to_device(it, device) for it in pair) for name, pair in pairs.items()}
    assert differing(sent) == ["sign of zero", "another dtype", "last element"]


@pytest.mark.gpu
@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_is_told_for_each_of_several_like_layers(tf32):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no TF32")
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    report = compare(model, randn(64, 64), Config("cuda", "float32", tf32=tf32))
    assert report.ok
    assert {step.dtype for step in report.steps} == {"tf32" if tf32 else "float32"}
