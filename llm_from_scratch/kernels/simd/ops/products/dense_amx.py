"""One block of activations times one block of a panel, on AMX.

AMX wants its right operand as [pairs, outputs], which is how a panel of pairs is stored. A panel
is two registers wide, and a tile two high, so each register that is loaded serves two products.
"""

from typing import Any

from llm_from_scratch.kernels.simd.language.amx import (
    SIDE,
    add_matrix_product,
    configure_matrices,
    load_matrix,
    release_matrices,
    store_matrix,
)
from llm_from_scratch.kernels.simd.language.compiler import helper
from llm_from_scratch.kernels.simd.language.lanes import LANES
from llm_from_scratch.kernels.simd.language.vectors import prefetch_far
from llm_from_scratch.kernels.simd.ops.products.dense_rows import STRIDE

UPPER_LEFT, UPPER_RIGHT, LOWER_LEFT, LOWER_RIGHT = range(4)  # the registers for the sums,
UPPER, LOWER, LEFT, RIGHT = range(4, 8)  # and those for the activations and the weights


@helper
def amx_block(sums: Any, x: Any, weights: Any, rows: int, depth: int, ahead: Any) -> None:
    """`vector_block`, for rows and a depth that are multiples of SIDE."""
    tiles = (rows + 2 * SIDE - 1) // (2 * SIDE)
    configure_matrices()
    for row in range(0, rows, 2 * SIDE):
        upper, lower, tall = sums + row * LANES, sums + (row + SIDE) * LANES, rows - row > SIDE
        load_matrix(UPPER_LEFT, upper, LANES)
        load_matrix(UPPER_RIGHT, upper + SIDE, LANES)
        if tall:
            load_matrix(LOWER_LEFT, lower, LANES)
            load_matrix(LOWER_RIGHT, lower + SIDE, LANES)
        for i in range(0, depth, SIDE):
            load_matrix(UPPER, x + row * STRIDE + i, STRIDE)
            load_matrix(LEFT, weights + i * LANES, LANES)
            add_matrix_product(UPPER_LEFT, UPPER, LEFT)
            load_matrix(RIGHT, weights + i * LANES + SIDE, LANES)
            add_matrix_product(UPPER_RIGHT, UPPER, RIGHT)
            if tall:
                load_matrix(LOWER, x + (row + SIDE) * STRIDE + i, STRIDE)
                add_matrix_product(LOWER_LEFT, LOWER, LEFT)
                add_matrix_product(LOWER_RIGHT, LOWER, RIGHT)
            for _ in range(0, SIDE, tiles):
                prefetch_far(ahead)
                ahead = ahead + LANES
        store_matrix(UPPER_LEFT, upper, LANES)
        store_matrix(UPPER_RIGHT, upper + SIDE, LANES)
        if tall:
            store_matrix(LOWER_LEFT, lower, LANES)
            store_matrix(LOWER_RIGHT, lower + SIDE, LANES)
    release_matrices()
