"""What the dense and the quantised matrix products share: their operands, and their last step."""

from typing import Any, NamedTuple

import numpy as np

from llm_from_scratch.kernels.simd.language.compiler import helper
from llm_from_scratch.kernels.simd.language.lanes import LANES
from llm_from_scratch.kernels.simd.language.vectors import load, pointer, store, unshuffle
from llm_from_scratch.kernels.simd.ops.silu_mul import silu

TASKS_PER_THREAD = 4  # so that a fast core can take over from a slow one

PLAIN, ADD, GATE = range(3)  # the result is: product, other + product, silu(other) * product


class Operands(NamedTuple):
    """A product as Python describes it to a kernel. A name that ends in `_at` is an address.

    The fields are passed as a plain tuple, since a named one triples the cost of numba's dispatch.
    """

    panels_at: int
    gate_at: int  # the gate's panels, or 0 if this call computes no gate
    other_at: int
    out_at: int
    finish: int
    tokens: int
    width: int
    outputs: int
    stride: int  # between the rows of out, and of other


class Product(NamedTuple):
    """out [tokens, outputs], from x [tokens, width], panels, and `other`, which is like out."""

    x: Any
    panels: Any
    other: Any
    out: Any
    finish: int | np.int64
    tokens: int
    width: int
    outputs: int
    stride: int  # between the rows of out, and of other


@helper
def open_products(x: Any, operands: Operands, dtype: Any) -> tuple[Product, Product]:
    """The product that `operands` describes, and the gate's, which must come before it."""
    panels_at, gate_at, other_at, out_at, finish = operands[:5]
    other, out = pointer(other_at, np.float32), pointer(out_at, np.float32)
    return (
        Product(x, pointer(panels_at, dtype), other, out, finish, *operands[5:]),
        Product(x, pointer(gate_at, dtype), other, other, np.int64(PLAIN), *operands[5:]),
    )


@helper
def count_panels(p: Product) -> int:
    return (p.outputs + LANES - 1) // LANES


@helper
def chunk_range(count: int, index: int, chunks: int) -> tuple[int, int]:
    """The start and the end of one of several nearly equal chunks of `count` things."""
    return count * index // chunks, count * (index + 1) // chunks


@helper
def combine(how: int, product: Any, other: Any, count: int) -> Any:
    """A vector of results, from the product's and from `count` numbers at `other`."""
    if how == ADD:
        return product + load(other, count)
    if how == GATE:
        return silu(load(other, count)) * product
    return product


@helper
def finish(p: Product, sums: Any, token: int, panel: int) -> None:
    """Write one token's outputs for one panel."""
    at, count = token * p.stride + panel * LANES, p.outputs - panel * LANES
    result = combine(p.finish, unshuffle(load(sums), p.panels), p.other + at, count)
    store(p.out + at, result, count)
