"""An exported kernel's files, and its function's checks and results."""

import ctypes
import importlib.util
import os
import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from exported import ARGUMENT_ERROR, KERNEL_ERROR, OUT_OF_MEMORY, STRICT, Exported, Tensor, command, needs, needs_cc
from helpers import assert_same, noise, whole

import tilewright as tw
import tilewright.language as T
from tilewright.cli.main import main
from tilewright.frontend.functions import PrimFunc
from tilewright.ir.dtypes import BY_NAME
from tilewright.ir.expressions import Buffer, Var
from tilewright.runtime.cpu import exporting

pytestmark = needs_cc
SAMPLES = Path(__file__).parents[1] / "cache" / "samples"
m, n, step = T.dynamic("m"), T.dynamic("n"), T.dynamic("step")


@T.prim_func
def scale(
    X: T.StridedTensor((m, n), (step, 1), "float32"),
    Unused: T.Tensor(3, "int8"),
    factor: T.float32,
    Y: T.Tensor((m, n), "float32"),
    Evens: T.Tensor(m, "int32"),
):
    with T.Kernel(m) as row:
        T.device_assert(factor != 13, "100% unlucky %s")
        for j in T.Parallel(n):
            Y[row, j] = X[row, j] * factor
        if row % 2 == 0:
            Evens[row] = row


@T.prim_func
def nothing():
    with T.Kernel(1):
        pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exported")


@pytest.fixture(scope="module")
def in_python():
    return tw.compile(scale, -1, target="cpu")


@pytest.fixture(scope="module")
def in_c(in_python, folder):
    return Exported.of(in_python, folder / "new" / "folder", "scale")


def arguments(**changes):
    x = whole((5, 7))
    given = {"X": x, "Unused": None, "factor": 2, "Y": np.full_like(x, 99), "Evens": np.full(5, 99, np.int32)}
    for name, change in changes.items():
        given[name] = Tensor(given[name], **change) if isinstance(change, dict) else change
    return list(given.values())


def test_sizes_and_strides_come_from_the_tensors_and_an_output_starts_at_zero(in_c):
    for x in (whole((5, 7)), whole((301, 500))[:, 3:403], np.broadcast_to(whole(9), (4, 9)), whole((0, 3))):
        y, evens, rows = np.empty(x.shape, np.float32), np.full(len(x), 99, np.int32), np.arange(len(x), dtype=np.int32)
        in_c(x, None, 0.5, y, evens)
        assert_same(y, x * np.float32(0.5))
        assert_same(evens, rows * (rows % 2 == 0))


def test_what_dlpack_allows(in_c):
    x, _, _, y, evens = arguments()
    shifted = Tensor(x, data=x.ctypes.data - 4000, byte_offset=4000, strides=None, device_type=3)
    in_c(shifted, np.zeros(3, np.int8), 3, Tensor(y, strides=None), evens)
    assert_same(y, 3 * x)
    in_c(Tensor(x[:0], data=None), None, 3, Tensor(y[:0], data=None, strides=(-1, -1)), Tensor(evens[:0], data=None))


@pytest.mark.parametrize(
    "changes",
    [
        {"Y": whole((5, 8))},
        {"Y": whole((7, 5)).T},
        {"X": whole((5, 14))[:, ::2]},
        {"Unused": np.zeros(4, np.int8)},
        {"X": np.broadcast_to(whole(7), (1 << 31, 7))},
    ],
)
def test_a_refusal_has_the_python_calls_words(in_c, in_python, changes):
    with pytest.raises(tw.ArgumentError) as refusal:
        in_python(*arguments(**changes)[:-1])
    assert in_c.attempt(*arguments(**changes)) == (ARGUMENT_ERROR, refusal.value.problem)


