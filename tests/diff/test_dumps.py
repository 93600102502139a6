"""A dump gives the same verdict however it was saved."""

import random
import sys
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import gradlab as gl
from gradlab.diff.api import as_recording
from gradlab.diff.dumps import in_running_order

X = torch.randn(2, 6, 32, generator=torch.Generator().manual_seed(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = (
            nn.LayerNorm(32),
            nn.Linear(32, 64),
            nn.GELU(),
            nn.Linear(64, 32),
        )

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def network(fault=None):
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block(), Block(), nn.Linear(32, 10))
    if fault:
        model[1].act = fault
    return model


def recorded(model, x=X):
    with gl.record(model) as recording:
        model(x)
    return recording


def dumped(model, x=X, keep=lambda name: True):
    tensors = {}
    for name, layer in model.named_modules():
        if name and keep(name):
            layer.register_forward_hook(lambda _, args, out, name=name: tensors.update({name: out.detach()}))
    model(x)
    return tensors


def disguised(name):
    """A name that says nothing of the layer or of its place."""
    return "".join(chr(ord("a") + int(digit)) for digit in str(zlib.crc32(name.encode())))


def renamed(tensors):
    return {disguised(name): tensor for name, tensor in tensors.items()}


def shuffled(tensors):
    return dict(random.Random(0).sample(list(tensors.items()), len(tensors)))


def save_folder(tensors, path):
    path.mkdir()
    (path / "._junk.npy").write_bytes(b"from macOS")
    for name, tensor in tensors.items():
        np.save(path / f"{name}.npy", tensor.numpy())


def save_npz(tensors, path, convert=np.asarray):
    with path.open("wb") as file:
        np.savez(file, **{name: convert(tensor.numpy()) for name, tensor in tensors.items()})


WAYS = {
    "torch": torch.save,
    "old torch": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    "torch tuples": lambda tensors, path: torch.save(
        {k: (v, None) for k, v in tensors.items()} | {"step": 3}, path
    ),
    "folder": save_folder,
    "safetensors": safetensors.torch.save_file,
    "shuffled": lambda tensors, path: save_npz(shuffled(tensors), path),
    "big-endian": lambda tensors, path: save_npz(tensors, path, lambda array: array.astype(">f4")),
    "float64": lambda tensors, path: save_npz(tensors, path, lambda array: array.astype("f8")),
    "uint32": lambda tensors, path: safetensors.torch.save_file(
        tensors | {"ids": torch.arange(12).to(torch.uint32)}, path
    ),
}


def blamed(report):
    assert report.ok == (not report.findings), report.diagnosis
    return [finding.layer.removesuffix("[0]") for finding in report.findings]


@pytest.mark.parametrize("fault", [None, nn.ReLU(), nn.GELU("tanh")], ids=str)
@pytest.mark.parametrize("name", [str, disguised])
@pytest.mark.parametrize("way", WAYS)
def test_any_file_gives_the_verdict_of_a_clean_dump(way, name, fault, tmp_path):
    tensors, reference = dumped(network(fault)), recorded(network())
    expected = ["1.act"] if fault else []
    assert blamed(gl.diff(tensors, reference)) == expected
    WAYS[way]({name(key): tensor for key, tensor in tensors.items()}, path := tmp_path / "dump")
    assert blamed(gl.diff(path, reference)) == list(map(name, expected))
    assert blamed(gl.diff(reference, path)) == expected


@pytest.mark.parametrize("fault", [None, nn.ReLU()], ids=str)
@pytest.mark.parametrize("name", [str, disguised])
def test_a_reference_that_holds_only_the_blocks(name, fault):
    tensors = {name(key): tensor for key, tensor in dumped(network(), keep=str.isdigit).items()}
    assert blamed(gl.diff(recorded(network(fault)), shuffled(tensors))) == (["1"] if fault else [])


@pytest.mark.parametrize("fault", [None, nn.ReLU()], ids=str)
def test_a_list_and_a_lone_tensor(fault, tmp_path):
    tensors, reference = list(dumped(network(fault)).values()), recorded(network())
    torch.save(tensors, tmp_path / "list.pt")
    torch.save(tensors[-1].requires_grad_(), tmp_path / "logits.pt")
    np.save(tmp_path / "logits.npy", tensors[-1].detach().numpy())
    assert blamed(gl.diff(tmp_path / "list.pt", reference)) == (["[7]"] if fault else [])
    for name in ("logits.pt", "logits.npy"):
        assert gl.diff(tmp_path / name, reference).ok == (fault is None)


def test_the_order_is_found_from_summaries():
    x = torch.randn(8, 600, 32)
    tensors, reference = renamed(dumped(network(nn.ReLU()), x)), recorded(network(), x)
    assert any(value.kept == "rows" for value in reference.values)
    ordered, _ = in_running_order(as_recording(shuffled(tensors)), reference, {})
    assert [call.layer for call in ordered.calls] == list(tensors)


def test_an_unordered_dump_takes_its_order_from_an_ordered_one(tmp_path):
    safetensors.torch.save_file(renamed(dumped(network())), path := tmp_path / "dump.safetensors")
    assert blamed(gl.diff(dumped(network(nn.ReLU())), path)) == ["1.act"]


@pytest.mark.parametrize("fault", [None, nn.Tanh()], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_upcast_half_precision(dtype, fault, tmp_path):
    tensors, reference = dumped(network(fault).to(dtype), X.to(dtype)), recorded(network())
    upcast = {"x": X, "mask": torch.ones(2, 6)} | {name: tensor.float() for name, tensor in tensors.items()}
    for saved in (tensors, upcast):
        torch.save(saved, tmp_path / "dump.pt")
        assert blamed(gl.diff(tmp_path / "dump.pt", reference)) == (["1.act"] if fault else [])


@pytest.mark.parametrize(
    "tensors",
    [
        {"mask": torch.ones(6, 6).tril(), "positions": torch.arange(200.0), "quarters": torch.arange(9) / 4},
        {"mask": torch.ones(6, 6).tril().log(), "ids": torch.arange(99.0), "logits": X},
        {"embeddings": X.bfloat16().float(), "logits": X},
    ],
)
def test_tensors_that_fit_half_precision_by_chance(tensors):
    assert {value.dtype for value in as_recording(tensors).values} == {"float32"}


def test_integers_are_kept():
    dump = as_recording({"logits": X, "ids": np.arange(4, dtype=np.uint32)})
    assert dump.arrays[dump.calls[1].outputs["output"]].tolist() == [0, 1, 2, 3]


def save_flipped(path):
    torch.save(X, path)
    data = bytearray(path.read_bytes())
    data[data.index(X.numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda path: torch.save(nn.Linear(2, 2), path), "objects other than tensors"),
        (lambda path: torch.save({"step": 3}, path), "no floating-point tensor"),
        (lambda path: torch.save(X.to(torch.float8_e5m2), path), "float8_e5m2"),
        (lambda path: np.save(path, {"a": 1}), "Python objects"),
        (lambda path: path.write_bytes(b"\x93NUMPY\x01"), "damaged"),
        (lambda path: path.mkdir(), "no .npy file"),
        (save_flipped, "damaged"),
    ],
)
def test_a_bad_dump_gets_a_clear_error(save, words, tmp_path):
    save(path := tmp_path / "bad.npy")
    with pytest.raises(ValueError, match=f"Cannot open .*bad.npy.*{words}"):
        gl.diff(path, {"x": X})


def test_a_torch_file_without_torch(tmp_path, monkeypatch):
    torch.save(X, path := tmp_path / "dump.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ValueError, match="needs PyTorch"):
        gl.diff(path, path)
