"""Two runs line up with no mapping: clean when healthy, and at the right layer when a fault is planted."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn

import gradlab as gl
from gradlab import cli
from gradlab.trace import summaries
from tests.compare.cases import errors
from tests.compare.torch_faults import Fn, custom
from tests.diff.runs import Port, assert_clean, gpt2, run

WORDS = torch.randint(1, 100, (2, 12), generator=torch.Generator().manual_seed(0))
SAMPLE = Path(__file__).with_name("version1.gradrun")


@pytest.fixture(params=["whole", "summarised"])
def size(request, monkeypatch):
    if request.param == "summarised":
        monkeypatch.setattr(summaries, "LARGEST_WHOLE", 256)


def test_recording_changes_no_bit_and_leaves_nothing():
    model, twin = gpt2().train(), gpt2().train()
    torch.manual_seed(1)
    recording = run(model, WORDS, backward=True)
    torch.manual_seed(1)
    F.cross_entropy(twin(WORDS).logits.flatten(0, 1), torch.arange(24)).backward()
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), twin.parameters(), strict=True)
    )
    assert recording.gradients and not any("_call_impl" in vars(it) for it in model.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_one_model_in_two_dtypes_through_files(dtype, device, size, tmp_path):
    old, new = tmp_path / "old.gradrun", tmp_path / "new.gradrun"
    run(gpt2(), WORDS, backward=True, path=old)
    run(gpt2(attn_implementation="eager").to(device, dtype), WORDS.to(device), backward=True, path=new)
    assert_clean(report := gl.diff(new, old))
    assert {step.phase for step in report.steps} == {"forward", "backward"}
    model = gpt2().to(device, dtype)
    model.transformer.h[1].mlp.c_fc.weight.data *= 2
    run(model, WORDS.to(device), path=new)
    assert errors(report := gl.diff(new, old)) == [("transformer.h.1.mlp.c_fc", "forward", "mismatch")]
    assert (
        "The weights differ" in report.culprit.evidence
        and "times the reference value" in report.culprit.evidence
    )


FAULTS = {
    "blocks.1.k": lambda port: port.blocks[1].k.weight.data.copy_(port.blocks[1].k.weight.T.clone()),
    "blocks.0.gelu": lambda port: setattr(port.blocks[0].gelu, "approximate", "none"),
    "blocks.1.second": lambda port: setattr(port.blocks[1].second, "eps", 0.1),
}


@pytest.mark.parametrize("layer", [None, *FAULTS])
def test_a_port_with_other_names_and_split_weights(layer, size):
    port, reference = Port(gpt2()), run(gpt2(), WORDS, backward=True)
    FAULTS.get(layer, id)(port)
    report = gl.diff(run(port, WORDS, backward=True), reference)
    assert errors(report) == ([(layer, "forward", "mismatch")] if layer else []), report.diagnosis
    assert {step.twin for step in report.steps if step.layer == "blocks.0.v"} >= {
        "transformer.h.0.attn.c_attn"
    }
    assert next(step.twin for step in report.steps if step.layer == "blocks.0") == "transformer.h.0"
    assert not any(it.allowed for step in report.unjudged for it in step.tensors if it.own is None)


def test_a_fused_layer_is_as_bad_as_its_worst_part(size):
    model, reference = gpt2(), run(Port(gpt2()), WORDS)
    assert_clean(gl.diff(run(model, WORDS), reference))
    model.transformer.h[0].attn.c_attn.weight.data[:, 256:] *= 1.1
    assert errors(gl.diff(run(model, WORDS), reference)) == [
        ("transformer.h.0.attn.c_attn", "forward", "mismatch")
    ]


@pytest.mark.parametrize("stuck", [False, True])
@pytest.mark.parametrize("swapped", [False, True])
def test_cached_decoding_against_one_pass(stuck, swapped, size):
    model, cache = gpt2(), None
    with gl.record(model) as decoded, torch.no_grad():
        for start, end in [(0, 8), *((n, n + 1) for n in range(8, 12))]:
            places = torch.arange(start, end)[None] * (not (stuck and start))
            cache = model(WORDS[:, start:end], past_key_values=cache, position_ids=places).past_key_values
    report = gl.diff(*[decoded, run(model, WORDS)][:: -1 if swapped else 1])
    assert [it[0] for it in errors(report)] in ([["transformer.wpe"], ["transformer"]] if stuck else [[]]), (
        report.diagnosis
    )


@pytest.mark.parametrize("masked", [True, False])
def test_a_padded_batch_against_one_of_its_samples(masked, size):
    model, batch = gpt2(), torch.randint(1, 100, (8, 12))
    keep = (torch.arange(12) >= torch.arange(8)[:, None]).long()
    places = (keep.cumsum(1) - 1).clamp(0)
    padded = run(model, batch, attention_mask=keep if masked else torch.ones_like(keep), position_ids=places)
    report = gl.diff(padded, run(model, batch[3:4, 3:]))
    assert errors(report) == [("transformer.h.0.attn", "forward", "mismatch")] * (not masked), (
        report.diagnosis
    )


def chain(*middle):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(16, 16), *(middle or [Fn(torch.tanh)]), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)
    )


X = torch.randn(12, 16, generator=torch.Generator().manual_seed(0))


def test_a_fault_that_is_only_in_backward():
    wrong = chain(custom(torch.tanh, lambda x, grad: grad * (1 - x.tanh() ** 2) / 2))
    report = gl.diff(run(wrong, X, backward=True), run(chain(), X, backward=True))
    assert errors(report) == [("1", "backward", "wrong_backward")] and "0.5 times" in report.verdict


def test_a_gradient_that_is_nan_is_named_so():
    torch.manual_seed(0)
    sound, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), torch.randn(6, 8)
    model = copy.deepcopy(sound)
    model[1] = Fn(lambda x: torch.where(x < 99, x.tanh(), (x - 99).sqrt()))
    report = gl.diff(run(model, x, backward=True), run(sound, x, backward=True))
    assert errors(report)[0][0] == "1" and "contains NaN" in report.culprit.evidence
    assert "0" in {step.layer for step in report.unjudged}


def test_two_faults_in_one_model():
    model = chain(Fn(lambda x: x.tanh() * 1.001))
    model[3] = nn.LeakyReLU(0.2)
    assert [it[0] for it in errors(gl.diff(run(model, X), run(chain(), X)))] == ["1", "3"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: y + 0.25, "offset of 0.25"),
        (lambda y: y.roll(1, 0), "reference, shifted by 1"),
        (lambda y: y.flip(0), "those of the reference, in a different order"),
        (lambda y: y.flip(1), "same values as in the reference, in a different order"),
        (lambda y: y * (torch.arange(12) < 10)[:, None], "2 of 12 positions differ, starting at row 10"),
        (lambda y: y * torch.nan, "contains NaN"),
    ],
)
def test_it_says_what_the_difference_looks_like(change, words):
    report = gl.diff(run(chain(Fn(lambda x: change(x.tanh()))), X), run(chain(), X))
    assert errors(report) == [("1", "forward", "mismatch")] and words in report.verdict, report.diagnosis


def test_other_inputs_are_named():
    assert "different inputs" in gl.diff(run(chain(), X + 0.1), run(chain(), X)).verdict
    assert "different inputs" in gl.diff(run(gpt2(), WORDS), run(gpt2(), WORDS.flip(1) // 2)).verdict


def test_what_cannot_be_lined_up_is_not_called_clean():
    report = gl.diff({"a": np.random.default_rng(0).normal(size=(3, 16))}, run(chain(), X))
    assert report.verdict.startswith("No verdict")


def test_gradlabs_own_model_against_its_pytorch_twin():
    model = gl.nn.Sequential(
        gl.nn.Linear(16, 16), gl.nn.Tanh(), gl.nn.Linear(16, 16), gl.nn.ReLU(), gl.nn.Linear(16, 4)
    )
    model.load_state_dict({name: it.numpy() for name, it in chain().state_dict().items()})
    with gl.record(model) as recording:
        gl.nn.cross_entropy(model(gl.tensor(X.numpy())), gl.tensor(np.arange(12) % 4)).backward()
    report = gl.diff(recording, run(chain(), X, backward=True))
    assert report.ok and not report.unjudged, report.diagnosis


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
@pytest.mark.parametrize("slope", [0, 0.1])
def test_a_dump_with_any_names(suffix, slope, tmp_path):
    model, x, dump = chain(), X, {}
    model[3] = nn.LeakyReLU(slope)
    for index, layer in enumerate(model):
        dump[f"node_{index + 8}"] = (x := layer(x)).detach().numpy()
    path = tmp_path / f"dump{suffix}"
    np.savez(path, **dump) if suffix == ".npz" else safetensors.numpy.save_file(dump, path)
    assert errors(gl.diff(path, run(chain(), X))) == [("node_11", "forward", "mismatch")] * bool(slope)


def test_the_command_and_a_file_of_version_1_need_no_framework(tmp_path):
    run(chain(Fn(torch.sin)), X, path=(new := tmp_path / "new.gradrun"))
    code = (
        "import sys; sys.modules['torch'] = None; from gradlab.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    done = subprocess.run([sys.executable, "-c", code, "diff", new, SAMPLE, "--json"], capture_output=True)
    assert done.returncode == 1 and json.loads(done.stdout)["culprit"]["layer"] == "1", done.stderr
    assert cli.main(["diff", str(SAMPLE), str(SAMPLE)]) == 0
    assert cli.main(["diff", str(SAMPLE), str(new), "--save", str(new)]) == 2


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:-9], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: b"some text", "is not a recording"),
        (lambda data: data.replace(b'"version": 1', b'"version": 7'), "newer gradlab"),
        (lambda data: data.replace(b'"shape": [12, 16]', b'"shape": [12, 17]'), "do not fit"),
    ],
)
def test_a_bad_file_gets_a_clear_error(spoil, words, tmp_path):
    (path := tmp_path / "bad.gradrun").write_bytes(spoil(SAMPLE.read_bytes()))
    with pytest.raises(ValueError, match=f"Cannot open .*bad.gradrun.*{words}"):
        gl.diff(path, SAMPLE)


@pytest.mark.parametrize("style", ["nnx", "linen"])
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("eps", [1e-5, 1e-1])
def test_a_flax_port_with_its_channels_last(style, jit, eps):
    jax, flax = pytest.importorskip("jax"), pytest.importorskip("flax")
    from flax import linen, nnx

    model, x = (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Tanh(), nn.Conv2d(8, 6, 1)),
        torch.randn(2, 3, 7, 7),
    )
    with gl.record(model) as reference:
        model(x).square().sum().backward()
    convs = [
        {"kernel": it.weight.detach().permute(2, 3, 1, 0).numpy(), "bias": it.bias.detach().numpy()}
        for it in model[::3]
    ]
    images = jax.numpy.asarray(x.permute(0, 2, 3, 1).numpy())
    if style == "linen":
        layers = [
            linen.Conv(8, (3, 3), padding="VALID"),
            linen.GroupNorm(2, epsilon=eps),
            jax.numpy.tanh,
            linen.Conv(6, (1, 1)),
        ]
        port = linen.Sequential(layers)
        state = port.init(jax.random.key(0), images)
        state["params"] |= {"layers_0": convs[0], "layers_3": convs[1]}
        step = jax.grad(lambda state: (port.apply(state, images) ** 2).sum())
    else:
        rngs = nnx.Rngs(0)
        layers = [
            nnx.Conv(3, 8, (3, 3), padding="VALID", rngs=rngs),
            nnx.GroupNorm(8, 2, epsilon=eps, rngs=rngs),
        ]
        state = port = nnx.Sequential(*layers, jax.numpy.tanh, nnx.Conv(8, 6, (1, 1), rngs=rngs))
        for layer, weights in zip(port.layers[::3], convs, strict=True):
            layer.kernel[...], layer.bias[...] = weights["kernel"], weights["bias"]
        step = nnx.grad(lambda port: (port(images) ** 2).sum())
    with gl.record(port) as recording:
        ((jax.jit if style == "linen" else nnx.jit)(step) if jit else step)(state)
    report = gl.diff(recording, reference)
    assert [it[0][-1] for it in errors(report)] == ["1"] * (eps > 1e-5), report.diagnosis
    assert flax and any(step.phase == "backward" and (step.tensors or not report.ok) for step in report.steps)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_live_model_is_replayed_on_the_recorded_inputs(dtype, tmp_path):
    run(gpt2(), WORDS, path=(path := tmp_path / "old.gradrun"))
    model, on = gpt2(), f"cpu/{dtype}"
    assert_clean(gl.compare(model, WORDS, on, against=str(path)))
    model.transformer.h[0].mlp.act, model.transformer.h[1].ln_2.eps = nn.Sigmoid(), 10.0
    report = gl.compare(model, WORDS, on, against=path)
    assert [it[0] for it in errors(report)] == ["transformer.h.0.mlp.act", "transformer.h.1.ln_2"]
    assert not {"Conv1D", "LayerNorm"} & {step.kind for step in report.unjudged}


@pytest.mark.parametrize("layer", [None, "blocks.1.k"])
def test_a_reference_model_may_have_other_names(layer):
    port = Port(gpt2())
    FAULTS.get(layer, id)(port)
    report = gl.compare(port, WORDS, "cpu/float32", reference_model=gpt2())
    assert errors(report) == ([(layer, "forward", "mismatch")] if layer else []), report.diagnosis


@pytest.mark.parametrize("fused", [False, True])
def test_a_compiled_fault_is_narrowed_down(fused):
    def backend(graph, inputs):
        nodes = {node.target: node for node in graph.graph.nodes}
        if torch.sin in nodes and (torch.tanh in nodes or not fused):
            nodes[torch.sin].target = torch.cos
            graph.recompile()
        return graph

    class Apply(nn.Module):
        def __init__(self, name):
            super().__init__()
            self.name = name

        def forward(self, x):
            return getattr(torch, self.name)(x)

    torch.compiler.reset()
    model = chain(nn.Sequential(nn.Linear(16, 16), Apply("sin"), Apply("tanh"), nn.Linear(16, 16)))
    report = gl.compare(torch.compile(model, backend=backend), X, "cpu/float32")
    assert report.culprit.layer == "1.1" and "the backend" in report.culprit.evidence
    assert ("`1.1` to `1.2`" in report.culprit.evidence) == fused


@pytest.mark.parametrize("planted", [None, "accuracy"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fault_in_inductors_own_kernels_is_narrowed_down(device, planted):
    """Inductor has a switch that makes it compile ReLU wrongly."""
    if device == "cpu" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    torch.compiler.reset()
    block = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2), nn.ReLU())
    model = torch.compile(nn.Sequential(nn.Tanh(), block).to(device))
    switch = f"{'cpp' if device == 'cpu' else 'triton'}.inject_relu_bug_TESTING_ONLY"
    with torch._inductor.config.patch({switch: planted}):
        model(X.to(device).clone().requires_grad_()).sum().backward()  # its graph draws in Inductor's own way
        report = gl.compare(model, X, f"{device}/float32")
    assert errors(report) == ([("1.2", "forward", "mismatch")] if planted else []), report.diagnosis
    assert "Inductor" in report.culprit.evidence if planted else not report.unjudged
