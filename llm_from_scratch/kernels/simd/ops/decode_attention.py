"""Attention for sequences with one query, whose time goes on reading the cache.

A task takes a split of one sequence's keys, for all heads, so that it reads whole blocks and one
sequence can keep every core busy. The splits' results are merged as in an online softmax.
"""

import math
from typing import Any

import numpy as np

from llm_from_scratch.kernels.simd.language.compiler import helper, kernel
from llm_from_scratch.kernels.simd.language.lanes import LANES
from llm_from_scratch.kernels.simd.language.parallel import count_threads, parallel
from llm_from_scratch.kernels.simd.language.vectors import (
    add_inner,
    add_outer,
    allocate,
    exp,
    free,
    lane_max,
    lane_sum,
    load,
    load_tile,
    maximum,
    prefetch,
    splat,
    stack,
    store,
    store_sums,
    store_tile,
    zero_tile,
)
from llm_from_scratch.kernels.simd.ops.pages import (
    Pages,
    count_queries,
    locate,
    most_queries,
    open_pages,
)

SPLIT = 128  # the most keys in a task
HEADS = 4  # of one group at once, which share each load of a key or value
AHEAD = 8  # tokens between the one being fetched and the one being used
PLACES = SPLIT + AHEAD


@helper
def _padded(pages: Pages) -> tuple[int, int]:
    """The heads in a group and the size of a head, rounded up to whole tiles and vectors."""
    group = pages.heads // pages.kv_heads
    return (group + HEADS - 1) // HEADS * HEADS, (pages.head_dim + LANES - 1) // LANES * LANES


@helper
def _score(pages: Pages, q: Any, places: Any, keys: int, scores: Any) -> None:
    """scores [rows, SPLIT] = q [rows, dim] . each key. A row is a head, or padding."""
    group, dim = _padded(pages)
    for key in range(keys):
        k, later = pages.k_cache + places[key], pages.k_cache + places[key + AHEAD]
        for kv_head in range(pages.kv_heads):
            head = kv_head * pages.head_dim
            for row in range(kv_head * group, (kv_head + 1) * group, HEADS):
                sums = zero_tile(HEADS)
                for i in range(0, dim, LANES):
                    prefetch(later + head + i)
                    part = load(k + head + i, pages.head_dim - i)
                    sums = add_inner(sums, q + row * dim + i, dim, part)
                store_sums(scores + row * SPLIT + key, SPLIT, sums)


