"""Timing transformers at its best: its own cache, the last token's logits, and a bare loop."""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llm_from_scratch.bench.isolate import isolated
from llm_from_scratch.bench.machine import peak_gpu_bytes
from llm_from_scratch.bench.player import BasePlayer, Tokens
from llm_from_scratch.bench.results import Run
from llm_from_scratch.bench.system import peak_resident_bytes
from llm_from_scratch.bench.workload import SAMPLED, Stopwatch, Workload
from llm_from_scratch.models.placement import lacks_bfloat16

logger = logging.getLogger("llm_from_scratch")

# bfloat16 halves the bytes to read, which counts most on a short prompt. If it is this much
# slower even there, this CPU emulates it, and a long prompt would only take minutes to say so.
HOPELESS = 1.5


def measure(folder: Path, workload: Workload, device: torch.device, threads: int) -> list[Run]:
    """A run in float32 and one in 16 bits: which is faster depends on the measure and machine."""
    runs, seconds_to_beat = [], float("inf")
    for dtype in ("float32", "float16" if lacks_bfloat16(device) else "bfloat16"):
        logger.info("Timing transformers in %s", dtype)
        run, seconds = isolated(
            measure_dtype, folder, workload, device, threads, dtype, seconds_to_beat
        )
        runs.append(run)
        if device.type == "cpu":
            seconds_to_beat = HOPELESS * seconds
    return runs


def measure_dtype(
    folder: Path,
    workload: Workload,
    device: torch.device,
    threads: int,
    dtype: str,
    seconds_to_beat: float,
) -> tuple[Run, float]:
    """The run, and the seconds that a short prompt took. If too many, prefill is left out."""
    torch.set_num_threads(threads)
    model = load(folder, dtype, device)
    watch = Stopwatch(model.config.vocab_size, workload)
    engine = partial(greedy_tokens, model)
    short = watch.short_request(engine)
    return Run(
        dtype=dtype,
        prefill=watch.prefill_rate(engine) if short.first < seconds_to_beat else None,
        decode=workload.decode_tokens / short.rest,
        peak_resident_bytes=peak_resident_bytes(),
        peak_gpu_bytes=peak_gpu_bytes(device),
    ), short.first


class Player(BasePlayer):
    """transformers, taking turns with this engine."""

    def __init__(
        self, folder: Path, workload: Workload, device: torch.device, threads: int, dtype: str
    ) -> None:
        torch.set_num_threads(threads)
        self.model = load(folder, dtype, device)
        self.watch = Stopwatch(self.model.config.vocab_size, workload)

    def tokens(self, prompt: list[int], count: int) -> Tokens:
        return greedy_tokens(self.model, prompt, count)


def load(folder: Path, dtype: str, device: torch.device) -> Any:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), use_safetensors=True, trust_remote_code=False
    )
    return model.to(device)


def greedy_tokens(model: Any, prompt: list[int], count: int) -> Tokens:
    return _tokens(model, prompt, count, lambda logits: logits.argmax(dim=-1, keepdim=True))


def sampled_tokens(model: Any, prompt: list[int], count: int) -> Tokens:
    from transformers import TopPLogitsWarper

    nucleus = TopPLogitsWarper(SAMPLED["top_p"])

    def draw(logits: Tensor) -> Tensor:
        kept = nucleus(None, logits.float() / SAMPLED["temperature"])
        return torch.multinomial(kept.softmax(dim=-1), 1)

    return _tokens(model, prompt, count, draw)


@torch.inference_mode()
def _tokens(
    model: Any, prompt: list[int], count: int, choose: Callable[[Tensor], Tensor]
) -> Tokens:
    """What `model.generate` does, without its bookkeeping at every step."""
    # Releases differ in this name, and an older one would swallow the newer name unread.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    ids, cache = torch.tensor([prompt], device=model.device), None
    for _ in range(count):
        output = model(ids, use_cache=True, logits_to_keep=1, **{name: cache})
        ids, cache = choose(output.logits[:, -1]), output[name]
        yield int(ids)
