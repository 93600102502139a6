"""While the GPU is behind, an update is taken before its check, and the GPU takes a bad one back."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradlab as gl
from gradlab.frameworks.torch import Torch, guard
from gradlab.frameworks.torch.tensor_table import TensorTable
from tests.watch.loops import at_step, batches, naive_softplus, network, train, weights

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def always_behind(monkeypatch):
    monkeypatch.setattr(guard, "is_busy", lambda weight: True)


def twins(kind, middle=naive_softplus):
    options = {"momentum": 0.9} if kind == "SGD" else {"fused": True} if kind == "Adam" else {}
    models = [network("cuda", middle()) for _ in range(2)]
    return [(it, getattr(torch.optim, kind)(it.parameters(), 1e-2, **options)) for it in models]


def assert_alike(watched, plain):
    assert weights(watched[0]) == weights(plain[0])
    mine, theirs = (it[1].state_dict() for it in (watched, plain))
    torch.testing.assert_close(mine["state"], theirs["state"], rtol=0, atol=0)
    assert mine["param_groups"] == theirs["param_groups"]


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "NAdam", "Adafactor"])
@pytest.mark.parametrize("steps", [6, 9], ids=["last", "in the middle"])
def test_a_bad_update_leaves_nothing_behind(tmp_path, kind, steps):
    watched, plain = twins(kind)
    torch.manual_seed(1)
    with pytest.raises(gl.TrainingFault, match="a step ahead") as caught, gl.watch(*watched, folder=tmp_path):
        for batch in batches(steps, "cuda", at_step(5, 100.0)):
            train(*watched, [batch])
            # As a checkpoint or a moving average would see them.
            assert all(it.isfinite().all() for it in watched[0].state_dict().values())
    torch.manual_seed(1)
    train(*plain, batches(5, "cuda"))
    fault = caught.value
    assert (fault.step, fault.optimizer_step, fault.report.culprit.layer) == (5, 5, "0")
    assert_alike(watched, plain)


def test_a_spike_is_applied_and_diagnosed_with_the_weights_from_before_it(tmp_path):
    watched, plain = twins("SGD", torch.nn.Identity)

    def spiking(pair, steps):
        factors = iter([1] * 30 + [1e4, 1])
        torch.manual_seed(1)
        train(*pair, batches(steps, "cuda"), lambda *it: F.cross_entropy(*it) * next(factors))

    with pytest.warns(RuntimeWarning, match="30 had a gradient spike"), gl.watch(*watched, folder=tmp_path):
        spiking(watched, 32)
    spiking(plain, 32)
    assert_alike(watched, plain)
    spiking(earlier := twins("SGD", torch.nn.Identity)[0], 30)
    saved = np.load(tmp_path / "gradlab-step30.npz")["state.1.weight"]
    assert saved.tolist() == earlier[0][1].weight.tolist()


def test_a_step_that_spoils_the_weights_by_itself_is_taken_back(tmp_path):
    watched, plain = twins("SGD")
    for pair in (plain, watched):
        torch.manual_seed(1)
        with gl.watch(*pair, folder=tmp_path) as watch:
            train(*pair, batches(5, "cuda"))
    watched[1].param_groups[0]["lr"] = math.inf
    with pytest.raises(gl.TrainingFault, match="SGD's step made `1"), watch:
        train(*watched, batches(2, "cuda"))
    assert weights(watched[0]) == weights(plain[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_table_sums_and_copies_tensors_of_any_size_and_alignment(dtype):
    sizes = (0, 1, 17, 1027, 16_385, 300_001)
    tensors = [torch.randn(size + 1, device="cuda").to(dtype)[size % 2 :][:size] for size in sizes]
    tensors.append(torch.randn(4, 3, 5, 5, device="cuda").to(memory_format=torch.channels_last) * 1e30)
    table = TensorTable.of(tensors)
    exact = [tensor.double().square().sum().item() for tensor in tensors]
    assert Torch().squares(tensors).each() == pytest.approx(exact, rel=1e-5)
    assert all(map(torch.equal, table.unpack(table.save(), tensors), tensors))
    tensors[3][-1] = math.nan
    assert [math.isnan(each) for each in Torch().squares(tensors).each()] == [n == 3 for n in range(7)]
    assert TensorTable.of([tensors[3][::2]]) is None


def test_healthy_training_keeps_its_bits_and_its_figures(tmp_path):
    watched, plain = twins("AdamW")
    torch.manual_seed(1)
    with gl.watch(*watched, folder=tmp_path, every=10) as watch:
        train(*watched, batches(35, "cuda"))
    torch.manual_seed(1)
    train(*plain, batches(35, "cuda"))
    assert_alike(watched, plain)
    assert [it.step for it in watch.pulses] == list(range(35))
    assert [it.step for it in watch.history] == [0, 10, 20, 30]


def test_evaluation_hears_of_it_first(tmp_path):
    (model, optimizer), _ = twins("SGD")
    with gl.watch(model, optimizer, folder=tmp_path):
        train(model, optimizer, batches(4, "cuda", at_step(3, 100.0)))
        with pytest.raises(gl.TrainingFault) as caught, torch.inference_mode():
            model.eval()(torch.ones(2, 8, device="cuda"))
    assert (caught.value.step, caught.value.report.culprit.layer, caught.value.report.steps[2].kind) == (
        3,
        "0",
        "BatchNorm1d",
    )


def test_no_hook_of_the_users_sees_a_bad_update(tmp_path):
    (model, optimizer), seen = twins("SGD")[0], []
    optimizer.register_step_post_hook(lambda *_: seen.append(model[1].weight.isfinite().all().item()))
    with pytest.raises(gl.TrainingFault), gl.watch(model, optimizer, folder=tmp_path):
        train(model, optimizer, batches(9, "cuda", at_step(3, math.nan)))
    assert seen == [True] * 3


def test_a_fused_optimizer_that_is_too_large_to_copy_skips_a_bad_update_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "_has_room", lambda device, size: False)
    watched, plain = twins("Adam")
    torch.manual_seed(1)
    with pytest.raises(gl.TrainingFault, match="a step ahead") as caught, gl.watch(*watched, folder=tmp_path):
        train(*watched, batches(9, "cuda", at_step(5, 100.0)))
    torch.manual_seed(1)
    train(*plain, batches(5, "cuda"))
    assert_alike(watched, plain)
    assert caught.value.report.culprit.layer == "0" and not hasattr(watched[1], "found_inf")
