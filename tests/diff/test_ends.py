"""A diff compares what the user gets, and never passes what it could not pair."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradlab as gl
from gradlab.trace import summaries
from tests.compare.cases import errors
from tests.compare.torch_faults import Fn
from tests.diff.runs import assert_clean, gpt2, run
from tests.ranks import leaves_its_group

WORDS = torch.randint(1, 100, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["whole", "summarised"])
def size(request, monkeypatch):
    if request.param == "summarised":
        monkeypatch.setattr(summaries, "LARGEST_WHOLE", 256)


class Model(nn.Module):
    def __init__(self, end=lambda y: y, middle=lambda h: h):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.act, self.norm, self.head = (
            nn.Linear(128, 128),
            nn.Tanh(),
            nn.LayerNorm(128),
            nn.Linear(128, 96),
        )
        self.end, self.middle = end, middle

    def forward(self, x):
        return self.end(self.head(self.norm(self.middle(self.act(self.first(x))))))


def rows(*shape):
    return torch.randn(*shape, 128, generator=torch.Generator().manual_seed(1))


def put(value, index):
    def end(y):
        y = y.clone()
        y[index] = value
        return y

    return end


ENDS = {
    "one Inf": (put(torch.inf, (3, 5)), None),
    "one -Inf": (put(-torch.inf, (3, 5)), None),
    "Inf against zeros": (lambda y: y + torch.inf, lambda y: y * 0),
    "zeros against Inf": (lambda y: y * 0, lambda y: y + torch.inf),
    "Inf against -Inf": (lambda y: y + torch.inf, lambda y: y - torch.inf),
    "last row cut": (lambda y: y[:-1], None),
    "half dropped": (lambda y: y[::2], None),
    "reversed": (lambda y: y.flip(0), None),
    "all row 0": (lambda y: y[:1].expand_as(y), None),
    "shifted": (lambda y: y.roll(1, 0), None),
    "argmin": (lambda y: y.argmin(-1), lambda y: y.argmax(-1)),
    "one token zeroed": (put(0, 777), None),
    "a result is missing": (lambda y: {"a": y}, lambda y: {"a": y, "b": y.sin()}),
    "integers for floats": (lambda y: y.long(), None),
}


@pytest.mark.parametrize("name", ENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_output_that_differs_is_an_error(name, dtype, size):
    wrong, right = (Model(end) if end else Model() for end in ENDS[name])
    x, twin = rows(2048), copy.deepcopy(right).to(dtype)
    reference = run(right, x)
    assert errors(gl.diff(run(wrong.to(dtype), x.to(dtype)), reference)) == [("", "forward", "mismatch")]
    assert gl.diff(run(twin, x.to(dtype)), reference).ok


@pytest.mark.parametrize("layer", ["norm", "head"])
def test_a_layer_that_is_left_out_is_named(layer, size):
    setattr(model := Model(), layer, nn.Identity())
    report = gl.diff(run(model, rows(4, 8)), run(Model(), rows(4, 8)))
    assert errors(report) == [(layer, "forward", "mismatch")], report.diagnosis


def test_a_dump_of_garbage_is_an_error():
    reference = run(Model(), rows(16))
    assert gl.diff({"logits": np.random.default_rng(0).normal(size=(16, 96))}, reference).culprit
    assert gl.diff({"logits": Model()(rows(16)).detach()}, reference).ok
    assert not gl.diff({"hidden": Model().first(rows(16)).detach()}, reference).ok


def test_nan_on_both_sides_is_no_verdict():
    report = gl.diff(*(run(Model(lambda y: y * torch.nan), rows(4)) for _ in range(2)))
    assert not report.ok and not report.culprit


def test_the_worst_output_is_named():
    report = gl.diff(
        *(
            run(Model(lambda y, a=a, b=b: {"a": y * a, "b": y * b}), rows(4))
            for a, b in ((1.35, 1.24), (1, 1))
        )
    )
    assert report.whole.output == pytest.approx(0.35, 1e-3) and "`output.a` differs by 35%" in report.verdict


def test_a_batch_against_its_first_sample(size):
    report = gl.diff(run(gpt2(), WORDS), run(gpt2(), WORDS[:1]))
    assert_clean(report)
    assert report.ok and any("1 of its 2 samples" in note for note in report.notes), report.notes


def test_rows_out_of_order_in_a_sample_taken_out_of_its_batch(size):
    report = gl.diff(run(Model(lambda y: y.flip(1)), rows(3, 8)[1:2]), run(Model(), rows(3, 8)))
    assert errors(report) == [("", "forward", "mismatch")]
    assert gl.diff(run(Model(), rows(3, 8)[1:2]), run(Model(), rows(3, 8))).ok


def test_padding_is_left_out_and_counted():
    mask = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
    runs = [run(gpt2(attn_implementation=kind), WORDS, attention_mask=mask) for kind in ("eager", "sdpa")]
    assert_clean(report := gl.diff(*runs))
    assert any("5 positions" in note for note in report.notes)


def test_a_stray_detach_leaves_a_layer_without_gradient(size):
    report = gl.diff(
        run(Model(middle=torch.Tensor.detach), rows(8), backward=True), run(Model(), rows(8), backward=True)
    )
    assert errors(report) == [("first", "backward", "no_gradient")], report.diagnosis


def accumulated(model, sizes, weigh):
    x, labels = rows(sum(sizes)), torch.arange(sum(sizes)) % 96
    with gl.record(model) as recording:
        for part, wanted in zip(x.split(sizes), labels.split(sizes), strict=True):
            (F.cross_entropy(model(part), wanted, reduction="sum") * weigh(len(part))).backward()
    return recording


SIZES = [5, 31, 10, 28]


@pytest.mark.parametrize("swapped", [False, True])
def test_micro_batches_against_one_batch(swapped, size):
    runs = [accumulated(Model(), sizes, lambda _: 1 / 74) for sizes in (SIZES, [74])]
    assert_clean(report := gl.diff(*runs[:: -1 if swapped else 1]))
    assert report.ok and report.whole.gradients < 1e-5


def test_micro_batches_of_a_language_model(size):
    def step(model, count):
        with gl.record(model) as recording:
            for words in (
                WORDS.repeat(2, 1).roll(1, 1).add(torch.arange(4)[:, None]).remainder(100).chunk(count)
            ):
                (model(words, labels=words).loss / count).backward()
        return recording

    assert_clean(report := gl.diff(step(gpt2(), 4), step(gpt2(), 1)))
    assert report.ok and report.whole.gradients < 1e-5


def test_the_mean_of_unequal_means_gets_each_factor(size):
    report = gl.diff(
        accumulated(Model(), SIZES, lambda n: 1 / n / 4), accumulated(Model(), [74], lambda _: 1 / 74)
    )
    assert errors(report) == [("", "backward", "uneven_weighting")], report.diagnosis
    assert "3.7, 0.597, 1.85 and 0.661" in report.culprit.evidence  # 74 / 4 / n


@pytest.mark.parametrize("sizes", [[8, 8], [16]])
def test_a_weights_gradient_that_is_wrong_in_the_second_pass(sizes):
    model, factors = Model(), iter([1, -50])
    model.first.weight.register_hook(lambda gradient: gradient * next(factors))
    report = gl.diff(accumulated(model, [8, 8], lambda _: 1), accumulated(Model(), sizes, lambda _: 1))
    assert errors(report) == [("first", "backward", "wrong_backward")] and "1 and -50" in report.verdict


def test_a_gradient_from_before_the_block_is_not_counted():
    model = Model()
    runs = [run(model, rows(8), backward=True) for _ in range(2)]
    assert_clean(gl.diff(*runs))


def test_a_loss_scale_that_is_taken_out_again():
    def step(model, scale):
        with gl.record(model) as recording:
            (model(rows(8)).square().mean() * scale).backward()
            for weight in model.parameters():
                weight.grad /= scale
        return recording

    assert_clean(gl.diff(step(Model(), 1024), step(Model(), 1)))


@leaves_its_group
def gathering_rank(rank, folder, factor):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(Model())
    with gl.record(model, folder / f"{rank}.gradrun"):
        own = model(rows(8).chunk(2)[rank])
        torch.distributed.all_gather(parts := [torch.empty_like(own) for _ in range(2)], own)
        parts[rank] = own
        (contrastive(torch.cat(parts)) * factor).backward()


def contrastive(y):
    return F.cross_entropy(y @ y.T / 100, torch.arange(8).flip(0))


@pytest.mark.parametrize("factor", [1, 2])
def test_ranks_that_gather_their_embeddings(factor, tmp_path):
    torch.multiprocessing.spawn(gathering_rank, (tmp_path, factor), nprocs=2)
    with gl.record(model := Model()) as reference:
        contrastive(model(rows(8))).backward()
    report = gl.diff(tmp_path / "1.gradrun", reference)
    assert report.ok if factor == 2 else "scaled by 0.5" in report.verdict and "rank 1" in report.verdict, (
        report.diagnosis
    )
    assert len(report.findings) == 2 - factor


def test_a_live_model_against_its_own_training_step():
    reference = run(Model(), rows(8), backward=True)
    assert_clean(report := gl.compare(Model(), rows(8), "cpu/float32", against=reference))
    assert report.whole.gradients < 1e-5


CHANGES = {
    "none": lambda h: h,
    "scale": lambda h: h * 1.05,
    "flip": lambda h: h.flip(0),
    "roll": lambda h: h.roll(1, -1),
    "zero a row": put(0, -1),
    "detach": torch.Tensor.detach,
    "halve the gradient": lambda h: h / 2 + h.detach() / 2,
    "drop a row": lambda h: h[1:],
}


@settings(max_examples=60)
@given(st.integers(0, 2**16), st.sampled_from(list(CHANGES)), st.integers(0, 4), st.integers(2, 9))
def test_a_diff_is_clean_exactly_if_plain_pytorch_sees_no_change(seed, change, place, count):
    torch.manual_seed(seed)
    kinds = [nn.Tanh, nn.GELU, nn.ReLU, lambda: nn.LayerNorm(16), lambda: nn.Linear(16, 16)]
    layers = [nn.Linear(16, 16), *(kinds[index]() for index in torch.randint(5, (3,))), nn.Linear(16, 16)]
    x, results, recordings = torch.randn(count, 16), [], []
    for function in (CHANGES[change], CHANGES["none"]):
        model = nn.Sequential(*copy.deepcopy(layers[:place]), Fn(function), *copy.deepcopy(layers[place:]))
        with gl.record(model) as recording:
            y = model(x)
            (y * torch.arange(16)).sin().sum().backward()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
        results.append([y.detach(), *gradients])
        recordings.append(recording)
    pairs = list(zip(*results, strict=True))
    report = gl.diff(*recordings)
    if all(a.shape == b.shape and a.equal(b) for a, b in pairs):
        assert report.ok, report.diagnosis
    elif any(a.shape != b.shape or (a - b).norm() > 1e-3 * b.norm() for a, b in pairs):
        assert not report.ok, report.diagnosis


def trained(steps=1, rate=0.01, zeroes=True, clip=None):
    optimizer = torch.optim.SGD((model := Model()).parameters(), rate)
    with gl.record(model) as recording:
        for _ in range(steps):
            F.cross_entropy(model(rows(8)), torch.arange(8)).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            if zeroes:
                optimizer.zero_grad()
    return recording


@pytest.mark.parametrize(
    ("mistake", "phase", "words"),
    [
        ({"rate": 0.02}, "update", "optimizer"),
        ({"zeroes": False}, "update", "zero_grad"),
        ({"clip": 0.1}, "backward", "clipping"),
    ],
)
def test_a_mistake_in_the_loop_is_not_blamed_on_a_layer(mistake, phase, words):
    report = gl.diff(trained(2, **mistake), trained(2))
    assert errors(report) == [("", phase, "mismatch")] and words in report.culprit.fix
    assert_clean(gl.diff(trained(2), trained(2)))


def network(stride=1):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3, stride), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_a_shuffled_batch_of_images(size):
    x = torch.randn(8, 3, 16, 16)
    assert_clean(gl.diff(run(network(), x[torch.randperm(8)]), run(network(), x)))


def test_another_stride_is_named():
    report = gl.diff(*(run(network(stride), torch.ones(2, 3, 16, 16).cumsum(-1)) for stride in (2, 1)))
    assert report.culprit.layer == "0" and "`self.stride` is (2, 2) here" in report.culprit.evidence


def test_left_padding_against_right_padding():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
    left, right = (F.pad(WORDS, sides) for sides in ((3, 0), (0, 3)))
    reference = run(model, right, attention_mask=(right > 0).long())
    assert_clean(gl.diff(run(model, left, attention_mask=(left > 0).long()), reference))
    assert gl.diff(run(model, left), reference).culprit.layer == "model.layers.0.self_attn"


def test_an_encoder_decoder_that_generates_with_and_without_a_cache():
    config = transformers.T5Config(
        vocab_size=100, d_model=32, d_kv=8, d_ff=64, num_layers=1, decoder_start_token_id=0
    )
    model, recordings = transformers.T5ForConditionalGeneration(config).eval(), []
    for cached in (True, False):
        with gl.record(model) as recording:
            model.generate(WORDS, max_new_tokens=3, do_sample=False, use_cache=cached)
        recordings.append(recording)
    assert_clean(gl.diff(*recordings))


def test_a_gradient_of_nan_for_a_weight_that_the_reference_freezes():
    model, reference = Model(), Model()
    model.head.bias.register_hook(lambda gradient: gradient * torch.nan)
    reference.head.bias.requires_grad_(False)
    report = gl.diff(*(run(side, rows(8), backward=True) for side in (model, reference)))
    assert errors(report) == [("head", "backward", "mismatch")]


@pytest.mark.parametrize("dump_is_tested", [True, False])
@pytest.mark.parametrize("ids", ["same", "wrong", "missing"])
def test_integer_outputs_are_compared_with_a_dump(ids, dump_is_tested):
    model, x = Model(lambda y: (y, y.argmax(-1))), rows(8)
    scores, picked = model(x)
    dump = {"head": scores.detach(), "picked": picked + (ids == "wrong")}
    if ids == "missing":
        del dump["picked"]
    sides = dump, run(model, x)
    report = gl.diff(*(sides if dump_is_tested else reversed(sides)))
    assert report.ok == (ids == "same"), report.diagnosis
    assert (bool(report.culprit), bool(report.unexamined)) == (ids == "wrong", ids == "missing")


def test_a_tested_run_without_the_references_gradients_has_no_verdict():
    model, x = Model(), rows(8)
    forward, both = run(model, x), run(model, x, backward=True)
    report = gl.diff(forward, both)
    assert not report.ok and "the tested run has none" in report.verdict
    assert gl.diff(both, forward).ok


@pytest.mark.parametrize("key", ["heads", "cache", "representations"])
@pytest.mark.parametrize("samples", [8, 4])
def test_a_missing_nested_output_does_not_pass_whatever_its_name(key, samples):
    x = rows(8)
    reference = run(Model(lambda y: {"y": y, key: [{"depth": 2 * y}]}), x)
    report = gl.diff(run(Model(lambda y: {"y": y}), x[:samples]), reference)
    assert not report.ok and f"`output.{key}.0.depth`" in report.verdict, report.diagnosis


@pytest.mark.parametrize("kind", ["floats", "integers"])
@pytest.mark.parametrize("dumped", ["same", "wrong", "missing"])
def test_a_nested_output_is_compared_with_a_dump_whatever_its_name(kind, dumped):
    def extra(y):
        return y[:, :7].sin() if kind == "floats" else y.argmax(-1)

    model, x = Model(lambda y: {"y": y, "cache": [{"extra": extra(y)}]}), rows(8)
    y = model(x)["y"].detach()
    dump = {"head": y} | ({} if dumped == "missing" else {"extra": extra(y if dumped == "same" else -y)})
    report = gl.diff(dump, run(model, x))
    assert report.ok == (dumped == "same"), report.diagnosis


@pytest.mark.parametrize("factor", [2, 3, None])
def test_an_output_inside_an_object_is_compared(factor):
    def model(factor):
        return Model(lambda y: (y, factor and SimpleNamespace(past=factor * y)))

    report = gl.diff(run(model(factor), rows(8)), run(model(2), rows(8)))
    assert report.ok == (factor == 2), report.diagnosis


@pytest.mark.parametrize("swapped", [False, True])
def test_a_tuple_in_the_place_of_a_cache_object_is_set_aside(swapped, tmp_path):
    def in_object(y):
        cache = transformers.DynamicCache()
        cache.update(y[None, None], -y[None, None], 0)
        return {"y": y, "state": cache}

    run(Model(in_object), rows(8), path=tmp_path / "new.gradrun")
    old = run(Model(lambda y: {"y": y, "state": ((y[None, None], -y[None, None]),)}), rows(8))
    report = gl.diff(*[tmp_path / "new.gradrun", old][:: -1 if swapped else 1])
    assert report.ok and any("`output.state`, which is a cache" in note for note in report.notes)


class OwnCache(nn.Module):
    """A running mean over the positions so far, which it keeps in an object of its own."""

    def __init__(self):
        super().__init__()
        self.inner = Model()

    def forward(self, x, state=None):
        new = self.inner(x)
        seen = new if state is None else torch.cat([state.seen, new], 1)
        means = seen.cumsum(1) / torch.arange(1, seen.shape[1] + 1)[:, None]
        return means[:, -x.shape[1] :], SimpleNamespace(seen=seen, length=torch.tensor(seen.shape[1]))


@pytest.mark.parametrize("swapped", [False, True])
def test_decoding_with_a_cache_of_the_users_own_against_one_pass(swapped):
    model, x, state = OwnCache(), rows(2, 6), None
    with gl.record(model) as decoded:
        for part in x.split([4, 1, 1], 1):
            _, state = model(part, state)
    assert_clean(report := gl.diff(*[decoded, run(model, x)][:: -1 if swapped else 1]))
    assert report.ok, report.diagnosis


def test_gradients_from_before_the_recording_are_pointed_out():
    model = Model()
    first, second = (run(model, rows(8), backward=True) for _ in range(2))
    assert any("not zero when the tested run began" in note for note in gl.diff(second, first).notes)
    assert not any("not zero" in note for note in gl.diff(first, first).notes)


@leaves_its_group
def token_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 16), nn.Linear(16, 12))  # so that tokens repeat
    tokens, labels = torch.randint(5, (2, 4, 9))
    labels[:2, 3:] = -100

    def step(name, model, tokens, labels, count):
        model.zero_grad()
        with gl.record(model, folder / f"{name}{rank}.gradrun"):
            (F.cross_entropy(model(tokens).mT, labels, reduction="sum") / count).backward()

    step("big", model, tokens, labels, 24)
    own = nn.parallel.DistributedDataParallel(model), tokens.chunk(2)[rank], labels.chunk(2)[rank]
    step("uneven", *own, (6, 18)[rank])
    step("even", *own, 12)


def test_ranks_with_unequal_token_counts_against_a_big_batch_from_the_same_job(tmp_path):
    torch.multiprocessing.spawn(token_rank, (tmp_path,), nprocs=2)
    for rank, factor in enumerate(["2", "0.6667"]):
        assert_clean(gl.diff(tmp_path / f"even{rank}.gradrun", tmp_path / "big0.gradrun"))
        found = gl.diff(tmp_path / f"uneven{rank}.gradrun", tmp_path / "big0.gradrun").culprit
        assert found.cause == "uneven_weighting" and f"scaled by {factor} " in found.evidence
