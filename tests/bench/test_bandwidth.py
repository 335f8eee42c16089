import time
from itertools import count

import numpy as np
import pytest

from llm_from_scratch.bench.bandwidth import PREFETCHES, Probe, read_lines
from llm_from_scratch.bench.machine import usable_cores


@pytest.mark.parametrize("prefetch", PREFETCHES)
def test_each_line_is_read_once(prefetch):
    memory = np.random.default_rng(0).integers(256, size=4 * 7 * 64, dtype=np.uint8)
    assert read_lines(memory.ctypes.data, 7 * 64, 4, *prefetch) == memory[::64].sum()


@pytest.mark.parametrize("streams", [1, 16])
def test_the_rate_counts_no_more_than_the_buffer_holds(monkeypatch, streams):
    probe = Probe(threads=3, size=10**8)
    monkeypatch.setattr(time, "perf_counter", count().__next__)  # 3 starts and 3 ends span 5
    assert 0.99e8 < 5 * probe.rate(streams, 0, False) <= 1e8


def test_the_caller_keeps_all_of_its_cores():
    cores = usable_cores()
    Probe(threads=cores, size=2**24)
    assert usable_cores() == cores
