import collections
import dataclasses
import importlib
import os
import runpy
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import gradlab as gl
from gradlab import nn
from gradlab.examples.faulty_layers import HandRMSNorm
from tests.compare import cases
from tests.compare.cases import ENGINES, EXPECTED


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
    with pytest.raises(AssertionError, match=f"{phase}: {cause}"):
        run_file(reproducer.save(tmp_path / "test_repro.py"))


def test_the_file_passes_once_the_layer_is_fixed(tmp_path, monkeypatch):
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


CELLS = [
    """
import dataclasses, types
import torch
from torch import nn
import gradlab as gl

@dataclasses.dataclass
class Options:
    width: int
    eps: float = 1e-6
""",
    """
POWER = 2

def mean_square(x):
    return (x**POWER).mean(-1, keepdim=True)

class Norm(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gain, self.eps = nn.Parameter(torch.ones(config.width)), config.eps
        KEEP

    def forward(self, x):
        return (self.gain * x / (mean_square(x) + self.eps).sqrt()).to(x.dtype)
""",
    """
model = nn.Sequential(nn.ReLU(), Norm(CONFIG))
gl.shrink(model, torch.full((3, 4), 300.0), "cpu/float16").save("test_repro.py")
""",
]


@pytest.mark.parametrize(
    ("config", "keep"),
    [
        ("Options(4)", "self.config = config"),
        ("Options(4)", ""),
        ("types.SimpleNamespace(width=4, eps=1e-6)", "self.config = config"),
    ],
)
def test_a_layer_from_a_cell_with_a_config_fails_until_it_is_fixed(config, keep, tmp_path):
    cells = [cell.replace("KEEP", keep).replace("CONFIG", config) for cell in CELLS]
    shell = "from IPython import InteractiveShell as S\n"
    shell += f"for cell in {cells!r}: S.instance().run_cell(cell, store_history=True).raise_error()"
    environment = os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")}
    subprocess.run([sys.executable, "-c", shell], cwd=tmp_path, env=environment, check=True)
    path = tmp_path / "test_repro.py"
    with pytest.raises(AssertionError, match="forward: overflow"):
        run_file(path)
    path.write_text(path.read_text().replace("(x**POWER)", "(x.float()**POWER)"))
    run_file(path)


def test_a_stock_layer_that_is_built_from_a_config(tmp_path):
    from transformers.models.gpt2 import modeling_gpt2 as gpt2

    torch.manual_seed(0)
    layer = gpt2.GPT2MLP(8, gpt2.GPT2Config(n_embd=4, activation_function="relu2")).eval()
    attention = gpt2.GPT2Attention(gpt2.GPT2Config(n_embd=4, n_head=1, attn_implementation="eager")).eval()
    for model, scale in [(layer, 3e4), (attention, 3e4)]:
        reproducer = gl.shrink(model, scale * torch.rand(1, 3, 4), "cpu/float16")
        with pytest.raises(AssertionError, match=reproducer.finding.cause):
            run_file(reproducer.save(tmp_path / "test_repro.py"))


def test_plain_pytest_finds_the_users_own_module(tmp_path, monkeypatch):
    (tmp_path / "own_layers.py").write_text("def square(x):\n    return x * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    (folder := tmp_path / "checks").mkdir()
    gl.shrink(importlib.import_module("own_layers").square, np.full(3, 300.0), "cpu/float16").save(
        folder / "test_repro.py"
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=folder, capture_output=True, text=True)
    assert "1 failed" in done.stdout and "forward: overflow" in done.stdout


class Attention(torch.nn.Module):
    dtype = None

    def forward(self, x, keep):
        wide = x.to(self.dtype or x.dtype)
        scores = wide @ wide.mT + torch.where(keep, 0, -torch.inf).to(wide.dtype)
        return (scores.softmax(-1) @ wide).to(x.dtype)


@pytest.mark.parametrize("row", [0, 1])
def test_shrinking_does_not_mask_a_whole_row(row, tmp_path, monkeypatch):
    torch.manual_seed(0)
    x = torch.randn(2, 6, 8)
    x[row, 3] *= 200
    reproducer = gl.shrink(Attention(), (x, torch.ones(6, 6).tril().bool().flip(1)), "cpu/float16")
    assert reproducer.inputs[1].any(-1).all() and reproducer.inputs[0].size <= 8
    path = reproducer.save(tmp_path / "test_repro.py")
    with pytest.raises(AssertionError, match="overflow"):
        run_file(path)
    monkeypatch.setattr(Attention, "dtype", torch.float64)
    run_file(path)


def test_saving_replaces_only_its_own_data_file(tmp_path, capsys):
    np.savez(own := tmp_path / "bad_batch.npz", x=np.arange(3))
    before = own.read_bytes()
    reproducer = gl.shrink(Configured(Settings()), torch.full((3, 4), 300.0), "cpu/float16")
    for _ in range(2):
        path = reproducer.save(tmp_path / "bad_batch.py")
    assert own.read_bytes() == before and "bad_batch.2.npz" in capsys.readouterr().out
    assert {file.name for file in tmp_path.iterdir()} == {"bad_batch.py", "bad_batch.npz", "bad_batch.2.npz"}
    with pytest.raises(AssertionError, match="overflow"):
        run_file(path)


TOKEN = "hf_not_a_real_token"


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    activation: str = "tanh"
    token: str = dataclasses.field(default_factory=lambda: TOKEN)


Pair = collections.namedtuple("Pair", "activation token")


class Configured(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.gain = config, torch.nn.Parameter(torch.ones(1))
        self.headers = {"Authorization": "Bearer " + config.token}

    def forward(self, x):
        y = self.gain * x / (x * x).mean(-1, keepdim=True).sqrt()
        return y.tanh() if self.config.activation == "tanh" else y


class Renamed(Configured):
    def __init__(self, options):
        super().__init__(options)
        self.finish = self.forward


def closure_layer():
    options = {"power": 2, "token": TOKEN}
    return lambda x: x / (x ** options["power"]).mean().sqrt()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Configured(Settings()),
        lambda: Configured(types.SimpleNamespace(activation="tanh", token=TOKEN, hub={"keys": [TOKEN]})),
        lambda: Renamed(Settings()),
        lambda: Renamed(Pair("tanh", TOKEN)),
        closure_layer,
    ],
)
def test_a_token_that_the_layer_does_not_need_is_not_saved(make, tmp_path, capsys):
    layer = make()
    path = gl.shrink(layer, torch.full((3, 4), 300.0), "cpu/float16").save(tmp_path / "test_repro.py")
    saved = path.read_bytes()
    for file in tmp_path.glob("*.npz"):
        with np.load(file) as arrays:
            saved += b"".join(array.tobytes() for array in arrays.values())
    assert TOKEN.encode() not in saved
    _, included, left_out = capsys.readouterr().out.splitlines()
    assert "token" not in included and ("token" in left_out or "config[1]" in left_out)
    if make is not closure_layer:
        assert b"tanh" in saved and "layer.config" in included and layer.config.token == TOKEN
    with pytest.raises(AssertionError, match="overflow"):
        run_file(path)
