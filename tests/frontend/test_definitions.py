"""The places where a kernel may be defined: notebook cells, closures, methods, and beside other modules' macros."""

import importlib
import runpy
import textwrap

import numpy as np
import pytest
from helpers import assert_same, run_script, whole

import tilewright as tw
import tilewright.language as T

CELLS = [
    "import numpy as np, tilewright as tw, tilewright.language as T\nx = np.arange(4, dtype=np.float32)",
    """
    @T.macro
    def scaled(value):
        return value * factor
    """,
    """
    factor = 2
    %time pass

    @tw.jit
    def scale(X):
        n = T.const("n")
        X: T.Tensor((n,), T.float32)
        Y = T.empty((n,), T.float32)
        with T.Kernel(n) as b:
            Y[b] = scaled(X[b])
        return Y
    """,
    "assert scale(x).tolist() == [0, 2, 4, 6]",
    "from __future__ import annotations",
    """
    def shift(n):
        @T.prim_func
        def scale(X: T.Tensor((n,)), Y: T.Tensor((n,))):
            with T.Kernel(4) as b:
                Y[b] = X[b] + 1
        return tw.compile(scale, -1)
    """,
    "assert shift(4)(x).tolist() == [1, 2, 3, 4] and scale(x[:2]).tolist() == [0, 2]",
    """
    try:
        @T.prim_func
        def broken(X: T.Tensor((4,))):
            with T.Kernel(1):
                X[0, 0] = 1
    except tw.CompileError as error:
        print(error)
    """,
]


