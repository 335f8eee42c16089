"""Sparing a prompt the last feed-forward network, whose output matters only where logits do."""

from dataclasses import replace

from torch import Tensor

from llm_from_scratch.core.batch import Batch
from llm_from_scratch.core.cache.protocol import Cache
from llm_from_scratch.core.kernels.ops import Ops
from llm_from_scratch.core.models.decoder import Decoder
from llm_from_scratch.core.models.layers import FeedForward


def without_unread_rows(model: Decoder) -> Decoder:
    """The same logits for less work. A replaced op may be watching, so it still gets every row."""
    *earlier, last = model.sublayers
    if model.ops.replaced or not isinstance(last, FeedForward):
        return model

    def on_logit_rows(ops: Ops, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        if len(batch.logit_rows) < len(x):  # the decoder then finds nothing more to leave out
            x = x.index_select(0, batch.logit_rows)
        return last(ops, x, batch, cache) if len(x) else x

    return replace(model, sublayers=(*earlier, on_logit_rows))
