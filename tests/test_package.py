"""The product as a newcomer meets it."""

import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from helpers import run_script

ROOT = Path(__file__).parent.parent


def test_the_quickstart_runs_from_a_wheel_with_no_compiler_and_no_pytorch(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-nw", "-o", tmp_path, ROOT], check=True, capture_output=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert (site / "tilewright" / "py.typed").exists()
    for dependency in ("llvmlite", "ml_dtypes", "numpy", "platformdirs"):
        for path in Path(sysconfig.get_path("platlib")).glob(f"{dependency}*"):
            (site / path.name).symlink_to(path)
    environment = os.environ | {"PATH": "", "PYTHONPATH": str(site)}
    command = [sys.executable, "-S", ROOT / "examples" / "quickstart.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "matches NumPy" in printed and printed.count("GFLOP/s") == 2


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_code_runs(tmp_path, page):
    source = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert" in source
    run_script(tmp_path, source)
