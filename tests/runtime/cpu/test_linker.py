"""Both linkers, on the same code."""

import ctypes

import pytest

from tilewright.runtime.cpu import linker
from tilewright.runtime.cpu.linker import link
from tilewright.targets.cpu.isa import host_machine
from tilewright.targets.llvm.backend import object_code_of

SOURCE = """
@given = external global i64
@table = internal {} [3 x i64] [i64 100, i64 200, i64 300]
declare i64 @labs(i64) nobuiltin
define i64 @total(i64 %n) {{
  %at = getelementptr i64, ptr @table, i64 %n
  %a = load volatile i64, ptr %at
  %b = load i64, ptr @given
  %c = call i64 @labs(i64 %b)
  %sum = add i64 %a, %c
  ret i64 %sum
}}
"""


@pytest.mark.parametrize("table", ["constant", "global"])
def test_code_reaches_its_data_its_imports_and_the_c_library(table):
    machine, given = host_machine(), ctypes.c_int64(-7)
    binary = object_code_of(f'target triple = "{machine.triple}"\n' + SOURCE.format(table), machine)
    library = link(binary, {"given": ctypes.addressof(given)}, ["total"])
    total = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library["total"])
    assert [total(n) for n in range(3)] == [107, 207, 307]
    is_ours = table == "constant" and machine.triple.startswith("x86_64") and "linux" in machine.triple
    assert isinstance(library, linker.Image) == is_ours
