import runpy

import numpy as np
import pytest
import torch

import gradlab as gl
from gradlab import nn
from gradlab.examples.faulty_layers import HandRMSNorm
from tests.diagnose import cases
from tests.diagnose.cases import ENGINES, EXPECTED


def shrink(example):
    return gl.shrink(example.model, example.inputs, **cases.arguments(example), progress=False)


def run_file(path):
    [test] = [value for name, value in runpy.run_path(str(path)).items() if name.startswith("test_")]
    test()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", EXPECTED)
def test_each_fault_shrinks_to_a_file_that_shows_it(name, engine, tmp_path):
    example, offset = cases.bury(engine, cases.load(engine, name))
    layer, phase, cause = EXPECTED[name]
    reproducer = shrink(example)
    finding = reproducer.finding
    assert (finding.layer, finding.phase, finding.cause) == (cases.shifted(layer, offset), phase, cause)
    # A sum in bfloat16 goes wrong only past 256 terms.
    assert reproducer.inputs.size <= (320 if name == "softmax_sum" else 64)
    path = reproducer.save(tmp_path / "test_repro.py")
    if "fill_in" in path.read_text():
        assert engine == "torch"  # its faults are closures, which no file can import
        with pytest.raises(pytest.fail.Exception, match="Replace this call of fill_in by your Fn"):
            run_file(path)
    else:
        with pytest.raises(AssertionError, match=f"{phase}: {cause}"):
            run_file(path)


def test_the_file_passes_once_the_layer_is_mended(tmp_path, monkeypatch):
    x = np.random.default_rng(0).standard_normal((512, 64))
    x[317, 41] = 301.7
    reproducer = gl.shrink(nn.Chain({'a"\n"""b': HandRMSNorm()}), x, "cpu/float16")
    assert reproducer.inputs.tolist() == [[300.0]]
    path = reproducer.save(tmp_path / "test_repro.py")
    with pytest.raises(AssertionError, match="reached 90,000"):
        run_file(path)
    monkeypatch.setattr(
        HandRMSNorm, "forward", lambda self, x: nn.RMSNorm(x.shape[-1], elementwise_affine=False)(x)
    )
    run_file(path)


class Masked(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query = torch.nn.Linear(width, width)

    def forward(self, x, *, keep):
        return (self.query(x) @ x.mT).masked_fill(~keep[:, None], -torch.inf).softmax(-1)


def test_a_parents_own_code_shrinks_with_its_mask(tmp_path):
    torch.manual_seed(0)
    keep = torch.ones(8, 12, dtype=torch.bool)
    keep[5] = False
    reproducer = gl.shrink(Masked(4), {"x": torch.randn(8, 12, 4), "keep": keep}, "cpu/float32")
    assert reproducer.inputs["keep"].tolist() == [[False]] and reproducer.inputs["x"].shape == (1, 1, 4)
    with pytest.raises(AssertionError, match="singularity"):
        run_file(reproducer.save(tmp_path / "test_repro.py"))


def test_it_does_not_wander_to_another_bug():
    # Cut to one element, the variance is zero and the layer divides by it.
    def norm(x):
        return (x - x.mean()) / ((x * x).mean() - x.mean() ** 2).sqrt()

    reproducer = gl.shrink(norm, 1000 + np.random.default_rng(0).standard_normal(64), "cpu/float32")
    assert reproducer.finding.cause == "cancellation" and 1 < reproducer.inputs.size <= 4


def test_a_clean_model_has_nothing_to_shrink():
    with pytest.raises(ValueError, match="nothing to shrink"):
        gl.shrink(nn.Tanh(), np.ones(3), "cpu")
