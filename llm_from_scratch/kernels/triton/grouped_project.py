"""The grouped product: each pair of a token and an expert is multiplied by that expert's matrix.

How many pairs an expert has is known only on the device, so the grid cannot depend on it. Every
expert gets its programs, and those of an expert that nobody chose end without reading a weight.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm_from_scratch.core.kernels.triton.few_tokens import store_tile
from llm_from_scratch.core.kernels.triton.targets import dot_target_of
from llm_from_scratch.core.weights import Weight
from llm_from_scratch.kernels.triton.formats import DECODERS
from llm_from_scratch.kernels.triton.quantised_project import decoded_product, plan_quantised

SORT_TILE = 1024
MOST_PAIRS = 64  # to a tile, as a gated product keeps two tiles of sums in its registers


class Groups(NamedTuple):
    """The pairs, by expert. One token's experts have a pair each, and so need no sorting."""

    chosen: Tensor  # [tokens, top_k]
    experts: int
    order: Tensor | None = None  # [pairs]: expert 0's pairs, then expert 1's, and so on
    starts: Tensor | None = None  # [experts + 1]: where each expert's begin in `order`


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs_kernel(
    chosen_ptr: tl.tensor, order_ptr: tl.tensor, starts_ptr: tl.tensor, pairs: int,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program lists one expert's pairs, after leaving room for those of lower experts."""
    expert, place = tl.program_id(0), 0
    for first in range(0, pairs, TILE):
        pair = first + tl.arange(0, TILE)
        chosen = tl.load(chosen_ptr + pair, mask=pair < pairs, other=expert)
        place += tl.sum((chosen < expert).to(tl.int32))
    tl.store(starts_ptr + expert, place)
    for first in range(0, pairs, TILE):
        pair = first + tl.arange(0, TILE)
        own = tl.load(chosen_ptr + pair, mask=pair < pairs, other=-1) == expert
        tl.store(order_ptr + place + tl.cumsum(own.to(tl.int32), 0) - 1, pair, mask=own)
        place += tl.sum(own.to(tl.int32))


def sort_pairs(chosen: Tensor, experts: int) -> Groups:
    """Group the pairs of chosen [tokens, top_k] by their experts."""
    chosen = chosen.contiguous()
    if len(chosen) <= 1:
        return Groups(chosen, experts)
    order = chosen.new_empty(chosen.numel(), dtype=torch.int32)
    starts = order.new_empty(experts + 1)
    sort_pairs_kernel[(experts + 1,)](chosen, order, starts, len(order), SORT_TILE)
    return Groups(chosen, experts, order, starts)


@triton.jit(do_not_specialize=["pairs"])
def grouped_project_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, gate_ptr: tl.tensor, out_ptr: tl.tensor,
    chosen_ptr: tl.tensor, order_ptr: tl.tensor, starts_ptr: tl.tensor,
    x_stride: int, weight_stride: int, gate_stride: int, pairs: int, SHARING: tl.constexpr,
    DECODE: tl.constexpr, DECODE_GATE: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes TILE_OUT rows of one expert, for all of that expert's pairs.

    SHARING pairs read the same row of x. The gate may be None, and so may the order.
    """
    group = tl.program_id(1)
    if order_ptr is None:
        expert, start, end = tl.load(chosen_ptr + group), group, group + 1
    else:
        expert, start, end = group, tl.load(starts_ptr + group), tl.load(starts_ptr + group + 1)
    output = tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT)
    row = expert.to(tl.int64) * OUTPUTS + tl.minimum(output, OUTPUTS - 1)[:, None]

    for first in range(start, end, TILE_TOKENS):
        pair = first + tl.arange(0, TILE_TOKENS)
        if order_ptr is not None:  # a spare lane gets a pair past the last, which every mask hides
            pair = tl.load(order_ptr + pair, mask=pair < end, other=pairs)
        token, tokens = pair.to(tl.int64) // SHARING, pairs // SHARING
        rows = weight_ptr + row * weight_stride
        total = decoded_product(
            x_ptr, x_stride, token, tokens, None, 0.0, rows, DECODE, INPUTS, TILE_IN
        )
        if gate_ptr is not None:
            gate_rows = gate_ptr + row * gate_stride
            gate = decoded_product(
                x_ptr, x_stride, token, tokens, None, 0.0, gate_rows, DECODE_GATE, INPUTS, TILE_IN
            )
            total *= gate * tl.sigmoid(gate)
        store_tile(out_ptr, total, pair.to(tl.int64), pairs, output, OUTPUTS)


def grouped_project(
    x: Tensor, weight: Weight, groups: Groups, gate: Weight | None = None
) -> Tensor:
    """x [tokens or pairs, in] times packed experts [experts * out, in], giving [pairs, out].

    With a gate, each result is scaled by the SiLU of the same product with the gate.
    """
    chosen, experts, order, starts = groups
    pairs, one = chosen.numel(), replace(weight, shape=(weight.shape[0] // experts, x.shape[1]))
    out = x.new_empty(pairs, one.shape[0])
    if not pairs:
        return out
    # The tiles are those of a plain product of one expert, with as many pairs as is typical.
    (columns, _), tiles = plan_quantised(x[: 1 if order is None else 2 + pairs // experts], one)
    tiles["TILE_TOKENS"] = min(tiles["TILE_TOKENS"], MOST_PAIRS)
    if gate is not None and order is not None and dot_target_of(x) == "t4":
        tiles["num_warps"] = 8  # without tensor cores, 4 have too few registers for two decoders
    other = gate or weight
    grouped_project_kernel[columns, pairs if order is None else experts](
        x, weight.data, None if gate is None else gate.data, out, chosen, order, starts,
        x.stride(0), weight.data.stride(0), other.data.stride(0), pairs, pairs // len(x),
        DECODERS[weight.format.name], DECODERS[other.format.name], **tiles,
    )  # fmt: skip
    return out
