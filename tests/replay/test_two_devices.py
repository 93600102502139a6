"""Runs that are not all on one device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

from tests.compare.cases import errors
from tests.compare.models import compare, randn, wrong_tanh
from tests.compare.torch_faults import Fn

pytestmark = pytest.mark.gpu


class Matcher(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.rnn, self.last = nn.GRU(8, 4, batch_first=True), last

    def encode(self, x, lengths):
        return self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1][0]

    def forward(self, x, classes, lengths, other_lengths):
        return F.cross_entropy(self.last(self.encode(x, lengths) + self.encode(x, other_lengths)), classes)


BATCH = randn(3, 5, 8), torch.tensor([0, 3, 1]), torch.tensor([5, 2, 4]), torch.tensor([1, 5, 3])


@pytest.mark.parametrize("sound", [True, False])
@pytest.mark.parametrize(("on", "against"), [("cuda", "cpu"), ("cuda", "cuda"), ("cpu", "cuda")])
def test_lengths_stay_on_the_host_and_classes_move(on, against, sound):
    model = Matcher(nn.Tanh() if sound else wrong_tanh())
    report = compare(model, BATCH, f"{on}/float32", against=f"{against}/float64")
    assert errors(report) == [("last", "backward", "wrong_backward")] * (not sound), report.diagnosis
    assert not (report.unjudged or report.notes), report.diagnosis


def test_so_they_do_for_a_reference_model():
    model = Matcher(nn.Tanh())
    report = compare(
        model, BATCH, "cuda/float32", against="cuda/float64", reference_model=copy.deepcopy(model)
    )
    assert report.ok and not report.unjudged, report.diagnosis


def test_lengths_that_were_given_on_the_gpu_crash_as_in_a_plain_step():
    model, batch = Matcher(nn.Tanh()).cuda(), tuple(it.cuda() for it in BATCH)
    with pytest.raises(RuntimeError, match="CPU int64"):
        model(*batch)
    assert compare(model, batch, "cuda/float32").culprit.cause == "crash"


def on_the_gpu_only(function):
    def kernel(x):
        if not x.is_cuda:
            raise RuntimeError("This kernel needs a GPU.")
        return function(x)

    return Fn(kernel)


def flash_attention(x):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.2)


@pytest.mark.parametrize("function", [lambda x: F.dropout(x, 0.2), flash_attention])
def test_a_gpu_kernel_that_draws_runs_in_a_reference_on_the_cpu(function):
    model = nn.Sequential(nn.Linear(16, 16), on_the_gpu_only(function), nn.Linear(16, 4))
    before = torch.cuda.get_rng_state()
    report = compare(model, randn(2, 2, 32, 16), "cuda/bfloat16")
    assert report.ok and torch.equal(before, torch.cuda.get_rng_state()), report.diagnosis
    assert report.whole.output < 0.05, report.diagnosis


@pytest.mark.parametrize("on", ["cpu/float32", "cuda/bfloat16"])
@pytest.mark.parametrize("against", ["cuda/float64", "cuda/float32"])
def test_a_reference_on_the_gpu_draws_alike_and_leaves_its_generator_alone(on, against):
    before = torch.cuda.get_rng_state()
    report = compare(nn.Dropout(), randn(64, 128), on, against=against)
    assert report.whole.output < 0.01, report.diagnosis
    assert report.ok and torch.equal(before, torch.cuda.get_rng_state()), report.diagnosis
