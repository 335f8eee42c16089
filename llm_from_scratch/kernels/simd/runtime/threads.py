"""Running a kernel on several cores, from any Python thread, and after a fork."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types

from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.kernels.ops import Ops
from llm_from_scratch.kernels.simd.language.parallel import RUN, THREADS
from llm_from_scratch.kernels.simd.runtime import pool
from llm_from_scratch.kernels.simd.runtime.cores import available_cores


def machine_code(compiled: Any, *kinds: Any) -> int:
    """The address of a numba function's code for some types of argument."""
    if kinds not in compiled.overloads:
        compiled.compile(kinds)
    result = compiled.overloads[kinds]
    return int(result.library.get_pointer_to_function(result.fndesc.mangled_name))


class Pool:
    """The words of a thread pool, and its workers. It lasts as long as the process."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        room = np.zeros(pool.RANGES + (threads + 1) * pool.LINE, np.int64)
        self.words = room[-room.ctypes.data // room.itemsize % pool.LINE :]  # from a line's start
        self.address = self.words.ctypes.data
        self.forget_workers()

    def forget_workers(self) -> None:
        self._started, self._starting = False, threading.Lock()

    def start(self) -> None:
        """Start the workers, unless this process has them already."""
        if self._started:
            return
        with self._starting:
            if not self._started:
                words, work = self.words, pool.work.__wrapped__
                words[:] = 0
                words[THREADS] = self.threads
                words[RUN] = machine_code(pool.run.__wrapped__, *[types.int64] * 4)
                work(self.address, 0)
                for thread in range(1, self.threads):
                    arguments, name = (self.address, thread), f"simd-{thread}"
                    threading.Thread(target=work, args=arguments, name=name, daemon=True).start()
                self._started = True


class _Caller(threading.local):
    wanted: int | None = None


_caller, _default_count = _Caller(), cache(available_cores)
_pools: dict[int, Pool] = {}  # by their number of threads
_forked = False


def _after_fork() -> None:
    """Threads do not survive a fork. Ours start again, but PyTorch would wait for its own."""
    global _forked
    _forked = True
    _default_count.cache_clear()
    for each in _pools.values():
        each.forget_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def use_threads(count: int | None) -> Iterator[None]:
    """Run the ops inside the block on `count` threads, or as many as there are cores if fewer."""
    if count is not None and count < 1:
        raise LLMError(f"threads is {count}. Ask for at least 1, or for None to use every core.")
    count = count and min(count, numba.config.NUMBA_NUM_THREADS)
    before, _caller.wanted = _caller.wanted, count
    try:
        with Ops().use_threads(1 if _forked else count):  # for what PyTorch does between kernels
            yield
    finally:
        _caller.wanted = before


def current_pool() -> Pool:
    """The pool with as many threads as this Python thread wants."""
    threads = _caller.wanted or min(_default_count(), numba.config.NUMBA_NUM_THREADS)
    chosen = _pools.get(threads) or _pools.setdefault(threads, Pool(threads))
    chosen.start()
    return chosen


def launch(kernel: Any, *arguments: Any) -> Any:
    """Call kernel(pool, *arguments)."""
    return kernel(current_pool().address, *arguments)
