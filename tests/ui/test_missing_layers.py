"""Saving a chain again, while one of the user's layers is missing, loses nothing."""

import json

import pytest

import gradlab as gl
from gradlab import nn
from gradlab.ui.chains import file
from gradlab.ui.chains.assembly import Recipe
from gradlab.ui.chains.layers import describe
from gradlab.ui.state import sharing
from tests.ui.sessions import do


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm(4), nn.Dropout()

    def forward(self, x):
        return self.drop(self.norm(self.inner(x)))


def written(path, contents):
    path.write_bytes(file.dumps(contents, forced_mode=False)[0])
    return path


def original(tmp_path):
    mine, before, after = Mine(), nn.Linear(4, 4), nn.Linear(4, 4)
    mine(gl.randn(8, 4))
    mine.norm.to("bfloat16").requires_grad_(False)
    mine.drop.eval()
    mine.inner.weight, after.bias = before.weight, mine.inner.bias
    layers = describe(nn.Chain(before, mine, after, mine))
    return mine, written(tmp_path / "first.json", file.Contents(Recipe(layers), 0, True))


def test_a_missing_layer_keeps_its_weights_modes_dtypes_frozen_flags_and_ties(tmp_path):
    mine, first = original(tmp_path)
    second = written(tmp_path / "second.json", file.load(first, lambda *_: None))
    layers = file.load(second, lambda *_: Mine()).recipe.layers.children
    before, found, after, again = (layer.source for layer in layers)
    for name, tensor in mine.state_dict().items():
        restored = found.state_dict()[name]
        assert (restored.dtype, restored.tolist()) == (tensor.dtype, tensor.tolist())
    assert [weight.requires_grad for weight in found.parameters()] == [True, True, False, False]
    assert [module.training for module in found.modules()] == [True, True, True, False]
    assert again is found and found.inner.weight is before.weight and after.bias is found.inner.bias


@pytest.mark.parametrize("find", [lambda *_: None, lambda *_: Mine()])
def test_a_file_without_weights_keeps_the_rest(tmp_path, find):
    _, first = original(tmp_path)
    first.write_text(json.dumps(json.loads(first.read_text()) | {"arrays": ""}))
    second = written(tmp_path / "second.json", file.load(first, find))
    found = file.load(second, lambda *_: Mine()).recipe.layers.children[1].source
    assert found.norm.weight.dtype == gl.bfloat16
    assert not found.norm.weight.requires_grad and not found.drop.training


def test_a_lab_that_lacks_the_layer_saves_it_after_an_edit(tmp_path):
    def saved(lab, name):
        path = do(lab.wait()._session, sharing.save, "chain", str(tmp_path / name))
        lab.close()
        return path

    mine = Mine()
    mine.inner.requires_grad_(False)
    lacking = gl.Lab(saved(gl.Lab(nn.Chain(mine), gl.randn(8, 4)), "first"))
    lacking.add(nn.ReLU())
    lab = gl.Lab(saved(lacking, "second"), layers={"Mine": Mine()})
    found, _ = lab.model
    lab.close()
    assert found.inner.weight.tolist() == mine.inner.weight.tolist()
    assert not found.inner.weight.requires_grad
