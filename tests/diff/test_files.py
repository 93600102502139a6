"""The recording file."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import gradlab as gl
from gradlab.trace import RecordedCall, Recording, file
from gradlab.trace.summaries import summarised

HERE = Path(__file__).parent
DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["bool", "bfloat16", "float16", "float32", "float64"]


def small(dtype="float32"):
    recording = Recording("Net", {"device": "cpu"})
    x, y, weight, gradient = (
        recording.add(
            *summarised(np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype), True, -1)
        )
        for shape in [(2, 3), (), (3,), (3,)]
    )
    recording.values[y].negative_infs = 0
    recording.calls = [RecordedCall("", "Net", 0, None, {"input": x}, {"output": y}, {"self.eps": "1e-05"})]
    recording.weights, recording.pass_gradients = {"weight": weight}, {"weight": [gradient, gradient]}
    recording.earlier_gradients, recording.final_gradients = {"weight": gradient}, {"weight": gradient}
    return recording


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_file_keeps_every_field(dtype, tmp_path):
    loaded = file.load(file.save(saved := small(dtype), tmp_path / "run.gradrun"))
    for member in fields(file.Contents):
        assert getattr(loaded, member.name) == getattr(saved, member.name)
    for number, array in saved.arrays.items():
        np.testing.assert_array_equal(loaded.arrays[number], array, strict=True)


def test_a_flipped_bit_in_any_byte_is_damage(tmp_path):
    path = file.save(small(), tmp_path / "run.gradrun")
    data = path.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    for place in range(len(data)):
        for bit in range(8) if place < header else [place % 8]:
            path.write_bytes(data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :])
            with pytest.raises(ValueError, match="The file is damaged"):
                file.load(path)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda recording: recording.pass_gradients["weight"].append(9),
        lambda recording: recording.earlier_gradients.update(weight=-1),
        lambda recording: recording.final_gradients.update(weight=4),
        lambda recording: recording.calls[0].settings.update(start=[]),
        lambda recording: setattr(recording.values[0], "negative_infs", 1),
    ],
)
def test_a_right_checksum_does_not_excuse_wrong_contents(spoil, tmp_path):
    spoil(recording := small())
    with pytest.raises(ValueError, match="The file is damaged"):
        file.load(file.save(recording, tmp_path / "run.gradrun"))


def test_a_newer_file_is_not_called_damaged(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file, "VERSION", 3)
        path = file.save(small(), tmp_path / "run.gradrun")
    with pytest.raises(ValueError, match="newer gradlab, in format version 3"):
        file.load(path)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (path := tmp_path / "run.gradrun").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        file.load(path)


@pytest.mark.parametrize(("name", "version"), [("version1", 1), ("transformers4", 1), ("version2", 2)])
def test_a_released_version_opens_whole(name, version):
    path = HERE / f"{name}.gradrun"
    tensors, recording = safetensors.numpy.load_file(path), file.load(path)
    document = json.loads(tensors["gradlab"].tobytes())
    assert document["version"] == version and len(recording.calls) == len(document["calls"])
    assert len(recording.arrays) == len(document["values"])
    assert all(np.array_equal(array, tensors[str(number)]) for number, array in recording.arrays.items())
    assert (recording.final_gradients is None) == (version == 1)
    assert gl.diff(path, path).ok


def test_version_2_holds_settings_and_each_gradient():
    """The sample is two micro-batches, on top of an earlier gradient."""
    recording = file.load(HERE / "version2.gradrun")
    assert recording.calls[2].settings["self.eps"] == "1e-05"
    for name, final in recording.final_gradients.items():
        parts = [recording.earlier_gradients[name], *recording.pass_gradients[name]]
        assert len(parts) == 3
        np.testing.assert_allclose(
            sum(recording.arrays[n] for n in parts), recording.arrays[final], atol=1e-5
        )
