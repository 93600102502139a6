import io
import json
import os
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradlab as gl
from gradlab.report import file
from gradlab.report.atomic import write_atomically
from gradlab.report.report import from_bytes
from gradlab.report.steps import Element
from tests.report.reports import contents, sample, tensor

VERSION_1 = Path(__file__).with_name("version1.gradlab")


def zipped(document, name="report.json", method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, document)
    return buffer.getvalue()


def changed(old, new):
    document = sample().to_json()
    assert old in document
    return zipped(document.replace(old, new, 1))


def test_the_first_format_still_opens():
    assert contents(gl.load(VERSION_1)) == contents(sample())


def test_a_file_keeps_every_field_but_the_inspector():
    assert {it.name for it in fields(gl.Report)} - {it.name for it in fields(file.Stored)} == {"inspector"}


@given(st.text(), st.floats(), st.floats())
def test_any_text_and_number_survives(name, a, b):
    report = sample(name)
    report.steps.append(gl.Step("", "backward", "", tensors=(tensor(a, worst=(Element((), b, a, None),)),)))
    assert contents(from_bytes(file.to_bytes(report), "x")) == contents(report)


def test_a_real_report_survives(tmp_path):
    example = gl.examples.load("linear_overflow")
    report = gl.compare(example.model, example.inputs, example.on)
    loaded = gl.load(report.save(tmp_path / "run.gradlab"))
    assert (loaded.culprit.cause, loaded.findings, repr(loaded)) == (
        "overflow",
        report.findings,
        repr(report),
    )
    assert loaded.to_json() == report.to_json()
    with pytest.raises(ValueError, match="holds no tensors"):
        loaded.tensors(loaded.steps[0])


def test_json_is_strict():
    report = sample()
    report.seed = np.int64(3)
    document = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert (document["ok"], document["seed"], document["culprit"]["cause"]) == (False, 3, "overflow")
    worst = document["steps"][1]["tensors"][0]["worst"][0]
    assert (worst["tested"], worst["exact"]) == ("NaN", "-Infinity")


def test_opening_needs_no_framework_and_saving_no_validator(tmp_path):
    def run(blocked, code):
        prelude = f"import sys; sys.modules.update(dict.fromkeys({blocked})); import gradlab as gl\n"
        subprocess.run(
            [sys.executable, "-c", prelude + code, tmp_path / "a"], check=True, cwd=VERSION_1.parents[2]
        )

    run(["pydantic"], "from tests.report.reports import sample; sample().save(sys.argv[1])")
    run(["torch", "cupy"], "assert gl.load(sys.argv[1]).culprit.cause == 'overflow'")


def test_keys_from_a_later_release_are_ignored():
    data = changed('"role":', '"colour":"red","role":')
    assert contents(from_bytes(data, "x")) == contents(sample())


REFUSED = {
    "empty": (b"", "empty"),
    "pickle": (b"\x80\x04K\x01.", "not a gradlab report"),
    "checkpoint": (zipped("", "archive/data.pkl"), "not a gradlab report"),
    "other json": (zipped("[1]"), "not a gradlab report"),
    "cut short": (file.to_bytes(sample())[:-40], "damaged.*cut short"),
    "no json": (zipped("{"), "damaged"),
    "no text": (zipped(b"\xff\xfe\xfd"), "damaged"),
    "nested": (zipped("[" * 100_000), "damaged"),
    "bzip2": (zipped("{}", method=zipfile.ZIP_BZIP2), "another method"),
    "newer": (changed('"version":1', '"version":99'), "newer gradlab.*version 99"),
    "no version": (changed('"version":1', '"version":"1"'), "damaged.*no version"),
    "wrong type": (changed('"rms":0.1', '"rms":[]'), r"damaged \(steps.0.tensors.0.tested.rms"),
    "missing": (changed('"steps":', '"stops":'), r"damaged \(steps: "),
    "device": (changed('"cuda:1"', '"tpu"'), "damaged.*tpu"),
    "map": (changed('"shape":[2,1]', '"shape":[99999,99999]'), "damaged.*error map"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(kind, tmp_path):
    data, cause = REFUSED[kind]
    (tmp_path / "bad.gradlab").write_bytes(data)
    with pytest.raises(ValueError, match=rf"bad\.gradlab: .*{cause}"):
        gl.load(tmp_path / "bad.gradlab")


@settings(max_examples=500)
@given(st.integers(-160, 60) | st.integers(0, 1000), st.integers(1, 255))
def test_a_changed_byte_is_never_misread(index, bits):
    data = bytearray(VERSION_1.read_bytes())
    data[index % len(data)] ^= bits
    try:
        report = from_bytes(bytes(data), "run.gradlab")
    except ValueError as error:
        assert "run.gradlab" in str(error)
    else:
        assert contents(report) == contents(sample())


@pytest.mark.parametrize("declared, cause", [(None, "unpacks to 32 MiB"), (100, "damaged")])
def test_a_zip_bomb_is_not_unpacked(declared, cause, monkeypatch):
    monkeypatch.setattr(file, "LARGEST", 2**20)
    data = bytearray(zipped(b" " * 2**25))
    if declared:
        struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, declared)
    tracemalloc.start()
    with pytest.raises(ValueError, match=cause):
        from_bytes(bytes(data), "x")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_an_oversized_file_is_neither_read_nor_written(tmp_path, monkeypatch):
    path = sample().save(tmp_path / "run.gradlab")
    before = path.read_bytes()
    monkeypatch.setattr(file, "LARGEST", 100)
    with pytest.raises(ValueError, match=r"run\.gradlab: it is larger than the limit"):
        gl.load(path)
    with pytest.raises(ValueError, match="too large to save"):
        sample("other").save(path)
    assert path.read_bytes() == before


def test_home_and_odd_names_work(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert sample().save("~/mein Läufchen") == tmp_path / "mein Läufchen"
    assert gl.load(Path("~/mein Läufchen")).seed == 7


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file(error, tmp_path, monkeypatch):
    def fail(descriptor):
        raise error

    path = write_atomically(tmp_path / "run.gradlab", b"earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error), match=r"run\.gradlab" if error.args else None):
        sample().save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"earlier", [path])


def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    real, link = write_atomically(tmp_path / "real", b"old"), tmp_path / "link"
    real.chmod(0o640)
    link.symlink_to(real)
    write_atomically(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"new", 0o640)


def test_a_bad_destination_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        sample().save(tmp_path / "absent" / "run.gradlab")
    with pytest.raises(OSError, match="it is a folder"):
        sample().save(tmp_path)


def test_the_json_export_opens_too():
    assert contents(from_bytes(sample().to_json().encode(), "x")) == contents(sample())


def test_version_3_keeps_why_there_is_no_verdict():
    report = gl.load(VERSION_1.with_name("version3.gradlab"))
    assert not report.ok and not report.culprit and "broken side" in report.unexamined[0]
    assert json.loads(report.to_json())["version"] == 3
