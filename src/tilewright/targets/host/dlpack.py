"""DLPack's description of a tensor."""

from __future__ import annotations

import ctypes

from tilewright.ir.dtypes import DType

_KINDS = {"int": 0, "uint": 1, "float": 2, "bfloat16": 4, "bool": 6}
_KINDS |= {"float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("offset", ctypes.c_int64),
    )


def dlpack_code(dtype: DType) -> int:
    """DLPack's kind, width and lane count (one), as they lie in memory."""
    kind = _KINDS.get(dtype.name) or _KINDS[dtype.kind]
    return kind | dtype.bits << 8 | 1 << 16
