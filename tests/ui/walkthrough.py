"""Build the GroupNorm network by clicking."""

from playwright.sync_api import expect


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
