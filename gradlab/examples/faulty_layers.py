"""Layers with the faults that people have reported, written as people write them."""

from typing import Any

import numpy as np

from gradlab import autograd as gl
from gradlab import nn
from gradlab.autograd import Tensor
from gradlab.backend.devices import Array, namespace


class HandLayerNorm(nn.Module):
    def __init__(self, eps: float = 1e-5, *, one_pass: bool = False, unbiased: bool = False) -> None:
        super().__init__()
        self.eps, self.one_pass, self.unbiased = eps, one_pass, unbiased

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(axis=-1, keepdims=True)
        if self.one_pass:
            variance = (x * x).mean(axis=-1, keepdims=True) - mean * mean
        else:
            variance = ((x - mean) ** 2).sum(axis=-1, keepdims=True) / (x.shape[-1] - self.unbiased)
        return (x - mean) / (variance + self.eps).sqrt()


class HandRMSNorm(nn.Module):
    def __init__(self, eps: float = 1e-6, *, widen: bool = False) -> None:
        super().__init__()
        self.eps, self.widen = eps, widen

    def forward(self, x: Tensor) -> Tensor:
        dtype = x.dtype
        x = x.astype("float32") if self.widen else x
        return (x / ((x * x).mean(axis=-1, keepdims=True) + self.eps).sqrt()).astype(dtype)


class HandBatchNorm(nn.Module):
    running_var: Tensor

    def __init__(self, features: int, *, guarded: bool = False) -> None:
        super().__init__()
        self.guarded = guarded
        self.register_buffer("running_var", gl.ones(features))

    def forward(self, x: Tensor) -> Tensor:
        n, centred = len(x), x - x.mean(axis=0)
        variance = (centred * centred).mean(axis=0)
        if self.training:
            with gl.no_grad():
                unbiased = variance * n / (max(n - 1, 1) if self.guarded else n - 1)
                self.running_var = 0.9 * self.running_var + 0.1 * unbiased
        return centred / (variance + 1e-5).sqrt()


class Length(nn.Module):
    def __init__(self, eps: float = 0.0) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return ((x * x).sum(axis=-1, keepdims=True) + self.eps).sqrt()


class MaskedSoftmax(nn.Module):
    """Masks the whole last row, as padding does."""

    def __init__(self, *, guarded: bool = False) -> None:
        super().__init__()
        self.guarded = guarded

    def forward(self, x: Tensor) -> Tensor:
        hidden = (gl.arange(len(x), device=x.device) == len(x) - 1).reshape(-1, 1)
        if self.guarded:
            return gl.where(hidden, 0.0, gl.softmax(x, -1))
        return gl.softmax(gl.where(hidden, -np.inf, x), -1)


class StubbornDropout(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.dropout(x, 0.5, training=True)


def naive_mish(x: Tensor) -> Tensor:
    return x * (1 + x.exp()).log().tanh()


def log_or_line(x: Tensor) -> Tensor:
    return gl.where(x > 2, x.log2(), 2 * x)


def guarded_log_or_line(x: Tensor) -> Tensor:
    return gl.where(x > 2, gl.where(x > 2, x, 1.0).log2(), 2 * x)


def softmax_by_loop(x: Tensor) -> Tensor:
    terms = (x - x.max(axis=-1, keepdims=True)).exp()
    total = terms[..., :1]
    for i in range(1, x.shape[-1]):
        total = total + terms[..., i : i + 1]
    return terms / total


class Angle(gl.Function):
    """atan2 of a last axis of two."""

    @staticmethod
    def forward(ctx: Any, x: Array, sound: bool) -> Array:
        ctx.x, ctx.sound = x, sound
        return namespace(x).arctan2(x[..., :1], x[..., 1:])

    @staticmethod
    def backward(ctx: Any, grad: Array) -> tuple[Array, None]:
        a, b = ctx.x[..., :1], ctx.x[..., 1:]
        slopes = [b, -a] if ctx.sound else [b, a]
        return grad * namespace(grad).concatenate(slopes, axis=-1) / (a * a + b * b), None


class RowMax(gl.Function):
    @staticmethod
    def forward(ctx: Any, x: Array, sound: bool) -> Array:
        top = x.max(axis=-1, keepdims=True)
        ctx.ties, ctx.sound = (x == top).astype(x.dtype), sound
        return top

    @staticmethod
    def backward(ctx: Any, grad: Array) -> tuple[Array, None]:
        return grad * ctx.ties / (ctx.ties.sum(axis=-1, keepdims=True) if ctx.sound else 1), None


class Square(gl.Function):
    """Its backward walks the input's memory as a kernel would, from the first byte to the last."""

    @staticmethod
    def forward(ctx: Any, x: Array, sound: bool) -> Array:
        ctx.x = namespace(x).ascontiguousarray(x) if sound else x
        return x * x

    @staticmethod
    def backward(ctx: Any, grad: Array) -> tuple[Array, None]:
        in_memory = ctx.x.transpose(np.argsort(ctx.x.strides, kind="stable")[::-1].tolist()).ravel()
        return 2 * grad * in_memory.reshape(grad.shape), None


class Triple(gl.Function):
    @staticmethod
    def forward(ctx: Any, x: Array, sound: bool) -> Array:
        ctx.sound = sound
        return 3 * x

    @staticmethod
    def backward(ctx: Any, grad: Array) -> tuple[Array, None]:
        grad = grad.copy() if ctx.sound else grad
        grad *= 3
        return grad, None


class Apply(nn.Module):
    """A Function that takes a `sound` switch, as a layer."""

    def __init__(self, function: type[gl.Function], sound: bool) -> None:
        super().__init__()
        self.function, self.sound = function, sound

    def forward(self, x: Tensor) -> Tensor:
        return self.function.apply(x, self.sound)
