"""One training step of each example model on the CPU, beside the same model in PyTorch on the same cores.

    python benchmarks/cpu_step.py [--rounds 30]

The contenders take turns, and each keeps its fastest step, so that other work on the machine matters little.
"""

import argparse
import inspect
import math
import time

import torch
import torch.nn.functional as F

import gradlab as gl
from gradlab import nn
from gradlab.examples.models import EPS

MODELS = [
    ("conv1d_norm", {}),
    ("unet", {}),
    ("unet", {"size": 256}),
    ("mlp_batchnorm", {}),
    ("mish_mlp", {}),
    ("groupnorm_cnn", {}),
]
LOSSES = {
    nn.mse_loss: F.mse_loss,
    nn.binary_cross_entropy: lambda p, t: -(t * (p + EPS).log() + (1 - t) * (1 - p + EPS).log()).mean(),
    nn.cross_entropy_from_probabilities: lambda p, t: F.nll_loss((p + EPS).log(), t),
}


class Around(torch.nn.Module):
    """Layers inside a function, which gets them and the input."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.Sequential(*layers)

    def forward(self, x):
        return self.function(self.layers, x)


def any_rank(norm, x):
    return norm(x.flatten(2)).view_as(x) if x.ndim > 3 else norm(x)


def to_pytorch(layer):
    match layer:
        case nn.SkipConcat():
            return Around(lambda layers, x: torch.cat([layers(x), x], 1), *map(to_pytorch, layer))
        case nn.Chain():
            return torch.nn.Sequential(*map(to_pytorch, layer))
        case nn.Lambda():
            return Around(lambda _, x: layer.fn(x))
        case nn.Reshape():
            return Around(lambda _, x: x.reshape(len(x), *layer.shape))
    name = {"BatchNorm": "BatchNorm1d", "MaxPool": "MaxPool2d"}.get(
        type(layer).__name__, type(layer).__name__
    )
    names = inspect.signature(type(layer)).parameters.keys() & vars(layer).keys() - {"activation"}
    options = {name: getattr(layer, name) for name in names}
    if name.startswith(("Conv", "Linear")):
        options["bias"] = layer.bias is not None
    twin = getattr(torch.nn, name)(**options)
    twin.load_state_dict({key: torch.from_dlpack(value) for key, value in layer.state_dict().items()})
    twin = Around(any_rank, twin) if name == "BatchNorm1d" else twin
    return torch.nn.Sequential(twin, torch.nn.ReLU()) if getattr(layer, "activation", None) else twin


def trainer(model, optimizer, loss, x, target):
    def step():
        optimizer.zero_grad()
        value = loss(model(x), target)
        value.backward()
        optimizer.step()
        return value.item()

    return step


def gradlab_trainer(example, dtype):
    model = example.model.to(dtype)
    return trainer(model, example.optimizer(), example.loss, example.inputs.to(dtype), example.target)


def pytorch_trainer(example):
    model, ours = to_pytorch(example.model), example.optimizer()
    optimizer = getattr(torch.optim, type(ours).__name__)(model.parameters(), **ours.defaults)
    loss = LOSSES[getattr(example.loss, "func", example.loss)]
    return trainer(
        model, optimizer, loss, torch.from_dlpack(example.inputs), torch.from_dlpack(example.target)
    )


def measure(name, options, rounds):
    """The fastest step of PyTorch in float32, and of gradlab in each dtype, in milliseconds."""
    steps = {"pytorch": pytorch_trainer(gl.examples.load(name, **options))}
    for dtype in ("float32", "float16", "bfloat16"):
        steps[dtype] = gradlab_trainer(gl.examples.load(name, **options), dtype)
    for _ in range(3):
        losses = steps["pytorch"](), steps["float32"]()
        assert math.isclose(*losses, rel_tol=1e-3), f"{name} does not train as it does in PyTorch: {losses}"
    best = dict.fromkeys(steps, math.inf)
    for _ in range(rounds):
        for contender, step in steps.items():
            for _ in range(4):  # the first refills the caches
                start = time.perf_counter()
                step()
                best[contender] = min(best[contender], 1000 * (time.perf_counter() - start))
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} thread(s)\n")
    print(
        "| Model | PyTorch, ms | float32, ms | float32 ÷ PyTorch | float16 ÷ float32 | bfloat16 ÷ float32 |"
    )
    print("|---|---|---|---|---|---|")
    for name, options in MODELS:
        theirs, ours, half, brain = measure(name, options, rounds).values()
        label = ", ".join([f"`{name}`", *(f"{key} {value}" for key, value in options.items())])
        ratios = " | ".join(f"{ratio:.1f}" for ratio in (ours / theirs, half / ours, brain / ours))
        print(f"| {label} | {theirs:.2f} | {ours:.2f} | {ratios} |")


if __name__ == "__main__":
    main()
