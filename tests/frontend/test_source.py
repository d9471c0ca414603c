"""Any name that Python takes is safe on every target."""

import runpy

import numpy as np
import pytest

import tilewright as tw

WORDS = """memcpy main define i32 r1 v0 s_endpgm exec tilewright_entry task WARP_SZ __frame__ __0__ __once__ enclosing _
    größe grösse 出力 入力 é e ﬁ thread max_workers"""
NAMES = [*WORDS.split(), "long" * 300, "long" * 300 + "er"]
MESSAGE = '{0} %s %n "quoted" \\ \0 \t // /* ; é 出力 \U0001f600'

PROGRAM = """
import tilewright.language as T

size, other = T.dynamic({size!r}), T.dynamic({size!r} + "\\u0301")

@T.prim_func
def {kernel}({tensors}, {scalar}: T.int32, Odd: T.Tensor(other, "int32"), Out: T.Tensor(size, "int32")):
    with T.Kernel(size, threads=2) as {block}:
        {tile} = T.alloc_shared(1, "int32")
        {tile}[0], {variable} = {total} if {scalar} > 0 else 0, T.alloc_var("int32", other)
        for {index} in range({scalar}):
            {variable} += {index}
        if {block} == 0:
            T.print({tile}, {message!r})
        assert {scalar} < 5, {message!r}
        Out[{block}] = {tile}[0] + {variable}
"""


@pytest.mark.parametrize("first", [n if n == 0 else pytest.param(n, marks=pytest.mark.slow) for n in (0, 18)])
def test_any_python_name_is_safe(run, tmp_path, capfd, first):
    kernel, scalar, block, tile, variable, index, *tensors = NAMES[first:] + NAMES[:first]
    source = PROGRAM.format(
        **{name: value for name, value in locals().items() if isinstance(value, str)},
        size=scalar,
        tensors=", ".join(f"{name}: T.Tensor(size, 'int32')" for name in tensors),
        total=" + ".join(f"{name}[{block}] * {n}" for n, name in enumerate(tensors)),
        message=MESSAGE,
    )
    (path := tmp_path / "größe 出力.py").write_text(source, encoding="utf-8")
    func, arrays = runpy.run_path(str(path))[kernel], [np.array([n, 1], np.int32) for n in range(len(tensors))]
    expected = sum(array * n for n, array in enumerate(arrays)) + 7 + 3
    assert run(func, *arrays, 3, np.zeros(7, np.int32)).tolist() == expected.tolist()
    assert capfd.readouterr().out == f"{MESSAGE}: {tile}[0] = {expected[0] - 10}\n"
    with pytest.raises(tw.KernelError) as caught:
        run(func, *arrays, 5, np.zeros(7, np.int32))
    assert MESSAGE in caught.value.problem
