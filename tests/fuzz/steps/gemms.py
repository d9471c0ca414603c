"""Products, and the loads that feed them."""

from fuzz.steps.scope import EACH, nest, steps


def _load(scope, tile, shape, tensor, row, column):
    shift = scope.one_of(*[""] * 10, " - 1 + 0 * bx", " + 3", " + 8")
    if scope.chance(0.8):
        hint = scope.one_of(*[""] * 5, ', cache="cs"', ', cache="cg"')
        return f"T.copy({tensor}[{row}, {column}{shift}], {tile}{hint})"
    rows = scope.one_of(f"{row} + i", f"{row} + i", f"({row} + i) // 2", f"Table[i % 16] + {row}")
    value = f"{tensor}[{rows}, {column} + j{shift}]"
    value = scope.one_of(value, value, f"{value} if {scope.one_of('i < j', 'i % 2 == 0', 'j < 8')} else 0")
    return nest(f"for i, j in T.Parallel({shape}):", f"{tile}[i, j] = {value}")


def product(scope):
    depth = f"{scope.index()} * bk"
    left = scope.one_of(*[("a", "bm, bk", "A", "y", depth)] * 4, ("at", "bk, bm", "At", depth, "y"))
    right = scope.one_of(*[("b", "bk, bn", "B", depth, "x")] * 2, ("bt", "bn, bk", "Bt", "x", depth))
    clear = scope.one_of(*[""] * 6, ", clear_accum=True", f", clear_accum={scope.condition()}")
    result = scope.one_of("acc", "acc", "tmp")
    gemm = f"T.gemm({left[0]}, {right[0]}, {result}, {left[0] == 'at'}, {right[0] == 'bt'}{clear})"
    work = [*(_load(scope, *side) for side in (left, right) if scope.chance(0.95)), gemm]
    if scope.chance(0.1):
        scope.random.shuffle(work)  # The product then reads what the iteration before loaded.
    return steps(*work)


def main_loop(scope):
    """A product as most kernels write it, which is what the boldest passes look for."""
    counter = f"s{len(scope.counters)}"
    header = f"for {counter} in T.Pipelined(T.ceildiv(K, bk), num_stages={scope.one_of(0, 2, 3, 4)}):"
    return steps(*["T.clear(acc)"] * scope.chance(0.6), nest(header, *product(scope.inside(counter))))


def second_product(scope):
    """A result becomes an operand, as in attention."""
    source, result = scope.one_of("acc", "tmp"), scope.one_of("acc", "tmp")
    return steps(
        nest(EACH, f"p[i, j] = T.clamp({source}[i, j], -4, 4)"),
        f"T.copy(W[{scope.index()}, x], w)",
        f"T.gemm(p, w, {result}, transpose_B={scope.chance(0.3)})",
    )


def partial_product(scope):
    rows, depth, columns = (
        scope.one_of(":", f"0 : ({size} + 1) // 2", f"{size} // 2 : {size}") for size in ("bm", "bk", "bn")
    )
    return steps(
        f"T.copy(A[y, {scope.index()} * bk], a)",
        f"T.copy(B[{scope.index()} * bk, x], b)",
        f"T.gemm(a[{rows}, {depth}], b[{depth}, {columns}], {scope.one_of('acc', 'tmp')}[{rows}, {columns}])",
    )


def ring_product(scope):
    """Double buffering by hand."""
    slot = scope.index()
    return steps(
        f"T.copy(A[y, {scope.index()} * bk], ring[({slot} + 1) % 2, :, :])",
        f"T.copy(B[{scope.index()} * bk, x], b)",
        f"T.gemm(ring[{slot} % 2, :, :], b, acc)",
    )


def convolution(scope):
    window = f"{scope.one_of(1, 2, 3)}, {scope.one_of(1, 2)}, {scope.one_of(1, 2)}, {scope.one_of(0, 1, 2)}"
    depth = scope.counters[-1] if scope.counters else "0"
    return steps(f"T.im2col(Image, a, by, {depth}, {window})", f"T.copy(B[{depth} * bk, x], b)", "T.gemm(a, b, acc)")


def changed_operand(scope):
    return steps(
        scope.one_of(
            nest("for i, j in T.Parallel(bm, bk):", "a[i, j] = -a[i, j]"),
            f"b[bk - 1, {scope.index()} % bn] = 2",
            scope.one_of("T.clear(a[0, :])", "T.fill(T.reshape(b, (bk * bn,))[0 : (bk * bn + 1) // 2], 2)"),
            nest(EACH, "acc[i, j] += T.cast(a[i, j % bk], wide)"),
        )
    )


WRITERS = [
    product,
    product,
    main_loop,
    main_loop,
    second_product,
    partial_product,
    ring_product,
    convolution,
    changed_operand,
]
