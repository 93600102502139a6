"""Seeded random models, ways to change them, and plain steps to compare a report with.

One seed gives the same function with the same weights in gradlab's layers and in PyTorch's.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves
from torch.utils.checkpoint import checkpoint

import gradlab as gl
from benchmarks.mutants import HOOKED, SAVED, SOUND_HOOKS, TIED, choose, hooked_layer, random_stateful

BATCH, WIDTH = 6, 8
FRAMEWORKS = {"gradlab": gl, "torch": torch}
STATEFUL = SAVED + TIED + HOOKED
# These are alike in every precision, so only a reference model can show them.
REDEFINITIONS = [
    "other weights",
    "float attribute",
    "index attribute",
    "integer buffer",
    "swapped layers",
    "dropped layer",
    "detach",
    "argmin",
    "extra output",
    "output shape",
]


def residual(block, x):
    return x + block.second(block.first(x).tanh())


def branches(block, x):
    return block.first(x) * block.second(x).sigmoid()


def series(block, x):
    return block.second(block.first(x).tanh())


def twice(block, x):
    return block.first(block.first(x).tanh())


def in_place(block, x):
    hidden = block.first(x)
    hidden += x
    hidden *= 0.5
    hidden[:, 0] = 0.25
    return block.second(hidden)


def views(block, x):
    hidden = block.first(x).reshape(BATCH, 2, -1).swapaxes(1, 2)
    return (hidden * hidden[:, :, :1].sigmoid()).reshape(BATCH, WIDTH)


def checkpointed(block, x):
    if not torch.is_tensor(x):
        return series(block, x)
    return checkpoint(lambda x: series(block, x), x, use_reentrant=block.reentrant)


def counting(block, x):
    block.calls += 1
    return block.first(x)


def reorder(block, x):
    return x[:, block.order] * block.gain + x[:, block.shuffle].tanh()


def gate(block, x):
    return block.first(x) * (x.detach() if block.detached else x).sigmoid()


def head(block, x):
    logits = block.first(x)
    choice = logits.argmin(-1) if block.change == "argmin" else logits.argmax(-1)
    outputs = {"logits": logits, "features": x.tanh(), "choice": choice}
    outputs = {name: outputs[name] for name in block.names}
    if block.change == "output shape":
        outputs["logits"] = logits[None]
    if block.change == "extra output":
        outputs["extra"] = choice + 1
    if len(outputs) == 1:
        return outputs["logits"]
    return outputs if block.as_dict else tuple(outputs.values())


def squared_error(output, target):
    floats = [leaf for leaf in tree_leaves(output) if "float" in str(leaf.dtype)]
    return sum(((leaf - target) ** 2).mean() for leaf in floats)


class NativeBlock(gl.nn.Module):
    def forward(self, x):
        return self.function(self, x)


class TorchBlock(torch.nn.Module):
    def forward(self, x):
        return self.function(self, x)


class Builder:
    def __init__(self, framework, seed):
        self.framework, self.ops, self.rng = framework, FRAMEWORKS[framework], np.random.default_rng(seed)

    def parameter(self, *shape, mean=0.0):
        return self.ops.nn.Parameter(self.ops.tensor(self.rng.normal(mean, 0.4, shape).astype(np.float32)))

    def linear(self):
        layer = self.ops.nn.Linear(WIDTH, WIDTH)
        layer.weight, layer.bias = self.parameter(WIDTH, WIDTH), self.parameter(WIDTH)
        return layer

    def block(self, function, children=("first", "second"), **attributes):
        block = NativeBlock() if self.ops is gl else TorchBlock()
        for name, value in {"function": function, **attributes}.items():
            setattr(block, name, value)
        for name in children:
            setattr(block, name, self.linear())
        return block

    def tied(self):
        block = self.block(series)
        block.second.weight = block.first.weight
        return block

    def in_place_activation(self):
        activation = gl.nn.SiLU() if self.ops is gl else torch.nn.SiLU(inplace=True)
        return self.ops.nn.Sequential(self.linear(), activation)

    def tensor_hooks(self):
        weight_hook = choose(self.rng, list(SOUND_HOOKS.values()))
        weight = self.parameter(WIDTH, mean=1.0)
        return hooked_layer(self.ops, weight, weight_hook, output_hook=SOUND_HOOKS["look"])

    def module_hooks(self):
        layer = self.linear()
        if self.ops is gl:  # its modules have no hooks
            return gl.nn.Sequential(lambda x: x + 0.5, layer, lambda x: x * 0.5)
        layer.register_forward_pre_hook(lambda module, args: args[0] + 0.5)
        layer.register_forward_hook(lambda module, args, output: output * 0.5)
        layer.register_full_backward_hook(lambda module, input_grads, output_grads: None)
        return layer

    def random_layer(self):
        options = [
            lambda: self.block(residual),
            lambda: self.block(branches),
            lambda: self.block(twice, ["first"]),
            lambda: self.block(in_place),
            lambda: self.block(views, ["first"]),
            lambda: self.block(checkpointed, reentrant=choose(self.rng, [False, True])),
            lambda: self.block(counting, ["first"], calls=0),
            lambda: self.ops.nn.LayerNorm(WIDTH),
            lambda: self.ops.nn.BatchNorm1d(WIDTH),
            self.tied,
            self.in_place_activation,
            self.tensor_hooks,
            self.module_hooks,
        ]
        return choose(self.rng, options)()

    def reordering(self, change):
        order, shuffle = self.rng.permutation(WIDTH), self.rng.permutation(WIDTH)
        block = self.block(reorder, [], gain=1.25 if change == "float attribute" else 0.75)
        block.order = self.ops.tensor(np.roll(order, int(change == "index attribute")))
        block.register_buffer("shuffle", self.ops.tensor(np.roll(shuffle, int(change == "integer buffer"))))
        return block

    def stateful_layers(self, change, changed):
        mutant = random_stateful(self.rng, change if change in STATEFUL else choose(self.rng, STATEFUL))
        if mutant.faulty_hook == "halve if narrow":  # a twin that halves would give the same gradients
            mutant = replace(mutant, sound_hook="look")
        return (mutant if changed and change in STATEFUL else mutant.twin()).layers(self.framework, WIDTH)

    def head(self, change, applied):
        names = choose(self.rng, [["logits"], ["logits", "features"], ["logits", "features", "choice"]])
        if change == "argmin" and "choice" not in names:
            names.append("choice")
        return self.block(
            head, ["first"], names=names, as_dict=choose(self.rng, [False, True]), change=applied
        )

    def model(self, change, changed):
        """The draws do not depend on `changed`, so the two models differ by the change alone."""
        applied = change if changed else None
        layers = [self.random_layer() for _ in range(self.rng.integers(2, 5))]
        layers += [self.reordering(applied), self.block(gate, ["first"], detached=applied == "detach")]
        layers += self.stateful_layers(change, changed)
        layers = [self.linear(), *(layers[index] for index in self.rng.permutation(len(layers)))]
        layers.append(self.head(change, applied))
        position = int(self.rng.integers(1, len(layers) - 2))
        if applied == "other weights":
            linears = [
                module for layer in layers for module in layer.modules() if type(module) is self.ops.nn.Linear
            ]
            choose(self.rng, linears).bias = self.parameter(WIDTH)
        elif applied == "swapped layers":
            layers[position], layers[position + 1] = layers[position + 1], layers[position]
        elif applied == "dropped layer":
            del layers[position]
        return self.ops.nn.Sequential(*layers)


@dataclass
class Program:
    model: Any
    inputs: Any
    target: Any


def random_program(framework, seed, change=None, changed=False, device="cpu", dtype="float32") -> Program:
    """A model that `change` can be applied to, and a batch. It is applied if `changed` is true."""
    builder = Builder(framework, seed)
    ops, dtype = builder.ops, dtype if framework == "gradlab" else getattr(torch, dtype)
    inputs, target = (
        ops.tensor(builder.rng.normal(size=(BATCH, WIDTH)), device=device, dtype=dtype) for _ in range(2)
    )
    return Program(builder.model(change, changed).to(device=device, dtype=dtype), inputs, target)


def as_numpy(tensor):
    """A copy in float64, which holds every narrower float exactly."""
    return None if tensor is None else np.array(tensor.detach().cpu().double().tolist())


@dataclass
class PlainStep:
    structure: Any  # of the output
    outputs: list[np.ndarray]
    input_grads: list[np.ndarray]  # of each layer of the chain
    param_grads: dict[str, np.ndarray]

    def arrays(self):
        return [*self.outputs, self.input_grads[0], *self.param_grads.values()]


def plain_step(program: Program) -> PlainStep:
    """Forward and backward, without gradlab's tools."""
    values = [program.inputs.detach().requires_grad_()]
    for layer in program.model:
        values[-1].retain_grad()
        values.append(layer(values[-1]))
    squared_error(values[-1], program.target).backward()
    outputs, structure = tree_flatten(values.pop())
    return PlainStep(
        structure,
        [as_numpy(output) for output in outputs],
        [as_numpy(value.grad) for value in values],
        {name: as_numpy(parameter.grad) for name, parameter in program.model.named_parameters()},
    )


