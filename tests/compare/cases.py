"""Every reported fault on both engines, alone or buried among healthy layers."""

import copy
from dataclasses import replace

import numpy as np
import torch

import gradlab as gl
from tests.compare import torch_faults

# name: the guilty layer within the example, the phase and the cause
EXPECTED = {
    "one_pass_variance": ("0", "forward", "cancellation"),
    "rmsnorm_overflow": ("0", "forward", "overflow"),
    "naive_mish": ("0", "backward", "overflow"),
    "length_at_zero": ("0", "backward", "singularity"),
    "where_gradient": ("0", "backward", "singularity"),
    "sigmoid_then_bce": ("0", "backward", "saturation"),
    "masked_softmax": ("0", "forward", "singularity"),
    "vanishing_gradients": ("2", "backward", "underflow"),
    "softmax_sum": ("0", "forward", "accumulation"),
    "linear_overflow": ("0", "forward", "overflow"),
    "batch_of_one": ("0", "forward", "singularity"),
    "unbiased_layernorm": ("0", "forward", "mismatch"),
    "tanh_gelu": ("0", "forward", "mismatch"),
    "atan2_backward": ("0", "backward", "wrong_backward"),
    "maxpool_ties": ("0", "backward", "wrong_backward"),
    "strided_backward": ("1", "backward", "wrong_backward"),
    "overwritten_gradient": ("0.0", "backward", "mutation"),
    "dropout_in_eval": ("0", "forward", "nondeterminism"),
}
ENGINES = {"gradlab": (gl.nn, gl.examples.load), "torch": (torch.nn, torch_faults.load)}


def load(engine, name, sound=False, device="cpu"):
    example = ENGINES[engine][1](name, sound=sound)
    return replace(example, on=replace(example.on, device=device))


def arguments(example):
    return {
        "on": example.on,
        "loss": example.loss,
        "target": example.target,
        "reference_model": example.reference_model,
    }


def compare(example, **options):
    return gl.compare(example.model, example.inputs, **arguments(example) | options, progress=False)


def errors(report):
    return [(it.layer, it.phase, it.cause) for it in report.findings if it.severity == "error"]


def _linear(nn, weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight = nn.Parameter((gl if nn is gl.nn else torch).tensor(weight.astype(np.float32)))
    return layer


def bury(engine, example):
    """Ten healthy layers round the fault. Returns the example, and how many of them come first.

    Those in front keep the values, which the fault depends on. A loss must stay next to its layer.
    """
    nn, width = ENGINES[engine][0], example.inputs.shape[-1]
    flip = np.eye(width)[::-1]
    front = [
        _linear(nn, -flip),
        nn.Identity(),
        _linear(nn, flip / 2),
        nn.Dropout(0.0),
        _linear(nn, -2 * np.eye(width)),
    ]
    back = []
    if example.loss is None:
        inputs = (gl if nn is gl.nn else torch).tensor(example.inputs)
        size = int(np.prod(copy.deepcopy(example.model)(inputs).shape[1:]))
        generator = np.random.default_rng(0)
        first, second = generator.normal(0, size**-0.5, (12, size)), generator.normal(0, 0.3, (5, 12))
        back = [nn.Flatten(), _linear(nn, first), nn.GELU(), _linear(nn, second), nn.LeakyReLU(0.2)]
    else:
        front += copy.deepcopy(front)

    def wrap(model):
        return model and nn.Sequential(*copy.deepcopy(front), *model, *copy.deepcopy(back)).train(
            model.training
        )

    return replace(example, model=wrap(example.model), reference_model=wrap(example.reference_model)), len(
        front
    )


def shifted(layer, offset):
    first, dot, rest = layer.partition(".")
    return f"{int(first) + offset}{dot}{rest}"
