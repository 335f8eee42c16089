"""How many lanes a vector has on this CPU, what a lane can hold, and how 16-bit floats convert."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from llm_from_scratch.kernels.simd.language.features import ARM, find_features

FEATURES = find_features()
CONVERTS_FLOAT16 = ARM or "+f16c" in FEATURES

# A vector is two registers on x86 and four on ARM, so that six vectors nearly fill the registers.
LANES = 32 if "+avx512f" in FEATURES else 16

CACHE_LINE = 64  # bytes

# numba has no 16-bit floats, so two integer types stand for them.
FLOAT16, BFLOAT16 = types.int16, types.uint16

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS, INTS, SHORTS, HALVES = (ir.VectorType(t, LANES) for t in (F32, I32, I16, ir.HalfType()))


def call(b: Any, name: str, returns: Any, *arguments: Any, **options: Any) -> Any:
    """Call one of LLVM's own functions, or the C library's."""
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments, **options)


def shuffle(b: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """The named lanes of two vectors laid end to end."""
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def join(b: Any, parts: list[Any]) -> Any:
    """One vector from 1, 2, 4, ... equal parts."""
    while len(parts) > 1:
        whole = range(2 * parts[0].type.count)
        parts = [shuffle(b, parts[i], parts[i + 1], whole) for i in range(0, len(parts), 2)]
    return parts[0]


def spread(b: Any, number: Any, lanes: int = LANES) -> Any:
    """One number in every lane."""
    one = b.insert_element(ir.VectorType(number.type, 1)(None), number, I32(0))
    return shuffle(b, one, one, [0] * lanes)


def widen(b: Any, stored: Any, dtype: Any) -> Any:
    """A vector of a stored dtype, as float32."""
    if dtype == types.float32:
        return stored
    if dtype == types.int8:
        return b.sitofp(stored, FLOATS)
    if dtype == BFLOAT16:  # the top half of a float32
        return b.bitcast(b.shl(b.zext(stored, INTS), INTS(16)), FLOATS)
    if CONVERTS_FLOAT16:
        return b.fpext(b.bitcast(stored, HALVES), FLOATS)
    # Move the fields to where float32 has them, and make up for its larger exponent bias.
    bits = b.and_(b.shl(b.sext(stored, INTS), INTS(13)), INTS(0x8FFFE000))
    value = b.fmul(b.bitcast(bits, FLOATS), FLOATS(2.0**112))
    finite = b.icmp_unsigned("!=", b.and_(stored, SHORTS(0x7C00)), SHORTS(0x7C00))
    return b.select(finite, value, b.bitcast(b.or_(bits, INTS(0x7F800000)), FLOATS))


def _drop_bits(b: Any, bits: Any, count: int) -> Any:
    """Shift right, rounding to the nearest, and a tie to the even."""
    odd = b.and_(b.lshr(bits, INTS(count)), INTS(1))
    return b.lshr(b.add(b.add(bits, odd), INTS(2 ** (count - 1) - 1)), INTS(count))


def narrow(b: Any, vector: Any, dtype: Any) -> Any:
    """A vector of float32, rounded to a stored dtype as PyTorch rounds."""
    if dtype == types.float32:
        return vector
    if dtype == types.int8:  # from -127 to 127, and NaN becomes 0
        vector = b.select(b.fcmp_ordered("ord", vector, vector), vector, FLOATS(0.0))
        for beyond, limit in ("<", FLOATS(-127.0)), (">", FLOATS(127.0)):
            vector = b.select(b.fcmp_ordered(beyond, vector, limit), limit, vector)
        rounded = b.fadd(vector, FLOATS(1.5 * 2**23))  # which leaves no bits for a fraction
        return b.trunc(b.bitcast(rounded, INTS), ir.VectorType(I8, LANES))
    if dtype == FLOAT16 and CONVERTS_FLOAT16:
        return b.bitcast(b.fptrunc(vector, HALVES), SHORTS)
    bits = b.bitcast(vector, INTS)
    if dtype == BFLOAT16:
        short = _drop_bits(b, bits, 16)
    else:
        size_bits = b.and_(bits, INTS(0x7FFFFFFF))
        size = b.bitcast(size_bits, FLOATS)
        short = _drop_bits(b, b.sub(size_bits, INTS(112 << 23)), 13)
        # Adding 0.5 leaves a subnormal's digits, rounded, in the lowest bits.
        tiny = b.and_(b.bitcast(b.fadd(size, FLOATS(0.5)), INTS), INTS(0x7FF))
        short = b.select(b.fcmp_ordered("<", size, FLOATS(2.0**-14)), tiny, short)
        short = b.select(b.fcmp_ordered("<", size, FLOATS(2.0**16)), short, INTS(0x7C00))
        short = b.or_(short, b.and_(b.lshr(bits, INTS(16)), INTS(0x8000)))
    return b.trunc(b.select(b.fcmp_unordered("uno", vector, vector), INTS(0x7FFF), short), SHORTS)
