"""Second names, and the check that no public name goes untested."""

import inspect
import re
from pathlib import Path

import tilewright.language as T


def test_every_public_name_appears_in_a_test():
    source = "".join(path.read_text() for path in Path(__file__).parent.parent.rglob("*.py"))
    assert [name for name in T.__all__ if not re.search(rf'(T\.|"){name}\b', source)] == []


def test_second_names():
    assert (T.double, T.uint, T.short, T.long, T.handle) == ("float64", "uint32", "int16", "int64", "int64")
    assert (T.im2col, T.gemm_v2, T.symbolic) == (T.c2d_im2col, T.gemm, T.dynamic)


def test_every_public_function_has_a_docstring_and_a_public_name():
    functions = [member for name in T.__all__ if inspect.isfunction(member := getattr(T, name))]
    assert [f for f in functions if not f.__doc__ or "<locals>" in f.__qualname__] == []
