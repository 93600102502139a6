"""Runs that another engine, or another version of a library, made."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import gradlab as gl
from tests.compare.cases import errors
from tests.diff.old_version import WORDS, llama
from tests.diff.runs import assert_clean, run


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 3}
    config = transformers.BertConfig(
        vocab_size=100, initializer_range=0.1, attn_implementation="eager", **sizes
    )
    return transformers.BertModel(config).eval(), WORDS


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2])
    return transformers.ResNetModel(config).eval(), torch.randn(2, 3, 32, 32)


class First(torch.nn.Module):
    """It leaves the pooler out of the export."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize(
    ("make", "op", "other", "layer"),
    [
        (bert, "Erf", "Tanh", "encoder.layer.1.intermediate.intermediate_act_fn"),
        (resnet, "Relu", "LeakyRelu", "encoder.stages.0.layers.0.layer.0.activation"),
    ],
)
def test_every_tensor_of_onnx_runtime(make, op, other, layer, faulty, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    model, x = make()
    reference = run(model, x)
    options = {"dynamo": False, "opset_version": 14, "input_names": ["x"]}  # it spells out norms and GELU
    torch.onnx.export(First(model).eval(), (x,), file := io.BytesIO(), **options)
    graph = (proto := onnx.load_from_string(file.getvalue())).graph
    node = [it for it in graph.node if it.op_type == op][1]
    node.op_type = other if faulty else op
    names = [name for it in graph.node if it.op_type not in ("Constant", "Identity") for name in it.output]
    graph.ClearField("output")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = runtime.InferenceSession(proto.SerializeToString()).run(names, {"x": x.numpy()})
    np.savez(path := tmp_path / "dump.npz", **dict(zip(names, values, strict=True)))

    report, swapped = gl.diff(path, reference), gl.diff(reference, path)
    if faulty:
        assert [it.twin for it in report.steps if it.layer == report.culprit.layer] == [layer]
        assert len(report.findings) == 1 and errors(swapped) == [(layer, "forward", "mismatch")]
    else:
        assert_clean(report)
        assert_clean(swapped)


def test_one_model_under_two_versions_of_transformers():
    old, model = Path(__file__).with_name("transformers4.gradrun"), llama()
    assert_clean(report := gl.diff(run(model, WORDS, backward=True), old))
    assert "against 4.46.3" in report.notes[0] and any(step.param_grads for step in report.steps)
    model.model.layers[1].input_layernorm.variance_epsilon = 1e-3
    assert errors(gl.diff(run(model, WORDS), old)) == [
        ("model.layers.1.input_layernorm", "forward", "mismatch")
    ]
