"""Writes an exported kernel's header. Of the user's text, only checked names and cleaned extents get into it."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence

from tilewright.config import __version__
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.targets.host.abi import dlpack_fields
from tilewright.targets.host.export.errors import Failure
from tilewright.targets.host.export.features import required
from tilewright.targets.host.export.names import parameter_names
from tilewright.targets.host.signature import Signature
from tilewright.targets.llvm.machine import Machine

_HEADER = """\
/* Made by Tilewright {version}. Link with {name}.o and -lpthread, on {architecture} Linux.
{features}
 */
#ifndef TILEWRIGHT_KERNEL_{name}_H
#define TILEWRIGHT_KERNEL_{name}_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* The part of DLPack that a call needs. To use dlpack.h as well, include that first. */
#if !defined(DLPACK_DLPACK_H_) && !defined(TILEWRIGHT_DLPACK)
#define TILEWRIGHT_DLPACK
typedef enum {{ kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3, kDLROCM = 10, kDLROCMHost = 11 }} DLDeviceType;
typedef enum {{
    kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6, kDLFloat8_e4m3fn = 10,
    kDLFloat8_e4m3fnuz = 11, kDLFloat8_e5m2 = 12, kDLFloat8_e5m2fnuz = 13, kDLFloat8_e8m0fnu = 14,
    kDLFloat4_e2m1fn = 17
}} DLDataTypeCode;
typedef struct {{ DLDeviceType device_type; int32_t device_id; }} DLDevice;
typedef struct {{ uint8_t code; uint8_t bits; uint16_t lanes; }} DLDataType;
typedef struct {{
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides; /* In elements. NULL means row-major. */
    uint64_t byte_offset;
}} DLTensor;
#endif

/* What all exported kernels share. */
#ifndef TILEWRIGHT_RUNTIME
#define TILEWRIGHT_RUNTIME
enum {{
{failures}
}};

/* The text of the latest error on this thread. It lasts until the next. */
const char *tilewright_last_error(void);

/* An application's pool calls work(job) `workers` times, on any threads, and returns when all those calls have. */
typedef void tilewright_run_workers(void *context, void (*work)(void *job), void *job, int workers);

/* Use that pool, or with NULL the built-in one, with at most `threads` workers, or with 0 one for each core.
 * No kernel may be running. */
void tilewright_set_thread_pool(tilewright_run_workers *run, void *context, int threads);
#endif

/* Returns 0, or one of the errors above.
 *
{parameters}
 */
int {name}({declarations});

#ifdef __cplusplus
}}
#endif
#endif
"""

_UNSAFE_IN_A_COMMENT = re.compile(r"[^\w ,()+\-/%*]|(?<! )\*|\*(?! )", re.ASCII)
"""A star between spaces can neither open a comment nor close one."""


def header(name: str, signature: Signature, machine: Machine) -> str:
    params = dict(zip(parameter_names(signature.function), signature.function.params, strict=True))
    width, needs = max(map(len, params), default=0), f"The CPU must have {', '.join(required(machine))}."
    return _HEADER.format(
        version=__version__,
        name=name,
        architecture=machine.triple.partition("-")[0],
        features=textwrap.fill(needs, 116, initial_indent=" * ", subsequent_indent=" * "),
        failures=",\n".join(f"    TILEWRIGHT_{failure.name} = {failure.value}" for failure in Failure),
        parameters="\n".join(f" * {label:{width}}  {_describe(param, signature)}" for label, param in params.items()),
        declarations=", ".join(_c_type(param, signature) + label for label, param in params.items()) or "void",
    )


def _c_type(param: Buffer | Var, signature: Signature) -> str:
    if isinstance(param, Buffer):
        return "DLTensor *"
    if param in signature.function.pointers:
        return "void *"
    return {BOOL: "bool ", FLOAT32: "float ", FLOAT64: "double "}.get(param.dtype.working, f"{param.dtype}_t ")


def _describe(param: Buffer | Var, signature: Signature) -> str:
    if isinstance(param, Var):
        return "an address" if param in signature.function.pointers else param.dtype.name
    facts = [f"{param.dtype} {dlpack_fields(param.dtype)}", f"shape {_extents(param.shape)}"]
    if param.strides:
        facts.append(f"strides {_extents(param.strides)}")
    if param.is_packed:
        facts.append("two 4-bit values in each element")
    if param in signature.outputs:
        facts.append("an output, which must overlap no other tensor")
    elif param in signature.written:
        facts.append("written")
    elif param in signature.optional:
        facts.append("may be NULL")
    return ", ".join(facts)


def _extents(extents: Sequence[Expr]) -> str:
    return _UNSAFE_IN_A_COMMENT.sub("_", f"({', '.join(map(str, extents))})")
