"""The compiled forms of the primitives in `simd`, and a numba type for its vectors.

Each intrinsic receives the numba types of its arguments, and returns its signature and a code generator. Its docstring
describes the call as a kernel sees it.
"""
# mypy: allow-untyped-decorators

import operator
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from sepset_kernels.numba_internals import INDEX_TYPE, declare_function, emit_bounds_check
from sepset_kernels.simd import LANE_COUNT


class _VectorType(types.Type):  # type: ignore[misc]
    """The numba type of `LANE_COUNT` scalars of one `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """The data model that maps `_VectorType` to an LLVM vector."""

    def __init__(self, manager: Any, vector_type: Any) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, LANE_COUNT))


_FLOAT_VECTOR = _VectorType(types.float64)
_UINT64_VECTOR = _VectorType(types.uint64)
_INT32_VECTOR = _VectorType(types.int32)
_MASK_VECTOR = _VectorType(types.boolean)
_LANE_INDICES = [ir.IntType(32)(lane) for lane in range(LANE_COUNT)]
_OPERAND_TYPE_PAIRS = ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType))


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: Any) -> Any:
    """Emit code that copies a scalar `value` to every lane. A value that has `vector_type` is returned unchanged."""
    if value_type == vector_type:
        return value
    undefined_vector = context.get_value_type(vector_type)(ir.Undefined)
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    first_lane = builder.insert_element(undefined_vector, scalar, _LANE_INDICES[0])
    zero_indices = ir.VectorType(ir.IntType(32), LANE_COUNT)(None)
    return builder.shuffle_vector(first_lane, undefined_vector, zero_indices)


def _find_vector_type(*operand_types: Any) -> Any:
    """Return the vector type of all operands that are not scalars, or None if they have no common one."""
    nonscalar_types = {operand_type for operand_type in operand_types if not isinstance(operand_type, types.Number)}
    if len(nonscalar_types) != 1:
        return None
    candidate_type = nonscalar_types.pop()
    return candidate_type if isinstance(candidate_type, _VectorType) else None


def _register_operator(name: str, float_instruction: str, integer_instruction: str, comparison: str = "") -> None:
    """Register the binary operator `name` for vectors. One with a `comparison` symbol returns a mask."""

    # numba reads this function's signature, which must have no annotations.
    def infer_result_type(left_type, right_type):  # type: ignore[no-untyped-def]
        vector_type = _find_vector_type(left_type, right_type)
        return _MASK_VECTOR if vector_type and comparison else vector_type

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type = _find_vector_type(*signature.args)
        operands = [
            _emit_broadcast(context, builder, argument, argument_type, vector_type)
            for argument, argument_type in zip(arguments, signature.args, strict=True)
        ]
        emit_instruction = getattr(builder, float_instruction if vector_type == _FLOAT_VECTOR else integer_instruction)
        return emit_instruction(comparison, *operands) if comparison else emit_instruction(*operands)

    prefixes = [""] if comparison else ["", "i"]  # "i" is the in-place form
    for prefix in prefixes:
        function = getattr(operator, f"__{prefix}{name}__")
        type_callable(function)(lambda _: infer_result_type)
        for operand_types in _OPERAND_TYPE_PAIRS:
            lower_builtin(function, *operand_types)(generate_code)


_register_operator("add", "fadd", "add")
_register_operator("sub", "fsub", "sub")
_register_operator("mul", "fmul", "mul")
_register_operator("truediv", "fdiv", "")
_register_operator("and", "", "and_")
_register_operator("or", "", "or_")
_register_operator("xor", "", "xor")
_register_operator("lshift", "", "shl")
_register_operator("rshift", "", "lshr")
_register_operator("lt", "fcmp_ordered", "icmp_signed", "<")
_register_operator("le", "fcmp_ordered", "icmp_signed", "<=")
_register_operator("gt", "fcmp_ordered", "icmp_signed", ">")
_register_operator("eq", "fcmp_ordered", "icmp_signed", "==")


def _emit_address(context: Any, builder: Any, array_type: Any, array: Any, start: Any, count: int) -> Any:
    """Emit the address of `count` elements from `start` on, in a flattened contiguous array or at a pointer."""
    if isinstance(array_type, types.Array):
        array_struct = context.make_array(array_type)(context, builder, array)
        if numba.config.BOUNDSCHECK:
            for offset in {0, count - 1}:
                emit_bounds_check(context, builder, builder.add(start, start.type(offset)), array_struct.nitems)
        array = array_struct.data
    return builder.gep(array, [start], inbounds=True)


@intrinsic
def load_vector(_: Any, array: Any, start: Any) -> Any:
    """Return `array.ravel()[start : start + LANE_COUNT]` as a vector."""
    vector_type = _VectorType(array.dtype)

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = _emit_address(context, builder, array, arguments[0], arguments[1], LANE_COUNT)
        return builder.load(builder.bitcast(pointer, context.get_value_type(vector_type).as_pointer()), align=1)

    return vector_type(array, types.intp), generate_code


@intrinsic
def store_vector(_: Any, array: Any, start: Any, value: Any) -> Any:
    """Write a vector or a scalar `value` to `array.ravel()[start : start + LANE_COUNT]`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        vector = _emit_broadcast(context, builder, arguments[2], value, _VectorType(array.dtype))
        pointer = _emit_address(context, builder, array, arguments[0], arguments[1], LANE_COUNT)
        builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)

    return types.void(array, types.intp, value), generate_code


