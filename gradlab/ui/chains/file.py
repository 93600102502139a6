"""A chain as JSON: its layers and all the settings, weights and data that make its verdict. No code."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import safetensors.numpy
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, ValidationError

from gradlab import examples, nn
from gradlab.autograd.random import using_generator
from gradlab.backend import Config
from gradlab.backend.dtypes import float32, is_float, widened
from gradlab.frameworks import framework_for
from gradlab.kernels.layout import converted
from gradlab.replay.copying import AS_IT_IS, placed_copy
from gradlab.report.findings import Cause, Remedy
from gradlab.ui.chains import data, palette, weights
from gradlab.ui.chains.assembly import LossId, Recipe
from gradlab.ui.chains.fingerprint import fingerprint
from gradlab.ui.chains.layers import Layer

FORMAT, VERSION = "gradlab-chain", 3  # version 1 ends at `training`. Version 3 adds `state` and fingerprints
MOST_BYTES = 2**26
_DEEPEST = 32
_SETTINGS = ("seed", "training", "sides", "example", "patches", "accepted")

Finder = Callable[[str, str | None], nn.Module | None]  # one of the user's layers, by label and fingerprint


@dataclass(frozen=True)
class Contents:
    recipe: Recipe
    seed: int
    training: bool
    sides: tuple[Config, Config] | None = None  # tested, and the reference
    example: str | None = None  # it has the data, the loss and the layers that have an origin
    batch: Mapping[str, np.ndarray] = field(default_factory=dict)  # or else "inputs" and "target" as given
    given_loss: LossId | None = None
    patches: Mapping[str, Remedy] = field(default_factory=dict)
    accepted: Mapping[str, Any] = field(default_factory=dict)
    lacks: tuple[str, ...] = ()  # in words: what the verdict depends on, and the file does not hold


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class _State(_Record):
    """How a layer's module differs from a new one, apart from its weights' values."""

    same_as: int | None = None  # the id of an earlier use of this module, which has all the rest
    modes: dict[str, bool] = {}  # `training`, where it is not the chain's, by submodule. "" is the layer
    frozen: list[str] = []
    dtypes: dict[str, Literal["float64", "float16", "bfloat16"]] = {}
    tied: dict[str, tuple[int, str]] = {}  # the id and the name under which a tensor first appears


class _Layer(_Record):
    id: Annotated[int, Field(ge=0, lt=2**31)]
    kind: str
    own: bool = False
    name: Annotated[str, Field(pattern=r"^[^.]+$")] | None = None
    arguments: dict[str, str] = {}
    layers: list["_Layer"] = []
    origin: str | None = None  # its name in the example
    built: dict[str, str] | None = None  # the arguments that its weights fit
    fingerprint: str | None = None  # of the user's own layer
    state: _State | None = None


class _Data(_Record):
    source: str
    batch: int
    shape: str
    mean: float
    scale: float


class _File(_Record):
    format: str
    version: Literal[1, 2, 3]
    chain: _Layer
    data: _Data
    loss: str
    seed: Annotated[int, Field(ge=0)]
    training: bool
    sides: tuple[Config, Config] | None = None
    example: str | None = None
    given_loss: tuple[str, str] | None = None
    loss_fingerprint: str | None = None
    patches: dict[str, Remedy] = {}
    accepted: dict[str, tuple[Cause, ...]] = {}
    lacks: tuple[str, ...] = ()
    arrays: Base64Bytes = b""  # safetensors: the batch, and each weight as "<id>.<name>"


class _Writer:
    """Turns layers into records, and collects their weights."""

    def __init__(self, contents: Contents, forced_mode: bool) -> None:
        self._contents, self._forced_mode = contents, forced_mode
        self._first_uses: dict[nn.Module, _Layer] = {}
        self._tensors: dict[int, tuple[int, str]] = {}
        self.arrays = dict(contents.batch)
        self.needs_version_3 = False

    def record(self, layer: Layer) -> _Layer:
        record = _Layer(
            id=layer.key,
            kind=layer.kind,
            name=layer.name,
            own=layer.own,
            arguments=dict(layer.arguments),
            layers=list(map(self.record, layer.children)),
            origin=layer.origin if self._contents.example else None,
            fingerprint=layer.missing,
        )
        if (source := _state_holder(layer)) is not None and record.origin is None:
            self._add_source(record, source, layer.is_block)
        self.needs_version_3 |= bool(record.state or record.fingerprint)
        return record

    def _add_source(self, record: _Layer, source: nn.Module, is_block: bool) -> None:
        if (first := self._first_uses.setdefault(source, record)) is not record:
            record.state = _State(same_as=first.id)
            if not (is_block or record.own):
                first.built = _built(source)  # even a layer without weights needs a module to share
            return
        state = _State()
        if not self._forced_mode:
            modules = [("", source)] if is_block else source.named_modules()
            state.modes = {
                name: module.training
                for name, module in modules
                if module.training != self._contents.training
            }
        if not is_block:  # a block's tensors belong to its layers
            if not isinstance(source, weights.Placeholder) or source.has_weights:
                self.arrays |= {
                    f"{record.id}.{name}": tensor.numpy() for name, tensor in source.state_dict().items()
                }
            dtypes: dict[str, Any] = weights.dtypes_of(source)
            state.dtypes = {name: dtype for name, dtype in dtypes.items() if dtype != "float32"}
            state.frozen = weights.frozen_in(source)
            for name, tensor in weights.tensors_of(source).items():
                if (place := self._tensors.setdefault(id(tensor), (record.id, name))) != (record.id, name):
                    state.tied[name] = place
        record.state = None if state == _State() else state
        if isinstance(source, weights.Placeholder):
            return  # the record already has the fingerprint from the file
        if record.own:
            record.fingerprint = fingerprint(source, weights=False)
        elif not is_block and (record.state or source.state_dict()):
            record.built = _built(source)


def _state_holder(layer: Layer) -> nn.Module | None:
    return layer.placeholder if layer.source is None else layer.source


def _built(source: nn.Module) -> dict[str, str]:
    return {name: palette.as_text(value) for name, value in (palette.values_of(source) or {}).items()}


def dumps(contents: Contents, forced_mode: bool) -> tuple[bytes, tuple[str, ...]]:
    """The file, in the lowest version that can hold the chain, and what it lacks.

    `forced_mode` says that all layers run in the chain's mode, whatever their own is.
    """
    writer, recipe, lacks, loss = (
        _Writer(contents, forced_mode),
        contents.recipe,
        contents.lacks,
        contents.given_loss,
    )
    chain = writer.record(recipe.layers)
    wide = {
        name: np.array(
            converted(array, "cpu", widened(array.dtype) if is_float(array.dtype) else None), order="C"
        )
        for name, array in writer.arrays.items()
    }
    if sum(array.nbytes for array in wide.values()) > 0.7 * MOST_BYTES:  # base64 adds a third
        wide, lacks = {}, (*lacks, "the weights and data, which are too large")
    file = _File(
        format=FORMAT,
        version=3 if writer.needs_version_3 or (loss and loss.fingerprint) else 2,
        chain=chain,
        data=_Data(**asdict(recipe.data)),
        loss=recipe.loss,
        given_loss=(loss.label, loss.like) if loss else None,
        loss_fingerprint=loss.fingerprint if loss else None,
        lacks=lacks,
        **{setting: getattr(contents, setting) for setting in _SETTINGS},
    )
    file.arrays = safetensors.numpy.save(wide) if wide else b""
    return file.model_dump_json(indent=2, exclude_defaults=True).encode() + b"\n", lacks


def load(path: Path, find: Finder) -> Contents:
    """The user's own layers are looked up with `find`. Copies of them get the file's weights."""
    try:
        file = _read(path)
        arrays = safetensors.numpy.load(file.arrays) if file.arrays else {}
        root = _Reader(file, arrays, find).layer(file.chain, 0)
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
        for patch in file.patches.values():
            if patch.kind == "builtin" and str(patch.value).partition("(")[0] not in palette.KINDS:
                raise ValueError(f"gradlab has no layer {patch.value!r}")
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(f"Cannot open {path} as a chain: {getattr(error, 'strerror', error)}.") from None
    return Contents(
        Recipe(root, data.Data(**file.data.model_dump()), file.loss),
        batch={name: arrays[name] for name in ("inputs", "target") if name in arrays},
        given_loss=LossId(*file.given_loss, file.loss_fingerprint) if file.given_loss else None,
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


class _Reader:
    """Turns records into layers, in the order in which they were written."""

    def __init__(self, file: _File, arrays: Mapping[str, np.ndarray], find: Finder) -> None:
        self._file, self._arrays, self._find = file, arrays, find
        self._read: dict[int, Layer] = {}

    def layer(self, record: _Layer, depth: int) -> Layer:
        if depth > _DEEPEST:
            raise ValueError(f"its blocks are nested more than {_DEEPEST} deep")
        layer = Layer(record.id, record.kind, name=record.name, own=record.own, origin=record.origin)
        if not record.own:
            _check_built_in(record)
            children = tuple(self.layer(child, depth + 1) for child in record.layers)
            layer = replace(layer, arguments=record.arguments, children=children)
        if record.state and record.state.same_as is not None:
            first = self._earlier(record.state.same_as)
            if first.own != layer.own or not (layer.own or first.kind == layer.kind):
                raise ValueError(
                    f"it is damaged: a {record.kind} cannot be the same module as a {first.kind}"
                )
            layer = replace(layer, source=first.source, missing=first.missing, placeholder=first.placeholder)
        elif isinstance(source := self._source(record), weights.Placeholder):
            layer = replace(layer, missing=record.fingerprint, placeholder=source)
        else:
            layer = replace(layer, source=source)
        self._read[record.id] = layer
        return layer

    def _earlier(self, key: int) -> Layer:
        if key not in self._read:
            raise ValueError(f"it is damaged: a layer refers to the id {key}, which no earlier layer has")
        return self._read[key]

    def _source(self, record: _Layer) -> nn.Module | None:
        if record.origin is not None and self._file.example:
            return None  # the example has it
        if record.own and (found := self._find(record.kind, record.fingerprint)) is not None:
            source = placed_copy(framework_for(found), found, lambda _: AS_IT_IS, False)
        elif record.own:
            state = record.state or _State()
            source = weights.Placeholder(self._saved(record), [*state.dtypes, *state.frozen], state.modes)
        elif record.kind in palette.BLOCKS:
            source = palette.construct(record.kind, {})  # it carries only the block's mode and identity
        elif record.built is not None:
            values = {name: palette.parse(name, text) for name, text in record.built.items()}
            palette.check_size(record.kind, values, ())
            # These weights stay if the saved ones were too large for the file.
            with using_generator(np.random.default_rng([self._file.seed, record.id])):
                source = palette.construct(record.kind, values)
        else:
            return None
        self._restore(source, record)
        return source

    def _saved(self, record: _Layer) -> dict[str, np.ndarray]:
        prefix = f"{record.id}."
        return {
            name.removeprefix(prefix): array
            for name, array in self._arrays.items()
            if name.startswith(prefix)
        }

    def _restore(self, source: nn.Module, record: _Layer) -> None:
        state, saved = record.state or _State(), self._saved(record)
        for name, module in source.named_modules():
            module.training = state.modes.get(name, self._file.training)
        tensors = weights.tensors_of(source)
        if record.fingerprint or not record.own:  # an older file says nothing of these for an own layer
            for name in weights.dtypes_of(source):
                stored = saved[name].dtype if name in saved else float32
                weights.set_dtype(tensors[name], state.dtypes.get(name, stored))
            for name, weight in source.named_parameters():
                weight.requires_grad = name not in state.frozen
        if saved:
            try:
                source.load_state_dict(saved)
            except ValueError as error:
                raise ValueError(
                    f"its weights do not fit the layer {record.kind!r}. {str(error).rstrip('.')}"
                ) from None
        for name, (key, first_name) in state.tied.items():
            owner = source if key == record.id else _state_holder(self._earlier(key))
            if owner is None or any(
                isinstance(module, weights.Placeholder) and not module.has_weights
                for module in (source, owner)
            ):
                continue  # there is no tensor to share
            first = weights.tensors_of(owner).get(first_name)
            if first is None or name not in tensors or first.shape != tensors[name].shape:
                raise ValueError(
                    f"it is damaged: {name!r} of a {record.kind} cannot be tied to {first_name!r}"
                )
            if isinstance(owner, weights.Placeholder):  # it cannot tell a buffer from a parameter
                first.requires_grad = tensors[name].requires_grad
            weights.set_tensor(source, name, first)


def _check_built_in(record: _Layer) -> None:
    if record.kind not in palette.KINDS:
        raise ValueError(f"it is damaged: there is no layer {record.kind!r}")
    if unknown := {*record.arguments, *(record.built or ())} - palette.defaults(record.kind).keys():
        raise ValueError(f"it is damaged: {record.kind} has no argument {min(unknown)!r}")
    if record.layers and record.kind not in palette.BLOCKS:
        raise ValueError(f"it is damaged: a {record.kind} cannot hold layers")
