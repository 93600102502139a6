"""Stock models on scikit-learn's digits, with warm-up, cosine decay, clipping and mixed precision."""

import torch
import transformers
from sklearn.datasets import load_digits
from torch import nn

from .common import batches


class Reader(nn.Module):
    """Reads a digit row by row."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.cell(x[:, 0])[0][:, -1])


def train(model, optimizer, steps, half=None):
    digits = load_digits()
    data = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    scaler = torch.amp.GradScaler("cpu", growth_interval=200, enabled=half == torch.float16)
    for x, y in batches(data, steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", half, half is not None):
            output = model(x)
            loss = nn.functional.cross_entropy(getattr(output, "logits", output), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    return [model]


def digits_mlp(steps=60):
    """An MLP with dropout under Adam, in float16 with a gradient scaler."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 10))
    return train(model, torch.optim.Adam(model.parameters(), lr=1e-3), steps, torch.float16)


def digits_resnet(steps=60):
    """A ResNet from transformers under SGD with momentum."""
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    config = transformers.ResNetConfig(num_channels=1, num_labels=10, **sizes)
    model = transformers.ResNetForImageClassification(config)
    return train(model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), steps)


def digits_vit(steps=60):
    """A ViT from transformers under AdamW, in bfloat16."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **sizes)
    model = transformers.ViTForImageClassification(config)
    return train(model, torch.optim.AdamW(model.parameters(), lr=1e-3), steps, torch.bfloat16)


def digits_gru(steps=60):
    """A GRU under RMSprop."""
    model = Reader()
    return train(model, torch.optim.RMSprop(model.parameters(), lr=1e-3), steps)


KINDS = [digits_mlp, digits_resnet, digits_vit, digits_gru]
