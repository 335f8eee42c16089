"""How soon /health answers while the engine computes a long prompt."""

import asyncio
from dataclasses import dataclass
from statistics import median

from llm_from_scratch.bench.http.client import Reply, Server
from llm_from_scratch.core.errors import LLMError

HEALTH = b"GET /health HTTP/1.0\r\n\r\n"
SPACING = 0.02  # seconds from one answer to the next question


@dataclass(frozen=True)
class HealthWaits:
    prompt_tokens: int
    prefill_seconds: float
    asked: int
    median: float  # seconds, from connecting to the answer's last byte
    worst: float

    def line(self) -> str:
        return (
            f"/health during a prefill of {self.prompt_tokens:,} tokens "
            f"({self.prefill_seconds:,.1f} s, asked {self.asked:,} times): "
            f"median {self.median * 1000:,.1f} ms, worst {self.worst * 1000:,.1f} ms"
        )


def time_health(server: Server, prompt: list[int]) -> HealthWaits:
    request = server.request({"prompt": prompt, "max_tokens": 1, "temperature": 0})

    async def ask_throughout() -> tuple[Reply, list[Reply]]:
        prefill, answers = asyncio.create_task(server.exchange(request)), list[Reply]()
        await asyncio.sleep(0)  # so that it is sent first
        while not (answers and prefill.done()):
            answers.append(await server.exchange(HEALTH))
            await asyncio.sleep(SPACING)
        return await prefill, answers

    with server.answering():
        prefill, answers = asyncio.run(ask_throughout())
        prefill.usage()
    for answer in answers:
        if answer.data.split()[1:2] != [b"200"]:
            raise LLMError(f"/health failed during a prefill: {answer.data[:200]!r}.")
    waits = [answer.seconds for answer in answers]
    return HealthWaits(len(prompt), prefill.seconds, len(waits), median(waits), max(waits))
