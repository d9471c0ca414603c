"""Checks a kernel against itself after each portable pass, and natively."""

from dataclasses import dataclass

import numpy as np
from helpers import assert_same

import tilewright as tw
import tilewright.language as T
from tilewright.ir.report import Report
from tilewright.ir.statements import Async, Function
from tilewright.ir.traversal import walk
from tilewright.ir.verifier import verify
from tilewright.passes.canonicalize import remove_dead_code
from tilewright.passes.portable import fast_variant, lower_to_async_groups, scheduling_passes


@dataclass
class Scheduled:
    function: Function
    report: Report
    results: list
    """For each call, its arguments afterwards."""

    @property
    def ahead(self):
        """The names of the tiles that are filled asynchronously."""
        groups = (stmt for stmt in walk(self.function.body) if isinstance(stmt, Async))
        tiles = (box.buffer for stmt in walk(groups) for box in stmt.writes)
        return {tile.name for tile in tiles if tile.space == "shared"}

    def said(self, kind):
        return said(self.report, kind)


def said(report, kind):
    """What a report says under one heading, with the remedies."""
    return "\n".join(f"{remark.text} {remark.remedy}".strip() for remark in report.remarks if remark.kind == kind)


def outcome(kernel, args):
    """Call a kernel on copies of its arguments. An array that is given twice is still one array."""
    copies = {id(arg): arg.copy("K") for arg in args if isinstance(arg, np.ndarray)}
    args = [copies.get(id(arg), arg) for arg in args]
    kernel(*args)
    return args


def interpreted(function):
    return tw.compile(T.PrimFunc(function), target="interpret")


def check(func, *calls, schedule=None, disjoint=True, native=True):
    """Each call is a tuple of all the kernel's arguments."""
    schedule, report = schedule or tw.Schedule(), Report("", "")
    expected = [outcome(interpreted(func.function), args) for args in calls]

    def compare(kernel):
        for args, wanted in zip(calls, expected, strict=True):
            for found, array in zip(outcome(kernel, args), wanted, strict=True):
                if isinstance(array, np.ndarray):
                    assert_same(found, array)

    function = fast_variant(func.function) if disjoint else func.function
    text = func.script()
    for rewrite in [*scheduling_passes(schedule, report), lower_to_async_groups, remove_dead_code]:
        function = rewrite(function)
        verify(function)
        if text != (text := T.PrimFunc(function).script()):
            compare(interpreted(function))
    if native:
        compare(tw.compile(func, target="cpu", schedule=schedule))
    return Scheduled(function, report, expected)
