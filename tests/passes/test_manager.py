"""Every target's passes can be verified, printed and timed."""

import gc
import re

import pytest
from programs import add, matmul

import tilewright as tw
from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.expressions import Var
from tilewright.ir.statements import Block
from tilewright.passes.manager import one_compile
from tilewright.targets.gpu import passes


@pytest.mark.parametrize("setting", ["1", "0"])
def test_the_ir_is_dumped_after_each_pass(monkeypatch, capsys, setting):
    monkeypatch.setenv("TILEWRIGHT_DUMP_IR", setting)
    tw.compile(add(100)).get_kernel_source(stage="tile")
    dumped = capsys.readouterr().err
    assert ("# after assign_cache_policies\ndef add(" in dumped and "# after flatten_loops: no change" in dumped) == (
        setting == "1"
    )


@pytest.mark.parametrize(
    ("target", "node"),
    [
        ("cuda:sm_80", r"matrix_move\(row=\w+\["),
        ("cuda:sm_90a", r"wgmma\(instruction=wgmma\.m64k16"),
        ("hip:gfx942", r"buffer_move\(access=buffer_access\(tensor=A, "),
    ],
)
def test_a_gpus_passes_are_dumped_and_timed_too(monkeypatch, capsys, target, node):
    monkeypatch.setenv("TILEWRIGHT_DUMP_IR", "1")
    monkeypatch.setenv("TILEWRIGHT_TIME_PASSES", "1")
    tw.compile(matmul(384, 128, 128, tile=(192, 64, 32), dtype="float16"), target=target)
    dumped = capsys.readouterr().err
    assert re.findall(r"ms  \w+: (\w+)", dumped) == re.findall(r"# after (\w+)", dumped)
    assert re.search(r"in distributed\(.*layout=<registers: \d+ along", dumped)
    assert re.search(r"pipeline\(.*\n( +alloc .*\n)+ +producer:", dumped.partition("# after form_pipelines")[2])
    assert re.search(r"alloc \S+: shared .* at \d+", dumped.partition("# after place_tiles")[2])
    assert re.search(node, dumped.partition("# after distribute")[2])
    assert not re.search(r"0x[0-9a-f]{8}|Buffer\(|Layout\(", dumped)


def test_a_gpus_pass_that_breaks_the_ir_is_named(monkeypatch):
    def drop_tiles(body, context):
        return Block(stmt for stmt in body if not hasattr(stmt, "buffer"))

    monkeypatch.setattr(passes, "LAY_OUT", [drop_tiles, *passes.LAY_OUT])
    with pytest.raises(tw.CompileError, match=r"after the pass `drop_tiles`: `\w+` is used where it has no value"):
        tw.compile(matmul(32, 32, 32), target="cuda:sm_80")


@pytest.mark.parametrize("was_enabled", [True, False])
def test_a_compile_pauses_the_garbage_collector_and_leaves_it_as_it_was(was_enabled):
    gc.enable() if was_enabled else gc.disable()
    try:
        with pytest.raises(KeyError), one_compile():
            with one_compile():
                pass
            assert not gc.isenabled()
            raise KeyError
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_passes_share_what_holds_under_the_same_loops_and_branches_only():
    i, n = Var("i"), Var("n", limits=(0, 1000))
    is_small = build.less(i, 8)
    with one_compile():
        short, long = (Facts().counting([(i, extent)]) for extent in (build.index(8), n))
        assert short is Facts().counting([(i, build.index(8))])
        cases = short, long, long.assuming(is_small), long.assuming(is_small, False), Facts()
        assert [simplify(is_small, x) for x in cases] == [build.TRUE, is_small, build.TRUE, build.FALSE, is_small]
    assert short is not Facts().counting([(i, build.index(8))])
