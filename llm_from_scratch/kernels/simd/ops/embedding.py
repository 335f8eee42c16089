"""From token ids to vectors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.core.weights import Weight
from llm_from_scratch.kernels.simd.language.compiler import kernel
from llm_from_scratch.kernels.simd.language.lanes import LANES
from llm_from_scratch.kernels.simd.language.vectors import load, pointer, store
from llm_from_scratch.kernels.simd.ops.bounds import all_below
from llm_from_scratch.kernels.simd.ops.products.block_panels import BlockPanels, dequantise_block
from llm_from_scratch.kernels.simd.ops.products.panels import PAIRS, PANELS
from llm_from_scratch.kernels.simd.ops.products.rounding import block_columns
from llm_from_scratch.kernels.simd.ops.products.strips import block_size
from llm_from_scratch.kernels.simd.runtime.tensors import STORED, empty, indices, stored


@kernel
def embedding_kernel(
    ids_at: int, tokens: int, table_at: int, dtype: Any, rows: int, hidden: int, lanes: int,
    out_at: int,
) -> bool:  # fmt: skip
    """Copy rows out of panels of `lanes` rows. A plain matrix is panels of one row."""
    ids, table, out = pointer(ids_at, np.int32), pointer(table_at, dtype), pointer(out_at, dtype)
    if not all_below(ids, tokens, rows):
        return False
    for token in range(tokens):
        lane = ids[token] % lanes
        row = table + (ids[token] - lane) * hidden + lane
        for i in range(hidden):
            out[token * hidden + i] = row[i * lanes]
    return True


@kernel
def block_embedding_kernel(
    ids_at: int, tokens: int, table_at: int, dtype: Any, rows: int, hidden: int, out_at: int
) -> bool:
    """Dequantise rows of quantised panels, as float32."""
    ids, table = pointer(ids_at, np.int32), pointer(table_at, np.uint8)
    if not all_below(ids, tokens, rows):
        return False
    columns, out = block_columns(dtype), pointer(out_at, np.float32)
    for token in range(tokens):
        panel, lane = ids[token] // LANES, ids[token] % LANES
        for column in range(0, hidden, columns):
            block = table + (panel * hidden + column) // columns * block_size(dtype)
            dequantise_block(dtype, block, lane, out + token * hidden + column)
    return True


@kernel
def widen_kernel(source_at: int, dtype: Any, out_at: int, count: int) -> None:
    source, out = pointer(source_at, dtype), pointer(out_at, np.float32)
    for i in range(0, count, LANES):
        store(out + i, load(source + i, count - i), count - i)


def _convert(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """`rows.to(dtype)`. The usual case has a kernel, so that a replay need not return to Python."""
    if dtype is not torch.float32 or rows.dtype is dtype:
        return rows.to(dtype)
    out = empty(*rows.shape)
    widen_kernel(rows.data_ptr(), STORED[rows.dtype], out.data_ptr(), rows.numel())
    return out


def _outside(rows: int) -> LLMError:
    return LLMError(f"A token id is outside the vocabulary. Use ids from 0 to {rows - 1:,}.")


def _gather_blocks(token_ids: Tensor, table: Weight, dtype: Any) -> Tensor:
    ids, (rows, hidden) = indices(token_ids), table.shape
    out, source = empty(ids.numel(), hidden), (table.data.data_ptr(), dtype, rows, hidden)
    if not block_embedding_kernel(ids.data_ptr(), ids.numel(), *source, out.data_ptr()):
        raise _outside(rows)
    return out


def _gather(token_ids: Tensor, table: Tensor, rows: int, lanes: int) -> Tensor:
    ids = indices(token_ids)
    tokens, hidden = ids.numel(), table.shape[1]
    out = table.new_empty(tokens, hidden)
    source = table.data_ptr(), STORED[table.dtype], rows, hidden, lanes
    if not embedding_kernel(ids.data_ptr(), tokens, *source, out.data_ptr()):
        raise _outside(rows)
    return out


def embedding(token_ids: Tensor, table: Tensor) -> Tensor:
    """Row i of the result [tokens, hidden] is row token_ids[i] of table [vocabulary, hidden]."""
    return _gather(token_ids, stored(table, 2), len(table), 1)


def lookup(token_ids: Tensor, table: Weight, dtype: torch.dtype) -> Tensor:
    """`embedding`, for a Weight, in the dtype of the activations."""
    if isinstance(table.format, BlockPanels):
        return _gather_blocks(token_ids, table, table.format.layout.dtype).to(dtype)
    if table.format is PAIRS:
        words = _gather(token_ids, table.data.view(torch.float32), table.shape[0], LANES)
        return _convert(words.view(torch.bfloat16), dtype)
    if table.format is not PANELS:
        return _convert(embedding(token_ids, table.dense()), dtype)
    return _convert(_gather(token_ids, table.data, table.shape[0], LANES), dtype)
