"""Random numbers."""

import numpy as np
import pytest
from helpers import assert_same, on_each_kind_of_target, slow

import tilewright as tw
import tilewright.language as T


def philox(counter, key):
    counter, key = list(counter), list(key)
    for _ in range(10):
        p, q = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        counter = [q >> 32 ^ counter[1] ^ key[0], q % 2**32, p >> 32 ^ counter[3] ^ key[1], p % 2**32]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def stream(seed, seq, off, count):
    def halves(number):
        return number % 2**32, number % 2**64 >> 32

    places = (divmod(off + n, 4) for n in range(count))
    return np.array([philox([*halves(block), *halves(seq)], halves(seed))[word] for block, word in places], np.uint32)


def test_the_reference_gives_the_known_answers_of_random123():
    assert philox([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    digits_of_pi = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0]
    assert philox(*digits_of_pi) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_each_thread_has_the_stream_that_it_asks_for(run):
    starts = [(0, 0, 0), (2**64 - 1, 2**64 - 1, 2**64 - 2), (42, 7, 4 * 2**32 - 5), (0x299F31D0A4093822, 2**40, 1)]

    @T.prim_func
    def kernel(Starts: T.Tensor((4, 3), "uint64"), Out: T.Tensor((4, 9), "uint32")):
        with T.Kernel(1, threads=4):
            t = T.get_thread_binding()
            T.rng_init(Starts[t, 0], Starts[t, 1], Starts[t, 2])
            for n in range(9):
                Out[t, n] = T.rng_rand()

    assert_same(run(kernel, np.array(starts, np.uint64)), np.array([stream(*start, 9) for start in starts]))


@pytest.mark.parametrize("threads", [1, 32])
@on_each_kind_of_target("cpu")
def test_a_parallel_loop_draws_from_the_thread_that_runs_the_iteration(run, threads):
    @T.prim_func
    def kernel(seed: T.int32, Out: T.Tensor((2, 70), "float32")):
        with T.Kernel(2, threads=threads) as b:
            tile = T.alloc_fragment(70, "float32")
            T.rng_init(seed)
            for i in T.Parallel(70):
                tile[i] = T.rng_rand_float()
            T.copy(tile, Out[b, :])

    words = np.array([[stream(-3, b * threads + i % threads, i // threads, 1)[0] for i in range(70)] for b in (0, 1)])
    assert_same(run(kernel, -3), words.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33))


@on_each_kind_of_target("cpu")
def test_a_stream_outlives_its_branch_and_advances_only_where_it_is_drawn(run):
    @T.prim_func
    def kernel(Out: T.Tensor((32,), "uint32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            if t % 2 == 0:
                T.rng_init(1, seq=0)
            else:
                T.rng_init(2, seq=0)
            for _ in range(t % 7):
                T.rng_rand()
            Out[t] = T.rng_rand()

    assert_same(run(kernel), np.array([stream(1 + t % 2, 0, t % 7, 1)[0] for t in range(32)]))


@pytest.mark.parametrize("target", ["interpret", *map(slow, ["cpu", "sim:sm_80", "sim:gfx942"])], indirect=True)
def test_mixed_draws_are_curands(run):
    """The numbers are those of cuRAND 10.4's headers, compiled for the host."""

    @T.prim_func
    def kernel(Out: T.Tensor((9,), "float64")):
        with T.Kernel(1, threads=1):
            T.rng_init(0x123456789ABCDEF, 5, 3)
            Out[0] = T.rng_rand()
            Out[1] = T.rng_rand_float()
            Out[2] = T.rng_rand_float(dist="normal")
            Out[3] = T.rng_rand_float(64)
            for n in range(2):
                Out[4 + 2 * n] = T.rng_rand_float(64, "normal")
                Out[5 + 2 * n] = T.rng_rand_float(32, "normal")
            Out[8] = T.rng_rand()

    out = run(kernel)
    assert out[[0, 1, 3, 8]].tolist() == [1760274171, 0.81356865167617798, 0.63179165730252862, 1991904040]
    np.testing.assert_allclose(out[[2, 5, 7]], [-1.426852822303772, 0.49009212851524353, 0.47673076391220093], 1e-6)
    np.testing.assert_allclose(out[[4, 6]], [0.33594742128344879, 2.4985386766893702], 1e-14)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (T.rng_rand, "T.rng_rand has no stream to draw from"),
        (lambda: T.rng_init(0.5), "`seed` must be an integer"),
        (lambda: T.rng_init(1, generator="curandStateXORWOW_t"), "does not have the generator 'curandStateXORWOW_t'"),
        (lambda: T.rng_rand_float(16), "takes `bit` 32 or 64"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(tw.CompileError, match=message):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                misuse()
