"""`gl.diff` on transformers' language models, bfloat16 against float32: healthy, and with planted faults.

python -m benchmarks.diff_models [--held-out] [--jobs 2] [names]

Each model is made small, with random weights, and takes one training step on a padded batch. A fault changes
one layer's output or gradient. It counts if it moves that tensor by more than two roundings, and is found if
the report's culprit is that layer.
"""

import argparse
import copy
import multiprocessing
import time
import warnings
import zlib
from collections import Counter

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import gradlab as gl
from benchmarks.stock_models import FAULTS, ROUNDOFF, plant

SMALL = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32, "moe_intermediate_size": 64}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
SMALL |= {"chunk_size": 8, "mamba_chunk_size": 8}
MOST_WEIGHTS = 5_000_000


def is_held_out(name):
    return zlib.crc32(name.encode()) % 3 == 0


def build(name, auto=transformers.AutoModelForCausalLM):
    config = transformers.AutoConfig.for_model(name)
    config = transformers.AutoConfig.for_model(
        name, **{key: value for key, value in SMALL.items() if hasattr(config, key)}
    )
    if config.sub_configs:
        raise ValueError("it has several configs")
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("it does not become small")
    torch.manual_seed(0)
    return auto.from_config(config).float().eval()


def step(model):
    words = torch.randint(5, 256, (2, 24), generator=torch.Generator().manual_seed(0))
    keep = torch.arange(24) < torch.tensor([[18], [24]])
    logits = model(input_ids=words, attention_mask=keep.long()).logits
    torch.nn.functional.cross_entropy(logits[keep].float(), words.roll(-1, 1)[keep]).backward()


def recorded(model):
    with gl.record(model) as recording:
        step(model)
    return recording


def run(name):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    try:
        model = build(name)
        step(copy.deepcopy(half := copy.deepcopy(model).bfloat16()))
    except Exception:
        return Counter({"left out: cannot be built small, or fails in plain PyTorch": 1}), []
    reference = recorded(model)
    report = gl.diff(recorded(copy.deepcopy(half)), reference)
    tally = Counter({"models": 1, "passes": len(report.steps), "passes marked ?": len(report.unjudged)})
    if not report.ok:
        outcome = "false alarm" if report.culprit else "no verdict"
        return tally + Counter([outcome]), [f"{outcome.upper()} {name}: {report.verdict}"]
    reasons = Counter(step.unjudged for step in report.unjudged)
    lines, rng = (
        [f"? {name}: {reason} ({count})" for reason, count in reasons.most_common(1)],
        np.random.default_rng(zlib.crc32(name.encode())),
    )
    plain = (
        call
        for call in reference.calls
        if list(call.outputs) == ["output"] and call.outputs["output"] in reference.gradients
    )
    leaves = sorted({call.layer for call in plain if not any(half.get_submodule(call.layer).children())})
    for fault in FAULTS:
        layer, phase = str(rng.choice(leaves)), str(rng.choice(["forward", "backward"]))
        effects = plant((mutant := copy.deepcopy(half)).get_submodule(layer), fault, phase)
        report = gl.diff(recorded(mutant), reference)
        if max(effects, default=0) > 2 * ROUNDOFF["bfloat16"]:
            found = report.culprit is not None and report.culprit.layer == layer
            tally.update(
                {
                    f"{fault}: planted": 1,
                    f"{fault}: an error": bool(report.culprit),
                    f"{fault}: at its layer": found,
                }
            )
            lines += [f"MISSED {name} {layer} {phase} {fault} ({max(effects):.2f}): {report.verdict}"] * (
                not found
            )
    return tally, lines


def score(run, names, options):
    """Print each case's lines as it ends, and then the sum of their tallies."""
    total, deadline = Counter(), time.monotonic() + options.seconds
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for tally, lines in pool.imap(run, names):
            total.update(tally)
            print("".join(f"{line[:400]}\n" for line in lines), end="", flush=True)
            if time.monotonic() > deadline:
                break
    for label, count in sorted(total.items()):
        print(f"{label:60}{count:8,}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all that may be used for tuning")
    parser.add_argument("--held-out", action="store_true", help="the third that is kept out of tuning")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="stop early, and score what is done"
    )
    options = parser.parse_args()
    names = options.names or [
        name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if is_held_out(name) == options.held_out
    ]
    score(run, names, options)


if __name__ == "__main__":
    main()
