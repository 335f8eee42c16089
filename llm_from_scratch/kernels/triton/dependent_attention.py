"""Paged attention with programmatic dependent launch: each kernel waits, and is then the core's."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from llm_from_scratch.core.kernels.triton.dependent_launch import supports_pdl, wait_for_inputs
from llm_from_scratch.core.kernels.triton.paged_attention import (
    paged_arguments,
    paged_attention_kernel,
)
from llm_from_scratch.core.kernels.triton.split_attention import (
    combine_splits_kernel,
    plan_combine,
    should_split,
    split_attention_kernel,
)
from llm_from_scratch.kernels.triton.wide_heads import plan_paged, plan_split


@triton.jit(do_not_specialize=["table_stride"])
def dependent_paged_kernel(
    q_ptr: tl.tensor, k_cache_ptr: tl.tensor, v_cache_ptr: tl.tensor, out_ptr: tl.tensor,
    tables_ptr: tl.tensor, query_starts_ptr: tl.tensor, context_lens_ptr: tl.tensor,
    q_stride: int, q_head_stride: int, table_stride: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:  # fmt: skip
    wait_for_inputs(launch_pdl)
    paged_attention_kernel(
        q_ptr, k_cache_ptr, v_cache_ptr, out_ptr,
        tables_ptr, query_starts_ptr, context_lens_ptr, q_stride, q_head_stride, table_stride,
        KV_HEADS, GROUP, HEAD_DIM, BLOCK_SIZE, TILE_ROWS, TILE_KEYS, TILE_DIM,
    )  # fmt: skip


@triton.jit(do_not_specialize=["table_stride"])
def dependent_split_kernel(
    q_ptr: tl.tensor, k_cache_ptr: tl.tensor, v_cache_ptr: tl.tensor,
    parts_ptr: tl.tensor, logsumexp_ptr: tl.tensor,
    tables_ptr: tl.tensor, query_starts_ptr: tl.tensor, context_lens_ptr: tl.tensor,
    q_stride: int, q_head_stride: int, table_stride: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:  # fmt: skip
    wait_for_inputs(launch_pdl)
    split_attention_kernel(
        q_ptr, k_cache_ptr, v_cache_ptr, parts_ptr, logsumexp_ptr,
        tables_ptr, query_starts_ptr, context_lens_ptr, q_stride, q_head_stride, table_stride,
        KV_HEADS, GROUP, HEAD_DIM, BLOCK_SIZE, TILE_ROWS, TILE_KEYS, TILE_DIM,
    )  # fmt: skip


@triton.jit(do_not_specialize=["splits"])
def dependent_combine_kernel(
    parts_ptr: tl.tensor, logsumexp_ptr: tl.tensor, out_ptr: tl.tensor, splits: int,
    HEAD_DIM: tl.constexpr, TILE_SPLITS: tl.constexpr, TILE_DIM: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:  # fmt: skip
    wait_for_inputs(launch_pdl)
    combine_splits_kernel(
        parts_ptr, logsumexp_ptr, out_ptr, splits, HEAD_DIM, TILE_SPLITS, TILE_DIM
    )


def launch_attention(
    paged_kernel: Any, split_kernel: Any, q: Tensor, k_cache: Tensor, v_cache: Tensor,
    block_tables: Tensor, query_starts: Tensor, context_lens: Tensor, max_query_len: int,
    pdl: bool, **constants: int,
) -> Tensor:  # fmt: skip
    """The core's `cached_attention`, by kernels that also take `launch_pdl` and the constants."""
    out, sequences, pdl = q.new_empty(q.shape), len(context_lens), pdl and supports_pdl(q)
    if not len(q):
        return out
    where = paged_arguments(q, k_cache, block_tables, query_starts, context_lens)
    if not should_split(k_cache, sequences, max_query_len):
        grid, tiles = plan_paged(q, k_cache, sequences, max_query_len)
        paged_kernel[grid](q, k_cache, v_cache, out, *where, **tiles, **constants, launch_pdl=pdl)
        return out
    grid, tiles, partials = plan_split(q, k_cache, sequences)
    split_kernel[grid](q, k_cache, v_cache, *partials, *where, **tiles, **constants, launch_pdl=pdl)
    rows, sizes = plan_combine(partials[0])
    dependent_combine_kernel[rows](*partials, out, *sizes, launch_pdl=pdl)
    return out


def dependent_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor,
    block_tables: Tensor, query_starts: Tensor, context_lens: Tensor, max_query_len: int,
    pdl: bool = True,
) -> Tensor:  # fmt: skip
    """`paged_attention`, whose launches with `pdl` start early on the cards that can."""
    return launch_attention(
        dependent_paged_kernel, dependent_split_kernel,
        q, k_cache, v_cache, block_tables, query_starts, context_lens, max_query_len, pdl,
    )  # fmt: skip
