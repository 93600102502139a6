"""Whether a watch stays silent over long, healthy runs, on scikit-learn's digits.

python -m benchmarks.healthy_training [STEPS] [DEVICE]
"""

import itertools
import sys
import tempfile
import warnings

import torch
import transformers
from sklearn.datasets import load_digits
from torch import nn

import gradlab as gl


class Reader(nn.Module):
    """Reads a digit row by row."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.cell(x[:, 0])[0][:, -1])


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 10))


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    config = transformers.ResNetConfig(num_channels=1, num_labels=10, **sizes)
    return transformers.ResNetForImageClassification(config)


def vit():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **sizes)
    return transformers.ViTForImageClassification(config)


RUNS = [
    (mlp, torch.optim.Adam, {"lr": 1e-3}),
    (resnet, torch.optim.SGD, {"lr": 0.05, "momentum": 0.9}),
    (vit, torch.optim.AdamW, {"lr": 1e-3}),
    (Reader, torch.optim.RMSprop, {"lr": 1e-3}),
]


def train(make, kind, options, half, steps, device):
    """The last loss, and all that the watch said. The rate warms up and decays, with clipping."""
    torch.manual_seed(0)
    digits, model = load_digits(), make().to(device)
    x = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device=device)
    y = torch.tensor(digits.target, device=device)
    optimizer = kind(model.parameters(), **options)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    scaler = torch.amp.GradScaler(device, growth_interval=200, enabled=half == torch.float16)
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as told,
        gl.watch(model, optimizer, folder=folder, every=20, stop=False),
    ):
        for batch in torch.randint(len(x), (steps, 32)):
            optimizer.zero_grad()
            with torch.autocast(device, half, half is not None):
                output = model(x[batch])
                loss = nn.functional.cross_entropy(getattr(output, "logits", output), y[batch])
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
    return loss.item(), [str(it.message) for it in told if "lr_scheduler" not in str(it.message)]


def main(steps="2000", device="cpu"):
    print("| Model | Optimizer | Autocast | Last loss | The watch said |\n|---|---|---|---|---|")
    for (make, kind, options), half in itertools.product(RUNS, (None, torch.bfloat16, torch.float16)):
        loss, told = train(make, kind, options, half, int(steps), device)
        print(
            f"| {make.__name__} | {kind.__name__} | {half} | {loss:.2g} | {told or 'nothing'} |", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
