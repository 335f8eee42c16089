"""The packed form of a matrix: panels of LANES rows, each stored column by column.

One load then fetches a weight for each of LANES outputs. A product reads memory strictly in
order, and never has to add across the lanes of a vector.

The CPU's bfloat16 instructions want two neighbouring columns in each lane. So a panel of *pairs* is
an ordinary panel, of the matrix read as 32-bit words.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm_from_scratch.core.weights import DENSE, Format, Weight
from llm_from_scratch.kernels.simd.language.amx import SIDE, has_amx
from llm_from_scratch.kernels.simd.language.compiler import helper, kernel
from llm_from_scratch.kernels.simd.language.lanes import FEATURES, LANES
from llm_from_scratch.kernels.simd.language.pairs import beats_float32
from llm_from_scratch.kernels.simd.language.parallel import parallel
from llm_from_scratch.kernels.simd.language.vectors import pointer
from llm_from_scratch.kernels.simd.ops.products.block_panels import PACKED, BlockPanels, pack_blocks
from llm_from_scratch.kernels.simd.runtime.slabs import weight_memory
from llm_from_scratch.kernels.simd.runtime.tensors import STORED, stored
from llm_from_scratch.kernels.simd.runtime.threads import launch
from llm_from_scratch.quantised.stack import Stack

COLUMNS = 128  # copied from one row before the next, so that both sides stay in the cache


def unpack(weight: Weight) -> Tensor:
    return weight.data.transpose(1, 2).flatten(0, 1)[: weight.shape[0]].contiguous()


def unpack_pairs(weight: Weight) -> Tensor:
    return unpack(Weight(weight.data.view(torch.int32), weight.shape, PANELS)).view(torch.bfloat16)


PANELS = Format("panels", unpack)  # data is [panels, in, LANES], and rows past the end are zeros
PAIRS = Format("panels of pairs", unpack_pairs)  # data is [panels, in / 2, 2 * LANES]

PAIR, AMX_PAIR = np.dtype(np.uint32), np.dtype(np.int32)  # as language/pairs.py names them


def element(packed: Weight) -> np.dtype[Any]:
    """The dtype by which the product knows how to multiply these panels."""
    if packed.format is PAIRS:
        return AMX_PAIR if has_amx() else PAIR
    return STORED[packed.data.dtype]


@helper
def _transpose(matrix: Any, rows: int, width: int, panel: Any) -> None:
    for start in range(0, width, COLUMNS):
        columns = min(COLUMNS, width - start)
        for lane in range(LANES):
            source, target = matrix + lane * width + start, panel + start * LANES + lane
            if lane < rows:
                for column in range(columns):
                    target[column * LANES] = source[column]
            else:
                for column in range(columns):
                    target[column * LANES] = 0


@helper
def _pack_panel(panel: int, matrix: Any, panels: Any, rows: int, width: int) -> None:
    first = panel * LANES
    _transpose(matrix + first * width, rows - first, width, panels + first * width)


@kernel
def pack_kernel(
    pool: int, matrix_at: int, panels_at: int, dtype: Any, rows: int, width: int
) -> None:
    matrix, panels = pointer(matrix_at, dtype), pointer(panels_at, dtype)
    parallel(pool, (rows + LANES - 1) // LANES, _pack_panel, matrix, panels, rows, width)


def pack(weight: Weight) -> Weight:
    """Put a matrix into panels, in the dtype or the block format that it has."""
    if weight.format is PANELS or weight.format is PAIRS or isinstance(weight.format, BlockPanels):
        return weight
    if isinstance(weight, Stack):
        return Stack.of([pack(part) for part in weight.parts])
    if weight.format.name in PACKED:
        return pack_blocks(weight)
    return Weight(_to_panels(stored(weight.dense(), 2)), weight.shape, PANELS)


def pack_pairs(weight: Weight) -> Weight:
    """`pack`, but a bfloat16 matrix goes into pairs, whose products round their activations."""
    suitable = weight.format is DENSE and weight.data.dtype is torch.bfloat16
    if not suitable or weight.shape[1] % (2 * SIDE):  # AMX takes SIDE pairs at a time
        return pack(weight)
    words = stored(weight.data, 2).view(torch.float32)
    return Weight(_to_panels(words).view(torch.bfloat16), weight.shape, PAIRS)


def pack_bfloat16(weight: Weight) -> Weight:
    """`pack_pairs` where that makes products quicker. Elsewhere, rounding would only lose."""
    return pack_pairs(weight) if beats_float32(FEATURES) or has_amx() else pack(weight)


def _to_panels(matrix: Tensor) -> Tensor:
    rows, width = matrix.shape
    data = weight_memory(-(-rows // LANES), width, LANES * matrix.itemsize).view(matrix.dtype)
    launch(pack_kernel, matrix.data_ptr(), data.data_ptr(), STORED[data.dtype], rows, width)
    return data
