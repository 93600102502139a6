"""Run under transformers 4.46.3, this wrote transformers4.gradrun."""

from pathlib import Path

import numpy as np
import torch
import transformers

import gradlab as gl

WORDS = torch.from_numpy(np.random.RandomState(0).randint(1, 40, (2, 6)))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, **sizes)).eval()
    random = np.random.RandomState(0)  # whose draws never change
    for _, weight in sorted(model.named_parameters()):
        weight.data = torch.from_numpy(random.normal(0, 0.3, weight.shape)).float()
    return model


if __name__ == "__main__":
    with gl.record(model := llama(), Path(__file__).with_name("transformers4.gradrun")):
        torch.nn.functional.cross_entropy(model(WORDS).logits.flatten(0, 1), torch.arange(12)).backward()
