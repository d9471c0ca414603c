"""Calls an exported kernel from the tests, as a C program would."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest

ARGUMENT_ERROR, KERNEL_ERROR, DEVICE_ERROR, OUT_OF_MEMORY = 1, 2, 3, 4
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"it needs {' and '.join(programs)}")


needs_cc = needs("cc")


def command(*words, **options):
    """Gives what it prints. It must succeed, with no warning."""
    done = subprocess.run(words, capture_output=True, text=True, timeout=100, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_DLPACK_CODES |= {"float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}
_DLPACK_CODES |= {"float8_e8m0fnu": 14}
_WORDS = ctypes.POINTER(ctypes.c_int64)


class Tensor(ctypes.Structure):
    """A `DLTensor` for an array, with some fields changed."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", _WORDS),
        ("strides", _WORDS),
        ("byte_offset", ctypes.c_uint64),
    )

    def __init__(self, array, **changes):
        code = _DLPACK_CODES[re.sub(r"^([a-z]+)\d+$", r"\1", array.dtype.name)]
        fields = {"data": array.ctypes.data, "device_type": 1, "ndim": array.ndim, "code": code, "lanes": 1}
        fields |= {"bits": 8 * array.itemsize, "shape": array.shape}
        fields |= {"strides": tuple(step // array.itemsize for step in array.strides)} | changes
        self.array = array
        for name, value in fields.items():
            setattr(self, name, (ctypes.c_int64 * len(value))(*value) if isinstance(value, tuple) else value)


class Exported:
    """The files at `stem`, linked with the C library alone. The scalars' types are those that the header declares."""

    def __init__(self, stem):
        command("cc", "-shared", "-Wl,--no-undefined", f"{stem}.o", "-lpthread", "-o", f"{stem}.so")
        self.library = ctypes.CDLL(f"{stem}.so")
        self.library.tilewright_last_error.restype = ctypes.c_char_p
        self.function, self.header = self.library[stem.name], stem.with_suffix(".h").read_text()
        declared = re.search(rf"^int {stem.name}\((.*)\);$", self.header, re.MULTILINE)[1]
        named = {"DLTensor": ctypes.POINTER(Tensor), "void": ctypes.c_void_p}
        types = (declaration.split()[0] for declaration in declared.split(", ") if declaration != "void")
        self.function.argtypes = [named.get(name) or getattr(ctypes, f"c_{name.removesuffix('_t')}") for name in types]

    @classmethod
    def of(cls, kernel, folder, name="kernel", **options):
        kernel.export(folder / name, **options)
        return cls(folder / name)

    def attempt(self, *args):
        """The status, and its text."""
        status = self.function(*(Tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args))
        return status, self.library.tilewright_last_error().decode(errors="replace") if status else ""

    def __call__(self, *args):
        assert self.attempt(*args) == (0, "")
