"""Paged attention over an int8 cache, whose codes become floats only inside a program."""

import triton
import triton.language as tl
from torch import Tensor

from llm_from_scratch.core.kernels.triton.dependent_launch import supports_pdl, wait_for_inputs
from llm_from_scratch.core.kernels.triton.heads import load_heads, store_heads
from llm_from_scratch.core.kernels.triton.online_softmax import (
    softmax_finish,
    softmax_start,
    softmax_step,
)
from llm_from_scratch.core.kernels.triton.paged_attention import load_queries, paged_arguments
from llm_from_scratch.core.kernels.triton.split_attention import (
    plan_combine,
    should_split,
    split_range,
)
from llm_from_scratch.kernels.triton.dependent_attention import dependent_combine_kernel
from llm_from_scratch.kernels.triton.int8_write_cache import require_int8
from llm_from_scratch.kernels.triton.wide_heads import plan_paged, plan_split

EVERY_KEY = 2**30  # a window that hides nothing


@triton.jit
def load_dequantised(
    cache_ptr: tl.tensor, row: tl.tensor, wanted: tl.tensor,
    HEAD_DIM: tl.constexpr, TILE_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The heads in the cache's rows row [keys], as float32 [keys, TILE_DIM]."""
    starts = cache_ptr + row * (HEAD_DIM + 4)
    scale = tl.load((starts + HEAD_DIM).to(tl.pointer_type(tl.float32)), mask=wanted, other=0.0)
    return load_heads(starts, wanted, HEAD_DIM, TILE_DIM).to(tl.float32) * scale[:, None]


@triton.jit(do_not_specialize=["table_stride"])
def int8_attention_kernel(
    q_ptr: tl.tensor, k_cache_ptr: tl.tensor, v_cache_ptr: tl.tensor,
    out_ptr: tl.tensor, logsumexp_ptr: tl.tensor | None,
    tables_ptr: tl.tensor, query_starts_ptr: tl.tensor, context_lens_ptr: tl.tensor,
    q_stride: int, q_head_stride: int, table_stride: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr,
    WINDOW: tl.constexpr, launch_pdl: tl.constexpr = False,
) -> None:  # fmt: skip
    """One program serves TILE_ROWS rows of one KV head, over one split of the keys that they see.

    Where there is only one split, its result is the attention's, and needs no logsumexp.
    """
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
    top = tl.maximum(top, -3e38)  # finite, since a later row may see nothing in the first tile
    for start in range(oldest + first, oldest + end, TILE_KEYS):
        key = start + tl.arange(0, TILE_KEYS)
        wanted = key < oldest + end
        block = tl.load(table_ptr + key // BLOCK_SIZE, mask=wanted, other=0).to(tl.int64)
        row = (block * BLOCK_SIZE + key % BLOCK_SIZE) * KV_HEADS + kv_head
        k = load_dequantised(k_cache_ptr, row, wanted, HEAD_DIM, TILE_DIM)
        v = load_dequantised(v_cache_ptr, row, wanted, HEAD_DIM, TILE_DIM)
        age = position[:, None] - key[None, :]
        visible = (age >= 0) & (age < WINDOW)
        top, total, acc = softmax_step(top, total, acc, q, k, v, visible, HEAD_DIM)

    part = place * tl.num_programs(1) + split
    store_heads(out_ptr + part * HEAD_DIM, query < queries, softmax_finish(total, acc), HEAD_DIM)
    if logsumexp_ptr is not None:
        tl.store(logsumexp_ptr + part, top + tl.log(total), mask=query < queries)


def int8_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor,
    block_tables: Tensor, query_starts: Tensor, context_lens: Tensor, max_query_len: int,
    window: int = EVERY_KEY, pdl: bool = False,
) -> Tensor:  # fmt: skip
    """`paged_attention`, or with a window `window_attention`, over int8 caches."""
    require_int8(k_cache, v_cache, q.shape[2])
    out, sequences, pdl = q.new_empty(q.shape), len(context_lens), pdl and supports_pdl(q)
    if not len(q):
        return out
    codes = k_cache[..., : q.shape[2]]  # the shape that the core's planners expect
    where = paged_arguments(q, codes, block_tables, query_starts, context_lens)
    if split := should_split(codes, sequences, max_query_len):
        grid, tiles, results = plan_split(q, codes, sequences)
    else:
        (row_tiles, kv_heads, _), tiles = plan_paged(q, codes, sequences, max_query_len)
        grid, results = (row_tiles * kv_heads, 1, sequences), (out, None)
    int8_attention_kernel[grid](
        q, k_cache, v_cache, *results, *where, **tiles, WINDOW=window, launch_pdl=pdl
    )
    if split:
        rows, sizes = plan_combine(results[0])
        dependent_combine_kernel[rows](*results, out, *sizes, launch_pdl=pdl)
    return out
