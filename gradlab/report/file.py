"""The report file: a zip that holds one JSON document. Saving needs only the standard library."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, get_args

import numpy as np

from gradlab.backend import Config
from gradlab.report import text
from gradlab.report.data import ReportData
from gradlab.report.findings import Cause, Finding, Whole
from gradlab.report.steps import Step

FORMAT = "gradlab-report"
# Raise it when an older release would misread a file; it ignores keys that it does not know.
# A report is written in the lowest version that can hold it.
VERSION = 3  # 2 adds findings of the optimizer's update, and 3 adds `unexamined` and more causes
_FIRST_CAUSES = get_args(Cause)[: get_args(Cause).index("unknown") + 1]  # those of versions 1 and 2
MEMBER = "report.json"
LARGEST = 128 * 2**20  # bytes, packed or unpacked

_FOREIGN = "it is not a gradlab report. `report.save(path)` writes one"


@dataclass
class Stored:
    """The fields of a Report that a file keeps."""

    model: str
    on: Config
    against: Config
    seed: int
    environment: dict[str, str]
    notes: list[str]
    findings: list[Finding]
    steps: list[Step]
    whole: Whole = field(default_factory=Whole)
    left_out: int = 0
    unexamined: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)


class _RefusalError(Exception):
    """Why a file cannot be opened."""


def to_json(report: ReportData) -> str:
    is_new = (
        report.unexamined
        or report.checked
        or any(finding.cause not in _FIRST_CAUSES for finding in report.findings)
    )
    version = 3 if is_new else 2 if any(f.phase == "update" for f in report.findings) else 1
    head = {"format": FORMAT, "version": version, "ok": report.ok, "verdict": text.verdict(report)}
    stored = {member.name: getattr(report, member.name) for member in fields(Stored)}
    document = plain(head | {"culprit": report.culprit} | stored)
    return json.dumps(document, allow_nan=False, separators=(",", ":"))


def plain(value: Any) -> Any:
    if type(value) in (str, int):  # most are
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)  # "NaN", "Infinity" or "-Infinity"
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {member.name: plain(getattr(value, member.name)) for member in fields(value)}
    return value


def to_bytes(report: ReportData) -> bytes:
    """The contents of a report's file. The same report always gives the same bytes."""
    document = to_json(report).encode()
    if len(document) > LARGEST:
        raise ValueError(
            f"This report is too large to save: {_too_large(len(document))}. "
            "Compare fewer layers at a time, with include= or exclude=."
        )
    member = zipfile.ZipInfo(MEMBER)
    member.external_attr = 0o644 << 16
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(member, document, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def from_bytes(data: bytes, name: str) -> ReportData:
    """Read the contents of a report's file. `name` is for the error message."""
    try:
        return _validated(_document(data))
    except _RefusalError as refusal:
        raise ValueError(f"Cannot open {name}: {refusal}.") from None


def _too_large(size: int) -> str:
    return f"it unpacks to {size / 2**20:,.0f} MiB, above the limit of {LARGEST / 2**20:.0f} MiB"


def _damaged(detail: object) -> _RefusalError:
    return _RefusalError(f"it is damaged ({detail}). Copy or save it again")


def _document(data: bytes) -> dict[str, Any]:
    if not data:
        raise _RefusalError("it is empty. Copy or save it again")
    if len(data) > LARGEST:
        raise _RefusalError(f"it is larger than the limit of {LARGEST / 2**20:.0f} MiB")
    if not data.startswith(b"PK") and FORMAT.encode() not in data[:200].replace(b"\0", b""):
        raise _RefusalError(_FOREIGN)
    try:
        document = json.loads(_unpacked(data) if data.startswith(b"PK") else data)  # or what `--json` printed
    except zipfile.BadZipFile:
        raise _damaged("it was cut short, or its bytes were changed") from None
    except (ValueError, RuntimeError, EOFError, OverflowError, zlib.error) as error:
        raise _damaged(error) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _RefusalError(_FOREIGN)
    if type(version := document.get("version")) is not int or version < 1:
        raise _damaged("it names no version")
    if version > VERSION:
        raise _RefusalError(
            f"a newer gradlab wrote it, in format version {version}, and this one reads up to {VERSION}. "
            "Update gradlab from its repository"
        )
    return document


def _unpacked(data: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if MEMBER not in archive.namelist():
            raise _RefusalError(f"it is a zip with no {MEMBER}, so {_FOREIGN}")
        member = archive.getinfo(MEMBER)
        if member.file_size > LARGEST:
            raise _RefusalError(_too_large(member.file_size))
        # Only for these two does zipfile stop at the size asked for, when the declared size is a lie.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _RefusalError("it is packed with another method than deflate. Zip it again with that")
        with archive.open(member) as file:
            return file.read(member.file_size)


@cache
def _validator() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(Stored)


def _validated(document: dict[str, Any]) -> ReportData:
    from pydantic import ValidationError

    try:
        report = ReportData(**vars(_validator().validate_python(document)))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise _damaged(f"{'.'.join(map(str, first['loc']))}: {first['msg']:.200}") from None
    for tensor in (tensor for step in report.steps for tensor in step.tensors):
        if (grid := tensor.error_map) and (
            min(grid.shape + grid.cell, default=1) < 1
            or len(grid.cell) != len(grid.shape)
            or len(grid.values) != math.prod(grid.shape)
        ):
            raise _damaged("an error map does not fit its shape")
    return report
