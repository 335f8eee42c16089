"""The packed form of a matrix: panels of LANES rows, each stored column by column.

One load then fetches a weight for each of LANES outputs. A product reads memory strictly in
order, and never has to add across the lanes of a vector.
"""

from typing import Any

from torch import Tensor

from llm_from_scratch.core.weights import Format, Weight
from llm_from_scratch.kernels.simd.language.compiler import helper, kernel
from llm_from_scratch.kernels.simd.language.lanes import LANES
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


PANELS = Format("panels", unpack)  # data is [panels, in, LANES], and rows past the end are zeros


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
    if weight.format is PANELS or isinstance(weight.format, BlockPanels):
        return weight
    if isinstance(weight, Stack):
        return Stack.of([pack(part) for part in weight.parts])
    if weight.format.name in PACKED:
        return pack_blocks(weight)
    matrix = stored(weight.dense(), 2)
    rows, width = matrix.shape
    panels = -(-rows // LANES)
    data = weight_memory(panels, width, LANES * matrix.itemsize).view(matrix.dtype)
    launch(pack_kernel, matrix.data_ptr(), data.data_ptr(), STORED[data.dtype], rows, width)
    return Weight(data, (rows, width), PANELS)
