"""How fast some threads can read a CPU's memory, given every help that a kernel could have.

A core has only so many reads in flight, and how to keep the most of them going differs from one
processor to the next. So several ways are tried, on huge pages, and the fastest counts.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from threading import Barrier
from typing import Any

import numba
import numpy as np
import torch

from llm_from_scratch.bench.timer import seconds
from llm_from_scratch.kernels.simd.language.lanes import CACHE_LINE
from llm_from_scratch.kernels.simd.language.vectors import pointer, prefetch, prefetch_once
from llm_from_scratch.kernels.simd.runtime.slabs import weight_memory

STREAMS = (1, 2, 4, 8, 16)  # places that a thread reads from at once
# How many bytes ahead to prefetch, and whether to say that the data is needed only once.
PREFETCHES = ((0, False), (1024, False), (4096, False), (1024, True))
PIECES = 32  # of the buffer for each thread, so that one that is slowed holds nobody up
FINALISTS = 4  # the ways that are tried again at each measurement


def _read(address: int, stride: int, streams: int, ahead: int, once: bool) -> Any:
    """The sum of the first byte of each cache line, for which the whole line must come."""
    start, total = pointer(address, np.uint8), 0
    for offset in range(0, stride, CACHE_LINE):
        for stream in range(streams):
            line = start + (stream * stride + offset)
            if once:
                prefetch_once(line + ahead)
            elif ahead:
                prefetch(line + ahead)
            total += line[0]
    return total


read_lines = numba.njit(_read, nogil=True)


def _take_a_core(thread: int, threads: int) -> None:
    """New threads may share one core for longer than a reading takes. With cores to spare, the
    scheduler knows best which to use."""
    if sys.platform == "linux" and len(cores := sorted(os.sched_getaffinity(0))) == threads:
        os.sched_setaffinity(0, [cores[thread]])


class Probe:
    """A buffer of `size` bytes, and the best ways that were found to read it."""

    def __init__(self, threads: int, size: int) -> None:
        self.threads, pieces = threads, PIECES * threads
        self.piece = size // pieces // CACHE_LINE * CACHE_LINE
        self.memory = weight_memory(pieces * self.piece)
        self.memory.numpy().fill(1)  # pages that were never written are all one page of zeros
        ways = [(streams, *how) for streams, how in product(STREAMS, PREFETCHES)]
        self.rate(*ways[0])  # to compile
        self.ways = sorted(ways, key=lambda way: max(self.rate(*way), self.rate(*way)))[-FINALISTS:]

    def __call__(self) -> float:
        """Bytes a second, at best: this is a ceiling, so noise can only have lowered it."""
        best = max(self.rate(*way) for way in 2 * self.ways)
        torch.set_num_threads(self.threads)
        total = self.memory.view(torch.float32).sum  # PyTorch's way
        return max(best, self.memory.nbytes / seconds(total, self.memory.device, before=total))

    def rate(self, streams: int, ahead: int, once: bool) -> float:
        # An odd number of lines, or the streams would all compete for one set of the cache.
        stride = ((self.piece // streams // CACHE_LINE - 1) | 1) * CACHE_LINE
        together, first = Barrier(self.threads), self.memory.data_ptr()
        pieces = iter(range(first, first + self.memory.nbytes, self.piece))

        def read(thread: int) -> tuple[float, float, int]:
            _take_a_core(thread, self.threads)
            together.wait()
            start = time.perf_counter()
            lines = sum(read_lines(piece, stride, streams, ahead, once) for piece in pieces)
            return start, time.perf_counter(), lines

        with ThreadPoolExecutor(self.threads) as pool:
            starts, ends, lines = zip(*pool.map(read, range(self.threads)), strict=True)
        return float(sum(lines) * CACHE_LINE / (max(ends) - min(starts)))
