"""How long a user waits for `llm-from-scratch generate`, the first time and the next."""

import logging
import os
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import torch

from llm_from_scratch.bench.command import command_line
from llm_from_scratch.bench.instructions import held_to
from llm_from_scratch.bench.machine import hardware_name, usable_cores
from llm_from_scratch.checkpoint import Checkpoint
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.text import load_tokenizer

logger = logging.getLogger("llm_from_scratch")

PROMPT, TOKENS = "Once upon a time", 16
STARTS = ("first start", "second start")


@dataclass(frozen=True)
class Start:
    """Seconds from the launch."""

    first_token: float
    exit: float


@dataclass(frozen=True)
class StartReport:
    model: str
    hardware: str
    cpu: str
    cores: int
    starts: dict[str, list[Start]]  # in each round

    def heading(self) -> str:
        return (
            f"{self.model}\n{self.hardware}, {self.cores} cores\nFrom the launch of `generate`, "
            f"for {TOKENS} tokens; each time is the median of {len(self.starts[STARTS[0]])}"
        )

    def table(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("Measure", "To the first token", "To the exit")]
        for name, starts in self.starts.items():
            times = median(s.first_token for s in starts), median(s.exit for s in starts)
            rows.append((name, *(f"{seconds:,.1f} s" for seconds in times)))
        return rows


def benchmark_start(checkpoint: Checkpoint, repeats: int, options: dict[str, Any]) -> StartReport:
    """Each round starts with no compiled kernels, and its second start finds the first one's."""
    if load_tokenizer(checkpoint) is None:
        raise LLMError(f"{checkpoint.name} has no tokenizer, and --start waits for text. Add one.")
    flags = {"model": checkpoint.source, "max_tokens": TOKENS, "temperature": 0}
    line = [*command_line("generate", options | flags), "--ignore-eos", PROMPT]
    starts: dict[str, list[Start]] = {name: [] for name in STARTS}
    for _ in range(repeats):
        with TemporaryDirectory() as empty:
            for name in STARTS:
                logger.info("Timing a %s", name)
                caches = {"NUMBA_CACHE_DIR": empty, "TRITON_CACHE_DIR": empty}
                starts[name].append(time_start(line, caches))
    hardware = hardware_name(torch.device("cpu"))
    return StartReport(checkpoint.name, hardware, held_to(), usable_cores(), starts)


def time_start(line: list[str], variables: Mapping[str, str]) -> Start:
    """The times to a command's first byte on stdout, and to its end."""
    with TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        with subprocess.Popen(
            line, stdout=subprocess.PIPE, stderr=log, env={**os.environ, **variables}, bufsize=0
        ) as process:
            printed = process.stdout and process.stdout.read(1)
            first_token = time.perf_counter() - start
            process.communicate()
        if process.returncode or not printed:
            log.seek(0)
            raise LLMError(f"The timed command gave no text. {log.read().strip()}")
        return Start(first_token, time.perf_counter() - start)
