"""Chains as versioned JSON. A file holds names and numbers: no weights, and no code."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gradlab import nn
from gradlab.backend import Config
from gradlab.ui.chains import data, palette
from gradlab.ui.chains.assembly import Recipe
from gradlab.ui.chains.layers import Layer

FORMAT, VERSION = "gradlab-chain", 2  # version 1 has no configurations
MOST_BYTES = 2**20
_DEEPEST = 32


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class _Layer(_Record):
    id: Annotated[int, Field(ge=0, lt=2**31)]
    kind: str
    own: bool = False
    name: Annotated[str, Field(pattern=r"^[^.]+$")] | None = None
    arguments: dict[str, str] = {}
    layers: list["_Layer"] = []


class _Data(_Record):
    source: str
    batch: int
    shape: str
    mean: float
    scale: float


class _File(_Record):
    format: str
    version: Literal[1, 2]
    chain: _Layer
    data: _Data
    loss: str
    seed: Annotated[int, Field(ge=0)]
    training: bool
    sides: tuple[Config, Config] | None = None  # tested, and the reference


def dumps(recipe: Recipe, seed: int, training: bool, sides: tuple[Config, Config]) -> bytes:
    def record(layer: Layer) -> _Layer:
        return _Layer(
            id=layer.key,
            kind=layer.kind,
            own=layer.own,
            name=layer.name,
            arguments=dict(layer.arguments),
            layers=list(map(record, layer.children)),
        )

    file = _File(
        format=FORMAT,
        version=2,
        chain=record(recipe.layers),
        data=_Data(**asdict(recipe.data)),
        loss=recipe.loss,
        seed=seed,
        training=training,
        sides=sides,
    )
    return file.model_dump_json(indent=2, exclude_defaults=True).encode() + b"\n"


def load(path: Path, own: Mapping[str, nn.Module]) -> tuple[Recipe, int, bool, tuple[Config, Config] | None]:
    """The recipe, the seed, the mode and the two sides. The user's own layers are looked up in `own`."""
    try:
        file = _read(path)
        root = _layer(file.chain, own, 0)
        if not root.is_block:
            raise ValueError(f"it is damaged: it holds a {root.kind}, not a chain")
        if len(root.names()) != len(list(root.walk())):
            raise ValueError("it is damaged: two layers have the same id")
        for value, known in ((file.data.source, data.SOURCES), (file.loss, data.LOSSES)):
            if value not in known:
                raise ValueError(f"it is damaged: {value!r} is not one of {', '.join(known)}")
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot open {path} as a chain: {getattr(error, 'strerror', error)}.") from None
    return Recipe(root, data.Data(**file.data.model_dump()), file.loss), file.seed, file.training, file.sides


def _read(path: Path) -> _File:
    with path.open("rb") as stream:
        content = stream.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_BYTES:,} bytes")
    try:
        found = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged, or is not JSON ({error})") from None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise ValueError("it is JSON, but not a chain that the Lab saved")
    if isinstance(version := found.get("version"), int) and version > VERSION:
        raise ValueError(f"it has version {version}, and this gradlab reads up to {VERSION}. Update gradlab")
    try:
        return _File.model_validate(found)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"it is damaged at {'.'.join(map(str, first['loc'][:8]))}: {first['msg']}") from None


def _layer(record: _Layer, own: Mapping[str, nn.Module], depth: int) -> Layer:
    if depth > _DEEPEST:
        raise ValueError(f"its blocks are nested more than {_DEEPEST} deep")
    if record.own:
        return Layer(record.id, record.kind, name=record.name, own=True, source=own.get(record.kind))
    if record.kind not in palette.KINDS:
        raise ValueError(f"it is damaged: there is no layer {record.kind!r}")
    if unknown := record.arguments.keys() - palette.defaults(record.kind):
        raise ValueError(f"it is damaged: {record.kind} has no argument {min(unknown)!r}")
    if record.layers and record.kind not in palette.BLOCKS:
        raise ValueError(f"it is damaged: a {record.kind} cannot hold layers")
    children = tuple(_layer(child, own, depth + 1) for child in record.layers)
    return Layer(record.id, record.kind, record.arguments, children, record.name)
