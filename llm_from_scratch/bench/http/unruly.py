"""What badly behaved clients cost a server: in waiting, in memory, and in time to stop."""

import asyncio
import json
import logging
import time
from bisect import bisect
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import psutil

from llm_from_scratch.bench.http.client import Reply, Server, running_server
from llm_from_scratch.bench.http.health import HEALTH
from llm_from_scratch.bench.http.latency import Spread
from llm_from_scratch.bench.workload import SHORT_PROMPT, Stopwatch, Workload
from llm_from_scratch.checkpoint import open_checkpoint
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.memory import format_bytes
from llm_from_scratch.serve.settings import IDLE_SECONDS, MAX_LOGPROBS

logger = logging.getLogger("llm_from_scratch")

MOST_CLIENTS = 500
SPACING = 0.1  # seconds between two clients' arrivals, and between two short requests
CLIENT_TIMEOUT, GRACE_PERIOD = 5, 3  # in this order, or the grace period would never be needed
MOST_SECONDS = 100  # from the end of loading to the last reading of memory
OVERSIZED = "word " * 390_000


@dataclass(frozen=True)
class UnrulyReport:
    model: str
    clients: int
    short_requests: int
    step: Spread  # seconds between the tokens of a stream that runs throughout
    first_token: Spread  # seconds, for the short requests
    first_token_in_steps: Spread  # the same, over the median step
    steps_waited: Spread  # that stream's tokens that came while a short request waited
    resident_before: int
    resident_after: int
    grace_period: float
    exit_seconds: float
    exit_status: int

    def heading(self) -> str:
        return (
            f"{self.model}\n{self.clients} clients that hang up, stall, idle or send oversized "
            f"prompts, beside {self.short_requests} short requests"
        )

    def table(self) -> list[tuple[str, ...]]:
        before, after = self.resident_before, self.resident_after
        memory = f"{format_bytes(before)} before, {format_bytes(after)} after"
        ended = f"{self.exit_seconds:.2f} s, with status {self.exit_status}"
        return [
            ("Measure", "Result", "Target"),
            ("Time between tokens (a step)", self.step.in_ms(), ""),
            ("Time to first token", self.first_token.in_ms(), ""),
            ("  in median steps", self.first_token_in_steps.show(), "3"),
            ("  in steps that ended meanwhile", self.steps_waited.show(), "3"),
            ("Resident memory", f"{memory} ({after / before - 1:+.1%})", "+10%"),
            ("SIGTERM to exit", ended, f"{self.grace_period} s"),
        ]


class Crowd:
    """Each kind of client is a method. A connection that one leaves open is in `left_open`."""

    def __init__(self, server: Server, watch: Stopwatch, left_open: ExitStack) -> None:
        self.server, self.watch, self.left_open = server, watch, left_open
        self.kinds: list[Callable[[], Coroutine[Any, Any, None]]] = [
            self.hang_up, self.stop_reading, self.stop_sending, self.idle, self.oversize
        ]  # fmt: skip

    def stream(self, prompt_tokens: int, tokens: int, logprobs: int = 0) -> bytes:
        """With log-probabilities, even a token that has no text gets a chunk."""
        body = {"prompt": self.watch.prompt(prompt_tokens), "max_tokens": tokens, "stream": True}
        options = {"logprobs": logprobs, "temperature": 0, "ignore_eos": True}
        return self.server.request(body | options | {"stream_options": {"include_usage": True}})

    def ordinary(self) -> bytes:
        return self.stream(SHORT_PROMPT, 1 + self.watch.workload.decode_tokens, MAX_LOGPROBS)

    async def hang_up(self) -> None:
        reader, writer = await self.server.send(self.ordinary())
        with closing(writer):
            await reader.readuntil(b"data: ")

    async def stop_reading(self) -> None:
        _, writer = await self.server.send(self.ordinary())
        writer.transport.pause_reading()  # type: ignore[attr-defined]
        self.left_open.callback(writer.close)

    async def stop_sending(self) -> None:
        await self.server.exchange(self.ordinary()[:-20])  # it returns when it is dropped

    async def idle(self) -> None:
        await self.server.exchange(b"")

    async def oversize(self) -> None:
        reply = await self.server.exchange(self.server.request({"prompt": OVERSIZED}))
        if b"context_length_exceeded" not in reply.data:
            raise LLMError(f"An oversized prompt was not refused as one: {reply.data[:200]!r}.")

    async def arrive(self, clients: int) -> None:
        async with asyncio.TaskGroup() as group:
            for kind in islice(cycle(self.kinds), clients):
                group.create_task(kind())
                await asyncio.sleep(SPACING)

    async def witness(self, replies: list[Reply]) -> None:
        """Stream until cancelled. It gets a token at each step, so it shows when steps end."""
        while True:
            replies.append(Reply())
            await self.server.exchange(self.stream(1, 10**6), replies[-1])

    async def resident_when_idle(self) -> int:
        while json.loads((await self.server.exchange(HEALTH)).text())["queue"]["unfinished"]:
            await asyncio.sleep(SPACING)
        await asyncio.sleep(IDLE_SECONDS + 1)
        return int(psutil.Process(self.server.process.pid).memory_info().rss)

    async def terminate(self) -> tuple[float, int]:
        """The seconds from SIGTERM to the exit, with two clients stalled, and the exit status."""
        for request in self.ordinary()[:-20], self.stream(1, 10**6):
            _, writer = await self.server.send(request)
            self.left_open.callback(writer.close)
        await asyncio.sleep(5 * SPACING)
        process, start = self.server.process, time.perf_counter()
        process.terminate()
        while process.poll() is None:
            await asyncio.sleep(0.01)
        return time.perf_counter() - start, process.returncode


