import asyncio
import json
import time
from statistics import median

import psutil
import pytest

from llm_from_scratch import LLMError
from llm_from_scratch.bench import rounds
from llm_from_scratch.bench.http import serving
from llm_from_scratch.bench.http.client import Reply, Server, read_usage
from llm_from_scratch.bench.http.health import HEALTH, time_health
from llm_from_scratch.bench.http.latency import Spread
from llm_from_scratch.bench.workload import Stopwatch, Workload
from tests.cli.test_bench import Nearby

WATCH = Stopwatch(100, Workload(decode_tokens=4, concurrency=3, repeats=3))


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(rounds, "PAUSE_SECONDS", 0)


def test_a_server_process_is_timed_beside_generate(command, tiny, monkeypatch):
    pytest.importorskip("fastapi")
    reports, measure = [], serving.benchmark_http

    def watched(*args):
        reports.append(measure(*args))
        return reports[0]

    monkeypatch.setattr(serving, "benchmark_http", watched)
    monkeypatch.setattr(serving, "Resident", Nearby)
    monkeypatch.setenv("LLM_FROM_SCRATCH_API_KEY", "for-another-server")
    before = set(psutil.Process().children())
    # Blocks so small that a prefix cache would find most of a prompt that came again.
    engine = ["--model", tiny, "--backend", "reference", "--threads", 1, "--block-size", 4]
    outcome = command("bench", "--http", *engine, "--decode-tokens", 4, "--repeats", 3)
    assert outcome.status == 0, outcome.err
    assert set(psutil.Process().children()) <= before
    assert "16 requests at once" in outcome.out

    [report], rows = reports, outcome.out.splitlines()[-2:]
    for name, row in zip(["HTTP", "HTTP, streamed"], rows, strict=True):
        each = [report.rates[name][i] / report.rates["LLM.generate"][i] for i in range(3)]
        assert row.startswith(name)
        assert row.endswith(f"{median(each):.0%} ({min(each):.0%} to {max(each):.0%})")
    assert 0 < report.first_token.median <= report.first_token.p99
    assert f"time between tokens: {report.between_tokens.in_ms()}" in outcome.out
    assert report.health.prompt_tokens == report.setup.room - 1
    assert report.health.line() in outcome.out


def test_health_is_asked_throughout_a_prefill_and_its_worst_wait_is_kept():
    """The first answer is slow, and the prefill ends only after the fourth."""
    delays = [0.3, 0, 0, 0]

    class Slow(Server):
        async def exchange(self, request, reply=None):
            reply = Reply()
            if request == HEALTH:
                await asyncio.sleep(delays.pop(0) if delays else 0)
            while request != HEALTH and delays:
                await asyncio.sleep(0.001)
            reply.reads.append((time.perf_counter(), b'HTTP/1.1 200 OK\r\n\r\n{"usage": {}}'))
            return reply

    waits = time_health(Slow(0, "", None), [1, 2, 3])
    assert waits.asked >= 4
    assert waits.median < 0.3 <= waits.worst < waits.prefill_seconds


def test_a_chunk_is_timed_when_its_last_byte_arrives():
    chunk = b'data: {"choices":[{"text":"a"}]}\n\n'
    reads = [b"HTTP/1.1 200 OK\r\n\r\n", chunk + chunk[:20], chunk[20:] + chunk]
    reply = Reply(0, list(enumerate([*reads, b'data: {"choices":[]}\n\ndata: [DONE]\n\n'])))
    assert reply.token_times() == [1, 2, 2]
    assert Spread.of(range(200, 0, -1)) == Spread(100.5, 198)


@pytest.mark.slow
def test_unruly_clients_are_outlasted(command, tiny):
    pytest.importorskip("fastapi")
    engine = ["--model", tiny, "--backend", "reference", "--threads", 1]
    outcome = command("bench", "--http", "--unruly", 10, *engine, "--decode-tokens", 4, "--json")
    assert outcome.status == 0, outcome.err
    report = json.loads(outcome.out)
    assert report["short_requests"] > 0
    assert report["steps_waited"]["p99"] >= 1
    assert report["resident_after"] < 1.1 * report["resident_before"]
    assert report["exit_status"] == 0
    assert 1 < report["exit_seconds"] < report["grace_period"]


def test_sides_take_turns_to_lead_on_the_same_prompts():
    calls = []

    def side(name, seconds):
        def play(prompts, count):
            calls.append((name, str(prompts)))
            return len(prompts) * count, 0, seconds

        return play

    rates = serving.take_turns({"a": side("a", 1), "b": side("b", 3), "c": side("c", 5)}, WATCH)
    assert rates == {"a": [15] * 3, "b": [5] * 3, "c": [3] * 3}
    names, prompts = zip(*calls, strict=True)
    assert "".join(names) == "abcbcacababc"
    assert prompts[::3] == prompts[1::3] == prompts[2::3]
    assert len(set(prompts)) == 4


@pytest.mark.parametrize(("missing", "cached"), [(1, 0), (0, 8)])
def test_a_side_that_did_less_work_is_not_timed(missing, cached):
    with pytest.raises(LLMError, match=f"gave {6 - missing} of 6 tokens, and found {cached}"):
        serving.take_turns({"a": lambda _, count: (3 * count - missing, cached, 1.0)}, WATCH)


@pytest.mark.parametrize("frame", ["429 Busy\r\n\r\n%s", "200 OK\r\n\r\ndata: {}\n\ndata: %s\n\n"])
def test_a_refusal_is_passed_on(frame):
    with pytest.raises(LLMError, match="The queue is full"):
        read_usage(f"HTTP/1.1 {frame}".encode() % b'{"error": {"message": "The queue is full"}}')


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "has no tokenizer"),
        (["--unruly", 501], "1 to 500"),
        (["--kernels"], "Leave out"),
        (["--prompt-tokens", 9], "Leave out"),
    ],
)
def test_what_cannot_be_timed_is_refused(command, bare, flags, message):
    outcome = command("bench", "--http", "--model", bare, *flags)
    assert outcome.status == 1
    assert message in outcome.err
