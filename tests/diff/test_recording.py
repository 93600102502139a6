"""What `gl.record` keeps of a run, judged by plain PyTorch, and that it leaves the run alone."""

import dataclasses
import enum

import numpy as np
import pytest

import gradlab as gl

torch = pytest.importorskip("torch")
nn = torch.nn


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def batches(count=2):
    return torch.randn(count, 5, 4, generator=torch.Generator().manual_seed(1))


def gradient_of(x):
    model = network()
    return torch.autograd.grad(model(x).square().sum(), model[0].weight)[0].numpy()


def passes(run, name="0.weight"):
    return [run.arrays[number] for number in run.pass_gradients[name]]


def final(run, name="0.weight"):
    return run.arrays[run.final_gradients[name]]


# Gradients


@pytest.mark.parametrize("stale", [False, True])
def test_each_pass_and_the_final_gradient(stale):
    model, xs = network(), batches(3)
    if stale:
        model(xs[0]).square().sum().backward()
    with gl.record(model) as run:
        for x in xs[1:]:
            model(x).square().sum().backward()
    np.testing.assert_array_equal(passes(run), [gradient_of(x) for x in xs[1:]])
    np.testing.assert_array_equal(final(run), model[0].weight.grad)
    assert run.gradients[run.weights["0.weight"]] == run.pass_gradients["0.weight"][0]
    assert bool(run.earlier_gradients) == stale
    if stale:
        np.testing.assert_array_equal(run.arrays[run.earlier_gradients["0.weight"]], gradient_of(xs[0]))


@pytest.mark.parametrize("closure", [False, True])
def test_the_final_gradient_is_the_one_that_the_first_step_applies(closure):
    model, applied = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def backward():
        optimizer.zero_grad()
        model(x).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        applied.append(model[0].weight.grad.clone())

    with gl.record(model) as run:
        optimizer.step()
        for x in batches():  # noqa: B007
            optimizer.step(backward if closure else backward())
        optimizer.zero_grad()
    np.testing.assert_array_equal(final(run), applied[0])
    np.testing.assert_array_equal(passes(run), [gradient_of(batches()[0])])


RESETS = {
    "to None": lambda model: model.zero_grad(),
    "to zero": lambda model: model.zero_grad(set_to_none=False),
    "to None by hand": lambda model: [setattr(weight, "grad", None) for weight in model.parameters()],
    "to zero by hand": lambda model: [weight.grad.data.zero_() for weight in model.parameters()],
}


@pytest.mark.parametrize("reset", RESETS)
def test_a_reset_between_passes_starts_again(reset):
    model, (first, second) = network(), batches()
    with gl.record(model) as run:
        model(first).square().sum().backward()
        RESETS[reset](model)
        model(second).square().sum().backward()
    np.testing.assert_array_equal(passes(run), [gradient_of(second)])
    np.testing.assert_array_equal(final(run), gradient_of(second))


@pytest.mark.parametrize("reset", RESETS)
def test_a_reset_at_the_end_loses_no_gradient(reset):
    model, x = network(), batches()[0]
    with gl.record(model) as run:
        model(x).square().sum().backward()
        RESETS[reset](model)
    np.testing.assert_array_equal(passes(run), [gradient_of(x)])
    if "by hand" in reset:
        assert run.final_gradients == {}
    else:
        np.testing.assert_array_equal(final(run), gradient_of(x))


def test_there_is_no_final_gradient_where_grad_is_not_set():
    model = network()
    with gl.record(model) as run:
        for x in batches():
            torch.autograd.grad(model(x).square().sum(), model[0].weight)
    assert run.final_gradients == {}
    np.testing.assert_array_equal(passes(run), [gradient_of(x) for x in batches()])
    model(x).sum().backward()
    with gl.record(model) as run:
        model(x)
    assert run.final_gradients == run.pass_gradients == run.earlier_gradients == {}


