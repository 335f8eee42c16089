"""Keeping keys and values for later tokens, with or without turning the keys on the way."""

from typing import Any

import numpy as np
from torch import Tensor

from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.kernels.reference.int8_cache import SCALE_BYTES, is_int8
from llm_from_scratch.kernels.simd.language.compiler import helper, kernel
from llm_from_scratch.kernels.simd.language.heads import set_scale
from llm_from_scratch.kernels.simd.language.lanes import LANES
from llm_from_scratch.kernels.simd.language.parallel import parallel
from llm_from_scratch.kernels.simd.language.vectors import allocate, free, load, pointer, store
from llm_from_scratch.kernels.simd.ops.bounds import all_below
from llm_from_scratch.kernels.simd.ops.rope import checked_angles, turn
from llm_from_scratch.kernels.simd.runtime.tensors import (
    CACHED,
    empty,
    heads,
    indices,
    kv_cache,
    misfit,
)
from llm_from_scratch.kernels.simd.runtime.threads import launch

TOKENS = 16  # in a task


@helper
def _keep(
    x: Any, cache_at: int, dtype: Any, slot: int, kv_heads: int, dim: int, width: int
) -> None:
    """Store one token's heads x [kv_heads, dim] in a cache [slots, kv_heads, width]."""
    for head in range(kv_heads):
        values, stored = x + head * dim, pointer(cache_at, dtype) + (slot * kv_heads + head) * width
        factor = set_scale(stored, values, dim)
        for i in range(0, dim, LANES):
            store(stored + i, load(values + i, dim - i) * factor, dim - i)


@kernel
def write_cache_kernel(cached: Any, dtype: Any) -> bool:
    slots_at, tokens, capacity, k_at, k_stride, v_at, v_stride, k_cache, v_cache = cached[:9]
    k, v, slots = pointer(k_at, np.float32), pointer(v_at, np.float32), pointer(slots_at, np.int32)
    if not all_below(slots, tokens, capacity):
        return False
    for token in range(tokens):
        _keep(k + token * k_stride, k_cache, dtype, slots[token], *cached[9:])
        _keep(v + token * v_stride, v_cache, dtype, slots[token], *cached[9:])
    return True


@helper
def _turn_and_keep(task: int, cached: Any, dtype: Any, turned: Any) -> None:
    slots_at, tokens, _, k_at, k_stride, v_at, v_stride, k_cache, v_cache = cached[:9]
    positions_at, _, cos_at, sin_at, q_at, q_stride, num_heads, out_at = turned
    q, k, v = pointer(q_at, np.float32), pointer(k_at, np.float32), pointer(v_at, np.float32)
    kv_heads, dim, width = cached[9:]
    keys, half = allocate(kv_heads * dim), dim // 2
    for token in range(task * TOKENS, min((task + 1) * TOKENS, tokens)):
        slot, angles = pointer(slots_at, np.int32)[token], pointer(positions_at, np.int32)[token]
        cos = pointer(cos_at, np.float32) + angles * half
        sin = pointer(sin_at, np.float32) + angles * half
        out = pointer(out_at, np.float32) + token * num_heads * dim
        turn(q + token * q_stride, out, num_heads, half, cos, sin)
        turn(k + token * k_stride, keys, kv_heads, half, cos, sin)
        _keep(keys, k_cache, dtype, slot, kv_heads, dim, width)
        _keep(v + token * v_stride, v_cache, dtype, slot, kv_heads, dim, width)
    free(keys)


@kernel
def rope_write_cache_kernel(pool: int, cached: Any, dtype: Any, turned: Any) -> bool:
    (slots_at, tokens, capacity), (positions_at, length) = cached[:3], turned[:2]
    slots, positions = pointer(slots_at, np.int32), pointer(positions_at, np.int32)
    if not (all_below(slots, tokens, capacity) and all_below(positions, tokens, length)):
        return False
    parallel(pool, (tokens + TOKENS - 1) // TOKENS, _turn_and_keep, cached, dtype, turned)
    return True


def _cache_arguments(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor
) -> tuple[Any, ...]:
    """The arguments `cached` and `dtype`, which both kernels take."""
    dtype = k_cache.dtype
    in_place = kv_cache(k_cache) is k_cache and kv_cache(v_cache) is v_cache
    if not in_place or v_cache.dtype is not dtype:
        raise LLMError("The key and value caches must be contiguous, and of one dtype.")
    blocks, block_size, kv_heads, width = cache_shape = k_cache.shape
    head_dim = width - SCALE_BYTES if is_int8(k_cache, v_cache, k.shape[2]) else width
    shape = slots.numel(), kv_heads, head_dim
    if k.shape != shape or v.shape != shape or v_cache.shape != cache_shape:
        raise misfit("write_cache", k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots)
    return (
        slots.data_ptr(), shape[0], blocks * block_size,
        k.data_ptr(), k.stride()[0], v.data_ptr(), v.stride()[0],
        k_cache.data_ptr(), v_cache.data_ptr(), kv_heads, head_dim, width,
    ), CACHED[dtype]  # fmt: skip


def write_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """Store token i of k and v [tokens, kv_heads, head_dim] in slot slots[i] of their caches."""
    k, v, slots = heads(k), heads(v), indices(slots)
    if not write_cache_kernel(*_cache_arguments(k, v, k_cache, v_cache, slots)):
        raise LLMError(f"A slot is outside the cache. Use 0 to {k_cache.shape[:2].numel() - 1:,}.")


def rope_write_cache(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cos: Tensor, sin: Tensor,
    k_cache: Tensor, v_cache: Tensor, slots: Tensor,
) -> Tensor:  # fmt: skip
    """Turn q and k, store k and v in the caches, and return the turned q."""
    q, k, v, slots = heads(q), heads(k), heads(v), indices(slots)
    positions, cos, sin = checked_angles(q, positions, cos, sin)
    (tokens, num_heads, head_dim), (keys, _, key_dim) = q.shape, k.shape
    if keys != tokens or key_dim != head_dim:
        raise misfit("rope_write_cache", q=q, k=k)
    out = empty(tokens, num_heads, head_dim)
    turned = (
        positions.data_ptr(), cos.shape[0], cos.data_ptr(), sin.data_ptr(),
        q.data_ptr(), q.stride()[0], num_heads, out.data_ptr(),
    )  # fmt: skip
    if not launch(
        rope_write_cache_kernel, *_cache_arguments(k, v, k_cache, v_cache, slots), turned
    ):
        raise LLMError(
            f"A position or a slot is out of range. Use positions from 0 to {len(cos) - 1:,}, "
            f"and slots from 0 to {k_cache.shape[:2].numel() - 1:,}."
        )
    return out
