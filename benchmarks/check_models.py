"""`gl.check` on transformers' language models: healthy, and with planted leaks. torchtest2 runs beside it.

python -m benchmarks.check_models [--held-out] [--jobs 2] [names]
python -m benchmarks.check_models --cost

A planted leak adds a tenth of other elements to one layer's output. It counts if plain PyTorch sees it in the
model's output and sees none without it, and is found if the report has that cause at that layer.
"""

import argparse
import copy
import time
import warnings
import zlib
from collections import Counter

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import gradlab as gl
from benchmarks import compare_cost, real_size
from benchmarks.diff_models import build, is_held_out, score

KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
}
WORDS = torch.randint(5, 256, (3, 14), generator=torch.Generator().manual_seed(0))
KEEP = torch.arange(14) < torch.tensor([[14], [9], [11]])
INPUTS = {"input_ids": WORDS, "attention_mask": KEEP.long()}
LEAKS = {
    "batch_leak": lambda x: x.mean(0),
    "future_leak": lambda x: torch.cat([x[:, 1:], x[:, -1:]], 1),
    "padding_leak": lambda x: x.mean(1, keepdim=True),
}
REPLACED = {
    "batch_leak": [(torch.arange(3) == sample)[:, None].expand(3, 14) for sample in range(3)],
    "future_leak": [(torch.arange(14) >= cut).expand(3, 14) for cut in (1, 6, 7, 13)],
    "padding_leak": [~KEEP],
}


@torch.no_grad()
def really_leaks(model, cause):
    def logits(words):
        torch.manual_seed(0)
        return model(input_ids=words, attention_mask=KEEP.long()).logits

    before = logits(WORDS)
    changes = (
        (logits(torch.where(part, 260 - WORDS, WORDS)) - before)[KEEP & ~part] for part in REPLACED[cause]
    )
    return any(change.abs().max() > 1e-5 * before.abs().max() for change in changes)


def peer_fails(model):
    """None if torchtest2 is not installed. Its only test for leaks is that between samples."""
    try:
        import torchtest2
    except ImportError:
        return None
    report = torchtest2.check_model(
        model, INPUTS, skip=set(torchtest2.CHECKS) - {"forward", "batch_independence"}
    )
    return report["batch_independence"].status.name == "FAIL"


def sequence_layers(model):
    """The leaves that return one tensor of samples by positions."""
    found, leaves = set(), {layer: name for name, layer in model.named_modules() if not any(layer.children())}

    def note(layer, _, output):
        if torch.is_tensor(output) and output.is_floating_point() and output.shape[:2] == WORDS.shape:
            found.add(leaves[layer])

    for layer in leaves:
        layer.register_forward_hook(note)
    model(**INPUTS)
    return sorted(found)


def run(case):
    kind, name = case.split(":")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    try:
        model = build(name, KINDS[kind][0])
        layers = sequence_layers(copy.deepcopy(model))
        leaking = {cause for cause in LEAKS if really_leaks(model, cause)}
    except Exception:
        return Counter({"left out: cannot be built small, or fails in plain PyTorch": 1}), []
    report = gl.check(model, INPUTS)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    meant = {"future_leak"} if kind == "masked" else set()
    false = [finding for finding in errors if finding.cause not in leaking - meant]
    tally = Counter(
        {"models": 1, "models with a false error": bool(false), "confirmed leaks": len(errors) - len(false)}
    )
    tally["models with a warning"] += len(errors) < len(report.findings)
    tally["torchtest2: false errors"] += bool(peer_fails(model)) and "batch_leak" not in leaking
    lines = [
        f"{'FALSE' if finding in false else finding.severity} {case}: {finding}"
        for finding in report.findings
    ]
    rng = np.random.default_rng(zlib.crc32(case.encode()))
    for cause in ("batch_leak", "future_leak" if kind == "causal" else "padding_leak") if layers else ():
        layer, mutant = str(rng.choice(layers)), copy.deepcopy(model)
        mutant.get_submodule(layer).register_forward_hook(lambda _, __, x, mix=LEAKS[cause]: x + mix(x) / 10)
        if cause not in leaking and really_leaks(mutant, cause):
            report = gl.check(mutant, INPUTS)
            found = any((f.layer, f.cause, f.severity) == (layer, cause, "error") for f in report.findings)
            tally.update({f"{cause}: planted": 1, f"{cause}: at its layer": found})
            tally[f"torchtest2: {cause} found"] += bool(peer_fails(mutant))
            lines += [f"MISSED {case} {layer} {cause}: {report.verdict} {report.notes}"] * (not found)
    return tally, lines


def cost():
    """Beside a plain float64 step, on a GPU."""
    for label, (make, *arguments) in compare_cost.WORKLOADS["cuda"].items():
        model, inputs = make(*arguments)
        model, inputs = model.eval().cuda(), {name: x.cuda() for name, x in inputs.items()}
        wide = copy.deepcopy(model).double()
        doubled = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
        works = (
            lambda wide=wide, doubled=doubled: wide(**doubled)[0].square().mean().backward(),
            lambda model=model, inputs=inputs: gl.check(model, inputs),
        )
        step, check = (min(seconds(work) for _ in range(3)) for work in works)
        print(f"{label:24}{check:6.2f} s = {check / step:4.1f} steps of {step:.3f} s", flush=True)
    del model, wide, works
    model = real_size.llama("8B", "cuda")
    report, _ = real_size.on_gpu("8B, 512 tokens", gl.check, model, real_size.batch_for(model, 512))
    print(report.diagnosis)


def seconds(work):
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="such as causal:llama. By default, all that may be used for tuning"
    )
    parser.add_argument("--held-out", action="store_true", help="the third that is kept out of tuning")
    parser.add_argument("--cost", action="store_true")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="stop early, and score what is done"
    )
    options = parser.parse_args()
    if options.cost:
        cost()
        return
    every = sorted((name, kind) for kind, (_, names) in KINDS.items() for name in names)
    cases = options.names or [
        f"{kind}:{name}" for name, kind in every if is_held_out(name) == options.held_out
    ]
    score(run, cases, options)


if __name__ == "__main__":
    main()
