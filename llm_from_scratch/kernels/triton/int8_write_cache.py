"""Rounding keys and values into an int8 cache, whose format is in reference/int8_cache.py."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.core.kernels.triton.dependent_launch import supports_pdl, wait_for_inputs
from llm_from_scratch.core.kernels.triton.heads import store_heads
from llm_from_scratch.core.kernels.triton.rope_write_cache import load_halves, store_turned
from llm_from_scratch.core.kernels.triton.targets import cover
from llm_from_scratch.kernels.reference.int8_cache import SCALE_BYTES, is_int8


@triton.jit
def store_quantised(
    cache_ptr: tl.tensor, row: tl.tensor, wanted: tl.tensor, halves: tl.tuple, PAIRS: tl.constexpr
) -> None:
    """Round heads, given as two halves [heads, TILE_PAIRS], into the cache's rows row [heads]."""
    # Magnitudes sort as their bits do, with NaN on top. A maximum of floats would drop a NaN.
    first = tl.abs(halves[0].to(tl.float32)).to(tl.int32, bitcast=True)
    second = tl.abs(halves[1].to(tl.float32)).to(tl.int32, bitcast=True)
    amax = tl.max(tl.maximum(first, second), axis=1).to(tl.float32, bitcast=True)
    factor = tl.div_rn(127.0, amax)[:, None]  # a GPU's `/` is only approximate

    starts = cache_ptr + row * (2 * PAIRS + 4)
    for half in tl.static_range(2):
        x = halves[half].to(tl.float32) * factor
        x = tl.clamp(tl.where(x == x, x, 0.0), -127.0, 127.0)  # 0 * (127 / 0) is NaN
        store_heads(starts + half * PAIRS, wanted, libdevice.rint(x).to(tl.int8), PAIRS)
    scale_ptrs = (starts + 2 * PAIRS).to(tl.pointer_type(tl.float32))
    tl.store(scale_ptrs, tl.div_rn(amax, 127.0), mask=wanted)


@triton.jit
def int8_write_cache_kernel(
    k_ptr: tl.tensor, v_ptr: tl.tensor, k_cache_ptr: tl.tensor, v_cache_ptr: tl.tensor,
    slots_ptr: tl.tensor, k_stride: int, k_head_stride: int, v_stride: int, v_head_stride: int,
    KV_HEADS: tl.constexpr, PAIRS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """One program rounds all the keys and values of one token."""
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_HEADS).to(tl.int64)
    inside = head < KV_HEADS
    k = load_halves(k_ptr + token * k_stride + head * k_head_stride, inside, PAIRS, TILE_PAIRS)
    v = load_halves(v_ptr + token * v_stride + head * v_head_stride, inside, PAIRS, TILE_PAIRS)
    row = tl.load(slots_ptr + token).to(tl.int64) * KV_HEADS + head
    store_quantised(k_cache_ptr, row, inside, k, PAIRS)
    store_quantised(v_cache_ptr, row, inside, v, PAIRS)


@triton.jit
def int8_rope_write_cache_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor,
    positions_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    k_cache_ptr: tl.tensor, v_cache_ptr: tl.tensor, slots_ptr: tl.tensor, out_ptr: tl.tensor,
    q_stride: int, q_head_stride: int, k_stride: int, k_head_stride: int,
    v_stride: int, v_head_stride: int, cos_stride: int, sin_stride: int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAIRS: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_KV_HEADS: tl.constexpr, TILE_PAIRS: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:  # fmt: skip
    """As `rope_write_cache_kernel`, but a turned key stays in registers until it is rounded."""
    wait_for_inputs(launch_pdl)
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_PAIRS)[None, :]
    head, kv_head = tl.arange(0, TILE_HEADS).to(tl.int64), tl.arange(0, TILE_KV_HEADS).to(tl.int64)
    in_q, in_kv = head < HEADS, kv_head < KV_HEADS
    position = tl.load(positions_ptr + token).to(tl.int64)
    row = tl.load(slots_ptr + token).to(tl.int64) * KV_HEADS + kv_head
    q = load_halves(q_ptr + token * q_stride + head * q_head_stride, in_q, PAIRS, TILE_PAIRS)
    k = load_halves(k_ptr + token * k_stride + kv_head * k_head_stride, in_kv, PAIRS, TILE_PAIRS)
    v = load_halves(v_ptr + token * v_stride + kv_head * v_head_stride, in_kv, PAIRS, TILE_PAIRS)
    cos = tl.load(cos_ptr + position * cos_stride + pair, mask=pair < PAIRS, other=0.0)
    sin = tl.load(sin_ptr + position * sin_stride + pair, mask=pair < PAIRS, other=0.0)

    store_turned(out_ptr + (token * HEADS + head) * 2 * PAIRS, in_q, q, cos, sin, PAIRS)
    turned = (k[0] * cos - k[1] * sin).to(k[0].dtype), (k[1] * cos + k[0] * sin).to(k[0].dtype)
    store_quantised(k_cache_ptr, row, in_kv, turned, PAIRS)
    store_quantised(v_cache_ptr, row, in_kv, v, PAIRS)


def require_int8(k_cache: Tensor, v_cache: Tensor, head_dim: int) -> None:
    """A GPU can load or store a scale only at an address that is a multiple of its size."""
    if not is_int8(k_cache, v_cache, head_dim) or head_dim % SCALE_BYTES:
        raise LLMError(
            f"This kernel needs int8 caches, and heads whose size is a multiple of "
            f"{SCALE_BYTES}, but it got {k_cache.dtype} and heads of {head_dim}."
        )


def int8_write_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """`write_cache`, for int8 caches [blocks, block_size, kv_heads, head_dim + 4]."""
    tokens, kv_heads, head_dim = k.shape
    require_int8(k_cache, v_cache, head_dim)
    if not tokens:
        return
    int8_write_cache_kernel[(tokens,)](
        k, v, k_cache, v_cache, slots.contiguous(), *k.stride()[:2], *v.stride()[:2],
        kv_heads, head_dim // 2, cover(kv_heads), cover(head_dim // 2),
    )  # fmt: skip


def int8_rope_write_cache(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cos: Tensor, sin: Tensor,
    k_cache: Tensor, v_cache: Tensor, slots: Tensor, pdl: bool = False,
) -> Tensor:  # fmt: skip
    """`rope_write_cache`, for int8 caches."""
    (tokens, heads, head_dim), kv_heads = q.shape, k.shape[1]
    require_int8(k_cache, v_cache, head_dim)
    out = q.new_empty(q.shape)
    if not tokens:
        return out
    int8_rope_write_cache_kernel[(tokens,)](
        q, k, v, positions.contiguous(), cos, sin, k_cache, v_cache, slots.contiguous(), out,
        *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], cos.stride(0), sin.stride(0),
        heads, kv_heads, head_dim // 2, cover(heads), cover(kv_heads), cover(head_dim // 2),
        launch_pdl=pdl and supports_pdl(q),
        enable_fp_fusion=False,  # each product rounds as PyTorch's does, so the codes are the same
    )  # fmt: skip
    return out
