"""A real Triton kernel: it has no CPU path, and computes in float32 whatever it is given."""

import copy

import pytest
from torch import nn

from tests.compare.cases import errors
from tests.compare.models import compare, randn

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("trusted", [False, True], ids=["alone", "with a reference model"]),
]


def diagnose(fault, dtype, trusted, size=1):
    pytest.importorskip("triton")
    from tests.compare.triton_layers import RMSNorm

    model = nn.Sequential(nn.Linear(80, 80), RMSNorm(fault), nn.Linear(80, 4))
    reference = copy.deepcopy(model)
    reference[1] = nn.RMSNorm(80, eps=1e-5, elementwise_affine=False)
    return compare(
        model, randn(16, 80) * size, f"cuda/{dtype}", reference_model=reference if trusted else None
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_sound_kernel_is_clean(dtype, trusted):
    report = diagnose(None, dtype, trusted)
    assert report.ok and not report.unjudged, report.diagnosis


@pytest.mark.parametrize(
    ("fault", "size", "phase", "causes"),
    [
        ("padded count", 1, "backward", {"wrong_backward"}),
        ("short grid", 1, "forward", {"nondeterminism"}),
        ("narrow squares", 500, "forward", {"overflow", "mismatch", "unknown"}),  # its ops cannot be seen
    ],
)
def test_a_faulty_kernel_is_blamed(fault, size, phase, causes, trusted):
    report = diagnose(fault, "float16", trusted, size)
    assert report.culprit, report.diagnosis
    assert {layer for layer, *_ in errors(report)} == {"1"}, report.diagnosis
    assert report.culprit.phase == phase and report.culprit.cause in causes, report.diagnosis