_UNREAL = "sizes and strides that are not negative, and that fit in memory, got shape"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": None}, "`X`: expected a tensor, got NULL"),
        ({"Evens": None}, "`Evens`: expected a tensor, got NULL"),
        ({"X": {"data": None, "byte_offset": 64}}, "`X`: expected the address of its elements, got NULL"),
        ({"X": {"shape": None}}, "`X`: expected a shape, got NULL"),
        ({"X": {"device_type": 2}}, "`X`: expected a tensor on the CPU (kDLCPU), got device type 2"),
        ({"X": whole((5, 7), "float64")}, "`X`: expected dtype float32 {2, 32, 1}, got {2, 64, 1}"),
        ({"X": whole((5, 7), "int32")}, "`X`: expected dtype float32 {2, 32, 1}, got {0, 32, 1}"),
        ({"X": {"lanes": 4}}, "`X`: expected dtype float32 {2, 32, 1}, got {2, 32, 4}"),
        ({"X": {"ndim": -1}}, "`X`: expected rank 2, got rank -1"),
        ({"X": whole((5, 7))[::-1]}, f"`X`: expected {_UNREAL} (5, 7) and strides (-7, 1)"),
        ({"X": {"shape": (5, -7)}}, f"`X`: expected {_UNREAL} (5, -7) and strides (7, 1)"),
        ({"Y": {"strides": (1 << 60, 1)}}, f"`Y`: expected {_UNREAL} (5, 7) and strides ({1 << 60}, 1)"),
        ({"Evens": np.zeros(4, np.int32)}, "`Evens`: expected shape (m=5,), got (4,)"),
        ({"Evens": np.zeros(10, np.int32)[::2]}, "`Evens`: expected strides (1,), got (2,)"),
    ],
)
def test_a_bad_tensor_is_refused_before_anything_is_written(in_c, changes, message):
    given = arguments(**changes)
    assert in_c.attempt(*given) == (ARGUMENT_ERROR, f"scale: {message}")
    assert (getattr(given[3], "array", given[3]) == 99).all()


def test_an_output_needs_memory_of_its_own(in_c):
    x, *middle, _ = arguments()
    message = "scale: `Evens`: expected memory apart from `X`'s, got an array that overlaps it"
    assert in_c.attempt(x, *middle, x.view(np.int32)[4, 2:]) == (ARGUMENT_ERROR, message)
    assert_same(x, whole((5, 7)))


def test_a_failed_assertion_gives_its_message_and_its_line(in_c):
    line = next(n for n, text in enumerate(Path(__file__).read_text().splitlines(), 1) if "factor != 13" in text)
    message = f"scale: assertion failed: 100% unlucky %s (test_export.py:{line})"
    assert in_c.attempt(*arguments(factor=13)) == (KERNEL_ERROR, message)


@pytest.mark.parametrize(("source", "target"), [(0, 0), (0, 1600), (1600, 0), (1, 500_002), (0, 500_000)])
def test_arguments_may_overlap_and_start_at_any_address(in_c, source, target):
    """The result is that of running the blocks in order."""

    def views(memory):
        return [memory[start : start + 480_000].view(np.float32).reshape(300, 400) for start in (source, target)]

    x, y = views(memory := np.zeros(1_000_000, np.uint8))
    x[...] = whole(x.shape)
    for source_row, target_row in zip(*views(expected := memory.copy()), strict=True):
        target_row[...] = -source_row
    in_c(x, None, -1, y, evens := np.full(1201, 99, np.uint8)[source % 2 :][:1200].view(np.int32))
    assert_same(memory, expected)
    assert_same(evens[::2], np.arange(0, 300, 2, dtype=np.int32))


def test_a_call_in_place_runs_in_parallel(in_c):
    """A pool that runs nothing leaves the blocks to the caller. The work repays three threads at any vector width."""
    asked = []
    pool = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int)(lambda *call: asked.append(call[-1]))
    x, evens = whole((1001, 4000)), np.empty(1000, np.int32)
    in_c.library.tilewright_set_thread_pool(pool, None, 3)
    try:
        in_c(x[1:], None, 2, x[1:], evens)
        assert asked == [3]
        assert_same(x[1:], 2 * whole(x.shape)[1:])
        in_c(x[1:], None, 2, x[:-1], evens)
        assert asked == [3]
    finally:
        in_c.library.tilewright_set_thread_pool(None, None, 0)


