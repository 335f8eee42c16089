"""What there is to say about how llama.cpp stores a family."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from llm_from_scratch.families.config import FamilyConfig


class Source(NamedTuple):
    """A tensor to write. `read` may give it in any shape that has the same rows."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, values: Tensor) -> "Source":
        return cls(tuple(values.shape), lambda: values)

    def in_groups(self, count: int) -> "Source":
        """[count * out, in] as [count, out, in], which is how experts are stored."""
        return Source((count, self.shape[0] // count, self.shape[1]), self.read)


Sources = dict[str, Source]


def joined(*parts: Source) -> Source:
    """Matrices, one above the other."""
    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    return Source(shape, lambda: torch.cat([part.read() for part in parts]))


def warn_of_llama_cpp(difference: str) -> None:
    """For a setting that the file holds, and that this engine follows."""
    logging.getLogger("llm_from_scratch").warning(
        f"llama.cpp {difference}, so its answers from this GGUF file will not be the model's."
    )


@dataclass(frozen=True)
class Architecture:
    kind: gguf.MODEL_ARCH
    adjacent_pairs: bool  # RoPE turns dimensions 2i and 2i + 1, not i and i + head_dim / 2
    windows: bool = False  # whether its files record a sliding window
    kv_heads: Callable[[FamilyConfig], int | list[int]] = lambda config: config.num_kv_heads
    keys: Callable[[gguf.GGUFWriter, FamilyConfig], None] = lambda writer, config: None  # its own
    # From the model's tensors to the file's. The gguf package then translates each of transformers'
    # names that it knows, and any other, such as "blk.0.ssm_a", is written as it is.
    tensors: Callable[[FamilyConfig, Sources], Sources] = lambda config, sources: sources
