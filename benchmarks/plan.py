"""Plans for a tolerance, on two pretrained models: `python -m benchmarks.plan [distilgpt2] [minilm]`."""

import sys
import time
from typing import Any

import torch
import transformers

import gradlab as gl

TEXTS = [
    "The quick brown fox jumps over the lazy dog, and then it runs back into the forest to sleep.",
    "Gradients flow backward through the network, one layer at a time.",
]


def log_probability_error(output: Any, reference: Any) -> Any:
    return (output.logits.double().log_softmax(-1) - reference.logits.log_softmax(-1)).abs().mean()


def distilgpt2() -> tuple[Any, Any, dict[str, Any]]:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXTS[0], return_tensors="pt")
    return model, batch, {"on": "cpu/bfloat16", "tolerance": 0.05, "metric": log_probability_error}


def minilm() -> tuple[Any, Any, dict[str, Any]]:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name).eval()
    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    quantised = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    return quantised, batch, {"on": "cpu/float32", "tolerance": 0.15, "reference_model": model}


CASES = {"distilgpt2": distilgpt2, "minilm": minilm}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        model, batch, options = CASES[case]()
        started = time.perf_counter()
        plan = gl.plan_precision(model, batch, **options, progress=False)
        print(f"{case}: ok={plan.ok}, {time.perf_counter() - started:.0f} s\n{plan}\n", flush=True)
