"""Backward that runs layers again: checkpointing of any kind, reversible blocks, adjoints."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlab as gl
from tests.compare.cases import errors
from tests.compare.models import assert_clean, compare, randn, wrong_tanh


class Recompute(torch.autograd.Function):
    """Checkpointing as training frameworks write it for themselves."""

    @staticmethod
    def forward(ctx, function, keeps_state, x):
        ctx.function, ctx.generator = function, torch.get_device_module(x.device) if x.is_cuda else torch
        ctx.state = ctx.generator.get_rng_state() if keeps_state else None
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x, now = ctx.saved_tensors[0].detach().requires_grad_(), ctx.generator.get_rng_state()
        ctx.generator.set_rng_state(now if ctx.state is None else ctx.state)
        with torch.enable_grad():
            y = ctx.function(x)
        ctx.generator.set_rng_state(now)
        y.backward(grad)
        return None, None, x.grad


class Strict(Recompute):
    @staticmethod
    def backward(ctx, grad):
        if not torch.autograd._is_checkpoint_valid():
            raise RuntimeError("Use .backward(), not .grad().")
        return Recompute.backward(ctx, grad)


def _pytorchs(function, keeps_state, x, reentrant):
    return checkpoint(function, x, use_reentrant=reentrant, preserve_rng_state=keeps_state)


KINDS = {
    "reentrant": partial(_pytorchs, reentrant=True),
    "by hooks": partial(_pytorchs, reentrant=False),
    "own": Recompute.apply,
    "strict": Strict.apply,
}


class Block(nn.Module):
    def __init__(self, body, kind=None, keeps_state=True, activation=torch.tanh):
        super().__init__()
        self.linear, self.drop, self.relu = nn.Linear(8, 8), nn.Dropout(0.3), nn.ReLU(inplace=True)
        self.body, self.kind, self.keeps_state, self.activation = body, kind, keeps_state, activation

    def forward(self, x):
        body = partial(self.body, self)
        return KINDS[self.kind](body, self.keeps_state, x) if self.kind else body(x)


BODIES = {
    "before a child": lambda it, x: it.linear(it.activation(x)),
    "after a child": lambda it, x: it.activation(it.linear(x)),
    "in a residual": lambda it, x: x + it.drop(it.linear(it.activation(x))),
    "before a child in place": lambda it, x: it.linear(it.relu(it.activation(x) * 2)),
    # Another dtype draws other numbers from the same state, as another device does.
    "a mask of its own": lambda it, x: it.linear(it.activation(x) * (torch.rand_like(x) > 0.3)),
    "noise of its own": lambda it, x: it.activation(it.linear(x + torch.rand_like(x))),
    "one dropout twice": lambda it, x: it.linear(it.drop(y := it.activation(x)) * it.drop(y)),
}
DROPOUTS = {
    "drop": lambda it, x: it.linear(it.drop(x.sin())),
    "own code": lambda it, x: F.dropout(x.sin(), 0.3).tanh(),
    "own code before a child": lambda it, x: it.linear(F.dropout(x.sin(), 0.3)),
}


def judge(block, on):
    return compare(nn.Sequential(nn.Linear(8, 8), block, nn.Linear(8, 4)), randn(32, 8), on)


def examined(report):
    return {(step.layer, step.call, step.phase, it.name) for step in report.steps for it in step.tensors}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("body", BODIES)
def test_checkpointing_hides_no_tensor_and_no_fault(body, kind, device):
    on = f"{device}/float32"
    report = judge(Block(BODIES[body], kind), on)
    assert_clean(report)
    assert not report.findings and report.whole.gradients < 1e-5
    assert examined(report) >= examined(judge(Block(BODIES[body]), on))
    faulty = judge(Block(BODIES[body], kind, activation=wrong_tanh().function), on)
    assert errors(faulty) == [("1", "backward", "wrong_backward")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["reentrant", "by hooks", "own"])
@pytest.mark.parametrize("where", DROPOUTS)
def test_a_recomputed_dropout_must_draw_the_same_mask(where, kind, dtype, device):
    assert_clean(judge(Block(DROPOUTS[where], kind), f"{device}/{dtype}"))
    report = judge(Block(DROPOUTS[where], kind, keeps_state=False), f"{device}/{dtype}")
    found = [(it.layer, it.phase, it.severity) for it in report.findings]
    assert found == [("1.drop" if where == "drop" else "1", "backward", "error")]
    assert "with different random numbers" in report.culprit.evidence
    # Two independent masks differ in 2p(1 − p) of the elements, and 1 − p of one are kept.
    assert report.culprit.error == pytest.approx((2 * 0.3) ** 0.5, rel=0.35)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("body", ["in a residual", "before a child"], ids=["random", "alike"])
def test_a_block_may_be_checkpointed_twice_on_one_input(body, kind, device):
    def twice(it, x):
        first, second = (KINDS[kind](partial(BODIES[body], it), True, x) for _ in range(2))
        return first * second.sin()

    report = judge(Block(twice), f"{device}/float32")
    assert not report.findings and report.whole.gradients < 1e-5, report.diagnosis


def test_fresh_noise_that_no_gradient_depends_on_is_no_fault(device):
    block = Block(lambda it, x: it.linear(x) + torch.randn_like(x), "reentrant", keeps_state=False)
    assert not judge(block, f"{device}/float32").findings


class Coupling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, block):
        a, b = x.chunk(2, -1)
        a = a + block.f(b)
        ctx.block, y = block, torch.cat([a, b + block.g(a)], -1)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (a, b), (da, db) = ctx.saved_tensors[0].detach().chunk(2, -1), grad.chunk(2, -1)
        with torch.enable_grad():
            added = ctx.block.g(a.requires_grad_())
            added.backward(db)
            b, da = ctx.block.undo(b, added).detach().requires_grad_(), da + a.grad
            ctx.block.f(b).backward(da)
        return torch.cat([da, db + b.grad], -1), None


class Reversible(nn.Module):
    def __init__(self, undo):
        super().__init__()
        shared, self.undo = nn.Tanh(), undo
        self.f, self.g = (nn.Sequential(nn.Linear(4, 4), shared) for _ in range(2))

    def forward(self, x):
        return Coupling.apply(x, self)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_reversible_block_with_a_wrong_inverse_is_not_called_clean(dtype, device):
    sound = judge(Reversible(torch.sub), f"{device}/{dtype}")
    assert_clean(sound)
    assert not sound.findings
    report = judge(Reversible(torch.add), f"{device}/{dtype}")
    assert [(it.severity, it.cause) for it in report.findings] == [("warning", "wrong_backward")]
    assert ("1.f.0", "backward") in [(it.layer, it.phase) for it in report.unjudged]


class EulerAdjoint(torch.autograd.Function):
    """It solves backwards from the end, so it visits other points than forward did."""

    @staticmethod
    def forward(ctx, x, field, steps):
        for _ in range(steps):
            x = x + field(x) / steps
        ctx.field, ctx.steps = field, steps
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0]
        for _ in range(ctx.steps):
            with torch.enable_grad():
                slope = ctx.field(x := x.detach().requires_grad_())
            change = torch.autograd.grad(slope, x, grad, materialize_grads=True)[0]
            x, grad = x - slope / ctx.steps, grad + change / ctx.steps
        return grad, None, None


@pytest.mark.parametrize("steps", [1, 4])
def test_an_adjoint_is_no_error(steps, device):
    block = Block(lambda it, x: EulerAdjoint.apply(x, it.linear, steps))
    report = judge(block, f"{device}/float32")
    assert report.ok and report.unjudged, report.diagnosis


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing_hides_nothing_of_a_model_that_hands_a_bias_from_block_to_block():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_layers": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, use_cache=False)
    model, ids = transformers.T5ForConditionalGeneration(config).train(), torch.arange(2, 18).view(2, 8)
    run = partial(gl.compare, model, {"input_ids": ids, "labels": ids}, on="cpu/float32", progress=False)
    plain = run()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    report = run()
    assert report.ok and not report.unjudged and examined(report) >= examined(plain)
