"""`python -m tests.docs.picture` renews the README's picture of the Lab."""

import tempfile

from playwright.sync_api import expect

from tests.docs.examples import ROOT
from tests.ui.jupyter import jupyterlab

CELL = """
import torch
from torch import nn
import gradlab as gl

class RMSNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), RMSNorm(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 4)
)
gl.Lab(model, 500 * torch.randn(16, 32), on="cpu/float16")
"""

if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyterlab(folder) as server,
        server.notebook(height=1400, scale=1.5) as notebook,
    ):
        lab = notebook.show(CELL.strip())
        expect(lab.verdict).to_contain_text("overflow")
        lab.settle()
        notebook.page.mouse.move(0, 0)
        lab.root.screenshot(path=ROOT / "docs" / "images" / "lab.png")
