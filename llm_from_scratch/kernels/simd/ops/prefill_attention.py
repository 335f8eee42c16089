"""Attention for sequences with several queries, whose time goes on arithmetic.

This is flash attention with a query in each lane, so the softmax never works across lanes. A row
is one query of one head, and the rows of a task all belong to one KV head.
"""

import math
from typing import Any

import numpy as np

from llm_from_scratch.kernels.simd.language.compiler import helper, kernel
from llm_from_scratch.kernels.simd.language.lanes import LANES
from llm_from_scratch.kernels.simd.language.parallel import parallel
from llm_from_scratch.kernels.simd.language.vectors import (
    allocate,
    exp,
    free,
    if_less,
    load,
    maximum,
    splat,
    stack,
    store,
)
from llm_from_scratch.kernels.simd.ops.pages import Pages, count_queries, locate, open_pages
from llm_from_scratch.kernels.simd.ops.products.multiply import multiply
from llm_from_scratch.kernels.simd.ops.write_cache import copy

ROWS = 256  # in a task: they share the work of gathering keys and values
KEYS = 48  # in a tile
SCORES = KEYS * LANES
LOWEST = -3e38  # the top before any key; finite, since a window may hide all of the first tile


@helper
def _attend_tile(k: Any, v: Any, first: int, keys: int, dim: int, window: int, state: Any) -> None:
    """Let LANES rows attend to k and v [keys, dim], which begin at position `first`.

    state is the rows' position, top and total, then q [dim] and acc [dim]: each a vector.
    """
    q, acc = state + 3 * LANES, state + (3 + dim) * LANES
    position, top = load(state), load(state + LANES)
    scores, one = stack(SCORES, np.float32), np.int64(1)
    for key in range(keys):
        store(scores + key * LANES, splat(0.0))
    multiply(scores, k, dim, one, q, keys, dim)
    new_top = top
    for key in range(keys):
        score = if_less(position, float(first + key), -math.inf, load(scores + key * LANES))
        score = if_less(float(first + key + window - 1), position, -math.inf, score)
        store(scores + key * LANES, score)
        new_top = maximum(new_top, score)
    rescale = exp(top - new_top)  # the earlier sums were relative to the old top
    total = load(state + 2 * LANES) * rescale
    for key in range(keys):
        power = exp(load(scores + key * LANES) - new_top)
        store(scores + key * LANES, power)
        total += power
    store(state + LANES, new_top)
    store(state + 2 * LANES, total)
    for i in range(0, dim * LANES, LANES):
        store(acc + i, load(acc + i) * rescale)
    multiply(acc, v, one, dim, scores, dim, keys)


@helper
def _attend(pages: Pages, sequence: int, kv_head: int, first_row: int, rows: int) -> None:
    dim, group = pages.head_dim, pages.heads // pages.kv_heads
    start = pages.query_starts[sequence]
    cached = pages.context_lens[sequence] - count_queries(pages, sequence)
    vectors, size = (rows + LANES - 1) // LANES, (3 + 2 * dim) * LANES
    states = allocate(vectors * size + 2 * KEYS * dim)
    k = states + vectors * size
    v = k + KEYS * dim

    scale = np.float32(1 / math.sqrt(dim))
    for row in range(vectors * LANES):
        query, head = divmod(first_row + min(row, rows - 1), group)  # spare lanes repeat the last
        q = pages.q + (start + query) * pages.q_stride + (kv_head * group + head) * dim
        lane = states + row // LANES * size + row % LANES
        lane[0], lane[LANES], lane[2 * LANES] = cached + query, LOWEST, 0.0
        for i in range(dim):
            lane[(3 + i) * LANES], lane[(3 + dim + i) * LANES] = q[i] * scale, 0.0

    places = stack(KEYS, np.int64)
    end = cached + (first_row + rows - 1) // group + 1
    for first in range(max(cached + first_row // group + 1 - pages.window, 0), end, KEYS):
        keys = min(KEYS, end - first)
        locate(pages, sequence, first, keys, places)
        for key in range(keys):
            copy(pages.k_cache + places[key] + kv_head * dim, k + key * dim, dim)
            copy(pages.v_cache + places[key] + kv_head * dim, v + key * dim, dim)
        for vector in range(vectors):
            state = states + vector * size
            visible = min(keys, int(state[LANES - 1]) + 1 - first)  # to the last lane
            if visible > 0:
                _attend_tile(k, v, first, visible, dim, pages.window, state)

    for row in range(rows):
        query, head = divmod(first_row + row, group)
        out = pages.out + ((start + query) * pages.heads + kv_head * group + head) * dim
        lane = states + row // LANES * size + row % LANES
        scale = np.float32(1) / lane[2 * LANES]
        for i in range(dim):
            out[i] = lane[(3 + dim + i) * LANES] * scale
    free(states)


@helper
def _task(task: int, pages: Pages, parts: int) -> None:
    group = pages.heads // pages.kv_heads
    sequence, kv_head = divmod(task // parts, pages.kv_heads)
    first_row = (parts - 1 - task % parts) * ROWS  # the last rows see most keys, so go first
    queries = count_queries(pages, sequence)
    if queries > 1 and first_row < queries * group:
        _attend(pages, sequence, kv_head, first_row, min(ROWS, queries * group - first_row))


@kernel
def prefill_attention_kernel(pool: int, numbers: Any, dtype: Any, most_queries: int) -> None:
    """Attend for the sequences with more than one query."""
    pages = open_pages(numbers, dtype)
    parts = (most_queries * (pages.heads // pages.kv_heads) + ROWS - 1) // ROWS
    parallel(pool, pages.sequences * pages.kv_heads * parts, _task, pages, parts)
