"""The core's plans for attention, with other tiles for heads of more than 128 dimensions.

The core gives 64 rows to 4 warps. With heads of 256, the accumulator alone would take 128 of each
thread's 255 registers, and the kernel would spill. With these tiles it takes 64 at most.
"""

from typing import Any

import triton
from torch import Tensor

from llm_from_scratch.core.kernels.triton import online_softmax, split_attention
from llm_from_scratch.core.kernels.triton.few_tokens import REGISTERS
from llm_from_scratch.core.kernels.triton.targets import dot_target_of

# Rows of queries and keys to a tile, warps and stages of loading, for heads of 256. The largest
# tensor-core instructions of a "hopper" need 64 rows. Decoding has only 16, and keeps its tiles.
TILES = {"t4": (16, 16, 8, 3), "ampere": (32, 32, 8, 3), "hopper": (64, 32, 8, 3)}


def is_wide(q: Tensor) -> bool:
    """Whether q [tokens, heads, head_dim] needs these tiles. The interpreter has no registers."""
    return q.shape[2] > 128 and dot_target_of(q) != "interpreter"


def attention_tiles(q: Tensor, decode: bool) -> dict[str, int]:
    """A flash kernel's tile arguments, for heads of any size."""
    tiles = online_softmax.attention_tiles(q, decode)
    if not is_wide(q):
        return tiles
    if not decode:
        rows, keys, warps, stages = TILES[dot_target_of(q)]
        keys = max(keys * 256 // tiles["TILE_DIM"], 16)
        tiles |= {"TILE_ROWS": rows, "TILE_KEYS": keys, "num_warps": warps, "num_stages": stages}
    return tiles | {"maxnreg": REGISTERS}  # or the assembler may spill, to fit one more program


def plan_paged(q: Tensor, k_cache: Tensor, sequences: int, max_query_len: int) -> tuple[Any, ...]:
    """The grid and the tile arguments."""
    tiles, kv_heads = attention_tiles(q, decode=max_query_len == 1), k_cache.shape[2]
    rows = max_query_len * (q.shape[1] // kv_heads)
    return (triton.cdiv(rows, tiles["TILE_ROWS"]), kv_heads, sequences), tiles


def plan_split(q: Tensor, k_cache: Tensor, sequences: int) -> tuple[Any, ...]:
    """The grid, the tile arguments, and room for each split's result and logsumexp."""
    grid, tiles, partials = split_attention.plan_split(q, k_cache, sequences)
    return grid, attention_tiles(q, decode=True) | tiles, partials
