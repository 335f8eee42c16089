"""A server process, and clients so light that they take almost none of its cores."""

import asyncio
import io
import json
import re
import secrets
import subprocess
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, cast

from llm_from_scratch.bench.command import command_line
from llm_from_scratch.bench.isolate import EXIT_SECONDS
from llm_from_scratch.checkpoint import Checkpoint
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.text import load_tokenizer

HOST = "127.0.0.1"


@dataclass
class Reply:
    """An HTTP response as it arrived. Nothing is parsed until it is asked for."""

    sent: float = field(default_factory=time.perf_counter)
    reads: list[tuple[float, bytes]] = field(default_factory=list)  # when, and what

    @property
    def data(self) -> bytes:
        return b"".join(data for _, data in self.reads)

    @property
    def seconds(self) -> float:
        return self.reads[-1][0] - self.sent

    def text(self) -> str:
        return read_body(self.data)

    def usage(self) -> Any:
        return read_usage(self.data)

    def token_times(self) -> list[float]:
        """When each chunk of a stream that holds a choice arrived."""
        ends = list(accumulate(len(data) for _, data in self.reads))
        chunks = re.finditer(rb'^data: .*"choices":\[\{.*$', self.data, re.MULTILINE)
        return [self.reads[bisect_left(ends, chunk.end())][0] for chunk in chunks]


@dataclass(frozen=True)
class Server:
    port: int
    key: str
    process: "subprocess.Popen[bytes]"

    def complete(self, bodies: Sequence[Mapping[str, Any]]) -> tuple[list[Reply], float]:
        """Post every body at once. The replies, and the seconds that all of them took."""
        requests = [self.request(body) for body in bodies]

        async def all_at_once() -> tuple[list[Reply], float]:
            start = time.perf_counter()
            replies = await asyncio.gather(*map(self.exchange, requests))
            return replies, time.perf_counter() - start

        with self.answering():
            replies, seconds = asyncio.run(all_at_once())
            for reply in replies:  # once the clock has stopped
                reply.usage()
            return replies, seconds

    @contextmanager
    def answering(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException) as error:
            raise LLMError(
                f"The server stopped answering: {error!r}. If it ran out of memory, free some, or "
                "choose a smaller model."
            ) from None

    def request(self, body: Mapping[str, Any]) -> bytes:
        text = json.dumps(body)
        return (
            f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
            f"Authorization: Bearer {self.key}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(text)}\r\n\r\n{text}"
        ).encode()

    async def send(self, request: bytes) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection(HOST, self.port)
        writer.write(request)
        return reader, writer

    async def exchange(self, request: bytes, reply: Reply | None = None) -> Reply:
        """Send a request, and read into `reply` until the server closes the connection."""
        reply = reply or Reply()
        reader, writer = await self.send(request)
        with closing(writer):
            while data := await reader.read(2**16):
                reply.reads.append((time.perf_counter(), data))
        return reply


def read_body(reply: bytes) -> str:
    response = HTTPResponse(cast(Any, SimpleNamespace(makefile=lambda _: io.BytesIO(reply))))
    response.begin()
    return response.read().decode()


def read_usage(reply: bytes) -> Any:
    """The token counts in a whole HTTP response, streamed or not."""
    text = read_body(reply)
    if events := re.findall(r"^data: (\{.*)$", text, re.MULTILINE):
        text = events[-1]
    answer = json.loads(text)
    if "error" in answer:
        raise LLMError(f"The server refused a timed request. {answer['error']['message']}")
    return answer["usage"]


@contextmanager
def running_server(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Iterator[Server]:
    """`llm-from-scratch serve` on a free port, with a flag for each option."""
    if load_tokenizer(checkpoint) is None:
        raise LLMError(f"{checkpoint.name} has no tokenizer, and a server sends text. Add one.")
    model = checkpoint.source
    key = secrets.token_hex()  # in place of any that the environment holds
    line = command_line(
        "serve", {**options, "model": model, "host": HOST, "port": 0, "api_key": key}
    )
    with TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("w") as output:
        process = subprocess.Popen(line, stdout=output, stderr=output)
        try:
            while not (found := re.search(rf"http://{HOST}:(\d+)\s", log.read_text())):
                if process.poll() is not None:
                    raise LLMError(f"The server did not start. {log.read_text().strip()}")
                time.sleep(0.1)
            yield Server(int(found[1]), key, process)
        finally:
            process.terminate()
            try:
                process.wait(EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
