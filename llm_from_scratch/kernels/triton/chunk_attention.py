"""Paged attention for a few queries in each sequence, such as a draft, split along the context.

The core splits only a decode step. Unsplit, one sequence's chunk has a program for each KV head,
which walks the whole context while most of the card is idle.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm_from_scratch.core.kernels.triton.dependent_launch import supports_pdl, wait_for_inputs
from llm_from_scratch.core.kernels.triton.few_tokens import REGISTERS
from llm_from_scratch.core.kernels.triton.heads import store_heads
from llm_from_scratch.core.kernels.triton.online_softmax import (
    softmax_finish,
    softmax_start,
    softmax_step,
)
from llm_from_scratch.core.kernels.triton.paged_attention import (
    load_cached,
    load_queries,
    paged_arguments,
)
from llm_from_scratch.core.kernels.triton.split_attention import (
    count_splits,
    plan_combine,
    split_range,
)
from llm_from_scratch.kernels.triton.dependent_attention import dependent_combine_kernel
from llm_from_scratch.kernels.triton.int8_attention import EVERY_KEY, int8_attention_kernel
from llm_from_scratch.kernels.triton.int8_write_cache import require_int8
from llm_from_scratch.kernels.triton.wide_heads import attention_tiles

FEW_QUERIES = 16


@triton.jit(do_not_specialize=["table_stride"])
def chunk_attention_kernel(
    q_ptr: tl.tensor, k_cache_ptr: tl.tensor, v_cache_ptr: tl.tensor,
    parts_ptr: tl.tensor, logsumexp_ptr: tl.tensor,
    tables_ptr: tl.tensor, query_starts_ptr: tl.tensor, context_lens_ptr: tl.tensor,
    q_stride: int, q_head_stride: int, table_stride: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr,
    WINDOW: tl.constexpr, launch_pdl: tl.constexpr = False,
) -> None:  # fmt: skip
    """One program serves TILE_ROWS rows of one KV head, over a split of the keys that they see."""
    wait_for_inputs(launch_pdl)
    first_row, kv_head = tl.program_id(0) // KV_HEADS * TILE_ROWS, tl.program_id(0) % KV_HEADS
    split, sequence = tl.program_id(1), tl.program_id(2)
    first_token = tl.load(query_starts_ptr + sequence)
    queries = tl.load(query_starts_ptr + sequence + 1) - first_token
    if first_row >= queries * GROUP:
        return
    keys = tl.load(context_lens_ptr + sequence)
    table_ptr = tables_ptr + sequence.to(tl.int64) * table_stride
    q, query, place = load_queries(
        q_ptr, q_stride, q_head_stride, first_token, queries, kv_head,
        first_row + tl.arange(0, TILE_ROWS), KV_HEADS, GROUP, HEAD_DIM, TILE_DIM,
    )  # fmt: skip

    position = keys - queries + query
    oldest = tl.maximum(tl.min(position) + 1 - WINDOW, 0)
    first, end = split_range(tl.minimum(tl.max(position) + 1, keys) - oldest, TILE_KEYS)
    top, total, acc = softmax_start(TILE_ROWS, TILE_DIM)
    top = tl.maximum(top, -3e38)  # finite, since an early query may see nothing of a late split
    for start in range(oldest + first, oldest + end, TILE_KEYS):
        key = start + tl.arange(0, TILE_KEYS)
        k, v = load_cached(
            k_cache_ptr, v_cache_ptr, table_ptr, kv_head, key, key < oldest + end,
            KV_HEADS, HEAD_DIM, BLOCK_SIZE, TILE_DIM,
        )  # fmt: skip
        age = position[:, None] - key[None, :]
        visible = (age >= 0) & (age < WINDOW)
        top, total, acc = softmax_step(top, total, acc, q, k, v, visible, HEAD_DIM)

    part = place * tl.num_programs(1) + split
    store_heads(parts_ptr + part * HEAD_DIM, query < queries, softmax_finish(total, acc), HEAD_DIM)
    tl.store(logsumexp_ptr + part, top + tl.log(total), mask=query < queries)


def count_chunk_splits(q: Tensor, k_cache: Tensor, sequences: int, max_query_len: int) -> int:
    """Splits for each context. A graph does not know how many of its sequences will be empty.

    Too few splits leave the card idle, and too many start programs only to end them. So this takes
    the geometric mean of the fewest sequences that could hold the tokens, and all of them.
    """
    return count_splits(k_cache, math.isqrt(triton.cdiv(len(q), max_query_len) * sequences))


def is_short(q: Tensor, k_cache: Tensor, sequences: int, max_query_len: int) -> bool:
    """Whether this is a batch of short chunks that is too small to fill the card."""
    few = 1 < max_query_len <= FEW_QUERIES
    return few and count_chunk_splits(q, k_cache, sequences, max_query_len) > 1


def chunk_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor,
    block_tables: Tensor, query_starts: Tensor, context_lens: Tensor, max_query_len: int,
    window: int = EVERY_KEY, pdl: bool = False,
) -> Tensor:  # fmt: skip
    """`paged_attention`, or with a window `window_attention`, over caches of any dtype."""
    (tokens, heads, head_dim), kv_heads, sequences = q.shape, k_cache.shape[2], len(context_lens)
    kernel, out, pdl = chunk_attention_kernel, q.new_empty(q.shape), pdl and supports_pdl(q)
    if int8 := k_cache.dtype == torch.int8:
        require_int8(k_cache, v_cache, head_dim)
        kernel = int8_attention_kernel  # which takes any queries and any splits already
    if not tokens:
        return out
    where = paged_arguments(q, k_cache[..., :head_dim], block_tables, query_starts, context_lens)
    splits = count_chunk_splits(q, k_cache, sequences, max_query_len)
    # A tall tile loads each key once for a whole draft, but wide int8 heads would make it spill.
    tiles = attention_tiles(q, decode=heads == kv_heads or (int8 and head_dim > 64))
    if int8:  # or on sm_100 the assembler spills, to fit one more program
        tiles["maxnreg"] = REGISTERS
    row_tiles = triton.cdiv(max_query_len * heads // kv_heads, tiles["TILE_ROWS"])
    parts = q.new_empty(tokens, heads, splits, head_dim, dtype=torch.float32)
    partials = parts, parts.new_empty(tokens, heads, splits)
    kernel[(row_tiles * kv_heads, splits, sequences)](
        q, k_cache, v_cache, *partials, *where, **tiles, WINDOW=window, launch_pdl=pdl
    )
    rows, sizes = plan_combine(parts)
    dependent_combine_kernel[rows](*partials, out, *sizes, launch_pdl=pdl)
    return out
