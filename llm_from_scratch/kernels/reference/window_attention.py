"""Attention in which a token sees only the last few tokens."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from llm_from_scratch.core.kernels.reference.attention import attention
from llm_from_scratch.core.kernels.reference.ragged_attention import ragged_attention
from llm_from_scratch.kernels.reference.int8_cache import paged_attention

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def slide(q: Tensor, k: Tensor, v: Tensor, window: int, attention: Attention = attention) -> Tensor:
    """`attention` over one sequence, in which a query sees `window` keys, its own included."""
    cached = len(k) - len(q)
    early = min(max(window - cached, 0), len(q))  # queries whose window still holds every key
    outputs = [attention(q[:early], k[: cached + early], v[: cached + early])] if early else []
    for query in range(early, len(q)):
        seen = slice(cached + query + 1 - window, cached + query + 1)
        outputs.append(attention(q[query : query + 1], k[seen], v[seen]))
    return torch.cat(outputs) if outputs else q


def window_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    context_lens: Tensor,
    max_query_len: int,
    window: int,
    attention: Attention = attention,
) -> Tensor:
    """`paged_attention`, in which a query sees `window` keys, its own included."""
    each = partial(ragged_attention, attention=partial(slide, window=window, attention=attention))
    return paged_attention(
        q, k_cache, v_cache, block_tables, query_starts, context_lens, max_query_len, each
    )
