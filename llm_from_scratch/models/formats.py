"""The form that each of a checkpoint's tensors takes in memory: packed in blocks, or dense."""

import logging
import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from llm_from_scratch.checkpoint import Checkpoint
from llm_from_scratch.core.checkpoint.checkpoint import EMBEDDING, OUTPUT
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.core.models.placement import Placement
from llm_from_scratch.core.weights import Weight
from llm_from_scratch.families import FAMILIES
from llm_from_scratch.families.sublayers.experts import ROUTER
from llm_from_scratch.memory import format_bytes
from llm_from_scratch.models.placement import DTYPES
from llm_from_scratch.quantised import BLOCK_FORMATS, Q8_0, QUANTISERS, BlockFormat, quantise

logger = logging.getLogger("llm_from_scratch")

SMALL_MODEL = 10**9  # parameters


def choose_quantisation(name: object) -> BlockFormat | None:
    """Settle the `quantize` option."""
    if name is None:
        return None
    if not isinstance(name, str) or name.lower() not in QUANTISERS:
        raise LLMError(
            f"quantize cannot be {reprlib.repr(name)}. Choose {' or '.join(QUANTISERS)}; for "
            "another type, use a GGUF file that has it."
        )
    return BLOCK_FORMATS[name.upper()]


def announce_cost(checkpoint: Checkpoint, quantize: BlockFormat | None) -> None:
    """Say, once for each model, if `quantize` will make it much worse."""
    parameters = sum(math.prod(info.shape) for info in checkpoint.tensors.values())
    if quantize is BLOCK_FORMATS["Q4_0"] and parameters < SMALL_MODEL:
        _warn_of_q4_0(checkpoint.name)


@cache
def _warn_of_q4_0(name: str) -> None:
    logger.warning(
        f"{name} is small, and q4_0 costs small models the most: it adds about a fifth to "
        "SmolLM2-135M's perplexity, where q8_0 adds about 1%. `llm-from-scratch perplexity` "
        "measures it."
    )


@dataclass(frozen=True)
class Formats:
    """Answers from the headers alone, so that a model's size is known before it is read."""

    checkpoint: Checkpoint
    placement: Placement
    quantize: BlockFormat | None = None

    def __post_init__(self) -> None:
        checkpoint = self.checkpoint
        quantised = list(filter(checkpoint.is_quantised, checkpoint.tensors))
        if self.quantize and quantised:
            raise LLMError(
                f"{checkpoint.name} is already quantised ({self._types(quantised)}), and rounding "
                "twice loses accuracy. Leave quantize out, or start from 16-bit or 32-bit weights."
            )

    def packed(self, name: str) -> BlockFormat | None:
        """The block format that a tensor has once it is loaded, or None if it is dense."""
        shape = self.checkpoint.tensors[name].shape
        if len(shape) != 2:
            return None
        if self.quantize is None:
            return BLOCK_FORMATS.get(self.checkpoint.type_name(name))
        if self._is_router(name):
            return None
        # An error in the output matrix goes straight into the logits, so it keeps 8 bits.
        kind = Q8_0 if name in (EMBEDDING, OUTPUT) else self.quantize
        return None if shape[1] % kind.block_weights else kind

    def mostly_packed(self) -> bool:
        """Whether more than half of the model's weights stay in blocks."""
        sizes = {name: math.prod(info.shape) for name, info in self.checkpoint.tensors.items()}
        return 2 * sum(sizes[name] for name in sizes if self.packed(name)) > sum(sizes.values())

    def dtype(self, name: str) -> torch.dtype:
        """The dtype that a tensor has if it is dense."""
        info, placement = self.checkpoint.tensors[name], self.placement
        if placement.weights:
            return placement.weights
        if self.checkpoint.is_quantised(name):  # 16 bits round far more finely than the blocks did
            return torch.float16 if placement.device.type == "cpu" else placement.activations
        return info.dtype if info.dtype in DTYPES.values() else torch.float32

    def nbytes(self, name: str) -> int:
        shape = self.checkpoint.tensors[name].shape
        if kind := self.packed(name):
            return shape[0] * kind.row_bytes(shape[1])
        return math.prod(shape) * self.dtype(name).itemsize

    def read(self, name: str) -> Weight:
        """A matrix in that form, on the CPU."""
        if self.quantize and (kind := self.packed(name)):
            return quantise(self.checkpoint.read(name), kind.name.lower())
        return self.checkpoint.read_matrix(name, self.dtype(name))

    def announce(self, names: Sequence[str]) -> None:
        """Say which matrices will be dense, though the file or the user had them quantised."""
        tensors = self.checkpoint.tensors
        dense = [n for n in names if len(tensors[n].shape) == 2 and not self.packed(n)]
        dense = [name for name in dense if not self._is_router(name)]
        if self.quantize and dense:
            logger.warning(
                f"The rows of {len(dense)} of the matrices, such as {dense[0]}, are not whole "
                f"blocks of {self.quantize.block_weights} weights. Those stay dense, and take "
                f"{format_bytes(sum(map(self.nbytes, dense)))}."
            )
        elif widened := list(filter(self.checkpoint.is_quantised, dense)):
            logger.warning(
                f"No kernel computes on {self._types(widened)}, so those matrices load densely: "
                f"{format_bytes(sum(map(self.nbytes, widened)))} of memory for "
                f"{format_bytes(sum(tensors[name].nbytes for name in widened))} of the file. "
                f"These types stay packed: {', '.join(BLOCK_FORMATS)}."
            )

    def _is_router(self, name: str) -> bool:
        """It is small, and an error in it sends a token to other experts."""
        module = FAMILIES[self.checkpoint.config.family].parts.get(ROUTER)
        return module is not None and name.endswith(f".{module}.weight")

    def _types(self, names: Sequence[str]) -> str:
        return ", ".join(sorted(set(map(self.checkpoint.type_name, names))))