@intrinsic
def gather_vector(_: Any, array: Any, indices: Any) -> Any:
    """Return `array.ravel()[indices]`, for a vector of nonnegative `indices`."""
    vector_type = _VectorType(array.dtype)

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vector = context.get_value_type(vector_type)(ir.Undefined)
        for lane in _LANE_INDICES:
            index = builder.zext(builder.extract_element(arguments[1], lane), INDEX_TYPE)
            element = builder.load(_emit_address(context, builder, array, arguments[0], index, 1))
            vector = builder.insert_element(vector, element, lane)
        return vector

    return vector_type(array, indices), generate_code


@intrinsic
def extract_lane(_: Any, vector: Any, lane: Any) -> Any:
    """Return the scalar `vector[lane]`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return vector.dtype(vector, types.intp), generate_code


@intrinsic
def broadcast_scalar(_: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane. Integers are converted to int32."""
    vector_type = _FLOAT_VECTOR if isinstance(scalar, types.Float) else _INT32_VECTOR

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _emit_broadcast(context, builder, arguments[0], scalar, vector_type)

    return vector_type(scalar), generate_code


@intrinsic
def get_lane_indices(_: Any) -> Any:
    """Return the int32 vector 0, 1, ..., `LANE_COUNT` - 1."""

    def generate_code(context: Any, *_: Any) -> Any:
        return context.get_value_type(_INT32_VECTOR)(_LANE_INDICES)

    return _INT32_VECTOR(), generate_code


@intrinsic
def select_lanes(_: Any, mask: Any, true_value: Any, false_value: Any) -> Any:
    """Return `true_value` in the lanes where `mask` is set and `false_value` in the others, like `np.where`."""
    vector_type = _find_vector_type(true_value, false_value)
    if vector_type is None:
        vector_type = _FLOAT_VECTOR if isinstance(true_value, types.Float) else _INT32_VECTOR

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        true_vector = _emit_broadcast(context, builder, arguments[1], true_value, vector_type)
        false_vector = _emit_broadcast(context, builder, arguments[2], false_value, vector_type)
        return builder.select(arguments[0], true_vector, false_vector)

    return vector_type(mask, true_value, false_value), generate_code


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    """Return the square root of each lane of a float vector."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(arguments[0].type, [arguments[0].type])
        function = declare_function(builder.module, function_type, f"llvm.sqrt.v{LANE_COUNT}f64")
        return builder.call(function, arguments)

    return vector(vector), generate_code


def _define_conversion(instruction: str, result_type: Any) -> Any:
    """Return an intrinsic that converts a vector to `result_type` by an LLVM `instruction`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(arguments[0], context.get_value_type(result_type))

    return intrinsic(lambda _, vector: (result_type(vector), generate_code))


as_floats = _define_conversion("sitofp", _FLOAT_VECTOR)
"""Convert a vector of signed integers to floats."""
to_bits = _define_conversion("bitcast", _UINT64_VECTOR)
"""Reinterpret a vector of floats as their bit patterns."""
from_bits = _define_conversion("bitcast", _FLOAT_VECTOR)
"""Reinterpret a vector of bit patterns as floats."""
