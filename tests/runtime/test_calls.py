"""Arguments, outputs and variants."""

import mmap
import pickle
from functools import cache

import numpy as np
import pytest
import torch
from helpers import assert_same, noise, whole
from programs import add, matmul

import tilewright as tw
import tilewright.language as T
from tilewright.passes.merge_aliases import specialize
from tilewright.runtime.arguments import BoundCall
from tilewright.runtime.arrays import as_torch
from tilewright.targets.host.guards import DISJOINT


@pytest.fixture(params=["cpu", "interpret"])
def checker(request):
    return request.param


def read_only(array):
    array.flags.writeable = False
    return array


@T.prim_func
def scale(A: T.Tensor((T.dynamic("n"), 4)), count: T.int8, factor: T.float32, B: T.Tensor((T.dynamic("n"), 4))):
    with T.Kernel(A.shape[0]) as b:
        for j in T.Parallel(4):
            B[b, j] = A[b, j] * factor + count


@cache
def compiled_scale(target, out_idx=None):
    return tw.compile(scale, out_idx, target=target)


@pytest.mark.parametrize(
    ("position", "make", "message"),
    [
        (0, lambda: noise(12), r"`A`: expected rank 2, shape \(n, 4\), got shape \(12,\)"),
        (0, lambda: noise((3, 4), "float64"), r"`A`: expected dtype float32, got float64\n.*astype"),
        (0, lambda: noise((3, 4), ">f4"), "`A`: expected dtype float32, got >f4"),
        (0, lambda: noise((3, 5)), r"`A`: expected shape \(n=3, 4\), got \(3, 5\)"),
        (0, lambda: noise((2, 4)), r"`B`: expected shape \(n=2, 4\), got \(3, 4\)\nn is from `A`"),
        (0, lambda: noise((4, 3)).T, r"`A`: expected strides \(4, 1\), got \(1, 3\)"),
        (0, lambda: noise((3, 4))[::-1], r"`A`: expected strides \(4, 1\), got \(-4, 1\)"),
        (0, lambda: torch.ones(4).expand(3, 4), r"`A`: expected strides \(4, 1\), got \(0, 1\)"),
        (0, lambda: torch.ones(3, 4, dtype=torch.bfloat16), "`A`: expected dtype float32, got bfloat16"),
        (0, lambda: torch.ones(3, 4, dtype=torch.complex64), "`A`: .* got a tensor of dtype complex64"),
        (0, lambda: torch.ones(3, 4, device="meta"), "`A`: .* on the CPU, got a tensor on the device meta"),
        (0, lambda: torch.ones(3, 4).to_sparse(), "`A`: .* got a torch.sparse_coo tensor"),
        (0, lambda: torch._neg_view(torch.ones(3, 4)), "`A`: .* got a lazily negated view"),
        (0, lambda: torch._efficientzerotensor(3, 4), "`A`: .* got a tensor that has no memory"),
        (0, lambda: np.broadcast_to(np.float32(0), (2**31, 4)), r"`A`: .* got 2147483648\nDeclare it as"),
        (0, lambda: np.ma.masked_less(noise((3, 4)), 0), "`A`: .* got an array with masked elements"),
        (0, lambda: None, "`A`: .* got None"),
        (0, lambda: [[1.0] * 4] * 3, "`A`: .* got a list"),
        (1, lambda: 128, "`count`: expected a value that fits int8, got 128"),
        (1, lambda: 2**70, "`count`: expected a value that fits int8"),
        (1, lambda: 1.0, "`count`: expected a scalar of dtype int8, got a float"),
        (2, lambda: np.ma.masked, "`factor`: .* got a MaskedConstant"),
        (2, lambda: "1", "`factor`: expected a scalar of dtype float32, got a str"),
        (2, lambda: 10**400, "`factor`: .* too large"),
        (3, lambda: read_only(np.zeros((3, 4), "f")), "`B`: expected a writable array"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(checker, position, make, message):
    out = np.zeros((3, 4), "f")
    args = [noise((3, 4)), 1, 2.0, out]
    args[position] = make()
    with pytest.raises(tw.ArgumentError, match=f"scale: {message}"):
        compiled_scale(checker)(*args)
    assert not out.any()


def test_the_count_is_checked(checker):
    kernel = tw.compile(scale, -1, target=checker)
    with pytest.raises(tw.ArgumentError, match=r"expected 3 arguments \(A, count, factor\), got 4\n.* returns B"):
        kernel(noise((3, 4)), 1, 2, noise((3, 4)))
    with pytest.raises(tw.ArgumentError, match="positional"):
        kernel(noise((3, 4)), 1, factor=2)


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "disguise",
    [
        read_only,
        np.ma.array,
        Foreign,
        lambda a: pickle.loads(pickle.dumps(a)),
        lambda a: torch.nn.Parameter(torch.tensor(a)),
    ],
)
def test_unusual_but_valid_arguments(checker, disguise):
    a = noise((3, 4))
    found = compiled_scale(checker, -1)(disguise(a.copy()), np.int64(1), torch.tensor(2.0))
    assert_same(found.numpy(force=True) if isinstance(found, torch.Tensor) else found, a * 2 + 1)


def test_axes_of_one_element_and_empty_tensors_may_have_any_strides(checker):
    kernel = tw.compile(scale, -1, target=checker)
    assert_same(kernel(noise((3, 8))[1:2, :4], 0, 1), noise((3, 8))[1:2, :4])
    assert kernel(noise((4, 0)).T, 0, 1).shape == (0, 4)
    assert kernel(torch.empty(0, 4), 0, 1).shape == (0, 4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int32"])
def test_torch_tensors_are_used_in_place_and_set_the_kind_of_the_output(checker, dtype):
    a = torch.arange(100).to(T.dtype(dtype).as_torch())
    out, doubled = torch.zeros_like(a), tw.compile(add(100, dtype), -1, target=checker)(a, a)
    tw.compile(add(100, dtype), target=checker)(a, np.ones(100, dtype), out)
    assert torch.equal(doubled, a + a) and torch.equal(out, a + 1)


def test_a_bool_tensor_takes_bytes_and_an_untouched_one_takes_none(checker):
    @T.prim_func
    def kernel(Unused: T.Tensor((T.dynamic("u"), 2)), Flags: T.Tensor(3, "bool"), Scalar: T.Tensor((), "int32")):
        with T.Kernel(1):
            Scalar[()] = Flags[0] + Flags[1] + Flags[2]

    compiled = tw.compile(kernel, -1, target=checker)
    assert compiled(None, np.array([2, 0, 1], np.uint8)) == 2
    assert compiled(noise((5, 2)), torch.tensor([True, True, True])) == 3


def test_strided_tensors(target):
    m, n, across, down = T.dynamic("m n across down")

    @T.prim_func
    def kernel(A: T.StridedTensor((m, n), (down, across)), B: T.StridedTensor((m, n), (1, 40))):
        with T.Kernel(T.ceildiv(m, 16)) as b:
            for i, j in T.Parallel(16, n):
                B[b * 16 + i, j] = A[b * 16 + i, j] + 1

    a, backing = noise((40, 60))[::2, ::3], np.zeros((20, 40), "f")
    tw.compile(kernel, target=target)(a, backing.T[:20])
    assert_same(backing, np.pad(a.T + 1, ((0, 0), (0, 20))))


def test_misaligned_views(target):
    kernel = tw.compile(matmul(40, 40, 40), target=target)
    for offset in (1, 4):
        memory = np.zeros(3 * 40 * 40 * 4 + offset, np.uint8)
        a, b, c = memory[offset:].view(np.float32).reshape(3, 40, 40)
        a[:], b[:] = whole((2, 40, 40))
        if offset % 4 and target.startswith("sim:"):  # A GPU cannot load such elements.
            with pytest.raises(tw.ArgumentError, match="`A`: expected elements aligned to their size"):
                kernel(a, b, c)
        else:
            kernel(a, b, c)
            assert_same(c, a @ b)


def test_a_later_load_sees_a_store_through_another_name(target):
    @T.prim_func
    def kernel(A: T.Tensor(32), B: T.Tensor(32), Out: T.Tensor((2, 32))):
        with T.Kernel(1):
            old = T.alloc_shared(32, "float32")
            T.copy(A, old)
            T.fill(B, 7)
            for i in T.Parallel(32):
                Out[0, i], Out[1, i] = old[i], A[i]

    compiled, memory = tw.compile(kernel, -1, target=target), np.arange(64, dtype="f")
    assert compiled(memory[:32], memory[32:]).tolist() == [list(range(32))] * 2
    assert compiled(memory[:32], memory[29:61]).tolist() == [list(range(32)), [*range(29), 7, 7, 7]]


@pytest.mark.parametrize("name", ["cpu", "interpret", "sim:sm_80"])
def test_a_stride_that_is_no_whole_number_of_elements_is_refused(name):
    @T.prim_func
    def doubled(X: T.StridedTensor((4,), (T.dynamic("step"),))):
        with T.Kernel(4) as i:
            X[i] *= 2

    with pytest.raises(tw.ArgumentError, match=r"expected strides of whole elements, got \(1.5,\)"):
        tw.compile(doubled, target=name)(np.zeros(4, [("value", "f4"), ("tag", "i2")])["value"])


def variants_of(kernel):
    return [name for parts in kernel._artifacts.held.values() for name in parts]


@T.prim_func
def scaled_rows(X: T.Tensor((T.dynamic("rows"), 64)), Y: T.Tensor((T.dynamic("rows"), 64))):
    with T.Kernel(X.shape[0], threads=64) as row:
        T.device_assert(X[row, 0] >= 0, "a row starts below zero")
        for j in T.Parallel(64):
            Y[row, j] = 2 * X[row, j]


@pytest.mark.parametrize("name", ["cpu", "sim:sm_80"])
def test_a_call_in_place_that_is_proved_safe_runs_its_blocks_in_any_order(name):
    kernel, x = tw.compile(scaled_rows, target=name), np.arange(5 * 64, dtype="f").reshape(5, 64)
    expected = 4 * x
    kernel(x, x), kernel(x, x[:])
    assert_same(x, expected)
    assert any("aliases=[(0, 1)]" in part for part in variants_of(kernel)) and "conservative" not in variants_of(kernel)
    program = specialize(scaled_rows.function, overlapping=True, aliases=[scaled_rows.function.params])
    assert program.disjoint and program.body[-1].progress == "independent"
    with pytest.raises(tw.KernelError, match="a row starts below zero"):
        kernel(y := -x, y)
    kernel(x[:4], x[1:])
    assert_same(x, expected[0] * 2 ** np.arange(5, dtype="f")[:, None])


@pytest.mark.parametrize("name", ["cpu", "sim:sm_80"])
@pytest.mark.parametrize(
    ("first", "second", "overlaps"),
    [(np.s_[:, :4], np.s_[:, 4:], False), (np.s_[:, ::2], np.s_[:, 1::2], False), (np.s_[:, :4], np.s_[:, 3:7], True)],
)
def test_interleaved_arguments_do_not_overlap(name, first, second, overlaps):
    @T.prim_func
    def add_to(A: T.StridedTensor((4, 4), T.dynamic("a b")), B: T.StridedTensor((4, 4), T.dynamic("c d"))):
        with T.Kernel(4, 4, threads=32) as (i, j):
            B[i, j] += A[i, j]

    kernel, memory = tw.compile(add_to, target=name), np.arange(32, dtype="f").reshape(4, 8)
    expected = memory.copy()
    for j in range(4):
        expected[second][:, j] += expected[first][:, j]
    kernel(memory[first], memory[second])
    assert_same(memory, expected)
    assert any("conservative" in part or "overlapping" in part for part in variants_of(kernel)) == overlaps


def test_arguments_are_only_called_disjoint_if_they_share_no_byte():
    @T.prim_func
    def touch(
        A: T.StridedTensor(T.dynamic("m n"), T.dynamic("a b")),
        B: T.StridedTensor(T.dynamic("p q"), T.dynamic("c d"), "int16"),
    ):
        with T.Kernel(1):
            B[0, 0] = T.int16(A[0, 0])

    signature, rng, memory = tw.compile(touch, target="interpret")._signature, np.random.default_rng(0), np.zeros(999)

    def view(dtype):
        strides = rng.choice([1, 2, 4, 6, 8, 12, 16], 2) * np.dtype(dtype).itemsize
        return np.lib.stride_tricks.as_strided(memory.view(dtype)[rng.integers(12) :], rng.integers(1, 4, 2), strides)

    pairs = [(view("f"), view("i2")) for _ in range(2000)]
    disjoint = [pair for pair in pairs if BoundCall(signature, pair).aliasing == DISJOINT]
    assert not any(np.shares_memory(*pair) for pair in disjoint)
    assert sum(np.may_share_memory(*pair) for pair in disjoint) > 100


def test_overlapping_arguments_run_block_by_block(target):
    a, b = whole((64, 64)), whole((64, 64), seed=1)
    expected = b.copy()
    for by, bx in np.ndindex(2, 2):
        rows, columns = slice(32 * by, 32 * by + 32), slice(32 * bx, 32 * bx + 32)
        expected[rows, columns] = a[rows] @ expected[:, columns]
    tw.compile(matmul(64, 64, 64), target=target)(a, b, b)
    assert_same(b, expected)


@pytest.mark.parametrize("name", ["cpu", "sim:sm_80"])
@pytest.mark.parametrize(("strides", "overlaps"), [((99, 0), True), ((3, 3), True), ((1, 4), False), ((9, 2), False)])
def test_a_tensor_that_overlaps_itself_is_written_block_by_block(name, strides, overlaps):
    """Its gaps may give it more places than it has elements."""
    kernel, memory = tw.compile(count_visits, target=name), np.zeros(400, "f")
    kernel(np.lib.stride_tricks.as_strided(memory, (4, 4), [4 * step for step in strides]))
    assert_same(memory, np.bincount([np.dot(at, strides) for at in np.ndindex(4, 4)], minlength=400).astype("f"))
    assert any("conservative" in part or "overlapping" in part for part in kernel._artifacts.held[name]) == overlaps


@T.prim_func
def count_visits(A: T.StridedTensor((4, 4), T.dynamic("down across"))):
    with T.Kernel(4, 4, threads=32) as (i, j):
        A[i, j] += 1


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", ["cpu", "sim:sm_80", "sim:gfx942"])
def test_tensors_of_more_than_two_to_the_32_elements(name, is_dynamic):
    """Pages that are never touched cost nothing."""
    shape, total = (2**22 + 3, 1024), 2**32 + 3072
    rows, size = (T.dynamic("rows"), T.dynamic("size", "int64")) if is_dynamic else (shape[0], total)

    @T.prim_func
    def kernel(A: T.Tensor((rows, 1024), "int8"), B: T.Tensor((size,), "int8"), row: T.int32):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((2, 64), "int8")
            T.copy(A[rows - 2, 960], tile)
            T.copy(tile[1, :], B[size - 64 : size])
            for i in T.Parallel(64):
                B[2**31 + i] = A[row, i] + tile[0, i]

    a, b = (np.frombuffer(mmap.mmap(-1, total, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.int8) for _ in range(2))
    a, values = a.reshape(shape), whole((3, 64), "int8")
    a[2**21 + 1, :64], a[-2:, -64:] = values[0], values[1:]
    tw.compile(kernel, target=name)(torch.from_numpy(a) if is_dynamic else a, b, 2**21 + 1)
    assert_same(b[2**31 : 2**31 + 64], values[0] + values[1])
    assert_same(b[-64:], values[2])


def test_an_output_that_cannot_be_allocated(checker):
    @T.prim_func
    def kernel(A: T.Tensor(T.dynamic("n")), B: T.Tensor(T.dynamic("n") - 1)):
        pass

    with pytest.raises(tw.ArgumentError, match=r"cannot allocate the output `B` with shape \(-1,\)"):
        tw.compile(kernel, -1, target=checker)(noise(0))


def test_choosing_a_target(monkeypatch):
    assert tw.compile(add(8), target="llvm").explain().target.startswith("cpu:")
    with pytest.raises(tw.CompileError, match="target='tpu' is not available\nThe targets are"):
        tw.compile(add(8), target="tpu")
    monkeypatch.setenv("TILEWRIGHT_TARGET", "interpret")
    assert tw.compile(add(8)).explain().to_dict()["target"] == "interpret"
    assert tw.compile(add(8), target="cpu").explain().target.startswith("cpu:")


@pytest.mark.parametrize("kind", [np.asarray, as_torch])
@pytest.mark.parametrize("pair", [("float8_e4m3fn", "float8_e4m3fnuz"), ("float8_e5m2", "float8_e5m2fnuz")])
def test_an_8_bit_float_is_not_taken_for_the_one_with_another_bias(pair, kind):
    for declared, given in (pair, pair[::-1]):

        @T.prim_func
        def widen(X: T.Tensor(2, declared), Y: T.Tensor(2)):
            with T.Kernel(1):
                T.copy(X, Y)

        kernel = tw.compile(widen, -1)
        assert kernel(kind(np.array([1, 3], declared))).tolist() == [1, 3]
        with pytest.raises(tw.ArgumentError, match=f"expected dtype {declared}, got {given}"):
            kernel(kind(np.array([1, 3], given)))


@pytest.mark.parametrize("step", [-1, 2])
def test_a_copy_that_is_not_staged_refuses_arguments_that_it_would_spoil(checker, step):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor(n), B: T.Tensor(n)):
        with T.Kernel(1):
            T.copy(A[::step], B if step < 0 else B[::step])

    compiled, a, b = tw.compile(kernel, target=checker), np.arange(9, dtype="f"), np.zeros(9, "f")
    compiled(a, b)
    assert b.tolist() == ([*range(8, -1, -1)] if step < 0 else [0, 0, 2, 0, 4, 0, 6, 0, 8])
    for args in [(a[:7], a[2:]), *([(a, a)] if step < 0 else [])]:
        with pytest.raises(tw.ArgumentError, match="`B`: expected memory apart from `A`'s"):
            compiled(*args)
    if step > 0:
        compiled(a, a)
    assert a.tolist() == [*range(9)]
