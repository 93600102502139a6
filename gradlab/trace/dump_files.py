"""Read named tensors, however another engine saved them. No reader runs code from the file."""

import pickle
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from gradlab.backend.dtypes import as_dtype, bfloat16

Arrays = dict[str, np.ndarray]
_ZIP, _NPY, _OLD_TORCH = b"PK\x03\x04", b"\x93NUM", b"\x80\x02\x8a\x0a"  # how each kind of file begins
_CODES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
_CODES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


def damaged(why: object) -> ValueError:
    return ValueError(f"The file is damaged ({why}). Copy or save it again.")


def read_arrays(path: Path) -> tuple[Arrays, bool]:
    """The tensors, and whether this kind of file keeps the order in which they were saved."""
    if path.is_dir():
        return _read_folder(path), False
    with path.open("rb") as file:
        start = file.read(4)
    if start == _NPY:
        return _read_numpy(path), True
    if start == _OLD_TORCH:
        return _read_torch(path), True
    if start != _ZIP:
        return _read_safetensors(path), False
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
            broken = archive.testzip()  # PyTorch does not check the sums that it writes
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise damaged(error) from None
    if broken:
        raise damaged(f"the checksum of {broken} is wrong")
    if any(name.endswith("/data.pkl") for name in members):
        return _read_torch(path), True
    if not all(name.endswith(".npy") for name in members):
        raise ValueError(
            "It is a zip file, but not an .npz file. Open a report with gl.load; save tensors with np.savez."
        )
    return _read_numpy(path), True


def flattened(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts, lists and tuples, with names such as `attention[0]`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flattened(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple) and any(_holds_tensors(item) for item in value):
        for index, item in enumerate(value):
            yield from flattened(item, f"{name}[{index}]")
    else:
        yield name, value


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return isinstance(value, Mapping) or (hasattr(value, "shape") and not isinstance(value, np.generic))


def _counting_up(names: Iterable[str]) -> list[str]:
    """The best guess at an order that was not kept: `layer9` comes before `layer10`."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))


def _read_folder(folder: Path) -> Arrays:
    # A hidden file, such as macOS's `._x.npy`, is no tensor.
    paths = {
        path.relative_to(folder).with_suffix("").as_posix(): path
        for path in folder.rglob("[!.]*.[nN][pP][yY]")
    }
    if not paths:
        raise ValueError("The folder holds no .npy file. Save each tensor with np.save, or name one file.")
    arrays = {}
    for name in _counting_up(paths):
        try:
            (arrays[name],) = _read_numpy(paths[name]).values()
        except ValueError as error:
            raise ValueError(f"{name}.npy: {error}") from None
    return arrays


def _read_numpy(path: Path) -> Arrays:
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            arrays = {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, SyntaxError, TokenError) as error:
        if "Object arrays" in str(error):
            raise ValueError(
                "It holds Python objects. Save plain arrays: np.savez(path, **arrays)."
            ) from None
        raise damaged("NumPy cannot read it") from None
    # NumPy saves bfloat16 as an untyped two-byte value.
    return {
        name: array.view(bfloat16) if array.dtype.str == "|V2" else array for name, array in arrays.items()
    }


def _read_torch(path: Path) -> Arrays:
    try:
        import torch
    except ImportError:
        raise ValueError(
            "torch.save wrote it, and reading it needs PyTorch. Run `pip install torch`, "
            "or save the tensors with np.savez."
        ) from None
    # Before 2.6, a file could run code in spite of weights_only.
    if torch.__version__ < "2.6":
        raise ValueError(
            f"Reading it safely needs PyTorch 2.6 or later, not {torch.__version__}. Upgrade it."
        )
    try:
        with path.open("rb") as file:
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        if "weights_only" not in str(error):
            raise damaged("PyTorch cannot read it") from None
        raise ValueError(
            "It holds objects other than tensors, and loading them could run code. "
            "Save a dict or a list of tensors, or one tensor."
        ) from None
    arrays = {}
    for name, tensor in flattened(saved):
        if isinstance(tensor, torch.Tensor):
            dense = (tensor.dequantize() if tensor.is_quantized else tensor).detach().to_dense()
            is_bfloat16 = dense.dtype == torch.bfloat16
            try:
                array = (dense.view(torch.int16) if is_bfloat16 else dense).numpy(force=True)
            except (TypeError, NotImplementedError):
                raise ValueError(f"It has a tensor of type {dense.dtype}. Save it as floats.") from None
            arrays[name or path.stem] = array.view(bfloat16) if is_bfloat16 else array
    return arrays


def _read_safetensors(path: Path) -> Arrays:
    from safetensors import SafetensorError, deserialize

    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("It is a Git LFS pointer, and not the file itself. Run `git lfs pull`.")
    try:
        tensors = dict(deserialize(data))
    except SafetensorError as error:
        raise ValueError(
            f"The file is damaged, or is not a recording or a dump ({error}). Give a file from gl.record, "
            "torch.save, np.save, np.savez or safetensors."
        ) from None
    if strange := {tensor["dtype"] for tensor in tensors.values()} - _CODES.keys():
        raise ValueError(f"It has tensors of type {', '.join(sorted(strange))}. Save them as floats.")
    return {
        name: np.frombuffer(tensors[name]["data"], as_dtype(_CODES[tensors[name]["dtype"]])).reshape(
            tensors[name]["shape"]
        )
        for name in _counting_up(tensors)
    }
