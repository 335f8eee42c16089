"""The matrix product on panels of float32, float16 or bfloat16."""

from typing import Any

import numpy as np

from llm_from_scratch.kernels.simd.language.compiler import helper, kernel
from llm_from_scratch.kernels.simd.language.lanes import LANES
from llm_from_scratch.kernels.simd.language.parallel import count_threads, parallel
from llm_from_scratch.kernels.simd.language.vectors import (
    add_shuffled,
    allocate,
    free,
    load_shuffled,
    pointer,
    prefetch,
    prefetch_once,
    splat,
    stack,
    store,
    store_tile,
    zero_tile,
)
from llm_from_scratch.kernels.simd.ops.products.multiply import AHEAD, multiply
from llm_from_scratch.kernels.simd.ops.products.product import (
    TASKS_PER_THREAD,
    Operands,
    Product,
    chunk_range,
    count_panels,
    finish,
    open_products,
)
from llm_from_scratch.kernels.simd.ops.rms_norm import normalise

STREAMS = 4  # places in memory that one token reads at once: one alone cannot fill the bus
STREAM_AHEAD = 256  # elements between the one being fetched and the one being used
TOKENS = 96  # in one pass over the weights: few enough that their activations stay in the cache
WORTH_WIDENING = 24  # tokens, from which it pays to turn weights into float32 just once
COLUMNS = 1024  # widened at a time
SUMS = TOKENS * LANES


@helper
def _one_token(p: Product, panel: int, gap: int, sums: Any) -> None:
    """STREAMS panels that lie `gap` panels apart. Memory sets the pace."""
    weights, stride = p.panels + panel * p.width * LANES, gap * p.width * LANES
    tile = zero_tile(STREAMS)
    for i in range(p.width):
        for stream in range(STREAMS):
            prefetch_once(weights + (stream * stride + i * LANES + STREAM_AHEAD))
        tile = add_shuffled(tile, weights + i * LANES, stride, p.x[i])
    store_tile(sums, LANES, tile)
    for stream in range(STREAMS):
        finish(p, sums + stream * LANES, np.int64(0), panel + stream * gap)


@helper
def _many_tokens(p: Product, panel: int, first: int, tokens: int, sums: Any, wide: Any) -> None:
    """One panel, for up to TOKENS tokens. Arithmetic sets the pace."""
    x, weights, one = p.x + first * p.width, p.panels + panel * p.width * LANES, np.int64(1)
    for token in range(tokens):
        store(sums + token * LANES, splat(0.0))
    if tokens < WORTH_WIDENING:
        multiply(sums, x, p.width, one, weights, tokens, p.width)
    else:
        for start in range(0, p.width, COLUMNS):
            columns = min(COLUMNS, p.width - start)
            for i in range(columns):
                prefetch(weights + (start + i) * LANES + AHEAD)
                store(wide + i * LANES, load_shuffled(weights + (start + i) * LANES))
            multiply(sums, x + start, p.width, one, wide, tokens, columns)
    for token in range(tokens):
        finish(p, sums + token * LANES, first + token, panel)


@helper
def _task(task: int, x: Any, operands: Operands, dtype: Any, passes: int, chunks: int) -> None:
    product, gate = open_products(x, operands, dtype)
    gap = count_panels(product) // STREAMS if product.tokens == 1 else 0
    streamed, rest = gap * STREAMS, count_panels(product) - gap * STREAMS
    sums, wide = stack(SUMS, np.float32), allocate(COLUMNS * LANES)
    first, end = chunk_range(product.tokens, task // chunks, passes)
    for turn in range(0 if operands.gate_at else 1, 2):  # a task needs only its part of the gate
        p = product if turn else gate
        for panel in range(*chunk_range(gap, task % chunks, chunks)):
            _one_token(p, panel, gap, sums)
        for panel in range(*chunk_range(rest, task % chunks, chunks)):
            _many_tokens(p, streamed + panel, first, end - first, sums, wide)
    free(wide)


@kernel
def dense_product_kernel(
    pool: int, x_at: int, norm_at: int, eps: float, fields: Any, dtype: Any
) -> None:
    """The product of x, after its norm unless `norm_at` is 0, and some panels. See `Operands`."""
    operands = Operands(*fields)
    x, tokens, width = pointer(x_at, np.float32), operands.tokens, operands.width
    normed = allocate(tokens * width if norm_at else LANES)
    if norm_at:
        normalise(x, pointer(norm_at, np.float32), eps, normed, tokens, width)
    passes, chunks = (tokens + TOKENS - 1) // TOKENS, count_threads(pool) * TASKS_PER_THREAD
    parallel(
        pool, passes * chunks, _task, normed if norm_at else x, operands, dtype, passes, chunks
    )
    free(normed)
