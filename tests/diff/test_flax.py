"""Recordings of Flax models under JAX's transformations, judged by plain JAX."""

import numpy as np
import pytest

import gradlab as gl

jax, flax = pytest.importorskip("jax"), pytest.importorskip("flax")
from flax import linen, nnx  # noqa: E402

jnp = jax.numpy
X = jnp.asarray(np.random.default_rng(0).normal(size=(3, 4)), "float32")


def outputs(run, layer):
    return [call.outputs["output"] for call in run.calls if call.layer == layer]


def assert_values(run, numbers, wanted):
    assert len(numbers) == len(wanted)
    np.testing.assert_allclose([run.arrays[number] for number in numbers], wanted, rtol=1e-4, atol=1e-6)


def by_hand(weights):
    """The output of each linear layer in a stack of tanh layers, and its gradient."""

    def loss(shifts):
        x, results = X, []
        for (kernel, bias), shift in zip(weights, shifts, strict=True):
            results.append(x @ kernel + bias + shift)
            x = jnp.tanh(results[-1])
        return (x**2).sum(), results

    gradients, results = jax.grad(loss, has_aux=True)([jnp.zeros_like(X)] * len(weights))
    return results, gradients


class Cell(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return jnp.tanh(linen.Dense(4, name="dense")(x)), None


class Scanned(linen.Module):
    remat: bool = False

    @linen.compact
    def __call__(self, x):
        cell = linen.remat(Cell) if self.remat else Cell
        scan = linen.scan(cell, variable_axes={"params": 0}, split_rngs={"params": True}, length=4)
        return scan(name="cells")(x, None)[0]


class Block(nnx.Module):
    def __init__(self, rngs):
        self.dense = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        return jnp.tanh(self.dense(x))


class Net(nnx.Module):
    def __init__(self, seed=0, remat=False):
        rngs = nnx.Rngs(seed)
        self.first, self.second, self.remat = Block(rngs), Block(rngs), remat

    def __call__(self, x, key=None):
        for block in (self.first, self.second):
            x = nnx.remat(_apply)(block, x) if self.remat else block(x)
        return x

    def weights(self):
        return [(block.dense.kernel[...], block.dense.bias[...]) for block in (self.first, self.second)]


def _apply(module, x):
    return module(x)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("remat", [False, True])
def test_each_layer_of_a_scan_has_its_own_output_and_gradient(remat, jit):
    model = Scanned(remat)
    state = model.init(jax.random.key(0), X)
    step = jax.grad(lambda state: (model.apply(state, X) ** 2).sum())
    with gl.record(model) as run:
        (jax.jit(step) if jit else step)(state)
    dense = state["params"]["cells"]["dense"]
    results, gradients = by_hand(list(zip(dense["kernel"], dense["bias"], strict=True)))
    numbers = outputs(run, "cells.dense")
    assert_values(run, numbers, results)
    assert_values(run, [run.gradients[number] for number in numbers], gradients)
    assert gl.diff(run, run).ok


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("remat", [False, True])
def test_layers_inside_remat(remat, jit):
    model = Net(remat=remat)
    before, step = nnx.graphdef(model), nnx.grad(lambda model: (model(X) ** 2).sum())
    with gl.record(model) as run:
        got = (nnx.jit(step) if jit else step)(model)
        results, gradients = by_hand(model.weights())
    numbers = outputs(run, "first.dense") + outputs(run, "second.dense")
    assert_values(run, numbers, results)
    assert_values(run, [run.gradients[number] for number in numbers], gradients)
    assert nnx.graphdef(model) == before
    jax.tree.map(np.testing.assert_array_equal, got, (nnx.jit(step) if jit else step)(model))


@pytest.mark.parametrize("call", [_apply, nnx.jit(_apply)], ids=["eager", "jit"])
def test_another_nnx_model_is_not_recorded(call):
    model, other = Net(), Net(seed=1)
    jax.clear_caches()
    with gl.record(model) as run:
        other(X), Net(remat=True)(X), nnx.jit(lambda other: other(X))(other)
        wanted = call(model, X)
        call(model.second, X)
    assert_values(run, outputs(run, ""), [wanted])
    assert [call.layer for call in run.calls[-2:]] == ["second", "second.dense"]
    with pytest.raises(ValueError, match="Nothing was recorded"), gl.record(model):
        other(X)


def test_two_nnx_models_that_share_a_jitted_function():
    model, other, call = Net(), Net(seed=1), nnx.jit(lambda model: model(X))
    with gl.record(model) as run:
        _, wanted, _ = call(other), call(model), call(other)
    assert_values(run, outputs(run, ""), [wanted])


def test_every_step_of_a_jitted_nnx_loop_is_recorded():
    @nnx.jit
    def step(model):
        result = model(X)
        model.first.dense.bias[...] += 1
        return result

    with gl.record(model := Net()) as run:
        wanted = [step(model) for _ in range(3)]
    assert_values(run, outputs(run, ""), wanted)
    assert run.calls[-1].run == 2


def test_another_linen_model_is_not_recorded():
    model, other = linen.Dense(4), linen.Dense(2)
    state, other_state = (module.init(jax.random.key(0), X) for module in (model, other))
    with gl.record(model) as run:
        other.apply(other_state, X)
        wanted = model.apply(state, X)
    assert_values(run, outputs(run, ""), [wanted])
    assert_values(run, [run.weights["kernel"]], [state["params"]["kernel"]])
    assert run.calls[0].settings["self.features"] == "4"


@pytest.mark.parametrize("transform", [lambda f: lambda x: jax.jvp(f, (x,), (x,)), jax.jacrev, jax.hessian])
def test_other_derivatives(transform):
    model = Net()
    with gl.record(model) as run:
        got = transform(lambda x: model(x))(X)
    jax.tree.map(np.testing.assert_array_equal, got, transform(lambda x: model(x))(X))
    assert_values(run, outputs(run, ""), [model(X)])


@pytest.mark.parametrize("make_key", [jax.random.PRNGKey, jax.random.key])
def test_a_random_key_as_an_argument(make_key, tmp_path):
    with gl.record(model := Net(), path := tmp_path / "run.gradrun") as run:
        model(X, make_key(0))
    assert gl.diff(path, run).ok


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("nan", [False, True])
def test_vmap_records_every_example(nan, axis):
    model, runs = Net(), []
    for x in (X.at[1, 0].set(np.nan) if nan else X, X):
        with gl.record(model) as run:
            jax.grad(lambda x: (jax.vmap(lambda row: model(row), axis)(x) ** 2).sum())(
                jnp.moveaxis(x, 0, axis)
            )
        assert_values(run, outputs(run, ""), [model(x)])
        runs.append(run)
    assert_values(run, [run.gradients[outputs(run, "first.dense")[0]]], by_hand(model.weights())[1][:1])
    assert gl.diff(*runs).ok != nan


def test_an_nnx_scan_over_stacked_layers():
    class Stack(nnx.Module):
        def __init__(self):
            self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 4))

        def __call__(self, x):
            return nnx.scan(_apply, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.blocks, x)

    with gl.record(model := Stack()) as run:
        nnx.grad(lambda model: (model(X) ** 2).sum())(model)
    dense = model.blocks.dense
    results, gradients = by_hand(list(zip(dense.kernel[...], dense.bias[...], strict=True)))
    numbers = outputs(run, "blocks.dense")
    assert_values(run, numbers, results)
    assert_values(run, [run.gradients[number] for number in numbers], gradients)


@flax.struct.dataclass
class Extra:
    depth: jax.Array


class WithExtra(nnx.Module):
    def __init__(self, factor):
        self.block, self.factor = Block(nnx.Rngs(0)), factor

    def __call__(self, x):
        return (y := self.block(x)), Extra(self.factor * y)


@pytest.mark.parametrize("factor", [2, 3])
def test_an_output_inside_an_object_is_compared(factor):
    def recorded(model):
        with gl.record(model) as run:
            gradient = jax.grad(lambda x: model(x)[1].depth.sum())(X)
        np.testing.assert_array_equal(gradient, jax.grad(lambda x: model(x)[1].depth.sum())(X))
        return run

    report = gl.diff(recorded(WithExtra(factor)), recorded(WithExtra(2)))
    assert [finding.phase for finding in report.findings][:1] == ["forward"] * (factor == 3), report.diagnosis
