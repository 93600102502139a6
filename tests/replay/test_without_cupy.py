"""PyTorch alone is enough to compare a model on its GPU."""

import subprocess
import sys

import pytest
import torch

from gradlab.backend import devices
from gradlab.frameworks.torch import Torch
from gradlab.frameworks.torch import devices as torch_devices
from tests.compare import cases
from tests.compare.models import HEALTHY, assert_clean, compare

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["float64", "no float64"])
def against(request, monkeypatch):
    """Hides CuPy. The second kind of GPU refuses float64, as Apple's do."""
    monkeypatch.setattr(devices, "_probe", lambda: (0, "CuPy is hidden."))
    if request.param == "float64":
        return "cuda/float64"
    leaf = Torch.leaf

    def narrow_leaf(self, array, requires_grad, form):
        if array.dtype == "float64" and str(form.device).startswith("cuda"):
            raise TypeError("This device has no float64.")
        return leaf(self, array, requires_grad, form)

    monkeypatch.setattr(Torch, "leaf", narrow_leaf)
    monkeypatch.setattr(torch_devices, "has_float64", lambda device: device == "cpu")
    return "cuda/float32"


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_models_are_clean(name, against):
    assert_clean(compare(*HEALTHY[name](), "cuda/bfloat16", against=against))


@pytest.mark.parametrize("name", cases.EXPECTED)
def test_faults_are_found(name, monkeypatch):
    example = cases.load("torch", name, device="cuda")
    monkeypatch.setattr(devices, "_probe", lambda: (0, "CuPy is hidden."))
    assert cases.errors(cases.compare(example)) == [cases.EXPECTED[name]]


def test_cupy_is_not_imported():
    code = """
import sys
sys.modules["cupy"] = None
import torch, gradlab as gl
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.GELU()).cuda()
report = gl.assert_close(model, torch.randn(4, 8).cuda(), torch.float16)
print(report.on, len(report.unjudged), report.environment["gpu"])
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.strip() == f"cuda/float16 0 {torch.cuda.get_device_name()}"