def test_kernels_in_ipython_cells(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    source = f"""
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        for cell in {list(map(textwrap.dedent, CELLS))!r}:
            shell.run_cell(cell, store_history=True).raise_error()
    """
    assert "X[0, 0] = 1\n" in run_script(tmp_path, source)


def test_closures_made_from_one_definition_stay_apart(target):
    def make(factor):
        def offset():
            return factor + 1

        @tw.jit(out_idx=-1, target=target)
        def factory(n):
            @T.prim_func
            def main(X: T.Tensor((n,)), Y: T.Tensor((n,))):
                with T.Kernel(n) as b:
                    Y[b] = X[b] * factor + offset()

            return main

        return factory

    for factor, factory in [(2, make(2)), (5, make(5))]:
        assert_same(factory(6)(whole(6)), whole(6) * factor + factor + 1)


class Scaler:
    block = 4

    def __init__(self, factor):
        self.factor = factor

    @T.macro
    def scaled(self, value):
        return value * self.factor

    def program(self, n):
        @T.prim_func
        def main(X: T.Tensor((n,)), Y: T.Tensor((n,))):
            with T.Kernel(T.ceildiv(n, self.block)) as b:
                for i in T.Parallel(self.block):
                    Y[b * self.block + i] = self.scaled(X[b * self.block + i])

        return main

    @tw.jit(out_idx=-1)
    def factory(self, n):
        return self.program(n)

    @tw.autotune(configs=[{"rows": 1}, {"rows": 2}], warmup=0, rep=1)
    @tw.jit
    def eager(self, X, rows=1):
        n = T.const("n")
        X: T.Tensor((n,), T.float32)
        Y = T.empty((n,), T.float32)
        with T.Kernel(T.ceildiv(n, rows)) as b:
            for i in T.Parallel(rows):
                Y[b * rows + i] = self.scaled(X[b * rows + i])
        return Y

    @staticmethod
    @tw.jit(out_idx=-1)
    def static(n, factor):
        return Scaler(factor).program(n)

    @classmethod
    def build(cls, n, factor):
        return tw.compile(cls(factor).program(n), -1)


@pytest.mark.parametrize("factor", [2, 3])
def test_methods(factor):
    scaler, x = Scaler(factor), whole(7)
    for kernel in (scaler.factory(7), scaler.eager, scaler.static(7, factor), Scaler.build(7, factor)):
        assert_same(kernel(x), x * factor)
    assert_same(scaler.factory.compile(7)(x), x * factor)


def test_a_macro_from_another_module_sees_its_own_globals(tmp_path, monkeypatch, run):
    library = """
        from __future__ import annotations
        from tilewright import language as L

        BIAS = 10

        @L.macro
        def _clamped(value):
            return L.max(value, 0)

        @L.macro
        def accumulate(total: L.Ref, row, count):
            for i in range(count):
                total += _clamped(row[i]) + BIAS
    """
    (tmp_path / "macro_library.py").write_text(textwrap.dedent(library))
    monkeypatch.syspath_prepend(tmp_path)
    macros, BIAS = importlib.import_module("macro_library"), 1000

    @T.prim_func
    def main(X: T.Tensor((5,)), Y: T.Tensor((1,))):
        with T.Kernel(1):
            total = T.alloc_var("float32", BIAS)
            macros.accumulate(total, X, 5)
            Y[0] = total

    assert_same(run(main, whole(5)), np.maximum(whole(5), 0).sum(keepdims=True) + 1050)


def test_a_kernel_ends_where_python_says_whatever_is_indented_less(tmp_path):
    source = '''
import tilewright.language as T
if True:
    @T.prim_func
    def ragged(
        A: T.Tensor(3, "int32"),
    ):
        """It goes on
at the margin."""
        with T.Kernel(1):
            A[0] = (1 +
1)
# So does this.

            A[1] = \\
3
            A[2] = 4
    after = 0
'''
    (path := tmp_path / "ragged.py").write_text(source)
    func = runpy.run_path(str(path))["ragged"]
    assert tw.compile(func, 0, target="interpret")().tolist() == [2, 3, 4]
    assert func.function.body[0].body[-1].location.line == 17


def test_an_edit_of_only_a_declaration_is_seen(tmp_path):
    source = """
        import tilewright as tw, tilewright.language as T

        @tw.jit(target="interpret")
        def ones(X):
            X: T.Tensor({})
            Y = T.empty(X.shape)
            with T.Kernel(1):
                T.fill(Y, 1)
            return Y
    """
    for size in (3, 4):
        (path := tmp_path / "edited.py").write_text(textwrap.dedent(source.format(size)) + "#" * size)
        assert runpy.run_path(str(path))["ones"](whole(size)).tolist() == [1] * size


def test_a_kernel_is_traced_as_it_was_imported_whatever_has_become_of_its_file(tmp_path):
    source = """
        import tilewright as tw, tilewright.language as T

        @T.macro
        def fill(Y, value):
            T.fill(Y, value + {0})

        @tw.jit(out_idx=0, target="interpret")
        def factory():
            @T.prim_func
            def kernel(Y: T.Tensor(1)):
                with T.Kernel(1):
                    fill(Y, {0})
            return kernel
    """
    (path := tmp_path / "edited.py").write_text(textwrap.dedent(source.format(1)))
    factory = runpy.run_path(str(path))["factory"]
    path.write_text(textwrap.dedent(source.format(10)))
    assert factory()().tolist() == [2]
    assert runpy.run_path(str(path))["factory"]()().tolist() == [20]


UNDECORATED = """
    {0}

    def factory():
        @prim_func
        def kernel(Y: T.Tensor(1)):
            with T.Kernel(1):
                Y[0] = {1}
        return tw.compile(kernel, 0, target="interpret")

    def eager():
        @tw.jit(target="interpret")
        def ones(X):
            X: T.Tensor({1})
            Y = T.empty(X.shape)
            with T.Kernel(1):
                T.fill(Y, 1)
            return Y
        return ones
"""


@pytest.mark.parametrize("statement", ["import tilewright.language as T", "from tilewright import language as T"])
@pytest.mark.parametrize("fate", ["edited", "moved down", "deleted"])
def test_a_kernel_that_is_defined_after_its_file_is_saved_is_the_one_imported(tmp_path, statement, fate):
    imports = f"import tilewright as tw; {statement}; prim_func = T.prim_func"
    (path := tmp_path / "edited.py").write_text(textwrap.dedent(UNDECORATED.format(imports, 1)))
    module = runpy.run_path(str(path))
    path.write_text("\n" * (fate == "moved down") + textwrap.dedent(UNDECORATED.format(imports, 2)))
    if fate == "deleted":
        path.unlink()
    assert module["factory"]()().tolist() == module["eager"]()(whole(1)).tolist() == [1]


def test_a_changed_file_that_was_not_kept_is_refused(tmp_path):
    (path := tmp_path / "edited.py").write_text(textwrap.dedent(UNDECORATED.format("", 1)))
    first, second = (runpy.run_path(str(path), {"tw": tw, "T": T, "prim_func": T.prim_func}) for _ in range(2))
    assert first["factory"]()().tolist() == [1]
    path.write_text(textwrap.dedent(UNDECORATED.format("", 2)))
    assert first["factory"]()().tolist() == [1]
    with pytest.raises(tw.CompileError, match=r"edited\.py has changed since it was imported"):
        second["factory"]()
