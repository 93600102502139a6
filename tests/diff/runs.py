"""Record small models."""

import torch
import torch._inductor.config
import torch.nn.functional as F
import transformers

import gradlab as gl


def gpt2(**options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=100, n_embd=128, n_head=4, n_layer=2, initializer_range=0.1, **options
    )
    return transformers.GPT2LMHeadModel(config).eval()


def run(model, *args, backward=False, path=None, **kwargs):
    with gl.record(model, path) as recording:
        result = model(*args, **kwargs)
        if backward:
            logits = getattr(result, "logits", result).flatten(0, -2).float()
            F.cross_entropy(
                logits, torch.arange(len(logits), device=logits.device) % logits.shape[1]
            ).backward()
    return recording


def assert_clean(report):
    assert not report.findings and len(report.unjudged) < len(report.steps), report.diagnosis
