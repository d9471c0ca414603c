"""Makes a shared library whose functions are Python's."""

import ctypes
import inspect
import subprocess
import tempfile
import threading
import traceback
from pathlib import Path

Word, Int = ctypes.c_uint64, ctypes.c_uint32
UNKNOWN_ERROR = 999

_lock = threading.RLock()
_kept = []


class Refusal(Exception):
    def __init__(self, status, why):
        super().__init__(why)
        self.status = status


def require(condition, status, why):
    if not condition:
        raise Refusal(status, why)


def put(address, value, kind=Word):
    kind.from_address(address).value = value


def numbers(address, count, kind=Word):
    return list((kind * count).from_address(address))


def as_c_function(function, machine):
    """A parameter is a 64-bit word unless it is annotated. The function gives a status only if that is not success."""
    parameters = inspect.signature(function).parameters.values()
    kinds = [Word if each.annotation is each.empty else each.annotation for each in parameters]

    def guarded(*args):
        with _lock:
            machine.calls.append(function.__name__)
            try:
                return function(*args) or 0
            except Refusal as refusal:
                machine.refusals.append(f"{function.__name__}: {refusal}")
                return refusal.status
            except Exception:
                machine.refusals.append(traceback.format_exc())
                return UNKNOWN_ERROR

    _kept.append(ctypes.CFUNCTYPE(Word, *kinds)(guarded))
    return ctypes.cast(_kept[-1], ctypes.c_void_p).value


def load_library(name, addresses):
    """Each export passes on twelve words, which is as many as any function has."""
    words = [f"a{n}" for n in range(12)]
    formals, actuals = ", ".join(f"long {word}" for word in words), ", ".join(words)
    source = "".join(
        f"long {symbol}({formals}) {{ return ((long (*)({formals})){address}L)({actuals}); }}\n"
        for symbol, address in addresses.items()
    )
    _kept.append(folder := tempfile.TemporaryDirectory())
    path = Path(folder.name, name)
    command = ["cc", "-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{name}", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    _kept.append(ctypes.CDLL(str(path)))
