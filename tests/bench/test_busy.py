import os
import signal
import time
from contextlib import closing, nullcontext, suppress

import psutil
import pytest

from llm_from_scratch.bench import busy, rounds
from llm_from_scratch.bench.isolate import Resident
from llm_from_scratch.bench.player import BasePlayer
from llm_from_scratch.bench.rounds import OURS
from llm_from_scratch.bench.workload import Stopwatch, Turn, Workload

TOY = Workload(prompt_tokens=20, decode_tokens=4, repeats=3)


def test_busy_processes_spin_and_end_with_the_block():
    before = set(psutil.Process().children())
    with suppress(KeyboardInterrupt), busy.busy_processes(2):
        spinning = set(psutil.Process().children()) - before
        time.sleep(0.1)
        states = [process.status() for process in spinning]
        raise KeyboardInterrupt
    assert states == [psutil.STATUS_RUNNING] * 2
    assert not any(process.is_running() for process in spinning)


def test_a_busy_process_ends_when_its_parent_is_killed():
    with closing(Resident(busy.busy_processes, 1)) as parent:
        parent.call("__enter__")
        [spinner] = psutil.Process(parent.process.pid).children()
        os.kill(parent.process.pid, signal.SIGKILL)
    deadline = time.monotonic() + 10
    with suppress(psutil.NoSuchProcess):
        while spinner.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline or spinner.kill()
            time.sleep(0.01)


class Clocked(BasePlayer):
    """A prompt takes 4 seconds, and a step takes 1."""

    now, watch = 0.0, Stopwatch(100, TOY)

    def tokens(self, prompt, count):
        for step in range(count):
            self.now += 1 if step else 4
            yield 0


@pytest.mark.parametrize(
    ("turn", "rate", "ended"), [(Turn(0, 20, 0), 5, 8), (Turn(0, 20, 4), 1, 4 + 4 + 4 + 2)]
)
def test_a_sustained_turn_counts_its_own_phase_and_stops_on_time(monkeypatch, turn, rate, ended):
    player = Clocked()
    monkeypatch.setattr(time, "perf_counter", lambda: player.now)
    assert (player.sustain(turn, 6), player.now) == (rate, ended)


def test_quiet_and_busy_spells_take_turns_and_a_crawling_peer_is_let_off(monkeypatch):
    loads, seeds, now = [], [], 0.0

    class Sharing:
        def __init__(self, power):
            self.power = power

        def call(self, method, turn, seconds):
            nonlocal now
            seeds.append((self.power, turn.seed))
            now += (1 + loads[-1]) ** self.power
            return 100 / (1 + loads[-1]) ** self.power

    monkeypatch.setattr(rounds, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    monkeypatch.setattr(busy, "busy_processes", lambda load: loads.append(load) or nullcontext())
    players = {OURS: Sharing(1), "peer": Sharing(2)}
    rates = busy.time_busy({"prefill": players, "decode": players}, [1, 4], TOY)
    assert loads == [0, 1, 4, 4, 1, 0, 0, 1, 4]
    assert len(set(seeds)) == len(seeds)
    rows = [row for row in busy.compare_busy(rates, [1, 4]) if row.measure.startswith("decode")]
    assert [(row.against, row.rounds) for row in rows] == [
        ("quiet", [0.5] * 3),
        ("peer, at 25% of quiet", [2] * 3),
        ("quiet", [0.2] * 3),
        ("peer, at 4% of quiet", [5]),
    ]