@pytest.mark.slow
def test_scalars_and_tensors_of_every_type(tmp_path):
    dtypes, floats = list(BY_NAME), [name for name, dtype in BY_NAME.items() if dtype.is_float]
    scalars = {f"in_{name}": getattr(T, name) for name in dtypes}
    tensors = {f"out_{name}": T.Tensor((), name) for name in dtypes}
    lines = [f"def kernel({', '.join(f'{name}: types[{name!r}]' for name in scalars | tensors)}, Wide: wide):"]
    lines += ["    with T.Kernel(1):", *(f"        out_{name}[()] = in_{name}" for name in dtypes)]
    lines += [f"        Wide[{slot}] = in_{name}" for slot, name in enumerate(floats)]
    (tmp_path / "source.py").write_text("\n".join(["@T.prim_func", *lines]))
    names = {"T": T, "types": scalars | tensors, "wide": T.Tensor(len(floats), "float64")}
    kernel = tw.compile(runpy.run_path(tmp_path / "source.py", names)["kernel"])
    function = Exported.of(kernel, tmp_path)
    for end in (0, 1):
        values = [(-2.0, 2.0)[end] * 1.1 if name in floats else BY_NAME[name].limits[end] for name in dtypes]
        outputs, wide = [np.zeros((), name) for name in dtypes], np.zeros(len(floats))
        function(*values, *outputs, wide)
        expected = [np.array(value).astype(name) for name, value in zip(dtypes, values, strict=True)]
        expected[-1] = np.array(4).astype(dtypes[-1])  # A scale has no sign, and rounds up.
        for found, wanted in zip(outputs, expected, strict=True):
            assert_same(found, wanted)
        assert wide.tolist() == [float(value) for value in expected[-len(floats) :]]


@pytest.mark.slow
def test_bools_packed_tensors_and_pointers(tmp_path):
    @T.prim_func
    def kernel(Codes: T.Tensor(8, "uint4"), Keep: T.Tensor(8, "bool"), address: T.ptr):
        Out = T.make_tensor(address, (8,), "int32")
        with T.Kernel(1):
            for i in T.Parallel(8):
                Out[i] = T.if_then_else(Keep[i], T.int32(Codes[i]), -1)

    function = Exported.of(tw.compile(kernel), tmp_path)
    codes, keep = np.array([0x21, 0x43, 0x65, 0xF7], np.uint8), np.arange(8) != 2
    for given in (
        [codes, keep],
        [codes.view(np.int8), keep.view(np.uint8)],
        [Tensor(codes, code=17, bits=4, lanes=2), keep],
    ):
        function(*given, (out := np.zeros(8, np.int32)).ctypes.data)
        assert out.tolist() == [1, 2, -1, 4, 5, 6, 7, 15]
    assert "expected shape (4,), got (8,)" in function.attempt(keep.view(np.uint8), keep, None)[1]


@pytest.mark.slow
def test_scratch_starts_at_zero_lasts_across_launches_and_may_not_fit(tmp_path):
    @T.prim_func
    def kernel(X: T.Tensor(n, "int32"), room: T.int64, Y: T.Tensor(n, "int32")):
        Counts, Copy = T.alloc_global((room,), "int32"), T.alloc_global((n,), "int8")
        with T.Kernel(n) as i:
            Copy[i] = X[i]
            if T.get_thread_binding() == 0:
                T.atomic_add(Counts[X[i]], 1)
        with T.Kernel(n) as i:
            Y[i] = Counts[Copy[n - 1 - i]]

    function, x = Exported.of(tw.compile(kernel, -1), tmp_path), np.abs(whole(1000, "int32"))
    for _ in range(3):
        function(x, 4, y := np.empty_like(x))
        assert_same(y, np.bincount(x).astype(np.int32)[x[::-1]])
    message = f"kernel: cannot allocate {(4 << 53) + 1024} bytes of scratch tensors"
    assert function.attempt(x, 1 << 53, y) == (OUT_OF_MEMORY, message)
    for room in (-1, 1 << 62):
        assert function.attempt(x, room, y) == (
            ARGUMENT_ERROR,
            f"kernel: cannot allocate `Counts` with shape ({room},)",
        )


