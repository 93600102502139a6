"""A slice of benchmarks/detection.py."""

import numpy as np
import pytest
import torch

import gradlab as gl
from benchmarks import detection
from benchmarks.mutants import HOOKED, SAVED, TIED, random_stateful
from benchmarks.random_chains import Case


@pytest.mark.parametrize("seed", range(24))
def test_a_random_chain_is_clean_and_its_mutant_is_found(seed, device):
    result = detection.run(seed, device, peers=False)
    assert not result.alarms["gradlab"], result.verdict
    assert not result.visible or result.found["gradlab"], result.miss


@pytest.mark.parametrize("seed", range(6, 22))
def test_a_chain_with_state_is_clean_and_its_mutant_is_found(seed, device):
    result = detection.run(seed, device, peers=False, stateful=True)
    assert not result.alarms["gradlab"], result.verdict
    assert not result.visible or result.found["gradlab"], result.miss


@pytest.mark.parametrize("engine", ["gradlab", "torch"])
@pytest.mark.parametrize("mutation", SAVED + TIED + HOOKED)
def test_a_stateful_mutant_moves_the_gradients_and_its_twin_does_not(mutation, engine):
    nn, rng = gl.nn if engine == "gradlab" else torch.nn, np.random.default_rng(0)
    chain = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    case = Case(chain, rng.normal(size=(4, 6)).astype(np.float32), None, None, "float32", [(4, 6)] * 3)
    mutant = random_stateful(rng, mutation)
    healthy, mutated = mutant.twin().plant(case, engine, (1, 3)), mutant.plant(case, engine, (1, 3))
    assert detection.moves_gradients(case, healthy, mutated, "cpu")
    assert not detection.gradcheck_fails(case, healthy)
    assert not detection.assert_close_fails(case, healthy, healthy, "cpu")
    assert torch.equal(*(detection.step(case, model, "cpu", "float32")[0] for model in (healthy, mutated)))


@pytest.mark.parametrize("seed", [5, 27, 136, 301, 80208, 80255, 80330])
def test_a_chain_with_state_near_the_limits_of_rounding(seed):
    result = detection.run(seed, peers=False, stateful=True)
    assert not result.alarms["gradlab"], result.verdict
    assert result.found["gradlab"], result.miss
