"""A model that gradlab cannot run is refused, and never passes unexamined."""

from functools import partial

import numpy as np
import pytest
import torch

import gradlab as gl
from tests.compare.models import assert_judged_and_clean, compare

jax = pytest.importorskip("jax")
linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")

X = np.ones((2, 4), np.float32)


def nnx_model():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    model.kernel[...] *= np.nan
    return model


def calling(model):
    return lambda x: model(np.asarray(x))


def applied(model):
    return partial(model.apply, model.init(jax.random.key(0), X))


MODELS = {
    "nnx": nnx_model,
    "linen": lambda: linen.Dense(4),
    "linen's apply": lambda: applied(linen.Dense(4)),
    "a function that calls one": lambda: calling(nnx_model()),
    "a function of JAX": lambda: calling(jax.jit(jax.numpy.log)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("array", [np.asarray, jax.numpy.asarray, torch.tensor])
def test_it_is_refused_with_a_pointer_to_record_and_diff(name, array):
    with pytest.raises((TypeError, ValueError), match=r"gl\.record.*gl\.diff"):
        gl.assert_close(MODELS[name](), array(X), on="cpu/float32")


def test_a_torch_model_beside_a_flax_model_is_judged():
    models = {"flax": nnx_model(), "torch": torch.nn.Linear(4, 4)}
    assert_judged_and_clean(compare(lambda x: models["torch"](x), X, "cpu/float32"))
