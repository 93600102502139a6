"""Time and memory of comparing Llama-shaped models in bfloat16, beside a plain step of the same model.

python -m benchmarks.real_size 220M --tokens 16 --device cpu
python -m benchmarks.real_size 8B --tokens 512 2048 [--fault [TOOL ...]]

With --fault, a block two thirds down gets a norm that takes its variance in one pass, behind a large offset.
The comparison, `shrink`, `plan_precision` and the Lab must each name it.
"""

import argparse
import multiprocessing
import resource
import time

import torch
import transformers

import gradlab as gl
from benchmarks.compare_cost import GpuPeak

# Layers, width, inner width, heads, key heads, words.
SHAPES = {
    "220M": (12, 1024, 2816, 16, 16, 32_000),
    "1B": (16, 2048, 8192, 32, 8, 128_256),
    "8B": (32, 4096, 14_336, 32, 8, 128_256),
}
FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"


class OnePassNorm(torch.nn.Module):
    def forward(self, x):
        x = x + 8 * x.detach().abs().amax()
        mean = x.mean(-1, keepdim=True)
        return (x - mean) / ((x * x).mean(-1, keepdim=True) - mean * mean).abs().add(1e-2).sqrt()


def llama(size, device):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**dict(zip(FIELDS.split(), SHAPES[size], strict=True)))
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def batch_for(model, tokens):
    words = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)
    return {"input_ids": words, "labels": words}


def step(model, batch):
    model(**batch).loss.backward()
    model.zero_grad()


def sides(model):
    return {
        "on": f"{model.device.type}/bfloat16",
        "against": f"{model.device.type}/float64",
        "progress": False,
    }


def compare(model, batch):
    return gl.compare(model, batch, **sides(model))


def on_gpu(label, work, *arguments, peer=None):
    with GpuPeak() as peak:
        start = time.perf_counter()
        result = work(*arguments)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    show(label, seconds, peak.bytes, peer)
    return result, peak.bytes


def on_cpu(size, tokens, work):
    """In a process of its own. Its memory counts the weights, and not the interpreter or the libraries."""
    tiny = transformers.LlamaConfig(**dict(zip(FIELDS.split(), (1, 16, 16, 2, 2, 16), strict=True)))
    warm_up = transformers.LlamaForCausalLM(tiny).bfloat16()
    work(warm_up, batch_for(warm_up, tokens))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = llama(size, "cpu")
    start = time.perf_counter()
    report = work(model, batch_for(model, tokens))
    assert report is None or report.ok, report.diagnosis
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def show(label, seconds, size, peer=None):
    ratio = f" = {size / peer:.2f} times the step's" if peer else ""
    print(f"{label:34}{seconds:7.2f} s {size / 1e9:7.2f} GB{ratio}", flush=True)


def in_the_lab(model, batch):
    """As far as the culprit's tensors, which the inspector shows."""
    lab = gl.Lab(model, batch, *list(sides(model).values())[:2])
    report = lab.report
    assert lab.step.layer == report.culprit.layer and lab.tensors()
    lab.close()
    return report


TOOLS = {
    "compare": compare,
    "shrink": lambda model, batch: gl.shrink(model, batch, **sides(model)),
    "plan": lambda model, batch: gl.plan_precision(model, batch, **sides(model)),
    "lab": in_the_lab,
}


def blamed(result):
    if hasattr(result, "layers"):  # a plan
        return list(result.layers)
    return [(result.finding if hasattr(result, "finding") else result.culprit).layer]


def with_a_fault(model, batch, tools, peer):
    index = len(model.model.layers) * 5 // 8 - 1
    model.model.layers[index].post_attention_layernorm = OnePassNorm()
    for name in tools or TOOLS:
        result, _ = on_gpu(f"  with a fault, {name}", TOOLS[name], model, batch, peer=peer)
        print(str(result)[:900], flush=True)
        assert blamed(result) == [f"model.layers.{index}.post_attention_layernorm"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512])
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--fault", nargs="*", choices=TOOLS, help="by default, with every tool")
    options = parser.parse_args()
    if options.device == "cpu":
        for tokens in options.tokens:
            peer = None
            for work in (step, compare):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    seconds, size = pool.apply(on_cpu, (options.size, tokens, work))
                show(f"{options.size}, {tokens} tokens, {work.__name__}", seconds, size, peer)
                peer = size
        return
    model = llama(options.size, "cuda")
    compare(model, batch_for(model, 16))  # compiles the kernels
    for tokens in options.tokens:
        batch, label = batch_for(model, tokens), f"{options.size}, {tokens} tokens"
        _, peer = on_gpu(f"{label}, step", step, model, batch)
        if options.fault is None:
            print(on_gpu(f"{label}, compare", compare, model, batch, peer=peer)[0].diagnosis)
        else:
            with_a_fault(model, batch, options.fault, peer)


if __name__ == "__main__":
    main()