async def measure(name: str, crowd: Crowd, clients: int) -> UnrulyReport:
    server, streams, shorts = crowd.server, list[Reply](), list[Reply]()
    (await server.exchange(crowd.stream(1, 1))).usage()  # which loads the model
    async with asyncio.timeout(MOST_SECONDS):
        # Blocks of the cache stay resident once written, which is no leak. So write them first.
        readers = range(-(-clients // len(crowd.kinds)))
        for reply in await asyncio.gather(*(server.exchange(crowd.ordinary()) for _ in readers)):
            reply.usage()
        before = await crowd.resident_when_idle()

        logger.info("Sending %d unruly clients", clients)
        async with asyncio.TaskGroup() as group:
            witness = group.create_task(crowd.witness(streams))
            arrivals = group.create_task(crowd.arrive(clients))
            last_arrival = time.perf_counter() + clients * SPACING
            while time.perf_counter() < last_arrival:
                await asyncio.sleep(SPACING)
                shorts.append(await server.exchange(crowd.stream(1, 1)))
                shorts[-1].usage()
            witness.cancel()
            await arrivals
        after = await crowd.resident_when_idle()
    async with asyncio.timeout(10 * GRACE_PERIOD):
        exit_seconds, exit_status = await crowd.terminate()

    steps = [moment for reply in streams for moment in reply.token_times()]
    step = Spread.of([b - a for reply in streams for a, b in pairwise(reply.token_times())])
    waits = [(reply.sent, reply.token_times()[0]) for reply in shorts]
    return UnrulyReport(
        model=name,
        clients=clients,
        short_requests=len(shorts),
        step=step,
        first_token=Spread.of([end - start for start, end in waits]),
        first_token_in_steps=Spread.of([(end - start) / step.median for start, end in waits]),
        steps_waited=Spread.of([bisect(steps, end) - bisect(steps, start) for start, end in waits]),
        resident_before=before,
        resident_after=after,
        grace_period=GRACE_PERIOD,
        exit_seconds=exit_seconds,
        exit_status=exit_status,
    )


def benchmark_unruly(
    model: str | Path, clients: int, workload: Workload, options: dict[str, Any]
) -> UnrulyReport:
    """Start a server on loopback under `LLM(**options)`, and set the clients on it."""
    if not 1 <= clients <= MOST_CLIENTS:
        raise LLMError(f"--unruly is {clients}. Ask for 1 to {MOST_CLIENTS} clients.")
    checkpoint = open_checkpoint(model)
    watch = Stopwatch(checkpoint.config.vocab_size, workload)
    limits = {"client_timeout": CLIENT_TIMEOUT, "grace_period": GRACE_PERIOD}
    # A prefix cache keeps every new prompt until the pool is full, which would look like a leak.
    options = options | {"enable_prefix_caching": False}

    async def run(server: Server) -> UnrulyReport:
        with ExitStack() as left_open:
            return await measure(checkpoint.name, Crowd(server, watch, left_open), clients)

    logger.info("Starting a server")
    with running_server(checkpoint, options | limits) as server:
        try:
            return asyncio.run(run(server))
        except TimeoutError:
            raise LLMError(
                "The server did not get through its clients, or did not stop, in time. Lower "
                "--unruly or --decode-tokens, or choose a smaller model."
            ) from None
        except (OSError, ExceptionGroup) as error:
            raise LLMError(f"A client of the server failed: {error!r}") from None
