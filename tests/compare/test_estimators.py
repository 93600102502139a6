"""Gradients that are estimates on purpose, beside wrong rules in layers that also draw random numbers."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.compare.models import compare, randn
from tests.compare.torch_faults import Fn, custom


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_stock_router_that_estimates_its_gradient_is_at_most_a_warning(dtype):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_local_experts": 4}
    config = transformers.PhimoeConfig(vocab_size=99, num_attention_heads=2, num_key_value_heads=2, **sizes)
    model, words = transformers.PhimoeForCausalLM(config).train(), torch.randint(99, (2, 16))
    report = compare(model, {"input_ids": words, "labels": words}, f"cpu/{dtype}")
    assert report.ok, report.diagnosis


CHOICES = {
    "gumbel": (lambda x: (x - torch.empty_like(x).exponential_().log()).argmax(-1, keepdim=True), "warning"),
    "noisy top-k": (lambda x: (x + torch.randn_like(x)).topk(2).indices, "warning"),
    "multinomial": (lambda x: x.softmax(-1).multinomial(1), "warning"),
    "largest": (lambda x: x.argmax(-1, keepdim=True), "error"),
    "largest after dropout": (lambda x: F.dropout(x).argmax(-1, keepdim=True), "error"),
    "a random permutation": (lambda x: torch.randperm(8).expand(16, 8), "error"),
}


@pytest.mark.parametrize("name", CHOICES)
def test_only_a_sampled_choice_may_have_an_estimated_gradient(name):
    choose, severity = CHOICES[name]
    estimate = custom(torch.sigmoid, lambda x, grad: grad * x.sigmoid()).function
    model = nn.Sequential(nn.Linear(8, 8), Fn(lambda x: estimate(x).gather(-1, choose(x))))
    (finding,) = compare(model, randn(16, 8), "cpu/float32").findings
    assert (finding.layer, finding.cause, finding.severity) == ("1", "wrong_backward", severity)


@pytest.mark.parametrize(
    ("source", "severity"),
    [
        ("x.sigmoid() * x.detach()", "warning"),
        ("x * x.sigmoid().detach()", "warning"),
        ("x * x.sigmoid().data", "error"),
        ("x * x.sum().item()", "error"),
        ("x * torch.from_numpy(x.detach().numpy())", "error"),
    ],
)
def test_a_cut_is_recognised_without_its_source_text(source, severity):
    model = nn.Sequential(nn.Linear(8, 8), Fn(eval(f"lambda x: {source}")))
    (finding,) = compare(model, randn(4, 8), "cpu/float32").findings
    assert finding.severity == severity and "cuts the gradient" in finding.evidence