def differ(first: PlainStep, second: PlainStep, tolerance: float) -> bool:
    """Whether the outputs or gradients differ in structure, in shape, or by a relative `tolerance`."""
    ours, theirs = first.arrays(), second.arrays()
    if first.structure != second.structure or [a.shape for a in ours] != [b.shape for b in theirs]:
        return True
    # The floor is for gradients that are zero in exact arithmetic, such as a bias's before a batch norm.
    return any(
        not np.linalg.norm(a - b) <= tolerance * max(np.linalg.norm(b), 0.05)
        for a, b in zip(ours, theirs, strict=True)
    )


def snapshot(value, path="") -> dict[str, Any]:
    """By path, the identity, bits, gradient, hooks and attributes of all that a value holds."""
    if isinstance(value, torch.Tensor | gl.Tensor):
        parts = {name: getattr(value, name) for name in ("dtype", "device", "requires_grad", "grad")}
        parts |= {"id": id(value), "bits": as_numpy(value), "attributes": sorted(vars(value))}
        if torch.is_tensor(value):
            parts |= {"version": value._version, "memory": value.data_ptr()}
            parts["resizable"] = value.untyped_storage().resizable()
            parts["hooks"] = [value._backward_hooks or {}, value._post_accumulate_grad_hooks or {}]
        else:
            parts["memory"] = id(value.data)
    elif isinstance(value, torch.nn.Module | gl.nn.Module | Program):
        parts = {"id": id(value), "class": type(value), **vars(value)}
    elif isinstance(value, dict):
        parts = value
    elif isinstance(value, list | tuple | set):
        parts = dict(enumerate(value))
    else:
        return {path: value.tobytes() if hasattr(value, "tobytes") else value}
    found = {path: list(parts)}
    for name, part in parts.items():
        found |= snapshot(part, f"{path}/{name}")
    return found