@pytest.mark.slow
def test_it_prints_as_python_does(tmp_path, capfd):
    @T.prim_func
    def kernel(Doubles: T.Tensor(n, "float64"), Halves: T.Tensor(2, "float16"), big: T.uint64):
        with T.Kernel(1):
            T.print('100%s {"sure"} é')
            T.print(Halves)
            T.print(big, "big")
            T.print(big > 0)
            for i in T.serial(n):
                T.print(Doubles[i])
                T.print(T.float32(Doubles[i]))
                T.print(-i)

    special = [0, -0.0, 1, 0.1, 1e-4, 1e-5, 100_000, 1e16, 1e300, 5e-324, np.inf, -np.inf, np.nan, -np.nan]
    given = np.array([*special, *noise(40, "float64") * 10.0 ** np.arange(-36, 4)]), noise(2, "float16"), 2**64 - 1
    (compiled := tw.compile(kernel))(*given)
    expected = capfd.readouterr().out
    Exported.of(compiled, tmp_path)(*given)
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == expected and expected.count("\n") == 5 + 3 * 54


# The header


def compiles(folder, source, *flags):
    command("cc", *STRICT, "-fsyntax-only", f"-I{folder}", *flags, "-", input=source)


LAYOUT = """
#include <stddef.h>
#include <stdio.h>
#include "scale.h"
#include "scale.h"
#define FIELD(name) printf("%zu %zu\\n", offsetof(DLTensor, name), sizeof(((DLTensor *)0)->name));
int main(void) {
    int (*function)(DLTensor *, DLTensor *, float, DLTensor *, DLTensor *) = scale;
    FIELD(data) FIELD(device.device_type) FIELD(device.device_id) FIELD(ndim) FIELD(dtype.code) FIELD(dtype.bits)
    FIELD(dtype.lanes) FIELD(shape) FIELD(strides) FIELD(byte_offset)
    CONSTANTS
    return function(NULL, NULL, 0, NULL, NULL) != TILEWRIGHT_ARGUMENT_ERROR || puts(tilewright_last_error()) < 0;
}
"""


@needs("c++")
@pytest.mark.parametrize(
    "dialect", ["c99", "c++11", *(pytest.param(x, marks=pytest.mark.slow) for x in ("c11", "gnu17", "c++20"))]
)
def test_the_header_agrees_with_dlpacks_in_c_and_cpp(in_c, folder, dialect):
    constants = "".join(f'printf("%d\\n", (int){name});' for name in re.findall(r"kDL\w+", in_c.header))
    dlpack = Path(importlib.util.find_spec("torch").origin).with_name("include") / "ATen" / "dlpack.h"
    language, printed = "c++" if "++" in dialect else "c", []
    for first in ([], ["-include", dlpack]):
        words = [*STRICT, f"-std={dialect}", *first, "scale.o", "-x", language, "-", "-I.", "-lpthread", "-o", "layout"]
        command("cc", *words, input=LAYOUT.replace("CONSTANTS", constants), cwd=folder / "new" / "folder")
        printed.append(command(folder / "new" / "folder" / "layout"))
    assert printed[0] == printed[1] and printed[0].endswith("scale: `X`: expected a tensor, got NULL\n")


def with_params(*params, name="nothing"):
    sizes = tuple(extent for param in params for extent in getattr(param, "shape", ()))
    return tw.compile(PrimFunc(replace(nothing.function, name=name, params=params, sizes=sizes), ()))


@needs("c++")
@pytest.mark.slow
def test_no_text_of_the_users_is_code_in_the_header(tmp_path):
    hostile = "*/ #error ??/\n\\\n/* %n%s\0é\udc80"
    words = ["double", "new", "arg_new", "I", "errno", "linux", "int32_t", "DLTensor", "__LINE__", "x", "x", "work"]
    tensor = Buffer("tensor", (Var(hostile, limits=(0, 9)),), BY_NAME["int8"], "global")
    kernel = with_params(*(Var(word, BY_NAME["int32"]) for word in words), tensor, name=hostile)
    function = Exported.of(kernel, tmp_path, "work")  # The scheduler has a function of that name too.
    for flags in (["-xc", "-std=gnu11", "-trigraphs"], ["-xc++"]):
        compiles(tmp_path, '#include <complex.h>\n#include <errno.h>\n#include "work.h"\n', *flags)
    function(*range(len(words)), np.zeros(9, np.int8))
    assert "/* %n%s\\0é" in function.attempt(*range(len(words)), np.zeros(10, np.int8))[1]


