"""A KV cache of 8-bit codes, and the two ops that must know it from one of floats.

Such a cache is int8 [blocks, block_size, kv_heads, head_dim + 4]. Each head of each token is its
head_dim codes and then the four bytes of a float32 scale. A value is its code times that scale.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.core.kernels import reference as core

SCALE_BYTES = 4


def quantise_heads(x: Tensor) -> Tensor:
    """x [..., head_dim] as int8 [..., head_dim + 4]. Each head's largest magnitude becomes 127.

    Ties round to even. A NaN or an infinity reaches the scale, so an overflow is not hidden.
    """
    x = x.float()
    amax = x.abs().amax(dim=-1, keepdim=True)
    top = torch.full_like(amax, 127)  # with a plain 127, PyTorch would round a reciprocal first
    codes = (x * (top / amax)).nan_to_num(0).clamp(-127, 127).round()  # 0 * (127 / 0) is NaN
    return torch.cat([codes.to(torch.int8), (amax / top).view(torch.int8)], dim=-1)


def dequantise_heads(stored: Tensor) -> Tensor:
    """The float32 values [..., head_dim] of int8 [..., head_dim + 4]."""
    scales = stored[..., -SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
    return stored[..., :-SCALE_BYTES] * scales.view(torch.float32)


def is_int8(k_cache: Tensor, v_cache: Tensor, head_dim: int) -> bool:
    """Whether the caches hold codes. If either does, both must have room for their scales."""
    if torch.int8 not in (k_cache.dtype, v_cache.dtype):
        return False
    for cache in (k_cache, v_cache):
        if cache.dtype != torch.int8 or cache.shape[-1] != head_dim + SCALE_BYTES:
            raise LLMError(
                f"For heads of {head_dim}, both int8 caches need a last dimension of "
                f"{head_dim + SCALE_BYTES}, but one is {cache.dtype} {list(cache.shape)}. Use the "
                "caches of llm_from_scratch.families.caches, which leave room for the scales."
            )
    return True


def write_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """The core's `write_cache`, for caches of floats or of codes."""
    if is_int8(k_cache, v_cache, k.shape[-1]):
        k, v = quantise_heads(k), quantise_heads(v)
    core.write_cache(k, v, k_cache, v_cache, slots)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    context_lens: Tensor,
    max_query_len: int,
    ragged_attention: Callable[..., Tensor] = core.ragged_attention,
) -> Tensor:
    """The core's `paged_attention`, for caches of floats or of codes."""

    def dequantising(q: Tensor, k: Tensor, v: Tensor, *where: Any) -> Tensor:
        # The gathered bytes come as numbers of q's dtype, which holds each of them exactly.
        k, v = (dequantise_heads(x.to(torch.int8)).to(q.dtype) for x in (k, v))
        return ragged_attention(q, k, v, *where)

    attend = dequantising if is_int8(k_cache, v_cache, q.shape[-1]) else ragged_attention
    return core.paged_attention(
        q, k_cache, v_cache, block_tables, query_starts, context_lens, max_query_len, attend
    )
