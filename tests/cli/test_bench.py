import json

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops
from tilewright.cli import bench, cases
from tilewright.cli.comparison import Case, run
from tilewright.cli.main import main

SHAPES = (
    "height,width,in_channels,out_channels,filter_h,filter_w,stride_h,stride_w,pad_h,pad_w,dilation_h,dilation_w,groups"
)


@pytest.mark.slow
def test_a_run_prints_a_table_and_writes_json_and_a_chart(tmp_path, capsys):
    (tmp_path / "shapes.csv").write_text(f"{SHAPES}\n9,8,6,4,3,2,2,1,1,0,1,2,2\n")
    files = {"--conv-shapes": "shapes.csv", "--json": "results.json", "--chart": "chart.svg"}
    main(["bench", "conv2d", "--rounds", "2", *(f"{flag}={tmp_path / name}" for flag, name in files.items())])
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert (
        result["name"] == "1×9×8×6 → 4, 3×2, stride 2, dilation 2, groups 2"
        and result["name"] in capsys.readouterr().out
    )
    assert result["peer"] == "PyTorch" and result["lowest"] <= result["ratio"] <= result["highest"]
    assert 0 < result["share_of_limit"] < 1
    assert "<svg" in (tmp_path / "chart.svg").read_text()


SMALL = [
    lambda: cases._matmul((2,), 5, 8, 9),
    lambda: cases._matmul((), 24, 8, 16, "int8"),
    lambda: cases._linear_gelu(5, 8, 9),
    lambda: cases._attention(2, 9, 8, True),
    lambda: cases._layer_norm_backward(16),
    lambda: cases._fft(2, 8, "SciPy"),
    *(
        lambda name=name: cases._memory_bound(name, 16)
        for name in ("add", "layer_norm", "rms_norm", "softmax", "transpose")
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("prepare", SMALL)
def test_each_kind_of_case_agrees_with_its_reference_and_has_a_peer(prepare, monkeypatch):
    monkeypatch.setattr("tilewright.profiling.timing._BLAS_SPIN_SECONDS", 0)
    assert run(Case("", "", prepare), lambda _: 1, 1, 0).ratio > 0


def test_a_wrong_result_is_never_timed(monkeypatch):
    monkeypatch.setattr(ops, "add", lambda a, b, out: np.add(a, b + 1e-3, out=out))
    with pytest.raises(tw.KernelError, match=r"add tiny is off by 0\.001"):
        run(Case("add", "tiny", lambda: cases._memory_bound("add", 16)), bench.limit, 1, 0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gemm"], "The operators are matmul, "),
        (["--match", "nothing"], "no case's name"),
        (["--conv-shapes", __file__], "cannot read convolution shapes"),
        (["--json", "/no/such/folder/x.json"], "cannot write"),
        (["--chart", "x.doc"], "svg"),
    ],
)
def test_bad_options_are_refused_before_any_work(words, message):
    with pytest.raises(SystemExit, match=message):
        main(["bench", *words])


@pytest.mark.parametrize(
    ("rows", "message"), [("", "it has none"), ("9,8,6,4,3,2,2,1,0,0,1,2,0", "row 2, column `groups`")]
)
def test_a_file_with_no_usable_convolution_is_refused(tmp_path, rows, message):
    (tmp_path / "shapes.csv").write_text(f"{SHAPES}\n{rows}")
    with pytest.raises(SystemExit, match=message):
        main(["bench", "conv2d", "--conv-shapes", str(tmp_path / "shapes.csv")])


def test_with_numpy_alone_a_transform_is_compared_once_with_numpys(monkeypatch):
    monkeypatch.setattr(cases, "optional", lambda module: None)
    (case,) = cases.chosen_cases(["fft"], "256 ×", None, 1)
    assert [peer.name for peer in case.prepare().peers] == ["NumPy"]
