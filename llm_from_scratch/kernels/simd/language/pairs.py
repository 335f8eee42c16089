"""The dot product of bfloat16 numbers, in a form for each instruction set that has one.

A *pair* is two bfloat16 numbers in one lane. A form multiplies a pair of weights by a pair of
activations and adds both products to a float32 sum, in every lane at once.
"""

import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from llm_from_scratch.kernels.simd.language.compiler import Address, intrinsic
from llm_from_scratch.kernels.simd.language.integers import _by_register
from llm_from_scratch.kernels.simd.language.lanes import FEATURES, FLOATS, I64, INTS, call, spread
from llm_from_scratch.kernels.simd.language.vectors import (
    FUSE,
    _rows,
    add_outer,
    add_shuffled,
    load_shuffled,
    splat,
)

# Two integer types stand for pairs. The second marks those that AMX may multiply.
PAIR, AMX_PAIR = types.uint32, types.int32

Form = Callable[[Any, Any, Any, Any], Any]  # (builder, sums, weights, x) to new sums


class _BFloat(ir.Type):
    """LLVM's bfloat, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()


def portable(b: Any, sums: Any, weights: Any, x: Any) -> Any:
    """Slower than float32. It spells out what the other forms do, in x86's order."""
    for shift in 0, 16:
        halves = (b.shl(b.bitcast(v, INTS), INTS(shift)) for v in (weights, x))
        first, second = (b.bitcast(b.and_(half, INTS(0xFFFF0000)), FLOATS) for half in halves)
        sums = b.fadd(sums, b.fmul(first, second, flags=FUSE), flags=FUSE)
    return sums


def _instruction(name: str, lanes: int) -> Form:
    def on_register(b: Any, sums: Any, *pairs: Any) -> Any:
        halves = (b.bitcast(v, ir.VectorType(BFLOAT, 2 * lanes)) for v in pairs)
        return call(b, name, sums.type, sums, *halves)

    return lambda b, *vectors: _by_register(b, lanes, lambda *v: on_register(b, *v), *vectors)


FORMS = {
    "+avx512bf16": _instruction("llvm.x86.avx512bf16.dpbf16ps.512", 16),
    "+bf16": _instruction("llvm.aarch64.neon.bfdot.v4f32.v8bf16", 4),
}


def best_form(features: set[str]) -> Form:
    """The quickest form for a CPU with these features."""
    return next((form for feature, form in FORMS.items() if feature in features), portable)


def beats_float32(features: set[str], platform: str = sys.platform) -> bool:
    """Whether the CPU's form is quicker than its float32. On AMD's and Arm's cores it is twice as
    quick, but on Intel's and Apple's it is slower. Of the x86 makers, only AMD has SSE4a."""
    return {"+avx512bf16", "+sse4a"} <= features or ("+bf16" in features and platform != "darwin")


FORM = best_form(FEATURES)


# These take weights of any dense dtype. Activations are a float32 in each word, or a pair.


def _is_pair(p: Address) -> bool:
    return p.dtype in (PAIR, AMX_PAIR)


def _load_pairs(b: Any, p: Address) -> Any:
    return b.load(b.bitcast(p.value, FLOATS.as_pointer()), align=1)


@intrinsic(types.int64)
def per_word(b: Any, weights: Address) -> Any:
    """How many columns one element of the weights holds."""
    return I64(2 if _is_pair(weights) else 1)


@intrinsic(lambda weights, first, second: first if weights.dtype.bitwidth == 16 else second)
def if_16_bits(b: Any, weights: Address, first: Any, second: Any) -> Any:
    """The first of two helpers if the weights need widening. Only the chosen one is compiled."""
    return first if weights.dtype.bitwidth == 16 else second


@intrinsic(lambda tile, *_: tile)
def add_tokens(b: Any, tile: Any, x: Address, stride: Any, weights: Address) -> Any:
    """To each row of a tile, add one vector of weights times the row's own word of x."""
    if not _is_pair(weights):
        return add_outer(b, tile, x, stride, load_shuffled(b, weights))
    pairs, rows = _load_pairs(b, weights), _rows(b, tile, x, stride)
    sums = [FORM(b, row, pairs, spread(b, b.load(place.value))) for row, place in rows]
    return cgutils.pack_array(b, sums)


@intrinsic(lambda tile, *_: tile)
def add_panels(b: Any, tile: Any, weights: Address, stride: Any, x: Any) -> Any:
    """To each row of a tile, add the row's own vector of weights times one word of x."""
    if not _is_pair(weights):
        return add_shuffled(b, tile, weights, stride, x)
    pair, rows = splat(b, x), _rows(b, tile, weights, stride)
    return cgutils.pack_array(b, [FORM(b, row, _load_pairs(b, place), pair) for row, place in rows])
