"""A dense product's activations, laid out for its inner loop as [blocks, rows, STRIDE] words.

A block is up to DEPTH words of every row, which is little enough to stay in the cache. A word is a
float32, or a pair of bfloat16 if the weights are pairs.
"""

from typing import Any

import numpy as np

from llm_from_scratch.kernels.simd.language.compiler import helper
from llm_from_scratch.kernels.simd.language.lanes import CACHE_LINE, LANES
from llm_from_scratch.kernels.simd.language.pairs import per_word
from llm_from_scratch.kernels.simd.language.vectors import allocate, free, load, reinterpret, store
from llm_from_scratch.kernels.simd.ops.products.product import Product
from llm_from_scratch.kernels.simd.ops.rms_norm import normalise

DEPTH = 512
STRIDE = DEPTH + CACHE_LINE // 4  # rows a power of two apart would compete for one set of the cache
ROWS_PER_TASK = 16


@helper
def block_depth(depth: int) -> int:
    """The words in a block. Blocks are nearly equal, as each fetches the next one's weights."""
    blocks = max(1, (depth + DEPTH - 1) // DEPTH)
    return max(1, (depth + blocks * LANES - 1) // (blocks * LANES)) * LANES


@helper
def lay_out(task: int, p: Product, rows: int, x: Any, norm: Any, normed: bool, eps: float) -> None:
    """Fill some rows of p.x from x [tokens, width]. Those past the last token get zeros."""
    scratch = allocate(p.width)
    columns = block_depth(p.width // per_word(p.panels)) * per_word(p.panels)
    for row in range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)):
        source, width = x + row * p.width, p.width if row < p.tokens else 0
        if normed and width:
            normalise(source, norm, eps, scratch, np.int64(1), width)
            source = scratch
        for start in range(0, p.width, columns):
            target = p.x + (start // columns * rows + row) * STRIDE
            for i in range(0, columns, LANES):
                part = load(source + start + i, width - start - i)
                if per_word(p.panels) == 2:
                    store(reinterpret(target, np.uint16) + i, part)
                else:
                    store(target + i, part)
    free(scratch)
