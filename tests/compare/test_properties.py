"""Properties of `gl.compare` on seeded random models, with plain steps as the oracle."""

import random
from collections import defaultdict

import numpy as np
import pytest
import torch

import gradlab as gl
from benchmarks.mutants import SAVED
from tests.compare.random_models import (
    FRAMEWORKS,
    REDEFINITIONS,
    STATEFUL,
    as_numpy,
    differ,
    plain_step,
    random_program,
    snapshot,
    squared_error,
)

DTYPES = ["float32", "bfloat16", "float16"]
BEYOND_ROUNDING = {"float32": 0.001, "float16": 0.03, "bfloat16": 0.15}
CHANGES = STATEFUL + REDEFINITIONS

pytestmark = pytest.mark.parametrize("framework", FRAMEWORKS)


def compare(program, device, dtype, with_loss=True, **options):
    if with_loss:
        options |= {"loss": squared_error, "target": program.target}
    return gl.compare(program.model, program.inputs, on=f"{device}/{dtype}", progress=False, **options)


def really_moves(change, seed, dtype):
    """Plain PyTorch decides, for both frameworks."""
    changed, unchanged = (
        plain_step(random_program("torch", seed, change, changed, dtype=dtype)) for changed in (True, False)
    )
    return differ(changed, unchanged, BEYOND_ROUNDING[dtype])


def check_change_is_reported(framework, change, first_seed, device, dtype):
    seed = next(seed for seed in range(first_seed, first_seed + 20) if really_moves(change, seed, dtype))
    program = random_program(framework, seed, change, changed=True)
    reference = random_program(framework, seed, change).model if change in REDEFINITIONS else None
    report = compare(program, device, dtype, reference_model=reference)
    assert not report.ok, f"seed {seed}: {report.verdict}"


def check_no_error(framework, seed, device):
    reference = random_program(framework, seed).model if seed % 2 else None
    program = random_program(framework, seed)
    report = compare(program, device, DTYPES[seed % 3], with_loss=seed % 4 < 3, reference_model=reference)
    assert report.ok, report.diagnosis


def check_gradient_bits(framework, seed, device, change=None):
    dtype = DTYPES[seed % 3]
    program, twin = (random_program(framework, seed, change, True, device, dtype) for _ in range(2))
    report, plain = compare(program, device, dtype), plain_step(twin)

    shares, input_grads = defaultdict(list), defaultdict(list)
    parameters = dict(program.model.named_parameters(remove_duplicate=False))
    for step in report.steps:
        values = report.tensors(step) if step.phase == "backward" else {}
        if "input" in values:
            input_grads[step.layer].append(values["input"].tested)
        for name in step.param_grads:
            if (parameter := parameters.get(f"{step.layer}.{name}")) is not None:
                shares[id(parameter)].append(values[name].tested)

    # Backward meets the calls of a layer in reverse. A container that only passes values on has no step.
    names = {id(layer): name for name, layer in program.model.named_children()}
    assert input_grads["0"]
    for layer, expected in reversed(list(zip(program.model, plain.input_grads, strict=True))):
        if not list(layer.children()):
            name = names[id(layer)]
            np.testing.assert_array_equal(input_grads[name].pop(0), expected, f"the input of layer {name}")

    for name, parameter in program.model.named_parameters():
        # No weight has more than two uses, so the order of the sum does not matter.
        assert len(shares[id(parameter)]) in (1, 2), name
        total = torch.tensor(sum(shares[id(parameter)])).to(getattr(torch, dtype))
        owner = program.model.get_submodule(name.rpartition(".")[0])
        if (hook := getattr(owner, "weight_hook", None)) and hook(total) is not None:
            total = hook(total)
        np.testing.assert_array_equal(as_numpy(total), plain.param_grads[name], name)


def seed_generators(seed):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed, gl.manual_seed):
        set_seed(seed)


def next_draws(device):
    return [random.random(), np.random.rand(), torch.rand(1, device=device).item(), gl.rand(1).item()]


def check_nothing_changes(framework, seed, device):
    change = [None, *CHANGES][seed % (len(CHANGES) + 1)]
    program, twin = (random_program(framework, seed, change, True, device) for _ in range(2))
    reference = random_program(framework, seed, change, device=device) if change in REDEFINITIONS else None
    for each in filter(None, [program, twin, reference]):
        each.model.insert(1, FRAMEWORKS[framework].nn.Dropout(0.25))
        each.inputs.requires_grad_(seed % 2 == 0)
        seed_generators(seed)
        if seed % 3:  # the user is in the middle of training, and has gradients
            plain_step(each)

    seed_generators(seed)
    expected_draws, before = next_draws(device), snapshot([program, reference])
    seed_generators(seed)
    report = compare(program, device, DTYPES[seed % 3], reference_model=reference and reference.model)
    assert report.tensors(report.steps[0])
    assert next_draws(device) == expected_draws
    after = snapshot([program, reference])
    assert not [path for path in before if after.get(path) != before[path]]

    # Training goes on as if there had been no comparison, so the hooks still work too.
    steps = []
    for each in (program, twin):
        seed_generators(seed)
        steps.append(plain_step(each).arrays())
    np.testing.assert_equal(*steps)


@pytest.mark.parametrize("change", CHANGES)
def test_a_plain_step_in_float32_is_pytorchs_in_float64(framework, change):
    """So PyTorch can say whether a change moves the results of either framework."""
    seed = CHANGES.index(change)
    for changed in [False] if "hook" in change else [False, True]:
        ours = plain_step(random_program(framework, seed, change, changed))
        assert not differ(
            ours, plain_step(random_program("torch", seed, change, changed, dtype="float64")), 1e-3
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_moves_the_results_is_reported(framework, change, dtype):
    first_seed = 100 * CHANGES.index(change) + 20 * DTYPES.index(dtype)
    check_change_is_reported(framework, change, first_seed, "cpu", dtype)


@pytest.mark.parametrize("change", ["shared workspace", "parameter hook", "integer buffer", "argmin"])
def test_a_change_is_reported_on_each_device(framework, change, device):
    check_change_is_reported(framework, change, 2000, device, "float16")


@pytest.mark.parametrize("seed", range(3, 21))
def test_an_unchanged_model_has_no_error(framework, seed):
    check_no_error(framework, seed, "cpu")


@pytest.mark.parametrize("seed", range(3))
def test_an_unchanged_model_has_no_error_on_each_device(framework, seed, device):
    check_no_error(framework, seed, device)


@pytest.mark.parametrize("seed", range(6))
def test_the_tested_gradients_are_those_of_a_plain_step(framework, seed, device):
    check_gradient_bits(framework, seed, device)


@pytest.mark.parametrize("change", [*SAVED, "doubled tied gradient"])
def test_wrong_gradients_are_those_of_a_plain_step_too(framework, change):
    check_gradient_bits(framework, 10 + CHANGES.index(change), "cpu", change)


@pytest.mark.parametrize("seed", [0, 1, 7, 9, 12, 19])
def test_a_comparison_changes_nothing_of_the_users(framework, seed, device):
    check_nothing_changes(framework, seed, device)
