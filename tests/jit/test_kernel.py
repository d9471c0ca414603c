"""A kernel's members, `pass_configs`, and the small helpers."""

import random

import numpy as np
import pytest
import torch
from helpers import noise
from programs import add

import tilewright as tw
import tilewright.language as T
from tilewright.runtime.arrays import copy_of


def test_the_host_source_lists_what_a_call_does():
    lines = tw.compile(add(T.dynamic("n"), "float16"), -1).get_host_source().splitlines()
    assert lines[1:] == ["check A: float16[n]", "check B: float16[n]", "allocate C: float16[n]", "run add", "return C"]


def test_any_pass_config_key_resolves():
    key = tw.PassConfigKey.TL_NOT_INVENTED_YET
    assert {"tl.not_invented_yet": 1}[key] == 1
    assert (key.name, key.value) == ("TL_NOT_INVENTED_YET", "tl.not_invented_yet")
    assert not hasattr(tw.PassConfigKey, "lower_case")


@pytest.mark.parametrize(
    ("pass_configs", "is_manual"),
    [
        ({tw.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}, True),
        ({"tl.disable_thread_storage_sync": True}, True),
        ({"tl.disable_thread_storage_sync": False, tw.PassConfigKey.TL_ENABLE_FAST_MATH: True}, False),
        (None, False),
    ],
)
def test_one_pass_config_leaves_barriers_to_the_author(pass_configs, is_manual):
    decorate = tw.jit(out_idx=-1, pass_configs=pass_configs)
    for kernel in (tw.compile(add(3), -1, pass_configs=pass_configs), decorate(add)(3), decorate(add(3))):
        assert kernel.prim_func.function.manual_barriers is is_manual
        assert kernel(*np.ones((2, 3), np.float32)).tolist() == [2, 2, 2]


def test_bad_host_arguments_are_named():
    with pytest.raises(tw.CompileError, match="`pass_configs`: expected a dict"):
        tw.compile(add(3), pass_configs=["tl.enable_fast_math"])
    with pytest.raises(tw.ArgumentError, match="`level`"):
        tw.set_log_level("loud")
    with pytest.raises(tw.ArgumentError, match="expected an integer"):
        tw.next_power_of_2(2.5)


def test_next_power_of_2():
    assert [tw.next_power_of_2(n) for n in (0, 1, 2, 3, 64, 65, np.int32(5))] == [1, 1, 2, 4, 64, 128, 8]


def test_the_seed_covers_every_source():
    profiler = tw.compile(add(9), -1).get_profiler()

    def draw(seed):
        tw.testing.set_random_seed(seed)
        return [random.random(), np.random.rand(), torch.rand(1).item(), profiler().tolist()]

    assert draw(1) == draw(1)
    assert all(a != b for a, b in zip(draw(1), draw(2), strict=True))


def test_comparison_counts_what_pytorch_counts():
    a, b = torch.from_numpy(noise((600, 500))), torch.from_numpy(noise((600, 500)) + noise((600, 500), seed=1) / 200)
    wrong = int((~torch.isclose(a.double(), b.double(), 1e-2, 1e-3)).sum())
    with pytest.raises(AssertionError, match=f"in {wrong} of 300000 elements"):
        tw.testing.assert_close(a, b.numpy())
    tw.testing.assert_close(a, b, max_mismatched_ratio=(wrong + 1) / 300000)


def test_comparison_of_special_values_and_types():
    special = torch.tensor([np.nan, np.inf, -np.inf, 1.5])
    tw.testing.assert_close(special, special.clone().requires_grad_())
    tw.testing.assert_close(special[3:].to(torch.float8_e4m3fn), special[3:])
    tw.testing.assert_close(special.half(), special, check_dtype=False)
    for a, b in [(special, -special), (special, special[None]), (special, special.bfloat16())]:
        with pytest.raises(AssertionError):
            tw.testing.assert_close(a, b)
    with pytest.raises(AssertionError, match=r"at \[1\]"):
        tw.testing.assert_close(np.array([True, True]), np.array([True, False]))


@pytest.mark.parametrize("wrap", [lambda array: array[::-1], torch.from_numpy])
def test_a_copy_keeps_its_strides(wrap):
    original = wrap(noise((6, 8)))[1:, ::2]
    copy = copy_of(original)
    assert np.asarray(copy).strides == np.asarray(original).strides and (copy == original).all()
    assert not np.shares_memory(np.asarray(copy), np.asarray(original))


def test_gpu_tests_are_skipped_where_nothing_plays_the_gpu():
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    for decorate in (tw.testing.requires_cuda, tw.testing.requires_cuda_compute_version_ge(7, 5)):

        @decorate
        def test(): ...

        assert [mark.name for mark in test.pytestmark] == ["skip"]


def test_a_factory_is_told_from_a_kernel_however_it_reaches_the_language():
    @tw.jit(out_idx=0)
    def through_the_package():
        @tw.language.prim_func
        def ones(X: T.Tensor(4)):
            with T.Kernel(1):
                T.fill(X, 1)

        return ones

    @tw.jit
    def through_a_local_import():
        import tilewright.language as local

        X = local.empty(4)
        with local.Kernel(1):
            local.fill(X, 1)
        return X

    assert through_the_package()().tolist() == through_a_local_import().tolist() == [1] * 4
    exec("def lost():\n    with T.Kernel(1):\n        pass", scope := {"T": T})
    with pytest.raises(tw.CompileError, match="the source of `lost` cannot be read"):
        tw.jit(scope["lost"])()


@pytest.mark.parametrize("kind", [torch.tensor, np.array, lambda x: np.array(x, np.uint8)])
def test_cdiv_takes_arrays(kind):
    assert tw.cdiv(kind([0, 1, 16, 17, 40]), 16).tolist() == [0, 1, 1, 2, 3]
    assert tw.cdiv(40, kind([7, 8])).tolist() == [6, 5] and (tw.cdiv(7, -2), tw.cdiv(-7, 2)) == (-3, -3)
