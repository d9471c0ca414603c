"""The options that choose the cases of `tilewright bench` and `tilewright tune`."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def add_case_options(parser: ArgumentParser) -> None:
    parser.add_argument("--match", default="", metavar="TEXT", help="only the benchmark's cases whose name has this")
    parser.add_argument("--conv-shapes", metavar="FILE", help="a CSV file of convolutions, in place of ResNet-50's")
    parser.add_argument("--conv-batch", type=positive, default=1, metavar="N", help="images at once (default: 1)")
