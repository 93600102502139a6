"""What `gl.record` keeps of a run, judged by plain PyTorch, and that it leaves the run alone."""

import contextlib
import copy
import dataclasses
import enum
import pickle
import random

import numpy as np
import pytest

import gradlab as gl

torch = pytest.importorskip("torch")
nn = torch.nn
pytest.importorskip("torch.utils.checkpoint")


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
        del model  # PyTorch can deadlock if the wrapper outlives its group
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


# The run is left alone


def objects_of(model):
    """What a recorder could leave behind."""
    return (
        [sorted(vars(module)) for module in model.modules()],
        [len(weight._backward_hooks or ()) for weight in model.parameters()],
        dict(vars(nn.Module)),
        dict(vars(torch.optim.Optimizer)),
    )


def replicate(module):
    """As `torch.nn.parallel.replicate` does for each GPU, but with weights of zero."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = replicate(child)
    for name, weight in module._parameters.items():
        setattr(replica, name, weight * 0)
    return replica


OBSERVERS = {
    "plain": lambda model: contextlib.nullcontext(),
    "record": gl.record,
    "watch": lambda model: gl.watch(model, torch.optim.SGD(model.parameters(), 0.1)),
}


@pytest.mark.parametrize("observer", OBSERVERS)
def test_a_replica_runs_its_own_weights(observer):
    model, x = network(), batches()[0]
    with OBSERVERS[observer](model):
        assert not replicate(model)(x).any()
        assert model(x).all()
        assert not replicate(model)(x).any()


@pytest.mark.parametrize("replicas", [False, True])
def test_data_parallel_is_recorded_under_the_models_own_names(replicas, monkeypatch):
    model, x = nn.DataParallel(network()), batches()[0]
    if replicas:
        monkeypatch.setattr(nn.DataParallel, "forward", lambda self, x: replicate(self.module)(x))
    with gl.record(model) as run:
        (result := model(x)).sum().backward()
    assert [call.layer for call in run.calls] == ([""] if replicas else ["", "0", "1", "2"])
    np.testing.assert_array_equal(run.arrays[run.calls[0].outputs["output"]], result.detach())
    np.testing.assert_array_equal(final(run), model.module[0].weight.grad)


@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("clone", [copy.deepcopy, copy.copy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_in_the_block_is_plain(clone, observer):
    model = nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 3))
    before = objects_of(model)[0]
    with OBSERVERS[observer](model):
        copied = clone(model)
        model(batches()[0])
    assert objects_of(copied)[0] == before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [torch.jit.trace, lambda model, x: torch.compile(model, backend="eager")])
def test_a_model_can_be_traced_in_the_block(convert):
    model, (x, other) = network(), batches()
    with gl.record(model) as run:
        converted = convert(model, x)
        converted(x), model(x)
    assert torch.equal(converted(other), model(other)) and run.calls


def test_a_model_that_is_compiled_in_place():
    model, x = network(), batches()[0]
    model.compile(backend="eager")
    model(x)
    with gl.record(model) as run:
        model(x).square().sum().backward()
    assert [call.layer for call in run.calls] == [""]
    np.testing.assert_array_equal(final(run), gradient_of(x))


@pytest.mark.filterwarnings("ignore")
def test_a_fresh_model_for_quantisation_aware_training():
    def prepared():
        model = network()
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
        return torch.ao.quantization.prepare_qat(model)

    model, plain, (x, later) = prepared(), prepared(), batches()
    with gl.record(model):
        assert torch.equal(model(x), plain(x))
    assert torch.equal(model(later), plain(later))


def test_lazy_layers():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    with gl.record(model) as run:
        model(batches()[0]).exp().sum().backward()
    np.testing.assert_array_equal(final(run), model[0].weight.grad)


def test_storages_stay_resizable():
    model, x = network(), batches()[0]
    with gl.record(model):
        (result := model(x)).sum().backward()
    tensors = [x, result, model[0].weight, model[0].weight.grad]
    assert all(tensor.untyped_storage().resizable() for tensor in tensors)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_behind(error, tmp_path):
    def fail(*_):
        raise error

    model, x = network(), batches()[0].requires_grad_()
    torch.optim.SGD(model.parameters(), 0.1)  # the first optimizer changes PyTorch's classes
    model[2].register_forward_hook(fail)
    before = objects_of(model)
    with pytest.raises(error), gl.record(model, tmp_path / "run.gradrun"):
        model(x)
    assert objects_of(model) == before and not x._backward_hooks and not list(tmp_path.iterdir())


def test_forward_called_directly():
    model, x = network(), batches()[0]
    with gl.record(model) as run:
        model.forward(x), model(x)
    assert [(call.layer, call.run) for call in run.calls] == [
        (name, n) for n in (0, 1) for name in ("", *"012")
    ]


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "uint8", "uint16", "uint32", "uint64", "bool"])
def test_outputs_of_every_dtype(dtype):
    model, x = nn.Identity(), torch.tensor([0, 1, 2]).to(getattr(torch, dtype))
    with gl.record(model) as run:
        model(x)
    wanted = torch.view_as_real(x) if x.is_complex() else x.double()
    np.testing.assert_array_equal(run.arrays[run.calls[0].outputs["output"]].astype(float), wanted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("nested", [False, True])
def test_an_output_that_cannot_be_read_keeps_its_place(nested, tmp_path):
    model = nn.Identity()
    x = (
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
        if nested
        else torch.ones(2, 3, device="meta")
    )
    with gl.record(model, tmp_path / "run.gradrun") as run:
        model(x)
    value = run.values[number := run.calls[0].outputs["output"]]
    assert (value.shape, value.dtype, value.kept) == ((2, 0 if nested else 3), "float32", "sample")
    assert run.arrays[number].size == 0


def test_an_output_inside_an_object():
    class Policy(nn.Module):
        def forward(self, x):
            return torch.distributions.Normal(x, 1.0)

    with gl.record(model := Policy()) as run:
        model(x := batches()[0])
    np.testing.assert_array_equal(run.arrays[run.calls[0].outputs["output.loc"]], x)


class Checkpointed(nn.Linear):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: Checkpointed(4, 4),
    lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)),
    lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Flatten()),
    lambda: nn.Dropout(0.3),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.LayerNorm(4),
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    lambda: nn.TransformerEncoderLayer(4, 2, 8),
]


def random_program(seed, observe):
    choose = random.Random(seed)
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
    dtype = choose.choice([torch.float32, torch.bfloat16, torch.float64])
    model = nn.Sequential(nn.Linear(4, 4), *(make() for make in choose.choices(LAYERS, k=4))).to(dtype)
    optimizer = choose.choice([torch.optim.SGD, torch.optim.AdamW])(model.parameters(), 0.01)
    x, tensors = torch.randn(6, 4, dtype=dtype, requires_grad=True), []
    with observe(model):
        for action in [
            "backward",
            *choose.choices(["backward", "step", "zero", "clip", "eval", "infer"], k=8),
        ]:
            if action == "backward":
                tensors.append(choose.choice([model, model.forward])(x))
                tensors[-1].square().mean().backward()
            elif action == "step":
                optimizer.step()
            elif action == "zero":
                optimizer.zero_grad(set_to_none=choose.random() < 0.5)
            elif action == "clip":
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            elif action == "eval":
                model.train(not model.training)
            else:
                with torch.no_grad():
                    tensors.append(model(x))
    tensors += [x.grad, *model.state_dict().values(), *(weight.grad for weight in model.parameters())]
    bits = [None if tensor is None else tensor.detach().double().numpy().tobytes() for tensor in tensors]
    draws = torch.rand(()).item(), np.random.rand(), random.random()
    return bits, draws, objects_of(model), len(x._backward_hooks or ())


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_is_the_same_as_unobserved(seed):
    assert random_program(seed, OBSERVERS["plain"]) == random_program(seed, gl.record)


# On a GPU


def odd_layouts(device):
    values = torch.randn(300, 512, generator=torch.Generator().manual_seed(0))
    values[0, :3] = torch.tensor([np.inf, -np.inf, np.nan])
    x = values.to(device)
    return [
        x,
        x[1:],
        x.bfloat16(),
        x[0, 5],
        x.T,
        x.flatten()[1:],
        x.view(2, 150, 16, 32),
        x[:0],
        (x > 0).long(),
    ]


def test_only_packed_floats_are_read_by_their_address():
    from gradlab.frameworks.torch.tensors import packed_address

    tensors, freed = odd_layouts("cpu"), torch.ones(8)
    freed.untyped_storage().resize_(0)
    wanted = [tensor.data_ptr() * (place in (0, 1, 2, 6)) for place, tensor in enumerate(tensors)]
    assert list(map(packed_address, tensors)) == wanted
    assert packed_address(freed) == packed_address(torch.eye(4).to_sparse()) == 0


@pytest.mark.gpu
def test_a_gpu_run_is_recorded_like_one_on_the_host():
    runs = []
    for device in ("cpu", "cuda"):
        with gl.record(model := nn.Identity()) as run:
            for x in odd_layouts(device):
                model(x)
        with gl.record(model := network().to(device)) as step:
            model(batches()[0].to(device)).square().sum().backward()
        runs.append((run, step))
    for host, gpu in zip(*runs, strict=True):
        assert len(host.values) == len(gpu.values)
        for number, value in enumerate(host.values):
            sizes = {name: pytest.approx(getattr(value, name), 1e-4) for name in ("rms", "largest")}
            assert vars(gpu.values[number]) == vars(value) | sizes
            got, wanted = (run.arrays[number].astype(float) for run in (gpu, host))
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
