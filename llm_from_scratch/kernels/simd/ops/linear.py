"""The matrix product on plain weights."""

from typing import Any

import numpy as np
from torch import Tensor

from llm_from_scratch.core.weights import Weight
from llm_from_scratch.kernels.simd.language.compiler import helper, kernel
from llm_from_scratch.kernels.simd.language.lanes import LANES
from llm_from_scratch.kernels.simd.language.parallel import parallel
from llm_from_scratch.kernels.simd.language.vectors import (
    add_inner,
    load,
    pointer,
    prefetch,
    store_sums,
    zero_tile,
)
from llm_from_scratch.kernels.simd.ops.project import project
from llm_from_scratch.kernels.simd.runtime.tensors import STORED, activations, empty, misfit, stored
from llm_from_scratch.kernels.simd.runtime.threads import launch

ROWS = 4  # of the weight at once, which share each load of x
TASK_ROWS = 8 * ROWS
WORTH_PACKING = 32  # tokens, from which it is quicker to pack the weight, even for one product


@helper
def _dots(sums: Any, x: Any, rows: Any, width: int, out: Any) -> None:
    for i in range(0, width, LANES):
        prefetch(rows + (width + i) * ROWS)
        prefetch(rows + (width + i) * ROWS + 2 * LANES)
        sums = add_inner(sums, rows + i, width, load(x + i, width - i), width - i)
    store_sums(out, 1, sums)


@helper
def _some_rows(task: int, xs: Any, weight: Any, outs: Any, sizes: Any) -> None:
    tokens, width, outputs = sizes
    for first in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, outputs), ROWS):
        for token in range(tokens):
            x, out = xs + token * width, outs + token * outputs
            if first + ROWS <= outputs:
                _dots(zero_tile(ROWS), x, weight + first * width, width, out + first)
            else:
                for row in range(first, outputs):
                    _dots(zero_tile(1), x, weight + row * width, width, out + row)


@kernel
def linear_kernel(
    pool: int, x_at: int, weight_at: int, dtype: Any, out_at: int, tokens: int, width: int,
    outputs: int,
) -> None:  # fmt: skip
    x, weight, out = (
        pointer(x_at, np.float32),
        pointer(weight_at, dtype),
        pointer(out_at, np.float32),
    )
    tasks = (outputs + TASK_ROWS - 1) // TASK_ROWS
    parallel(pool, tasks, _some_rows, x, weight, out, (tokens, width, outputs))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Dot each row of x [tokens, in] with each row of weight [out, in], giving [tokens, out]."""
    x, weight = activations(x), stored(weight, 2)
    (tokens, width), (outputs, inputs) = x.shape, weight.shape
    if width != inputs:
        raise misfit("linear", x=x, weight=weight)
    if tokens >= WORTH_PACKING:
        return project(x, Weight.from_dense(weight))
    out = empty(tokens, outputs)
    addresses = x.data_ptr(), weight.data_ptr(), STORED[weight.dtype], out.data_ptr()
    launch(linear_kernel, *addresses, tokens, width, outputs)
    return out
