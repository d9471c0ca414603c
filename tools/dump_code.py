"""Writes the generated code of the examples and operators, for every target, to compare before and after a change.

python tools/dump_code.py before
python tools/dump_code.py after && diff -r before after
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from corpus import CALLS, example_programs, examples_in, operator_builds
from tqdm import tqdm

import tilewright as tw

TARGETS = ["cpu:avx2", "cpu:avx512", "cpu:neon", "cuda:sm_80", "cuda:sm_90a", "hip:gfx942", "hip:gfx950"]


def example_code(path, targets):
    for number, (program, out_idx) in enumerate(example_programs(path)):
        for target in targets:
            yield target, f"{path.stem}.{number}", partial(tw.compile, program, out_idx, target=target)


def operator_code(call, targets):
    for target in targets:
        for number, build in enumerate(operator_builds(call, target)):
            yield target, f"ops.{call[0]}.{call[1]}.{number}", build


def dump(folder, targets, source):
    tw.disable_cache()
    for target, name, compile_it in (example_code if isinstance(source, Path) else operator_code)(source, targets):
        try:
            text = compile_it().get_kernel_source()
        except tw.CompileError as error:
            text = f"{error.problem}\n"
        (path := folder / target.replace(":", "-") / f"{name}.s").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    options = parser.parse_args()
    sources = [*examples_in(Path(__file__).parent.parent), *CALLS]
    with ProcessPoolExecutor() as pool:
        list(tqdm(pool.map(partial(dump, options.folder, options.targets), sources), total=len(sources), disable=None))


if __name__ == "__main__":
    main()
