"""The matrix product on quantised panels."""

from typing import Any

import numpy as np

from llm_from_scratch.kernels.simd.language.compiler import helper, kernel
from llm_from_scratch.kernels.simd.language.lanes import LANES
from llm_from_scratch.kernels.simd.language.parallel import count_threads, parallel
from llm_from_scratch.kernels.simd.language.vectors import (
    allocate,
    free,
    load_tile,
    pointer,
    splat,
    stack,
    store,
    store_tile,
    zero_tile,
)
from llm_from_scratch.kernels.simd.ops.products.blocks import STRIP
from llm_from_scratch.kernels.simd.ops.products.product import (
    TASKS_PER_THREAD,
    Operands,
    Product,
    chunk_range,
    count_panels,
    finish,
    open_products,
)
from llm_from_scratch.kernels.simd.ops.products.strips import (
    EXPANDED,
    ROUNDED,
    add_block,
    add_expanded,
    block_columns,
    block_size,
    expand_block,
    round_strip,
)
from llm_from_scratch.kernels.simd.ops.rms_norm import normalise

AHEAD = 4096  # bytes being fetched past the whole block, which is not read in order
TOKENS = 128  # in one pass over the weights
TILE = 4  # tokens at once, which share each load of a weight
COLUMNS = 512  # expanded at a time: few enough to stay in the first-level cache
SUMS, WIDE = TOKENS * LANES, COLUMNS // STRIP * EXPANDED


@helper
def _one_token(p: Product, dtype: Any, panel: int, sums: Any) -> None:
    """One panel, straight from its blocks. Memory sets the pace."""
    blocks, size = p.width // block_columns(dtype), block_size(dtype)
    total, step = splat(0.0), block_columns(dtype) // STRIP * ROUNDED
    for block in range(blocks):
        weights = p.panels + (panel * blocks + block) * size
        total = add_block(dtype, total, weights, size + AHEAD, p.x + block * step)
    store(sums, total)
    finish(p, sums, np.int64(0), panel)


@helper
def _tile(tile: Any, dtype: Any, sums: Any, wide: Any, strips: int, x: Any, stride: int) -> None:
    tile = load_tile(tile, sums, LANES)
    for strip in range(strips):
        tile = add_expanded(dtype, tile, wide + strip * EXPANDED, x + strip * ROUNDED, stride)
    store_tile(sums, LANES, tile)


@helper
def _many_tokens(
    p: Product, dtype: Any, panel: int, first: int, tokens: int, sums: Any, wide: Any
) -> None:
    """One panel, for up to TOKENS tokens, which share the work of decoding it."""
    columns, size, stride = block_columns(dtype), block_size(dtype), p.width // STRIP * ROUNDED
    block = p.panels + panel * (p.width // columns) * size
    for token in range(tokens):
        store(sums + token * LANES, splat(0.0))
    for start in range(0, p.width // STRIP, COLUMNS // STRIP):
        strips = min(COLUMNS // STRIP, p.width // STRIP - start)
        for strip in range(0, strips, columns // STRIP):
            expand_block(dtype, block, COLUMNS // columns * size, wide + strip * EXPANDED)
            block = block + size
        x, tiled = p.x + first * stride + start * ROUNDED, tokens - tokens % TILE
        for row in range(0, tiled, TILE):
            _tile(
                zero_tile(TILE), dtype, sums + row * LANES, wide, strips, x + row * stride, stride
            )
        for row in range(tiled, tokens):
            _tile(zero_tile(1), dtype, sums + row * LANES, wide, strips, x + row * stride, stride)
    for token in range(tokens):
        finish(p, sums + token * LANES, first + token, panel)


@helper
def _task(task: int, x: Any, operands: Operands, dtype: Any, passes: int, chunks: int) -> None:
    product, gate = open_products(x, operands, np.uint8)
    sums, wide = stack(SUMS, np.float32), stack(WIDE, np.float32)
    first, end = chunk_range(product.tokens, task // chunks, passes)
    for turn in range(0 if operands.gate_at else 1, 2):  # a task needs only its part of the gate
        p = product if turn else gate
        for panel in range(*chunk_range(count_panels(p), task % chunks, chunks)):
            if p.tokens == 1:
                _one_token(p, dtype, panel, sums)
            else:
                _many_tokens(p, dtype, panel, first, end - first, sums, wide)


@helper
def _round(
    task: int, dtype: Any, x: Any, norm_at: int, eps: float, out: Any, tokens: int, width: int
) -> None:
    """Round some rows of x, after their norm if there is one."""
    normed = allocate(width)
    for token in range(8 * task, min(8 * task + 8, tokens)):
        row = x + token * width
        if norm_at:
            normalise(row, pointer(norm_at, np.float32), eps, normed, np.int64(1), width)
            row = normed
        for strip in range(width // STRIP):
            round_strip(
                dtype, row + strip * STRIP, out + (token * width // STRIP + strip) * ROUNDED
            )
    free(normed)


@kernel
def block_product_kernel(
    pool: int, x_at: int, norm_at: int, eps: float, fields: Any, dtype: Any
) -> None:
    """As `dense_product_kernel`, but `dtype` is a layout's."""
    operands = Operands(*fields)
    x, tokens, width = pointer(x_at, np.float32), operands.tokens, operands.width
    rounded = allocate(tokens * width // STRIP * ROUNDED)
    parallel(pool, (tokens + 7) // 8, _round, dtype, x, norm_at, eps, rounded, tokens, width)
    passes, chunks = (tokens + TOKENS - 1) // TOKENS, count_threads(pool) * TASKS_PER_THREAD
    parallel(pool, passes * chunks, _task, rounded, operands, dtype, passes, chunks)
    free(rounded)
