"""Hand-written kernels with a backward rule, and the mistakes that can be planted in them.

The formulas use only what NumPy, CuPy and PyTorch share, so one kernel serves both engines.
A `Kernel` has no state. A `Stateful` mutant goes wrong only in the whole run: between calls, or in a hook.
"""

import copy
import math
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np
import torch

import gradlab as gl
from benchmarks.random_chains import Case, TorchFn

BACKWARD = ["scaled term", "dropped term", "unwritten gradient tail"]
FORWARD = ["unwritten tail", "wrong epsilon", "wrong axis", "n − 1 variance"]
SAVED = ["shared workspace", "overwritten saved tensor", "layer called twice"]
TIED = ["dropped tied gradient", "doubled tied gradient", "reused gradient buffer"]
HOOKED = ["parameter hook", "activation hook"]


@dataclass(frozen=True)
class Kernel:
    kind: str  # "norm", "silu" or "softmax"
    mutation: str | None = None
    amount: float = 0.0  # the factor, the epsilon or the tail's length
    narrow_only: bool = False  # float64 takes a sound path, as when it falls back on library code

    def has(self, mutation, wide):
        return self.mutation == mutation and not (wide and self.narrow_only)

    def values(self, x, wide):
        """The result, and what backward needs."""
        axis = 0 if self.has("wrong axis", wide) else -1
        if self.kind == "silu":
            gate = 1 / (1 + math.e ** -x.clip(-80, 80))
            return x * gate, gate, axis
        if self.kind == "softmax":
            terms = math.e ** (x - (x.amax if torch.is_tensor(x) else x.max)(axis=axis, keepdims=True))
            return terms / terms.sum(axis=axis, keepdims=True), None, axis
        centred, n = x - x.mean(axis=axis, keepdims=True), x.shape[axis] - self.has("n − 1 variance", wide)
        eps = self.amount if self.has("wrong epsilon", wide) else 1e-5
        scale = ((centred * centred).sum(axis=axis, keepdims=True) / n + eps) ** -0.5
        return centred * scale, scale, axis

    def forward(self, x, wide):
        return self.tail(self.values(x, wide)[0], "unwritten tail", wide)

    def backward(self, x, dy, wide):
        y, kept, axis = self.values(x, wide)
        if self.kind == "silu":
            first, second = dy * kept, dy * y * (1 - kept)
        elif self.kind == "softmax":
            first, second = dy * y, -y * (dy * y).sum(axis=axis, keepdims=True)
        else:
            n = x.shape[axis] - self.has("n − 1 variance", wide)
            first = kept * (dy - dy.mean(axis=axis, keepdims=True))
            second = -kept * y * (dy * y).sum(axis=axis, keepdims=True) / n
        factor = self.amount if self.has("scaled term", wide) else not self.has("dropped term", wide)
        return self.tail(first + float(factor) * second, "unwritten gradient tail", wide)

    def tail(self, result, mutation, wide):
        if not self.has(mutation, wide):
            return result
        flat = result.reshape(-1)
        flat[-int(self.amount) :] = 0
        return flat.reshape(result.shape)

    def layer(self, engine):
        """The kernel as a layer that widens, computes and rounds once."""
        native, kernel = engine == "gradlab", self

        def call(rule, x, *rest):
            wide = x.itemsize == 8
            if native:
                return rule(*(a if wide else a.astype("float32") for a in (x, *rest)), wide).astype(x.dtype)
            return rule(*(a if wide else a.float() for a in (x, *rest)), wide).to(x.dtype)

        class Custom(gl.Function if native else torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return call(kernel.forward, x)

            @staticmethod
            def backward(ctx, dy):
                return call(kernel.backward, ctx.saved_tensors[0], dy)

        return (gl.nn.Lambda if native else TorchFn)(Custom.apply)


def choose(rng, options):
    return options[rng.integers(len(options))]


def random_mutant(rng) -> Kernel:
    pick = partial(choose, rng)
    mutation = pick(BACKWARD + FORWARD)
    kinds = {"wrong epsilon": ["norm"], "n − 1 variance": ["norm"], "wrong axis": ["norm", "softmax"]}
    amounts = {"scaled term": [0.5, 0.9, 0.99, 1.1, 2], "wrong epsilon": [1e-12, 1e-6, 1e-3, 1e-2, 0.1]}
    kind, amount = (
        pick(kinds.get(mutation, ["norm", "silu", "softmax"])),
        pick(amounts.get(mutation, [1, 3, 16])),
    )
    return Kernel(kind, mutation, amount, narrow_only=pick([False, False, True]))


def upcast(x):
    if x.itemsize >= 4:
        return x
    return x.float() if torch.is_tensor(x) else x.astype("float32")


def cast_like(x, other):
    return x.to(other.dtype) if torch.is_tensor(x) else x.astype(other.dtype)


def clone(x):
    return x.clone() if torch.is_tensor(x) else x.copy()


def write_to_buffer(workspace, x):
    """Copy `x` into the workspace's buffer for such arrays. Autograd does not see the write."""
    key = f"{tuple(x.shape)} {x.dtype} {x.device}"
    if key not in workspace:
        workspace[key] = clone(x)
    buffer = workspace[key].data if torch.is_tensor(x) else workspace[key]
    buffer[...] = x
    return buffer


def set_first_element(grad, value):
    flat = clone(grad).reshape(-1)
    flat[0] = value
    return flat.reshape(grad.shape)


def scale(grad, factor):
    return cast_like(upcast(grad) * factor, grad)


SOUND_HOOKS = {
    "look": lambda grad: None,
    "copy": clone,
    "halve": lambda grad: scale(grad, 0.5),
    "clip": lambda grad: cast_like(upcast(grad).clip(-0.125, 0.125), grad),
}
FAULTY_HOOKS = {
    "all NaN": lambda grad: scale(grad, math.nan),
    "one NaN": lambda grad: set_first_element(grad, math.nan),
    "one Inf": lambda grad: set_first_element(grad, math.inf),
    "halve if narrow": lambda grad: grad if grad.itemsize == 8 else scale(grad, 0.5),
    "zero if narrow": lambda grad: grad if grad.itemsize == 8 else scale(grad, 0.0),
}


def tanh_layer(ops, mutation, sound, workspace):
    """A tanh whose rule needs its result. The sound one uses the workspace too, but only as scratch space.

    With `workspace=None`, the layer uses its attribute of that name, which a copy of the model copies.
    """
    buffered = mutation == "overwritten saved tensor"

    class TanhRule(gl.Function if ops is gl else torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, workspace):
            ctx.workspace = workspace
            y = upcast(x).tanh() if torch.is_tensor(x) else np.tanh(upcast(x))
            y = ctx.workspace["y"] = write_to_buffer(ctx.workspace, y) if buffered else y
            ctx.save_for_backward(clone(y) if sound else y)
            return cast_like(clone(y), x)

        @staticmethod
        def backward(ctx, dy):
            y = ctx.saved_tensors[0] if sound or buffered else ctx.workspace["y"]
            return cast_like(upcast(dy) * (1 - y * y), dy), None

    class CustomTanh(ops.nn.Module):
        def forward(self, x):
            return TanhRule.apply(x, self.workspace if workspace is None else workspace)

    return CustomTanh()


def scale_layer(ops, weight, factor=1.0, workspace=None, sound=True):
    """`x * weight`, with a rule that multiplies the weight's gradient by `factor`, or puts it in a buffer."""

    class ScaleRule(gl.Function if ops is gl else torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return cast_like(upcast(x) * upcast(weight), x)

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            terms = (upcast(dy) * upcast(x)).reshape(-1, x.shape[-1])
            dw = cast_like(factor * terms.sum(axis=0), weight)
            if workspace is not None:
                dw = write_to_buffer(workspace, dw)
            return cast_like(upcast(dy) * upcast(weight), x), clone(dw) if sound else dw

    class CustomScale(ops.nn.Module):
        def forward(self, x):
            return ScaleRule.apply(x, self.weight)

    layer = CustomScale()
    layer.weight = weight
    return layer


def hooked_layer(ops, weight, weight_hook=None, inner_hook=None, output_hook=None):
    """`tanh(x * weight)` from library ops, with hooks on the gradients of its weight and activations."""

    class Hooked(ops.nn.Module):
        def forward(self, x):
            inner = x * self.weight
            output = ops.tanh(inner)
            for tensor, hook in [(inner, inner_hook), (output, output_hook)]:
                if hook and tensor.requires_grad:
                    tensor.register_hook(hook)
            return output

    layer = Hooked()
    layer.weight, layer.weight_hook = weight, weight_hook
    if weight_hook:
        weight.register_hook(weight_hook)
    return layer


def copy_with_hooks(model):
    """A deep copy of a parameter has no hooks, in either engine, so they are registered again."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if hook := getattr(layer, "weight_hook", None):
            layer.weight.register_hook(hook)
    return model


@dataclass(frozen=True)
class Stateful:
    """One or two layers that keep their input's shape, to be planted in a chain."""

    mutation: str
    sound: bool = False
    in_closure: bool = False  # the workspace is outside the model, as a global is, and not an attribute
    faulty_use: int = 0  # which of a tied weight's two uses has the wrong rule
    on_output: bool = False  # the activation hook is on the layer's output, and not inside it
    faulty_hook: str | None = None
    sound_hook: str | None = None

    def __str__(self):
        chosen = [field.name for field in fields(self)[1:] if getattr(self, field.name) != field.default]
        return ", ".join([self.mutation, *(f"{name}={getattr(self, name)!r}" for name in chosen)])

    def twin(self):
        return replace(self, sound=True)

    def layers(self, engine: str, width: int) -> list:
        ops = gl if engine == "gradlab" else torch
        if self.mutation in SAVED:
            workspace = {}
            layers = [
                tanh_layer(ops, self.mutation, self.sound, workspace if self.in_closure else None)
                for _ in range(2)
            ]
            if not self.in_closure:
                layers[0].workspace = layers[1].workspace = workspace
            return layers[:1] * 2 if self.mutation == "layer called twice" else layers
        weight = ops.nn.Parameter(ops.tensor(np.linspace(0.7, 1.3, width, dtype=np.float32)))
        if self.mutation == "reused gradient buffer":
            workspace = {}
            return [scale_layer(ops, weight, workspace=workspace, sound=self.sound) for _ in range(2)]
        if self.mutation in TIED:
            factor = 1.0 if self.sound else 0.0 if self.mutation == "dropped tied gradient" else 2.0
            return [scale_layer(ops, weight, factor if use == self.faulty_use else 1.0) for use in range(2)]
        hook = SOUND_HOOKS[self.sound_hook] if self.sound else FAULTY_HOOKS[self.faulty_hook]
        if self.mutation == "parameter hook":
            return [hooked_layer(ops, weight, weight_hook=hook)]
        return [hooked_layer(ops, weight, **{"output_hook" if self.on_output else "inner_hook": hook})]

    def plant(self, case: Case, engine: str, positions: tuple[int, int]):
        """A copy of the case's chain, in which the layers have these positions."""
        model = copy.deepcopy(case.model)
        layers = self.layers(engine, case.shapes[positions[0]][-1])
        for position, layer in zip(positions, layers, strict=False):
            model.insert(position, layer)
        return model

    def culprits(self, positions: tuple[int, int]) -> list[str]:
        """The values of `finding.layer` that are right."""
        first, second = map(str, positions)
        if self.mutation == "parameter hook":
            return [f"{first}.weight"]
        if self.mutation == "reused gradient buffer":  # each rule returns the right value: their sum is wrong
            return [first, second, f"{first}.weight"]
        return [second if self.mutation in TIED and self.faulty_use else first]


def random_stateful(rng, mutation: str | None = None) -> Stateful:
    pick = partial(choose, rng)
    mutation = mutation or pick(SAVED + TIED + HOOKED)
    if mutation in SAVED:
        return Stateful(mutation, in_closure=pick([False, True]))
    if mutation in TIED:
        return Stateful(mutation, faulty_use=pick([0, 1]))
    # To halve or clip an activation's gradient makes the layer's gradient differ from its derivative.
    sound_hooks = list(SOUND_HOOKS) if mutation == "parameter hook" else ["look", "copy"]
    return Stateful(
        mutation,
        on_output=mutation == "activation hook" and pick([False, True]),
        faulty_hook=pick(list(FAULTY_HOOKS)),
        sound_hook=pick(sound_hooks),
    )


def random_positions(rng, case: Case) -> tuple[int, int]:
    """Where two new layers stand once both are inserted. Their inputs have the same shape."""
    first = int(rng.integers(case.inputs.dtype.kind != "f", len(case.shapes)))
    later = [index for index in range(first, len(case.shapes)) if case.shapes[index] == case.shapes[first]]
    return first, choose(rng, later) + 1
