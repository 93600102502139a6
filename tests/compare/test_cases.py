import numpy as np
import pytest
import torch

import gradlab as gl
from gradlab.examples import faulty_layers
from tests.compare import cases, torch_faults
from tests.compare.cases import ENGINES, EXPECTED, compare, errors

pytestmark = pytest.mark.parametrize("engine", ENGINES)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_buried_fault_is_blamed_alone(engine, name, device):
    example, offset = cases.bury(engine, cases.load(engine, name, device=device))
    layer, phase, cause = EXPECTED[name]
    report = compare(example)
    assert errors(report) == [(cases.shifted(layer, offset), phase, cause)], report.diagnosis
    assert any(character.isdigit() for character in report.culprit.evidence)
    assert report.culprit.fix


@pytest.mark.parametrize("name", [*EXPECTED, "only_rounding"])
def test_a_sound_twin_is_clean(engine, name, device):
    example, _ = cases.bury(engine, cases.load(engine, name, sound=True, device=device))
    report = compare(example)
    assert not report.findings and not report.unjudged, report.diagnosis


@pytest.mark.parametrize(
    ("name", "kind", "value"),
    [
        ("rmsnorm_overflow", "dtype", "float32"),
        ("one_pass_variance", "dtype", "float64"),
        ("one_pass_variance", "builtin", "LayerNorm(4, eps=1e-05)"),
        ("naive_mish", "builtin", "Mish()"),
        ("vanishing_gradients", "loss_scale", 2**15),
    ],
)
def test_fixes_are_tried(engine, name, kind, value):
    culprit = compare(cases.load(engine, name)).culprit
    assert (kind, value, True) in [(it.kind, it.value, it.worked) for it in culprit.remedies]
    assert "rerun" in culprit.fix


def test_the_offered_dtype_mends_the_model(engine):
    example = cases.load(engine, "rmsnorm_overflow")
    assert compare(example, on=gl.Config("cpu", "float16", layers={"0": "float32"})).ok


def test_the_failing_op_has_its_values_and_source_line(engine):
    report = compare(cases.load(engine, "rmsnorm_overflow"))
    code, file = {"gradlab": ("x * x", "faulty_layers.py"), "torch": ("h.pow(2)", "torch_faults.py")}[engine]
    assert f"`{code}` reached 90,000, above the float16 maximum of 65,504" in report.culprit.evidence
    assert report.culprit.source.startswith(f"{file}:")
    [guilty] = [op for op in report.steps[0].ops if op.guilty]
    assert (guilty.code, guilty.exact_largest, guilty.nonfinite) == (code, 90_000, 1)


@pytest.mark.parametrize("first", ["rmsnorm_overflow", "linear_overflow", "masked_softmax"])
def test_a_second_fault_is_found_behind_the_first(engine, first):
    example = cases.load(engine, first)
    wrong = (
        faulty_layers.Apply(faulty_layers.Angle, False) if engine == "gradlab" else torch_faults.atan2(False)
    )
    example.model.append(ENGINES[engine][0].Linear(8 if first == "rmsnorm_overflow" else 4, 2)).append(wrong)
    last = str(len(example.model) - 1)
    assert errors(compare(example)) == [EXPECTED[first], (last, "backward", "wrong_backward")]


def test_a_backward_fault_is_found_before_one_that_makes_nan(engine):
    example = cases.load(engine, "atan2_backward")
    example.inputs = np.array([[0.0, 2.0], [1.0, 2.0]])
    example.model.append(cases.load(engine, "length_at_zero").model[0])
    assert errors(compare(example)) == [("1", "backward", "singularity"), ("0", "backward", "wrong_backward")]


@pytest.mark.gpu
def test_tf32_is_a_warning(engine):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no TF32")
    report = compare(cases.load(engine, "tf32_identity", device="cuda"))
    assert [(it.layer, it.cause, it.severity) for it in report.findings] == [("0", "tf32", "warning")]
    assert not compare(cases.load(engine, "tf32_identity", sound=True, device="cuda")).findings
