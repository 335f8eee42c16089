"""The core's Triton back end, with quantised weights, int8 caches, other families and sampling."""

from functools import partial, wraps
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from llm_from_scratch.core.kernels.ops import Ops
from llm_from_scratch.core.kernels.triton.backend import FUSED, Op, fuse, unfused_kernels
from llm_from_scratch.core.weights import Weight
from llm_from_scratch.kernels.triton import _internals
from llm_from_scratch.kernels.triton.apply_mask import apply_mask
from llm_from_scratch.kernels.triton.causal_conv import causal_conv
from llm_from_scratch.kernels.triton.chunk_attention import chunk_attention, is_short
from llm_from_scratch.kernels.triton.delta_rule import delta_rule
from llm_from_scratch.kernels.triton.dependent_attention import dependent_attention
from llm_from_scratch.kernels.triton.formats import DECODED
from llm_from_scratch.kernels.triton.fused_sample import fused_sample
from llm_from_scratch.kernels.triton.gelu_mul import gelu_mul
from llm_from_scratch.kernels.triton.int8_attention import int8_attention
from llm_from_scratch.kernels.triton.int8_write_cache import int8_rope_write_cache, int8_write_cache
from llm_from_scratch.kernels.triton.mix_experts import mix_experts
from llm_from_scratch.kernels.triton.output_gates import gated_norm, sigmoid_mul
from llm_from_scratch.kernels.triton.planes import pack
from llm_from_scratch.kernels.triton.quantised_cublas import unpacked_project
from llm_from_scratch.kernels.triton.quantised_lookup import quantised_lookup
from llm_from_scratch.kernels.triton.quantised_project import (
    FEW_TOKENS,
    quantised_norm_gate,
    quantised_norm_project,
    quantised_project,
)
from llm_from_scratch.kernels.triton.route import route
from llm_from_scratch.kernels.triton.short_conv import short_conv
from llm_from_scratch.kernels.triton.wide_heads import is_wide
from llm_from_scratch.kernels.triton.window_attention import window_attention

QUANTISED_FUSED: dict[str, Op] = {
    "norm_project": quantised_norm_project,
    "project_add": quantised_project,
    "norm_gate": quantised_norm_gate,
}


def quantised_cublas_project(x: Tensor, weight: Weight) -> Tensor:
    """`project` by cuBLAS, if there are enough tokens to repay unpacking the matrix."""
    if x.is_cpu or x.dtype == torch.float32 or len(x) <= FEW_TOKENS:
        return quantised_project(x, weight)
    return unpacked_project(x, weight)


def by_format(dense: Op, quantised: Op) -> Op:
    """An op that takes its quantised form if `formats.py` lists the format of any of its matrices.

    The dense form serves every other format, by unpacking it.
    """

    def packed(value: Any) -> Any:  # which it is already, if it belongs to a model
        return pack(value) if isinstance(value, Weight) else value

    def op(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Weight) and value.format.name in DECODED:
                return quantised(*map(packed, args), **{k: packed(v) for k, v in kwargs.items()})
        return dense(*args, **kwargs)

    return op


def by_cache(floats: Op, int8: Op) -> Op:
    """An op that takes the form that its cache's dtype calls for."""
    place = list(signature(floats).parameters).index("k_cache")

    @wraps(floats)
    def op(*args: Any, **kwargs: Any) -> Any:
        cache = args[place] if place < len(args) else kwargs["k_cache"]
        return (int8 if cache.dtype == torch.int8 else floats)(*args, **kwargs)

    return op


def by_width(narrow: Op, wide: Op) -> Op:
    """An attention that takes its other form for heads that are too wide for the core's tiles."""

    @wraps(narrow)
    def op(q: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (wide if is_wide(q) else narrow)(q, *args, **kwargs)

    return op


def by_chunks(attention: Op, pdl: bool) -> Op:
    """A cached attention that leaves small batches of short chunks to `chunk_attention`."""

    @wraps(attention)
    def op(
        q: Tensor, k_cache: Tensor, v_cache: Tensor,
        block_tables: Tensor, query_starts: Tensor, context_lens: Tensor, max_query_len: int,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        short = is_short(q, k_cache, len(context_lens), max_query_len)
        chosen: Op = partial(chunk_attention, pdl=pdl) if short else attention
        where = block_tables, query_starts, context_lens, max_query_len
        return chosen(q, k_cache, v_cache, *where, *args, **kwargs)

    return op


def kernels(cublas: bool = True, pdl: bool = False) -> dict[str, Op]:
    """The kernels by the name of their op. From now on, launches on CPU tensors run too."""
    _internals.route_if_possible()
    parts = unfused_kernels(cublas)
    dense = Ops("triton", **parts)
    quantised: Op = quantised_cublas_project if cublas else quantised_project
    parts |= {
        "apply_mask": apply_mask,
        "gelu_mul": gelu_mul,
        "sample": fused_sample,
        "window_attention": partial(window_attention, pdl=pdl),
        "short_conv": partial(short_conv, pdl=pdl),
        "route": route,
        "mix_experts": mix_experts,
        "causal_conv": partial(causal_conv, pdl=pdl),
        "delta_rule": partial(delta_rule, pdl=pdl),
        "gated_norm": partial(gated_norm, pdl=pdl),
        "sigmoid_mul": partial(sigmoid_mul, pdl=pdl),
        "pack": pack,
        "lookup": by_format(dense.lookup, quantised_lookup),
        "project": by_format(dense.project, quantised),
    }
    paged: Op = partial(dependent_attention, pdl=pdl)
    parts["paged_attention"] = paged if pdl else by_width(dense.paged_attention, paged)
    ops = fuse(parts, {name: by_format(FUSED[name], QUANTISED_FUSED[name]) for name in FUSED}, pdl)
    int8: dict[str, Op] = {
        "write_cache": int8_write_cache,
        "rope_write_cache": partial(int8_rope_write_cache, pdl=pdl),
        "paged_attention": partial(int8_attention, pdl=pdl),
        "window_attention": partial(int8_attention, pdl=pdl),
    }
    ops |= {name: by_cache(ops[name], op) for name, op in int8.items()}
    cached = "paged_attention", "window_attention"
    return ops | {name: by_chunks(ops[name], pdl) for name in cached}
