"""The faults of gl.examples once more, as PyTorch's users write them."""

import torch
import torch.nn.functional as F
from torch import nn

import gradlab as gl


class Fn(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def layer_norm(one_pass=False, unbiased=False):
    def norm(x):
        mean = x.mean(-1, keepdim=True)
        variance = (
            (x * x).mean(-1, keepdim=True) - mean**2
            if one_pass
            else x.var(-1, correction=unbiased, keepdim=True)
        )
        return (x - mean) * torch.rsqrt(variance + 1e-5)

    return Fn(norm)


def rms_norm(widen):
    def norm(x):
        h = x.float() if widen else x
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    return Fn(norm)


def masked_softmax(sound):
    def attend(x):
        hidden = (torch.arange(len(x), device=x.device) == len(x) - 1)[:, None]
        return x.masked_fill(hidden, torch.finfo(x.dtype).min if sound else -torch.inf).softmax(-1)

    return Fn(attend)


def softmax_by_loop(x):
    terms = (x - x.amax(-1, keepdim=True)).exp()
    total = torch.zeros_like(terms[..., 0])
    for term in terms.unbind(-1):
        total = total + term
    return terms / total[..., None]


class BatchNorm(nn.Module):
    def __init__(self, sound):
        super().__init__()
        self.sound = sound
        self.register_buffer("running_var", torch.ones(4))

    def forward(self, x):
        n, variance = len(x), x.var(0, unbiased=False)
        with torch.no_grad():
            self.running_var.mul_(0.9).add_(0.1 * variance * n / (max(n - 1, 1) if self.sound else n - 1))
        return (x - x.mean(0)) / (variance + 1e-5).sqrt()


def custom(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx.saved_tensors[0], grad)

    return Fn(Custom.apply)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def atan2(sound):
    def backward(x, grad):
        a, b = x[..., :1], x[..., 1:]
        return grad * torch.cat([b, -a] if sound else [-a, b], -1) / (a * a + b * b)

    return custom(lambda x: torch.atan2(x[..., :1], x[..., 1:]), backward)


def row_max(sound):
    def backward(x, grad):
        ties = x == x.amax(-1, keepdim=True)
        return grad * ties / (ties.sum(-1, keepdim=True) if sound else 1)

    return custom(lambda x: x.amax(-1, keepdim=True), backward)


def square(sound):
    def backward(x, grad):
        return 2 * grad * (x if sound else x.as_strided(x.shape, x.contiguous().stride()))

    return custom(lambda x: x * x, backward)


def linears(example):
    layers = []
    for layer in example.model:
        if isinstance(layer, gl.nn.Linear):
            layers.append(nn.Linear(layer.in_features, layer.out_features, bias=False))
            layers[-1].weight.data = torch.tensor(layer.weight.numpy())
    return layers


CHAINS = {
    "one_pass_variance": lambda sound, _: [layer_norm(one_pass=not sound)],
    "rmsnorm_overflow": lambda sound, _: [rms_norm(widen=sound)],
    "naive_mish": lambda sound, _: [
        nn.Mish() if sound else Fn(lambda x: x * torch.tanh(torch.log(1 + x.exp())))
    ],
    "length_at_zero": lambda sound, _: [Fn(lambda x: ((x * x).sum(-1, keepdim=True) + 1e-6 * sound).sqrt())],
    "where_gradient": lambda sound, _: [
        Fn(lambda x: torch.where(x > 2, (x.clamp(min=1) if sound else x).log2(), 2 * x))
    ],
    "sigmoid_then_bce": lambda sound, _: [nn.Identity() if sound else nn.Sigmoid()],
    "masked_softmax": lambda sound, _: [masked_softmax(sound)],
    "vanishing_gradients": lambda sound, example: linears(example),
    "softmax_sum": lambda sound, _: [nn.Softmax(-1) if sound else Fn(softmax_by_loop)],
    "linear_overflow": lambda sound, example: [*linears(example), nn.LayerNorm(4)],
    "batch_of_one": lambda sound, _: [BatchNorm(sound)],
    "unbiased_layernorm": lambda sound, _: [layer_norm(unbiased=not sound)],
    "tanh_gelu": lambda sound, _: [nn.GELU("none" if sound else "tanh")],
    "atan2_backward": lambda sound, _: [atan2(sound)],
    "maxpool_ties": lambda sound, _: [row_max(sound)],
    "strided_backward": lambda sound, _: [Fn(lambda x: x.permute(0, 3, 1, 2)), square(sound)],
    "overwritten_gradient": lambda sound, _: [
        Residual(custom(lambda x: 3 * x, lambda _, g: g * 3 if sound else g.mul_(3)))
    ],
    "dropout_in_eval": lambda sound, _: [nn.Dropout() if sound else Fn(F.dropout)],
    "tf32_identity": lambda sound, example: linears(example),
    "only_rounding": lambda sound, _: [nn.LayerNorm(768)],
}
REFERENCES = {"unbiased_layernorm": lambda: nn.LayerNorm(4, elementwise_affine=False), "tanh_gelu": nn.GELU}


def load(name, sound=False):
    example = gl.examples.load(name, sound=sound)
    training = example.model.training
    example.model = nn.Sequential(*CHAINS[name](sound, example)).train(training)
    example.reference_model = nn.Sequential(REFERENCES[name]()) if name in REFERENCES else None
    if name == "sigmoid_then_bce":
        example.loss = F.binary_cross_entropy_with_logits if sound else F.binary_cross_entropy
    return example