@helper
def _exponentiate(scores: Any, keys: int) -> tuple[float, float]:
    """Replace each score by exp(score - top). Return top, the highest, and their new total."""
    for key in range(keys, (keys + LANES - 1) // LANES * LANES):
        scores[key] = -math.inf
    tops, totals = splat(-math.inf), splat(0.0)
    for key in range(0, keys, LANES):
        tops = maximum(tops, load(scores + key))
    top = lane_max(tops)
    for key in range(0, keys, LANES):
        powers = exp(load(scores + key) - top)
        store(scores + key, powers)
        totals += powers
    return top, lane_sum(totals)


@helper
def _weigh_values(pages: Pages, powers: Any, places: Any, keys: int, acc: Any) -> None:
    """acc [rows, dim] = powers [rows, SPLIT] @ the values."""
    group, dim = _padded(pages)
    for first in range(0, keys, AHEAD):
        for kv_head in range(pages.kv_heads):
            v = pages.v_cache + kv_head * pages.head_dim
            for row in range(kv_head * group, (kv_head + 1) * group, HEADS):
                for i in range(0, dim, LANES):
                    sums = zero_tile(HEADS)
                    if first:
                        sums = load_tile(sums, acc + row * dim + i, dim)
                    for key in range(first, min(first + AHEAD, keys)):
                        prefetch(v + places[key + AHEAD] + i)
                        part = load(v + places[key] + i, pages.head_dim - i)
                        sums = add_outer(sums, powers + row * SPLIT + key, SPLIT, part)
                    store_tile(acc + row * dim + i, dim, sums)


@helper
def _attend(pages: Pages, sequence: int, first: int, keys: int, scratch: Any, result: Any) -> None:
    """One split. Its result is each row's acc [rows, dim], then its top and total [rows, 2]."""
    group, dim = _padded(pages)
    rows, real_group = pages.kv_heads * group, pages.heads // pages.kv_heads
    q, scores = scratch, scratch + rows * dim
    query = pages.q + pages.query_starts[sequence] * pages.q_stride
    scale = 1 / math.sqrt(pages.head_dim)
    for row in range(rows):
        head = query + (row // group * real_group + row % group) * pages.head_dim
        size = pages.head_dim if row % group < real_group else 0
        for i in range(0, dim, LANES):
            store(q + row * dim + i, load(head + i, size - i) * scale)

    places = stack(PLACES, np.int64)
    locate(pages, sequence, first, keys, places)
    for i in range(AHEAD):  # there is nothing to fetch past the end
        places[keys + i] = places[keys - 1]
    _score(pages, q, places, keys, scores)
    for row in range(rows):
        if row % group < real_group:
            statistics = result + rows * dim + 2 * row
            statistics[0], statistics[1] = _exponentiate(scores + row * SPLIT, keys)
    _weigh_values(pages, scores, places, keys, result)


@helper
def _merge(pages: Pages, sequence: int, results: Any, splits: int, size: int) -> None:
    """Combine the results of a sequence's splits, which lie `size` apart."""
    group, dim = _padded(pages)
    real_group = pages.heads // pages.kv_heads
    for head in range(pages.heads):
        row = head // real_group * group + head % real_group
        statistics = results + pages.kv_heads * group * dim + 2 * row
        top, total = statistics[0], 0.0
        for at in range(0, splits * size, size):
            top = max(top, statistics[at])
        for at in range(0, splits * size, size):
            statistics[at] = math.exp(statistics[at] - top)  # from here on, the split's weight
            total += statistics[at] * statistics[at + 1]
        out = pages.out + (pages.query_starts[sequence] * pages.heads + head) * pages.head_dim
        for i in range(0, dim, LANES):
            acc = splat(0.0)
            for at in range(0, splits * size, size):
                acc += statistics[at] * load(results + at + row * dim + i)
            store(out + i, acc / total, pages.head_dim - i)


@helper
def _count_splits(pages: Pages, sequence: int, threads: int) -> int:
    if count_queries(pages, sequence) != 1:
        return 0
    keys: int = min(pages.context_lens[sequence], pages.window)
    splits = (keys + SPLIT - 1) // SPLIT
    if pages.sequences < threads:  # the same number for each thread, unless they would be tiny
        splits = min((splits + threads - 1) // threads * threads, (keys + 15) // 16)
    return splits


@helper
def _task(task: int, pages: Pages, threads: int, results: Any, size: int) -> None:
    sequence, split = np.int64(0), task
    while split >= _count_splits(pages, sequence, threads):
        split -= _count_splits(pages, sequence, threads)
        sequence += 1
    splits = _count_splits(pages, sequence, threads)
    length = pages.context_lens[sequence]
    keys = min(length, pages.window)
    first, end = keys * split // splits, keys * (split + 1) // splits
    group, dim = _padded(pages)
    scratch = allocate(pages.kv_heads * group * (dim + SPLIT))
    _attend(pages, sequence, length - keys + first, end - first, scratch, results + task * size)
    free(scratch)


@kernel
def decode_attention_kernel(pool: int, numbers: Any, dtype: Any) -> int:
    """Attend for the sequences with one query, and zero the other rows. Return `most_queries`."""
    pages = open_pages(numbers, dtype)
    most: int = most_queries(pages)
    if most < 0:
        return most
    count = pages.tokens * pages.heads * pages.head_dim
    for i in range(0, count, LANES):
        store(pages.out + i, splat(0.0), count - i)
    tasks, threads = 0, count_threads(pool)
    for sequence in range(pages.sequences):
        tasks += _count_splits(pages, sequence, threads)
    group, dim = _padded(pages)
    size = pages.kv_heads * group * (dim + 4)
    results = allocate(tasks * size)
    parallel(pool, tasks, _task, pages, threads, results, size)
    merged = 0
    for sequence in range(pages.sequences):
        splits = _count_splits(pages, sequence, threads)
        if splits:
            _merge(pages, sequence, results + merged * size, splits, size)
            merged += splits
    free(results)
    return most
