"""DLPack for arrays of both devices. NumPy refuses bfloat16, so that crosses it relabelled as uint16."""

import ctypes
from typing import Any

import numpy as np

from gradlab.backend.devices import Array, namespace_of
from gradlab.backend.dtypes import bfloat16

_CPU, _UINT, _BFLOAT = 1, 1, 4  # DLPack's codes

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(x: Array, **options: Any) -> Any:
    if any(stride < 0 for stride in x.strides):  # PyTorch aborts the process on these
        if options.get("copy") is False:
            raise BufferError("A reversed view cannot be shared through DLPack. Export a copy of it.")
        x = x.copy()
    if x.dtype != bfloat16 or not isinstance(x, np.ndarray):
        return x.__dlpack__(**options)
    capsule = x.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


def share(source: Any) -> Array:
    """An array over the memory of any object that has `__dlpack__`."""
    if source.__dlpack_device__()[0] != _CPU:
        return namespace_of("cuda").from_dlpack(source)
    relabelled = _Relabelled(source)
    array = np.from_dlpack(relabelled)
    return array.view(bfloat16) if relabelled.was_bfloat16 else array


class _Relabelled:
    def __init__(self, source: Any) -> None:
        self.source, self.was_bfloat16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == _BFLOAT:
            code.value, self.was_bfloat16 = _UINT, True
        return capsule


def _type_code(capsule: Any) -> ctypes.c_uint8:
    """The field `dl_tensor.dtype.code`: 20 bytes into a DLTensor, which a versioned capsule puts after 32."""
    name = _capsule_name(capsule)
    header = 32 if name == b"dltensor_versioned" else 0
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + header + 20)
