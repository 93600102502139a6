"""Small stock architectures, beside the models of `models.py`."""

import torch
import transformers

from tests.compare.models import HEALTHY, SMALL, randn


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    return transformers.ResNetForImageClassification(config).eval(), randn(2, 3, 64, 64)


def gpt2(labels=True, training=False):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL, n_head=4)).train(training)
    words = torch.randint(100, (2, 48))
    return model, {"input_ids": words} | ({"labels": words} if labels else {})


def padded_llama():
    config = transformers.LlamaConfig(
        **SMALL, num_attention_heads=4, intermediate_size=48, attn_implementation="eager"
    )
    words, keep = torch.randint(100, (2, 6)), torch.tensor([[1] * 6, [1, 1, 1, 1, 0, 0]])
    return transformers.LlamaForCausalLM(config), {
        "input_ids": words,
        "attention_mask": keep,
        "labels": words,
    }


ARCHITECTURES = {
    "resnet": resnet,
    "gpt2": gpt2,
    "gpt2 with dropout": lambda: gpt2(training=True),
    "padded llama": padded_llama,
}


MODELS = HEALTHY | ARCHITECTURES | {"gradients through a cache": lambda: gpt2(labels=False)}
