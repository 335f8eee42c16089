"""What each engine's arithmetic loses on a GGUF file: its KL divergence from the exact model."""

import logging
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from llm_from_scratch.bench.instructions import held_to, require_held
from llm_from_scratch.bench.isolate import isolated
from llm_from_scratch.bench.machine import hardware_name, usable_cores
from llm_from_scratch.bench.peers import llama_cpp, transformers
from llm_from_scratch.bench.peers.llama_cpp_binding import Context, Model
from llm_from_scratch.checkpoint import Checkpoint
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.llm import LLM
from llm_from_scratch.memory import require_memory
from llm_from_scratch.text import load_tokenizer

logger = logging.getLogger("llm_from_scratch")

MOST_TOKENS = 512
CPU = torch.device("cpu")

Logits = NDArray[np.float32]  # [tokens, vocabulary]


@dataclass(frozen=True)
class AccuracyReport:
    model: str
    hardware: str
    cpu: str
    system_info: str  # llama.cpp's
    tokens: int
    ours: float  # nats a token
    theirs: float

    def heading(self) -> str:
        return (
            f"{self.model}\n{self.hardware}\nllama.cpp: {self.system_info}\nMean KL divergence "
            f"from transformers in float32, over {self.tokens:,} tokens; lower is better"
        )

    def table(self) -> list[tuple[str, ...]]:
        ratio = f"{self.ours / self.theirs:.2f}x" if self.theirs > 0 else ""
        return [
            ("This engine", "llama.cpp", "Ratio"),
            (f"{self.ours:.3g}", f"{self.theirs:.3g}", ratio),
        ]


def benchmark_accuracy(
    source: Checkpoint, file: Checkpoint, text: str, options: dict[str, Any]
) -> AccuracyReport:
    """Both engines read the start of a text from `file`, which was made from `source`."""
    if (tokenizer := load_tokenizer(source)) is None:
        raise LLMError(f"{source.name} has no tokenizer, and --kl reads text. Add one.")
    if not text.strip():
        raise LLMError("The file given to --kl is empty. Give it a page or two of text.")
    if find_spec("transformers") is None:
        raise LLMError("--kl takes the exact logits from transformers. Install the bench extra.")
    ids = tokenizer.encode(text)[: min(MOST_TOKENS, source.config.context_length - 1)]
    size = sum(4 * int(np.prod(tensor.shape)) for tensor in source.tensors.values())
    require_memory(size, CPU, "The float32 weights", "Free some, or use a smaller model.")
    _, system_info = isolated(llama_cpp.native_build)

    logger.info("Computing the logits of this engine, llama.cpp and transformers")
    ours = isolated(_our_logits, file.source, ids, options)
    theirs = isolated(_their_logits, file.source, ids, options.get("threads") or usable_cores())
    exact = isolated(_exact_logits, source.folder, ids)
    losses = divergence(exact, ours), divergence(exact, theirs)
    return AccuracyReport(file.name, hardware_name(CPU), held_to(), system_info, len(ids), *losses)


def divergence(exact: Logits, logits: Logits) -> float:
    """The mean over tokens of KL(exact, logits), in nats."""
    p, q = (torch.from_numpy(each).double().log_softmax(dim=1) for each in (exact, logits))
    return float(torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True))


def _our_logits(file: Path, ids: list[int], options: dict[str, Any]) -> Logits:
    with LLM(file, **options) as llm:
        require_held(llm.backend, llm.device.type)
        return llm.logits(ids).numpy()


def _their_logits(file: Path, ids: list[int], threads: int) -> Logits:
    with (
        closing(Model(file)) as model,
        closing(Context(model, MOST_TOKENS, threads, flash_attention=False)) as context,
    ):
        return context.all_logits(ids)


@torch.inference_mode()
def _exact_logits(folder: Path, ids: list[int]) -> Logits:
    model = transformers.load(folder, "float32", CPU)
    return np.asarray(model(torch.tensor([ids])).logits[0])
