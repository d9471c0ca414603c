"""Counts the cores that a C program may use, by the rules that `runtime/cpu/threads.py` follows in Python."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.ir.dtypes import BOOL, INT8, INT32, INT64
from tilewright.targets.host.abi import MAX_THREADS
from tilewright.targets.host.export.errors import formatted
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val

CPU_QUOTA = "cpu_quota"
MASK_BYTES = 1024  # Linux has at most 8,192 CPUs.
_PATH_BYTES = 1024  # Some sixteen lie on the caller's stack, which may be small.
_FIELD = f"%{_PATH_BYTES - 1}"


def usable_cores(code: Code) -> Val:
    """Those in the process's affinity mask, up to its quota."""
    (mask, is_known), total = process_affinity(code), code.variable(code.const(0, INT64))
    with code.when(is_known), code.count(MASK_BYTES, step=8) as offset:
        total.set(total.get() + code.elementwise("ctpop", code.load(mask.offset(offset), INT64)))
    return total.get().min(code.call(CPU_QUOTA, [code.string("/proc/self")], INT64)).max(1)


def process_affinity(code: Code) -> tuple[Val, Val]:
    """The main thread's mask, and whether it could be read. The calling thread may be pinned to one core."""
    mask = code.stack(MASK_BYTES)
    arguments = [code.call("getpid", [], INT32), code.const(MASK_BYTES, INT64), mask]
    return mask, code.call("sched_getaffinity", arguments, INT32).eq(0)


def define_cpu_quota(module: Module) -> None:
    """`i64 cpu_quota(the process's folder in /proc)`, in whole CPUs. It is `MAX_THREADS` where there is no limit."""
    code = Code(module, CPU_QUOTA, [POINTER], INT64)
    (process,), least = code.args, code.variable(code.const(MAX_THREADS, INT64))
    own, controllers, root, place, system, options = (code.stack(_PATH_BYTES) for _ in range(6))
    with _lines(code, process, "/cgroup") as membership:
        is_version_2 = _scan(membership, f"%*d::{_FIELD}[^\n]", own)
        is_version_1 = _scan(membership, f"%*d:{_FIELD}[^:]:{_FIELD}[^\n]", controllers, own)
        with code.when(is_version_2 | is_version_1), _lines(code, process, "/mountinfo") as mount:
            details = code.call("strstr", [mount, code.string(" - ")], POINTER)
            is_read = _scan(mount, f"%*s %*s %*s {_FIELD}s {_FIELD}s", root, place)
            is_read &= _scan(code.select(details.eq(0), mount, details), f" - {_FIELD}s %*s {_FIELD}s", system, options)
            has_limits = code.variable(code.const(False, BOOL))
            with code.when(is_read & is_version_2):
                has_limits.set(_lists(system, "cgroup2"))
            with code.when(is_read & is_version_1):
                has_limits.set(_lists(system, "cgroup") & _lists(controllers, "cpu") & _lists(options, "cpu"))
            with code.when(has_limits.get()), _groups(place, _below(root, own)) as group:
                least.set(least.get().min(_quota_of(group)))
    code.finish(least.get())


def _below(root: Val, own: Val) -> Val:
    """The part of a group's path that is under the mount's root. A container may be shown only its part of the tree."""
    code, length = root.code, _length(root)
    length = code.select(length.eq(1), 0, length)
    rest = code.variable(empty := code.string(""))
    with code.when(code.call("strncmp", [root, own, length], INT32).eq(0)):
        is_outside = code.call("strstr", [own, code.string("/..")], POINTER).ne(0)
        rest.set(code.select(code.load(own.offset(length), INT8).eq(ord("/")) & ~is_outside, own.offset(length), empty))
    return rest.get()


@contextmanager
def _groups(place: Val, inner: Val) -> Iterator[Val]:
    """A loop over the folder of a group, and those of the groups above it."""
    code = place.code
    folder = _joined(code, place, inner)
    with code.forever() as climb:
        yield folder
        code.exit_when(_length(folder) <= _length(place), climb.exit)
        code.store(code.const(0, INT8), code.call("strrchr", [folder, code.const(ord("/"), INT32)], POINTER))


def _quota_of(group: Val) -> Val:
    """No limit is written "max" in version 2, and -1 in version 1."""
    code = group.code
    quota_at, period_at = code.stack(8), code.stack(8)
    for slot in (quota_at, period_at):
        code.store(code.const(0, INT64), slot)
    files = {"/cpu.max": [quota_at, period_at], "/cpu.cfs_quota_us": [quota_at], "/cpu.cfs_period_us": [period_at]}
    for name, slots in files.items():
        with _lines(code, group, name) as line:
            _scan(line, "%lld" * len(slots), *slots)
    quota, period = code.load(quota_at, INT64), code.load(period_at, INT64)
    return code.select((quota > 0) & (period > 0), (quota - 1) // period.max(1) + 1, MAX_THREADS)


@contextmanager
def _lines(code: Code, *path: str | Val) -> Iterator[Val]:
    """A loop over a file's lines, if it can be opened."""
    file = code.call("fopen", [_joined(code, *path), code.string("re")], POINTER)
    with code.when(file.ne(0)):
        line, capacity = code.stack(8), code.stack(8)
        for slot in (line, capacity):
            code.store(code.const(0, INT64), slot)
        with code.forever() as reading:
            code.exit_when(code.call("getline", [line, capacity, file], INT64) < 0, reading.exit)
            yield code.load(line, POINTER)
        code.call("free", [code.load(line, POINTER)])
        code.call("fclose", [file], INT32)


def _joined(code: Code, *parts: str | Val) -> Val:
    text = code.stack(_PATH_BYTES)
    code.call("snprintf", [text, code.const(_PATH_BYTES, INT64), *formatted(code, parts)], INT32, fixed=3)
    return text


def _scan(text: Val, pattern: str, *fields: Val) -> Val:
    """Whether every field was found."""
    return text.code.call("sscanf", [text, text.code.string(pattern), *fields], INT32, fixed=2).eq(len(fields))


def _lists(words: Val, word: str) -> Val:
    """Whether a word is among some that commas separate."""
    code = words.code
    return code.call("strstr", [_joined(code, ",", words, ","), code.string(f",{word},")], POINTER).ne(0)


def _length(text: Val) -> Val:
    return text.code.call("strlen", [text], INT64)
