"""A chain as JSON: its layers and all the settings, weights and data that make its verdict. No code."""

import copy
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import safetensors.numpy
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, ValidationError

from gradlab import examples, nn
from gradlab.autograd import Tensor
from gradlab.autograd.random import using_generator
from gradlab.backend import Config
from gradlab.backend.dtypes import is_float, widened
from gradlab.kernels.layout import converted
from gradlab.report.findings import Cause, Remedy
from gradlab.ui.chains import data, palette
from gradlab.ui.chains.assembly import Recipe
from gradlab.ui.chains.layers import Layer

FORMAT, VERSION = "gradlab-chain", 2  # version 1 ends at `training`
MOST_BYTES = 2**26
_DEEPEST = 32
_SETTINGS = ("seed", "training", "sides", "example", "given_loss", "patches", "accepted")


@dataclass(frozen=True)
class Contents:
    recipe: Recipe
    seed: int
    training: bool
    sides: tuple[Config, Config] | None = None  # tested, and the reference
    example: str | None = None  # it has the data, the loss and the layers that have an origin
    batch: Mapping[str, np.ndarray] = field(default_factory=dict)  # or else "inputs" and "target" as given
    given_loss: tuple[str, str] | None = None  # its name, and the loss of the menu that is most like it
    patches: Mapping[str, Remedy] = field(default_factory=dict)
    accepted: Mapping[str, Any] = field(default_factory=dict)
    lacks: tuple[str, ...] = ()  # in words: what the verdict depends on, and the file does not hold


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class _Layer(_Record):
    id: Annotated[int, Field(ge=0, lt=2**31)]
    kind: str
    own: bool = False
    name: Annotated[str, Field(pattern=r"^[^.]+$")] | None = None
    arguments: dict[str, str] = {}
    layers: list["_Layer"] = []
    origin: str | None = None  # its name in the example
    built: dict[str, str] | None = None  # the arguments that its weights fit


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
    sides: tuple[Config, Config] | None = None
    example: str | None = None
    given_loss: tuple[str, str] | None = None
    patches: dict[str, Remedy] = {}
    accepted: dict[str, tuple[Cause, ...]] = {}
    lacks: tuple[str, ...] = ()
    arrays: Base64Bytes = b""  # safetensors: the batch, and each weight as "<id>.<name>"


def dumps(contents: Contents) -> tuple[bytes, tuple[str, ...]]:
    """The file, and what it lacks."""
    arrays, lacks = dict(contents.batch), contents.lacks

    def record(layer: Layer) -> _Layer:
        origin = layer.origin if contents.example else None
        state = layer.source.state_dict() if layer.source is not None and not layer.is_block else {}
        built = None
        if state and origin is None and layer.source is not None:
            arrays.update({f"{layer.key}.{name}": Tensor.numpy(it) for name, it in state.items()})
            built = {
                name: palette.as_text(it) for name, it in (palette.values_of(layer.source) or {}).items()
            }
        return _Layer(
            id=layer.key,
            kind=layer.kind,
            name=layer.name,
            own=layer.own,
            arguments=dict(layer.arguments),
            layers=list(map(record, layer.children)),
            origin=origin,
            built=built,
        )

    chain, recipe = record(contents.recipe.layers), contents.recipe
    wide = {
        name: np.array(
            converted(array, "cpu", widened(array.dtype) if is_float(array.dtype) else None), order="C"
        )
        for name, array in arrays.items()
    }
    if sum(it.nbytes for it in wide.values()) > 0.7 * MOST_BYTES:  # base64 adds a third
        wide, lacks = {}, (*lacks, "the weights and data, which are too large")
    file = _File(
        format=FORMAT,
        version=2,
        chain=chain,
        data=_Data(**asdict(recipe.data)),
        loss=recipe.loss,
        lacks=lacks,
        **{setting: getattr(contents, setting) for setting in _SETTINGS},
    )
    file.arrays = safetensors.numpy.save(wide) if wide else b""
    return file.model_dump_json(indent=2, exclude_defaults=True).encode() + b"\n", lacks


def load(path: Path, own: Mapping[str, nn.Module]) -> Contents:
    """The user's own layers are looked up in `own`, by label. They are given the file's weights."""
    try:
        file = _read(path)
        arrays = safetensors.numpy.load(file.arrays) if file.arrays else {}
        root = _layer(file.chain, own, arrays, 0)
        if not root.is_block:
            raise ValueError("it is damaged: its outermost layer is not a chain")
        if len(root.names()) != len(list(root.walk())):
            raise ValueError("it is damaged: two layers have the same id")
        choices = [(file.data.source, data.SOURCES), (file.loss, data.LOSSES)]
        choices += [(file.given_loss[1], data.LOSSES)] if file.given_loss else []
        choices += [(file.example, dict.fromkeys(examples.names(), ""))] if file.example else []
        for value, known in choices:
            if value not in known:
                raise ValueError(f"it is damaged: {value!r} is not one of {', '.join(known)}")
        for it in file.patches.values():
            if it.kind == "builtin" and str(it.value).partition("(")[0] not in palette.KINDS:
                raise ValueError(f"gradlab has no layer {it.value!r}")
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(f"Cannot open {path} as a chain: {getattr(error, 'strerror', error)}.") from None
    return Contents(
        Recipe(root, data.Data(**file.data.model_dump()), file.loss),
        batch={name: arrays[name] for name in ("inputs", "target") if name in arrays},
        lacks=file.lacks,
        **{setting: getattr(file, setting) for setting in _SETTINGS},
    )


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


def _layer(record: _Layer, own: Mapping[str, nn.Module], arrays: Mapping[str, Any], depth: int) -> Layer:
    if depth > _DEEPEST:
        raise ValueError(f"its blocks are nested more than {_DEEPEST} deep")
    prefix = f"{record.id}."
    weights = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
    layer = Layer(record.id, record.kind, name=record.name, own=record.own, origin=record.origin)
    if record.own:
        source = own.get(record.kind)
        if source is not None and weights:
            (source := copy.deepcopy(source)).load_state_dict(weights)
        return replace(layer, source=source)
    if record.kind not in palette.KINDS:
        raise ValueError(f"it is damaged: there is no layer {record.kind!r}")
    if unknown := {*record.arguments, *(record.built or ())} - palette.defaults(record.kind).keys():
        raise ValueError(f"it is damaged: {record.kind} has no argument {min(unknown)!r}")
    if record.layers and record.kind not in palette.BLOCKS:
        raise ValueError(f"it is damaged: a {record.kind} cannot hold layers")
    if weights and record.built is not None:
        values = {name: palette.parse(name, text) for name, text in record.built.items()}
        palette.check_size(record.kind, values, ())
        with using_generator(np.random.default_rng(0)):
            (source := palette.construct(record.kind, values)).load_state_dict(weights)
        layer = replace(layer, source=source)
    children = tuple(_layer(child, own, arrays, depth + 1) for child in record.layers)
    return replace(layer, arguments=record.arguments, children=children)
