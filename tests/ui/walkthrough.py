"""Build the GroupNorm network by clicking. `python -m tests.ui.walkthrough` renews docs/images/lab.png."""

import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.ui.jupyter import jupyterlab


def build_groupnorm_network(lab):
    lab.set("Model", "New chain")
    expect(lab.verdict).to_contain_text("An empty chain")
    lab.click("Setup")
    lab.set("Data", "Digits")
    lab.set("Sample shape", "3, 32, 32")
    lab.set("Batch", 5)
    lab.add("Conv2d", out_channels=32, padding=1)
    lab.add("GroupNorm", num_groups=4, activation="relu")
    lab.add("MaxPool")
    lab.add("Flatten")
    lab.add("Linear", out_features=128)
    lab.add("ReLU")
    lab.add("Linear", out_features=4)
    lab.add("Softmax")
    lab.set("Loss", "Cross-entropy, from probabilities")
    expect(lab.row("loss")).to_contain_text("scalar")
    lab.click("Setup")
    lab.settle()


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyterlab(folder) as server,
        server.notebook(scale=1.5) as notebook,
    ):
        lab = notebook.show("import gradlab as gl\ngl.Lab()")
        build_groupnorm_network(lab)
        lab.toggle("f16")
        lab.click("⇤")
        for _ in range(16):
            lab.click("Next ▸")
        expect(lab.position).to_have_text("backward 8 of 9")
        notebook.page.mouse.move(0, 0)
        lab.root.screenshot(path=Path(__file__).parents[2] / "docs" / "images" / "lab.png")


if __name__ == "__main__":
    main()
