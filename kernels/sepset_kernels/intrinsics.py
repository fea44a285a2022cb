"""The compiled forms of the scalar primitives: `jit.get_pointer`, and those of `atomics`.

Each intrinsic receives the numba types of its arguments, and returns its signature and a code generator.
"""
# mypy: allow-untyped-decorators

import sys
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from sepset_kernels.numba_internals import COMPILE_OPTIONS, HELPER_OPTIONS, declare_function, disable_literal_types

_YIELD_FUNCTION_NAME = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


def _define_pointer_intrinsic(_: Any, array_type: Any, start_type: Any) -> Any:
    """Return the signature and the code generator of `get_pointer`, for an array or for another pointer."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base, offset = arguments
        if isinstance(array_type, numba.types.Array):
            base = context.make_array(array_type)(context, builder, base).data
        return builder.gep(base, [offset], inbounds=True)

    return numba.types.CPointer(array_type.dtype)(array_type, numba.intp), generate_code


def _get_checked_slice(array: Any, start: int) -> Any:
    if start < 0:
        raise IndexError("negative offset")
    return array.ravel()[start:]


if numba.config.BOUNDSCHECK:
    get_pointer = numba.njit(_get_checked_slice, error_model="numpy", **COMPILE_OPTIONS, **HELPER_OPTIONS)
    disable_literal_types(get_pointer)
else:
    get_pointer = intrinsic(_define_pointer_intrinsic)


def _emit_entry_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]], inbounds=True)


@intrinsic
def load_atomically(_: Any, array: Any, index: Any) -> Any:
    """Return the signature and the code generator of `atomics.load_atomically`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_entry_pointer(context, builder, signature, arguments)
        return builder.load_atomic(pointer, "seq_cst", 8, typ=ir.IntType(64))

    return numba.int64(array, numba.intp), generate_code


@intrinsic
def add_atomically(_: Any, array: Any, index: Any, increment: Any) -> Any:
    """Return the signature and the code generator of `atomics.add_atomically`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_entry_pointer(context, builder, signature, arguments)
        return builder.atomic_rmw("add", pointer, arguments[2], "seq_cst")

    return numba.int64(array, numba.intp, numba.int64), generate_code


@intrinsic
def compare_and_swap(_: Any, array: Any, index: Any, expected: Any, replacement: Any) -> Any:
    """Return the signature and the code generator of `atomics.compare_and_swap`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_entry_pointer(context, builder, signature, arguments)
        return builder.extract_value(builder.cmpxchg(pointer, arguments[2], arguments[3], "seq_cst"), 1)

    return numba.boolean(array, numba.intp, numba.int64, numba.int64), generate_code


@intrinsic
def yield_processor(_: Any) -> Any:
    """Return the signature and the code generator of `atomics.yield_processor`."""

    def generate_code(context: Any, builder: Any, *_: Any) -> Any:
        function = declare_function(builder.module, ir.FunctionType(ir.IntType(32), []), _YIELD_FUNCTION_NAME)
        builder.call(function, [])
        return context.get_dummy_value()

    return numba.void(), generate_code


@intrinsic
def prefetch_entry(_: Any, array_type: Any, index_type: Any) -> Any:
    """Return the signature and the code generator of `prefetch.prefetch_entry`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        base, index = arguments
        if isinstance(array_type, numba.types.Array):
            base = context.make_array(array_type)(context, builder, base).data
        byte_pointer_type = ir.IntType(8).as_pointer()
        address = builder.bitcast(builder.gep(base, [index]), byte_pointer_type)
        flag_type = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [byte_pointer_type, flag_type, flag_type, flag_type])
        function = declare_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, flag_type(0), flag_type(2), flag_type(1)])  # read, level-2 cache, data
        return context.get_dummy_value()

    return numba.void(array_type, numba.intp), generate_code
