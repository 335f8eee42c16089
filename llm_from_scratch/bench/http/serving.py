"""What HTTP costs: one load through a server and through `LLM.generate`, taking turns."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Any

import torch

from llm_from_scratch.bench import rounds
from llm_from_scratch.bench.http.client import Reply, Server, running_server
from llm_from_scratch.bench.http.health import HealthWaits, time_health
from llm_from_scratch.bench.http.latency import Spread
from llm_from_scratch.bench.instructions import held_to
from llm_from_scratch.bench.isolate import Resident
from llm_from_scratch.bench.machine import hardware_name
from llm_from_scratch.bench.ours import Player, greedy
from llm_from_scratch.bench.results import Setup
from llm_from_scratch.bench.workload import LONG_CONTEXT, SHORT_PROMPT, Stopwatch, Workload
from llm_from_scratch.checkpoint import open_checkpoint
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.serve.settings import ServerSettings
from llm_from_scratch.writers.standin import is_standin

logger = logging.getLogger("llm_from_scratch")

DIRECT = "LLM.generate"
TARGET = 0.9

Prompts = list[list[int]]
Outcome = tuple[int, int, float]  # new tokens, prompt tokens found in the cache, and seconds
Side = Callable[[Prompts, int], Outcome]  # given the prompts, and how many tokens each is to get


@dataclass(frozen=True)
class HttpReport:
    model: str
    stand_in: bool
    hardware: str
    setup: Setup
    workload: Workload
    rates: rounds.Rates
    ratios: dict[str, list[float]]  # to LLM.generate's rate, in each round
    median_ratios: dict[str, float]
    first_token: Spread  # seconds, over every streamed request of every round
    between_tokens: Spread
    health: HealthWaits | None = None
    cpu: str = "native"

    def heading(self) -> str:
        sizes, setup = self.workload, self.setup
        return (
            f"{self.model}{' (a stand-in, with random weights)' if self.stand_in else ''}\n"
            f"{setup.backend} back end; {self.hardware}, {setup.threads} CPU threads\n"
            f"{sizes.concurrency} requests at once, each of {SHORT_PROMPT} prompt tokens and "
            f"{1 + sizes.decode_tokens:,} new ones; medians of {sizes.repeats} rounds\n"
            f"Streamed, time to first token: {self.first_token.in_ms()}\n"
            f"Streamed, time between tokens: {self.between_tokens.in_ms()}"
        ) + (f"\n{self.health.line()}" if self.health else "")

    def table(self) -> list[tuple[str, ...]]:
        shares = {
            name: f"{self.median_ratios[name]:.0%} ({min(each):.0%} to {max(each):.0%})"
            for name, each in self.ratios.items()
        }
        return [
            ("Through", "New tokens", f"Of {DIRECT} (the target is {TARGET:.0%})"),
            *(
                (name, f"{median(rates):,.1f} tokens/s", shares.get(name, ""))
                for name, rates in self.rates.items()
            ),
        ]


class Direct(Player):
    def generate(self, prompts: Prompts, count: int) -> Outcome:
        start = time.perf_counter()
        done = self.llm.generate(prompts, greedy(count))
        seconds = time.perf_counter() - start
        return sum(len(c.token_ids) for c in done), sum(c.cached_tokens for c in done), seconds


def over_http(server: Server, streams: list[Reply] | None, prompts: Prompts, count: int) -> Outcome:
    """If there is a list of `streams`, the replies are streamed, and added to it."""
    params = greedy(count)
    names = "max_tokens", "temperature", "repetition_penalty", "ignore_eos"
    body = {name: getattr(params, name) for name in names}
    if streams is not None:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    replies, seconds = server.complete([body | {"prompt": prompt} for prompt in prompts])
    if streams is not None:
        streams += replies
    usages = [reply.usage() for reply in replies]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return sum(usage["completion_tokens"] for usage in usages), cached, seconds


def take_turns(sides: Mapping[str, Side], watch: Stopwatch) -> rounds.Rates:
    """Each side's rate in each round. A round has the same prompts for all, and a new leader."""
    sizes, order = watch.workload, list(sides)

    def play(count: int) -> dict[str, float]:
        prompts, rates = [watch.prompt(SHORT_PROMPT) for _ in range(sizes.concurrency)], {}
        for name in order:
            time.sleep(rounds.PAUSE_SECONDS)
            tokens, cached, seconds = sides[name](prompts, count)
            if cached or tokens != count * len(prompts):
                raise LLMError(
                    f"{name} gave {tokens:,} of {count * len(prompts):,} tokens, and found "
                    f"{cached:,} in its cache. Raise num_blocks, or shorten the workload."
                )
            rates[name] = tokens / seconds
        order.append(order.pop(0))
        return rates

    play(2)  # to warm up, and to make the server load its model
    played = [play(1 + sizes.decode_tokens) for _ in range(sizes.repeats)]
    return {name: [rates[name] for rates in played] for name in sides}


def benchmark_http(
    model: str | Path, workload: Workload, options: dict[str, Any], long_context: int = LONG_CONTEXT
) -> HttpReport:
    """Time both under `LLM(**options)`, each in a process of its own."""
    checkpoint = open_checkpoint(model)
    streams: list[Reply] = []
    options = options | {"enable_prefix_caching": False}
    limits = {"max_queue": max(ServerSettings.max_queue, workload.concurrency)}
    logger.info("Starting a server, and an engine to compare it with")
    with (
        running_server(checkpoint, options | limits) as server,
        closing(Resident(Direct, checkpoint.source, workload, options)) as direct,
    ):
        setup: Setup = direct.call("setup")
        sides: dict[str, Side] = {
            DIRECT: partial(direct.call, "generate"),
            "HTTP": partial(over_http, server, None),
            "HTTP, streamed": partial(over_http, server, streams),
        }
        logger.info("Timing %d rounds", workload.repeats)
        watch = Stopwatch(checkpoint.config.vocab_size, workload)
        rates, health = take_turns(sides, watch), None
        if long_context:
            logger.info("Timing /health during a long prefill")
            health = time_health(server, watch.prompt(min(long_context, setup.room - 1)))
    ratios = {n: list(map(truediv, rates[n], rates[DIRECT])) for n in rates if n != DIRECT}
    timed = [(r.sent, r.token_times()) for r in streams[workload.concurrency :]]  # not the warm-up
    return HttpReport(
        model=checkpoint.name,
        stand_in=is_standin(checkpoint.folder),
        hardware=hardware_name(torch.device(setup.device)),
        setup=setup,
        workload=workload,
        rates=rates,
        ratios=ratios,
        median_ratios={name: median(each) for name, each in ratios.items()},
        first_token=Spread.of([times[0] - sent for sent, times in timed]),
        between_tokens=Spread.of([b - a for _, times in timed for a, b in pairwise(times)]),
        health=health,
        cpu=held_to(),
    )
