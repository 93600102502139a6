"""A slice of benchmarks/detection.py."""

import pytest

from benchmarks import detection


@pytest.mark.parametrize("seed", range(24))
def test_a_random_chain_is_clean_and_its_mutant_is_found(seed, device):
    result = detection.run(seed, device, peers=False)
    assert not result.alarms["gradlab"], result.verdict
    assert not result.visible or result.found["gradlab"], result.miss
