import pytest
from helpers import run_script


def test_nothing_changes_until_it_is_asked_for(tmp_path):
    source = """
        import importlib.util
        import pytest, torch
        import tilewright as tw
        import tilewright.compat, tilewright.testing

        from torch import exp, zeros
        assert not importlib.util.find_spec("tilelang")
        with pytest.raises(tw.CompileError, match="not available"):
            tw.jit(target="cuda -arch=sm_90")(lambda: None)
        with pytest.raises(tw.CompileError, match="not available"):
            tw.compat.install("tpu")
        assert not importlib.util.find_spec("tilelang") and type(zeros).__name__ == "builtin_function_or_method"

        tw.compat.install()
        once = torch.zeros
        tw.compat.install()
        import tilelang
        print(tilelang.jit.__wrapped__ is tw.jit, once is torch.zeros, exp(zeros(1, device="cuda")).device)
    """
    assert run_script(tmp_path, source) == "True True cuda:0\n"


def test_an_imported_tilelang_is_not_replaced_and_a_real_tvm_is_kept(tmp_path):
    for name in ("tilelang", "tvm"):
        (tmp_path / f"{name}.py").write_text("is_real = True")
    source = """
        import sys
        import pytest, tilelang
        import tilewright as tw

        with pytest.raises(tw.Error, match="already imported"):
            tw.compat.install()
        del sys.modules["tilelang"]
        tw.compat.install()
        import tilelang, tvm
        print(hasattr(tilelang, "is_real"), tvm.is_real)
    """
    assert run_script(tmp_path, source) == "False True\n"


@pytest.mark.slow
def test_tritons_timer_runs_on_the_host(tmp_path):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").write_text("")
    (tmp_path / "triton" / "testing.py").write_text("def do_bench(fn): raise RuntimeError('no driver')")
    source = """
        import time
        import tilewright as tw
        tw.compat.install()
        import torch
        from triton.testing import do_bench
        x = torch.ones(1, requires_grad=True)
        taken = do_bench(lambda: (time.sleep(0.002), x.backward()), warmup=1, rep=1, grad_to_none=[x])
        print(taken >= 2, x.grad.item())
    """
    assert run_script(tmp_path, source) == "True 1.0\n"
