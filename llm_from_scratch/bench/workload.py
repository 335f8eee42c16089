"""What every engine is asked to do, and how it is timed."""

import random
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from llm_from_scratch.core.errors import LLMError

SHORT_PROMPT = 16  # tokens before a timed decode: few, so that a slow prefill wastes little time
LONG_CONTEXT = 4096  # tokens, for a GGUF file
ROUNDS = 5  # the repeats for a GGUF file, whose ratios come with a range
SAMPLED: dict[str, Any] = {"temperature": 0.6, "top_p": 0.9}  # as Llama 3.2 asks

# Given a prompt and a count, yields that many greedy tokens, each as soon as the host has it.
# Reading a token waits for the GPU, so a clock around this measures finished work.
Generate = Callable[[list[int], int], Iterable[int]]


def size(default: int, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True)
class Workload:
    """The sizes of a benchmark."""

    prompt_tokens: int = size(128, "tokens in a timed prefill")
    decode_tokens: int = size(64, "steps in a timed decode")
    concurrency: int = size(16, "requests in the timed batch")
    repeats: int = size(3, "runs of each measure, whose median is reported")

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value < 1:
                raise LLMError(f"{name} is {value}, but must be at least 1.")

    @property
    def context(self) -> int:
        """The most tokens that any one request holds."""
        return max(self.prompt_tokens, SHORT_PROMPT) + self.decode_tokens + 1


@dataclass(frozen=True)
class Timing:
    """The seconds to a request's first token, and from there to its last."""

    first: float
    rest: float


@dataclass(frozen=True)
class Turn:
    """A request to an engine that stays loaded, and keeps the start of its last context."""

    kept: int  # tokens that are in its cache already
    prompt: int  # new tokens after those
    steps: int
    seed: int | str | None = None  # of the prompt, so that a player can miss a round

    def rate(self, timing: Timing) -> float:
        """Tokens a second: those of decode if there are steps, and otherwise of prefill."""
        return self.steps / timing.rest if self.steps else self.prompt / timing.first


class Stopwatch:
    """Times engines on random prompts, which are the same in every process."""

    def __init__(self, vocab_size: int, workload: Workload) -> None:
        self.vocab_size = vocab_size
        self.workload = workload
        self.random = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        return self.random.choices(range(self.vocab_size), k=length)

    def time(self, generate: Generate, prompt_tokens: int, steps: int) -> Timing:
        """The median times of a prefill and `steps` decode steps, after a run to warm up."""
        self.time_once(generate, prompt_tokens, min(steps, 2))
        runs = [
            self.time_once(generate, prompt_tokens, steps) for _ in range(self.workload.repeats)
        ]
        return Timing(median(run.first for run in runs), median(run.rest for run in runs))

    def time_once(self, generate: Generate, prompt_tokens: int, steps: int) -> Timing:
        prompt = self.prompt(prompt_tokens)
        start = time.perf_counter()
        arrivals = [time.perf_counter() for _ in generate(prompt, 1 + steps)]
        if len(arrivals) != 1 + steps:
            raise LLMError(
                f"A timed request gave {len(arrivals)} of its {1 + steps} tokens. "
                "Raise max_model_len or num_blocks, or shorten the workload."
            )
        return Timing(arrivals[0] - start, arrivals[-1] - arrivals[0])

    def prefill_rate(self, generate: Generate) -> float:
        """Prompt tokens a second, up to and including the first new token."""
        tokens = self.workload.prompt_tokens
        return tokens / self.time(generate, tokens, steps=0).first

    def short_request(self, generate: Generate) -> Timing:
        """The request that decode is measured on."""
        return self.time(generate, SHORT_PROMPT, self.workload.decode_tokens)
