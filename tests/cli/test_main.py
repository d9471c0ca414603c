"""What the `tilewright` command's subcommands share."""

import os
import subprocess
import sys

import pytest

from tilewright.cli.main import main

COMMANDS = ["run", "explain", "bench", "tune", "export", "cache", "doctor"]


def test_with_no_command_it_lists_them(capsys):
    main([])
    assert set(COMMANDS) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_a_count_must_be_positive(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--conv-batch", "0", "conv2d"])
    assert "at least 1, got '0'" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["explain", "script.py"], ["doctor"]], ids=lambda words: words[0])
def test_a_reader_that_has_gone_draws_no_traceback(tmp_path, words):
    (tmp_path / "script.py").write_text(
        "import tilewright as tw, tilewright.language as T\n"
        "@T.prim_func\n"
        "def clear(X: T.Tensor((4,))):\n"
        "    with T.Kernel(1):\n"
        "        T.clear(X)\n"
        "tw.compile(clear, target='interpret')\n"
    )
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        line = [sys.executable, "-m", "tilewright", *words]
        done = subprocess.run(line, cwd=tmp_path, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (141, "")
