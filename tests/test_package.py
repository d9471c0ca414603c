"""The product as a newcomer meets it."""

import ast
import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from doctest import ELLIPSIS, OutputChecker
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from exported import command, needs_cc
from helpers import run_script

ROOT = Path(__file__).resolve().parent.parent


@pytest.mark.slow
def test_the_quickstart_runs_from_a_wheel_with_no_compiler_and_no_pytorch(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-nw", "-o", tmp_path, ROOT], check=True, capture_output=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert (site / "tilewright" / "py.typed").exists()
    for dependency in ("llvmlite", "ml_dtypes", "numpy", "platformdirs"):
        for path in Path(sysconfig.get_path("platlib")).glob(f"{dependency}*"):
            (site / path.name).symlink_to(path)
    environment = os.environ | {"PATH": "", "PYTHONPATH": str(site)}
    words = [sys.executable, "-S", ROOT / "examples" / "quickstart.py"]
    printed = subprocess.check_output(words, cwd=tmp_path, env=environment, text=True)
    assert "matches NumPy" in printed and printed.count("GFLOP/s") == 2


MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page, "python")], ids=lambda page: page.name)
def test_the_manuals_code_runs(tmp_path, page):
    """A block marked `text` is what the code prints, with ... for what is left out."""
    source = "\n".join(blocks(page, "python"))
    assert "assert" in source
    printed = run_script(tmp_path, source)
    for shown in blocks(page, "text"):
        assert OutputChecker().check_output(f"...{shown}...", printed, ELLIPSIS), printed


@needs_cc
@pytest.mark.slow
def test_the_manuals_c_program_runs(tmp_path):
    page = ROOT / "docs" / "export.md"
    run_script(tmp_path, f"{blocks(page, 'python')[0]}\ntw.compile(scale, -1).export({str(tmp_path / 'scale')!r})")
    (tmp_path / "main.c").write_text(blocks(page, "c")[0])
    command(*blocks(page, "sh")[0].splitlines()[0].split(), cwd=tmp_path)
    assert command(tmp_path / "a.out") == "2 4 6\n"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_manuals_links_lead_somewhere_and_the_readme_has_every_page():
    links = [
        (page, (page.parent / path).resolve() if path else page, anchor)
        for page in MANUAL
        for path, anchor in re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    ]
    assert not [(page.name, to, at) for page, to, at in links if not to.exists() or (at and at not in anchors(to))]
    assert {to for page, to, _ in links if page.name == "README.md"} >= set(MANUAL[1:])


def test_the_benchmarks_import_only_what_exists():
    """They use the package's internals, and take too long to run."""
    trees = [ast.parse(script.read_text()) for script in ROOT.glob("benchmarks/*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    ours = [ast.unparse(node) for node in imports if node.module.startswith("tilewright")]
    assert ours
    exec("\n".join(ours), {})


def test_any_module_can_be_the_first_that_is_imported():
    """Much is imported on first use, so a cycle would fail only in the programs that enter it at the wrong module."""
    files = {
        ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("src/**/*.py")
    }
    imported = {
        module: {
            submodule if (submodule := f"{node.module}.{alias.name}") in files else node.module
            for node in ast.parse(path.read_text()).body
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for module, path in files.items()
    }
    assert "tilewright.ops" in TopologicalSorter(imported).static_order()  # A cycle raises.