def test_optimizers_that_step_inside_backward():
    model, x = network(), batches()[0]
    optimizers = {weight: torch.optim.SGD([weight], 0.0) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    with gl.record(model) as run:
        model(x).square().sum().backward()
    assert len(run.final_gradients) == 4
    np.testing.assert_array_equal(final(run), gradient_of(x))


def test_a_sparse_gradient():
    model = nn.Embedding(10, 4, sparse=True)
    with gl.record(model) as run:
        for ids in ([1, 1, 2], [2, 5]):
            model(torch.tensor(ids)).square().sum().backward()
    assert model.weight.grad.is_sparse
    np.testing.assert_allclose(final(run, "weight"), model.weight.grad.to_dense(), rtol=1e-6)


def test_the_final_gradient_is_read_after_the_all_reduce(tmp_path):
    def doubled(_, bucket):
        result = torch.futures.Future()
        result.set_result(bucket.buffer() * 2)
        return result

    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model, x = nn.parallel.DistributedDataParallel(network()), batches()[0]
        model.register_comm_hook(None, doubled)
        with gl.record(model) as run:
            model(x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    np.testing.assert_array_equal(passes(run), [gradient_of(x)])
    np.testing.assert_array_equal(final(run), 2 * gradient_of(x))
    assert (run.environment["world_size"], run.environment["rank"]) == ("1", "0")


def test_the_gradients_of_a_gradlab_model():
    model, applied = gl.nn.Sequential(gl.nn.Linear(4, 3)), []
    optimizer = gl.optim.SGD(model.parameters(), lr=0.1)
    with gl.record(model) as run:
        for _ in range(2):
            for x in batches():
                (model(gl.Tensor(x.numpy())) ** 2).sum().backward()
            applied.append(model[0].weight.grad.data.copy())
            optimizer.step()
            optimizer.zero_grad()
    np.testing.assert_array_equal(final(run), applied[0])
    np.testing.assert_array_equal(sum(passes(run)), applied[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_infinities_are_counted_by_sign(dtype):
    model = nn.Identity()
    with gl.record(model) as run:
        model(torch.tensor([1, np.inf, -np.inf, -np.inf, np.nan], dtype=dtype))
    value = run.values[run.calls[0].outputs["output"]]
    assert (value.infs, value.negative_infs, value.nans) == (3, 2, 1)


# Settings


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Options:
    rope_theta: float = 1e4
    _name_or_path: str = "checkpoint"
    hub_token: str = "hunter2"
    rope: dict = dataclasses.field(default_factory=lambda: {"factor": 2})


class Rotary(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.eps, self.mode, self.sizes, self.dtype = config, 1e-5, Mode.FAST, [2, 3], torch.half
        self.prompt, self.device, self.helper, self.source = "x" * 25, "cpu", object(), "/data/a"
        self.order, self.activation = torch.tensor([3, 1, 2, 0]), torch.tanh

    def forward(self, x, start=0, *, scale=None, **options):
        return x[..., self.order] + start


def test_arguments_have_their_names_in_the_signature():
    model, x = Rotary(None), batches()[0]
    with gl.record(model) as run:
        model(x, 3), model(start=3, x=x), model(x, api_key="hunter2", causal=True)
    positional, keyword, default = (call.settings for call in run.calls)
    assert positional == keyword
    assert (positional["start"], default["start"], default["scale"], default["causal"]) == (
        "3",
        "0",
        "None",
        "True",
    )
    assert "x" not in positional and default["api_key"].startswith("sha256:")


def test_settings_are_stable_and_hold_no_secret():
    config = Options()
    model = nn.Sequential(Rotary(config), Rotary(config)).eval()
    with gl.record(model) as run:
        model(batches()[0])
    first, second = (call.settings for call in run.calls[1:])
    assert first.pop("self.config.hub_token") == "sha256:f52fbd32b2b3"
    assert second["self.prompt"].startswith("sha256:")
    assert first == second | {"self.config.rope_theta": "10000.0", "self.config.rope.factor": "2"}
    assert second == {
        "start": "0",
        "scale": "None",
        "self.training": "False",
        "self.eps": "1e-05",
        "self.mode": "Mode.FAST",
        "self.sizes": "(2, 3)",
        "self.dtype": "float16",
        "self.activation": "tanh",
        "self.prompt": second["self.prompt"],
    }
    np.testing.assert_array_equal(run.arrays[run.weights["1.order"]], [3, 1, 2, 0])
