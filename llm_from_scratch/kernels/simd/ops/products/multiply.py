"""The innermost loop of a matrix product, on operands of any layout.

dense_tiles.py has the same loop for activations that were laid out for it.
"""

from typing import Any

from llm_from_scratch.kernels.simd.language.compiler import helper
from llm_from_scratch.kernels.simd.language.lanes import LANES
from llm_from_scratch.kernels.simd.language.vectors import (
    add_outer,
    load_shuffled,
    load_tile,
    prefetch,
    store_tile,
    zero_tile,
)

TILE = 6  # rows at once: with one row of b and one number of a, their sums fill the registers
AHEAD = 1024  # elements of b between the one being fetched and the one being used


@helper
def _tile(sums: Any, out: Any, a: Any, stride: int, step: int, b: Any, depth: int) -> None:
    sums = load_tile(sums, out, LANES)
    for i in range(depth):
        prefetch(b + i * LANES + AHEAD)
        sums = add_outer(sums, a + i * step, stride, load_shuffled(b + i * LANES))
    store_tile(out, LANES, sums)


@helper
def multiply(out: Any, a: Any, stride: int, step: int, b: Any, rows: int, depth: int) -> None:
    """out [rows, LANES] += a [rows, depth] @ b [depth, LANES], in `load_shuffled`'s order.

    Element [row, i] of a is at row * stride + i * step.
    """
    row = 0
    for tiles_left in range((rows + TILE - 1) // TILE, 0, -1):
        count = (rows - row) // tiles_left  # even sizes, since a tile of one row is slow
        arguments = out + row * LANES, a + row * stride, stride, step, b, depth
        if count == 6:
            _tile(zero_tile(6), *arguments)
        elif count == 5:
            _tile(zero_tile(5), *arguments)
        elif count == 4:
            _tile(zero_tile(4), *arguments)
        elif count == 3:
            _tile(zero_tile(3), *arguments)
        elif count == 2:
            _tile(zero_tile(2), *arguments)
        else:
            _tile(zero_tile(1), *arguments)
        row += count
