"""What is left of each engine's speed while other processes want the same cores."""

import logging
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product
from statistics import median

from llm_from_scratch.bench import rounds
from llm_from_scratch.bench.isolate import Resident
from llm_from_scratch.bench.report import compare_rounds
from llm_from_scratch.bench.results import Comparison
from llm_from_scratch.bench.rounds import OURS, Rates
from llm_from_scratch.bench.workload import SHORT_PROMPT, Turn, Workload
from llm_from_scratch.core.errors import LLMError

logger = logging.getLogger("llm_from_scratch")

TURN_SECONDS = 1.0  # a scheduler's slices are a few milliseconds
CRAWL_SECONDS = 10.0  # a peer whose turn takes longer is not given that turn again

# Its stdin closes when this process ends, however that happens.
SPIN = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.SIG_IGN)
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0))).start()
os.write(1, b".")
while True:
    pass
"""


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    """Processes that never sleep, with this one's priority and cores."""
    with ExitStack() as stack:
        for _ in range(count):
            line = [sys.executable, "-I", "-S", "-c", SPIN]
            process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            if not (process.stdout and process.stdout.read(1)):
                raise LLMError("A busy process did not start. Ask --busy for fewer.")
        yield


def time_busy(
    phases: Mapping[str, Mapping[str, Resident]], counts: Sequence[int], workload: Workload
) -> dict[str, Rates]:
    """The rates of the players of "prefill" and of "decode". Quiet and busy spells take turns."""
    turns = {
        "prefill": Turn(0, workload.prompt_tokens, 0),
        "decode": Turn(0, SHORT_PROMPT, workload.decode_tokens),
    }
    loads, crawling = [0, *counts], set()
    rates: dict[str, Rates] = {_measure(*pair): {} for pair in product(turns, loads)}
    for played in range(workload.repeats):
        logger.info("Timing round %d beside busy processes", played + 1)
        for load in loads:
            with busy_processes(load):
                for phase, turn in turns.items():
                    measure = _measure(phase, load)
                    # A prompt that came again would be found in the prefix cache.
                    turn = replace(turn, seed=f"{measure} {played}")
                    for name, player in phases[phase].items():
                        if (measure, name) in crawling:
                            continue
                        time.sleep(rounds.PAUSE_SECONDS)
                        start = time.perf_counter()
                        rate = player.call("sustain", turn, TURN_SECONDS)
                        rates[measure].setdefault(name, []).append(rate)
                        if load and name != OURS and time.perf_counter() - start > CRAWL_SECONDS:
                            crawling.add((measure, name))
        loads.reverse()
    return rates


def compare_busy(rates: Mapping[str, Rates], counts: Sequence[int]) -> list[Comparison]:
    """Our busy rates beside our quiet ones, and beside the peer's busy ones."""
    rows = []
    for load, phase in product(counts, ("prefill", "decode")):
        measure = _measure(phase, load)
        busy, quiet = rates[measure], rates[_measure(phase, 0)]
        rows.append(compare_rounds(measure, "tokens/s", busy[OURS], {"quiet": quiet[OURS]}))
        for name in busy.keys() - {OURS}:
            theirs = busy[name]
            share = median(rate / calm for rate, calm in zip(theirs, quiet[name], strict=False))
            rival = {f"{name}, at {share:.0%} of quiet": theirs}
            rows.append(compare_rounds(measure, "tokens/s", busy[OURS][: len(theirs)], rival))
    return rows


def _measure(phase: str, load: int) -> str:
    return f"{phase} beside {load} busy process{'' if load == 1 else 'es'}"