@pytest.mark.parametrize("name", ["", "my-kernel", "2d", "dense.o", "é", "a\n", "f(); int g", "a\0"])
def test_a_name_must_be_a_c_identifier(tmp_path, name):
    with pytest.raises(tw.ArgumentError, match="is not a C identifier"):
        tw.compile(nothing).export(f"{tmp_path}/{name}")
    with pytest.raises(tw.CompileError, match=r"its parameter .* is not a C identifier"):
        with_params(Var(name)).export(tmp_path / "fine")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["int", "class", "main", "tanh", "select", "_Exit", "DLTensor", "tilewright_run"])
def test_a_functions_name_must_be_free(tmp_path, name):
    with pytest.raises(tw.ArgumentError, match="is reserved"):
        tw.compile(nothing).export(tmp_path / name)


@needs("nm")
def test_the_object_imports_only_names_that_are_refused_and_defines_only_its_own(in_c, folder):
    symbols = [line.split()[-2:] for line in command("nm", "-g", folder / "new" / "folder" / "scale.o").splitlines()]
    for imported in (name for kind, name in symbols if kind == "U"):
        with pytest.raises(tw.ArgumentError, match="is reserved"):
            tw.compile(nothing).export(folder / imported)
    assert [name for kind, name in symbols if kind != "U" and not name.startswith("tilewright_")] == ["scale"]


# The files


@pytest.mark.parametrize("target", ["interpret", "sim:sm_80", "cuda", "hip:gfx942"])
def test_only_a_cpu_target_is_exported(tmp_path, target):
    with pytest.raises(tw.CompileError, match=f"nothing cannot be exported for {target}, which is not a CPU"):
        tw.compile(nothing).export(tmp_path / "out" / "kernel", target=target)
    with pytest.raises(tw.CompileError, match="cannot be exported for interpret"):
        tw.compile(nothing, target="interpret").export(tmp_path / "out" / "kernel")
    assert not os.listdir(tmp_path)


def test_a_failure_leaves_both_files_as_they_were(tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        if len(list(tmp_path.glob("*.tmp"))) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(exporting, "object_file", lambda *_: b"new")
    for name in ("kernel.o", "kernel.h"):
        (tmp_path / name).write_text("old")
    with pytest.raises(tw.ArgumentError, match="cannot export to"):
        tw.compile(nothing).export(tmp_path / "kernel.o" / "inside")
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(tw.ArgumentError, match=r"cannot export to .*kernel.h: No space left"):
        tw.compile(nothing).export(tmp_path / "kernel")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kernel.o": "old", "kernel.h": "old"}


@pytest.mark.slow
@pytest.mark.parametrize(("sample", "options"), [("avx2", []), ("sm_80", ["--target", "cpu"])])
def test_the_command_exports_a_file_of_the_first_release(tmp_path, caplog, sample, options):
    if not options and os.uname().machine != "x86_64":
        pytest.skip("it was saved for AVX2")
    main(["export", str(SAMPLES / f"format1-{sample}.twk"), str(tmp_path / "sample"), *options])
    a, b, total = whole((37, 32), "float16"), whole((32, 32), "float16", 1), np.zeros(1, np.int32)
    Exported(tmp_path / "sample")(a, b, 1, total, sums := np.empty((37, 32), "f4"), tops := np.empty(37, "f4"))
    product = a.astype(np.float32) @ b.astype(np.float32)
    expected = np.where(product > 0, product + 1, 0)
    assert_same(sums, expected.cumsum(1))
    assert_same(tops, expected.max(1))
    assert total[0] == expected.max(1).sum() and not caplog.records


def test_the_command_explains_what_it_cannot_export(tmp_path):
    with pytest.raises(SystemExit, match="tilewright export: sample cannot be exported for sim:sm_80"):
        main(["export", str(SAMPLES / "format1-sm_80.twk"), str(tmp_path / "sample")])
    with pytest.raises(SystemExit, match="tilewright export: cannot load"):
        main(["export", str(tmp_path / "missing.twk"), str(tmp_path / "sample")])
