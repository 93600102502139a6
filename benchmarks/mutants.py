"""Hand-written kernels with a backward rule, and the mistakes that can be planted in them.

The formulas use only what NumPy, CuPy and PyTorch share, so one kernel serves both engines.
"""

import math
from dataclasses import dataclass

import torch

import gradlab as gl
from benchmarks.random_chains import TorchFn

BACKWARD = ["scaled term", "dropped term", "unwritten gradient tail"]
FORWARD = ["unwritten tail", "wrong epsilon", "wrong axis", "n − 1 variance"]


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


def random_mutant(rng) -> Kernel:
    def pick(options):
        return options[rng.integers(len(options))]

    mutation = pick(BACKWARD + FORWARD)
    kinds = {"wrong epsilon": ["norm"], "n − 1 variance": ["norm"], "wrong axis": ["norm", "softmax"]}
    amounts = {"scaled term": [0.5, 0.9, 0.99, 1.1, 2], "wrong epsilon": [1e-12, 1e-6, 1e-3, 1e-2, 0.1]}
    kind, amount = (
        pick(kinds.get(mutation, ["norm", "silu", "softmax"])),
        pick(amounts.get(mutation, [1, 3, 16])),
    )
    return Kernel(kind, mutation, amount, narrow_only=pick([False, False, True]))
