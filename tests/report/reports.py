"""Reports built by hand, so that these tests stand apart from the diagnosis."""

import math

from gradlab import Config, Finding, Report, Step
from gradlab.report.findings import Remedy
from gradlab.report.steps import Element, ErrorMap, OpStats, Summary, TensorStats

SUMMARY = Summary("float16", 0.1, 300.0, 1, 2, 3, -14, (4, 0, 7))


def tensor(own=1e-4, name="output", role="output", **rest):
    return TensorStats(name, role, (2, 8), SUMMARY, total=own, own=own, inherited=0.0, budget=5e-4, **rest)


def sample(name="norm"):
    """Every field of format version 1, with every kind of number. `name` goes wherever a user's text can."""
    faulty = tensor(
        math.inf,
        name,
        reference=Summary("float64", 5e-324, 1.7976931348623157e308, 0, 0, 0, 0, ()),
        gain=None,
        worst=(Element((0, 3), math.nan, -math.inf, -0.0), Element((1, 0), 1 / 3, None, None)),
        error_map=ErrorMap((2, 1), (1, 8), (math.inf, 0.25)),
    )
    op = OpStats("mul", "forward", "x * x", "model.py:12", "float16", (2, 8), math.inf, 9e4, None, 1, True)
    steps = [
        Step("first", "forward", "Linear", 0, "float16", (tensor(),)),
        Step(name, "forward", name, 1, "float16", (faulty,), (op,)),
        Step("loss", "forward", "mse_loss", unjudged=f"{name} handed it NaN"),
        Step("first", "backward", "Linear", 0, "float16", (tensor(0.0, "weight", "param_grad"),)),
    ]
    remedies = (Remedy("dtype", "float32", True), Remedy("loss_scale", 1024.0, False))
    evidence, fix = f"`x * x` reached 90,000 in {name}.", f"Widen {name}."
    findings = [
        Finding("first", "forward", "warning", "tf32", "Low bits were lost.", "Turn it off.", accepted=True),
        Finding(
            name, "forward", "error", "overflow", evidence, fix, 1, "mul", f"{name}.py:12", remedies, name
        ),
    ]
    on = Config(
        "cuda:1",
        "float32",
        autocast="float16",
        tf32=True,
        loss_scale=8,
        layers={name: "float64"},
        keep_wide=(name,),
    )
    return Report(name, on, Config("cpu", "float64"), steps, findings, 7, [f"Größe {name}"], {"gpu": name})


def deep(layers):
    steps = [
        Step(f"block.{i}", "forward", "Linear", tensors=(tensor(1e-6 * (i + 1)),)) for i in range(layers)
    ]
    return Report("Deep", Config("cpu", "float16"), Config("cpu", "float64"), steps, [])


def contents(report):
    """Compares NaN and −0.0 too, and does not go through the file format."""
    return repr(vars(report) | {"inspector": None}), repr([step.ops for step in report.steps])
