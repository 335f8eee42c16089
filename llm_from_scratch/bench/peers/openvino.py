"""Timing OpenVINO GenAI at its best, on a model that it has converted for itself."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from llm_from_scratch.bench.system import peak_resident_bytes
from llm_from_scratch.bench.workload import Stopwatch, Timing, Turn, Workload
from llm_from_scratch.core.errors import LLMError

# OpenVINO reports its own import over the network, unless it is told not to. Releases that do not
# know the first variable heed the second, and the third is for its quantiser.
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true", "NNCF_CI": "1"}

# By default it computes in bfloat16 where the CPU can, which is not always the faster.
SETTINGS: dict[str, dict[str, str]] = {
    "paged attention": {"ATTENTION_BACKEND": "PA"},
    "SDPA": {"ATTENTION_BACKEND": "SDPA"},
    "paged attention, float32": {"ATTENTION_BACKEND": "PA", "INFERENCE_PRECISION_HINT": "f32"},
    "SDPA, float32": {"ATTENTION_BACKEND": "SDPA", "INFERENCE_PRECISION_HINT": "f32"},
}


def library() -> tuple[Any, Any]:
    """openvino and openvino_genai. Only a process of the benchmark's own should call this."""
    os.environ.update(NO_TELEMETRY)
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so it uses its stub
    try:
        import openvino
        import openvino_genai
    except ImportError as error:
        raise LLMError(f"It cannot be imported: {error}.") from None
    return openvino, openvino_genai


class Player:
    """OpenVINO GenAI, taking turns with this engine. It keeps no context between them."""

    def __init__(
        self, folder: Path, workload: Workload, vocab_size: int, threads: int, setting: str
    ) -> None:
        self.openvino, self.genai = library()
        self.watch = Stopwatch(vocab_size, workload)
        try:
            self.pipeline = self.genai.LLMPipeline(
                folder, "CPU", INFERENCE_NUM_THREADS=threads, **SETTINGS[setting]
            )
        except RuntimeError as error:
            raise LLMError(f"It cannot load {folder}: {error}") from None

    def generate(self, prompt: list[int], count: int) -> Any:
        config = self.genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        return self.pipeline.generate(self.openvino.Tensor(np.array([prompt], np.int64)), config)

    def play(self, turn: Turn) -> Timing:
        """A streamer would cost it a thread, so its own clock tells when the first token came."""
        self.watch.random.seed(turn.seed)
        prompt, start = self.watch.prompt(turn.prompt), time.perf_counter()
        result = self.generate(prompt, 1 + turn.steps)
        seconds = time.perf_counter() - start
        if len(result.tokens[0]) != 1 + turn.steps:
            raise LLMError(f"It gave {len(result.tokens[0])} of {1 + turn.steps} tokens.")
        first = result.perf_metrics.get_ttft().mean / 1000
        return Timing(first, seconds - first)

    def peaks(self) -> tuple[int, None]:
        return peak_resident_bytes(), None
