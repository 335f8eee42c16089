"""The thread pool, in compiled code.

A job's tasks are dealt out in ranges, one for each thread, so that each reads neighbouring memory.
A thread that ends its own range takes from the others'. The caller works too, and waits for tasks,
never for threads: if every worker has lost its core, it does the whole job alone.
"""

from typing import Any

import numpy as np

from llm_from_scratch.kernels.simd.language.compiler import helper, kernel
from llm_from_scratch.kernels.simd.language.parallel import (
    THREADS,
    acquire,
    atomic_add,
    atomic_read,
    call_at,
    compare_and_swap,
    fence,
    new_lock,
    pause,
    publish,
    release,
)
from llm_from_scratch.kernels.simd.language.vectors import pointer

# A pool's words. Those that different threads write lie a LINE apart, or the cores would pass one
# cache line back and forth.
LINE = 16
TAKEN, UNFINISHED, RANGES = LINE, 2 * LINE, 3 * LINE
# Then each thread has a line: its range, the job that the range is of, and where it sleeps.
LEFT, END, TASK, CLOSURE, ASLEEP, LOCK = range(6)

SPINS = 2000  # pauses before a thread that waits goes to sleep: about 50 microseconds


@helper
def _take_part(words: Any, thread: int) -> int:
    """Run tasks while any is unclaimed. Return how many are unfinished, or -1 if we ran none."""
    done = 0
    for turn in range(thread, thread + words[THREADS]):
        own = words + RANGES + turn % words[THREADS] * LINE
        left = atomic_read(own + LEFT)
        while left:
            # Only after the claim is it safe to look at the job, which cannot end without us.
            if compare_and_swap(own + LEFT, left, left - 1):
                call_at(own[TASK], own[END] - left, own[CLOSURE])
                done += 1
            left = atomic_read(own + LEFT)
    return atomic_add(words + UNFINISHED, -done) if done else -1


@helper
def _wait(own: Any, word: Any, for_zero: bool) -> None:
    """Spin, and then sleep, until a word is zero, or until it is not.

    Sleep also frees our core, so that the system can move there a thread that has lost its own.
    """
    spins = 0
    while (atomic_read(word) == 0) != for_zero:
        pause()
        spins += 1
        if spins == SPINS:
            atomic_add(own + ASLEEP, 1)
            # The word may have changed just now. But if a waker has seen us, it frees the lock.
            if (atomic_read(word) == 0) != for_zero or not compare_and_swap(own + ASLEEP, 1, 0):
                acquire(own[LOCK])
            spins = 0


@helper
def _wake(own: Any) -> None:
    if atomic_read(own + ASLEEP) and compare_and_swap(own + ASLEEP, 1, 0):
        release(own[LOCK])


@kernel
def run(pool: int, task: int, closure: int, tasks: int) -> None:
    """What `parallel` calls. If another Python thread has the workers, this one works alone."""
    words = pointer(pool, np.int64)
    threads, ranges = words[THREADS], words + RANGES
    if tasks < 2 or threads < 2 or not compare_and_swap(words + TAKEN, 0, 1):
        for index in range(tasks):
            call_at(task, index, closure)
        return
    publish(words + UNFINISHED, tasks)
    for thread in range(threads):
        own, end = ranges + thread * LINE, (tasks * (thread + 1) + threads - 1) // threads
        own[END], own[TASK], own[CLOSURE] = end, task, closure
        publish(own + LEFT, end - (tasks * thread + threads - 1) // threads)
    fence()
    for thread in range(1, threads):
        if atomic_read(ranges + thread * LINE + LEFT):
            _wake(ranges + thread * LINE)
    _take_part(words, np.int64(0))
    _wait(ranges, words + UNFINISHED, np.bool_(True))
    publish(words + TAKEN, 0)


@kernel
def work(pool: int, thread: int) -> None:
    """Give a thread its lock. Thread 0 is the caller of `run`; any other now works for ever."""
    words = pointer(pool, np.int64)
    own = words + RANGES + thread * LINE
    own[LOCK] = new_lock()
    acquire(own[LOCK])
    while thread:
        _wait(own, own + LEFT, np.bool_(False))
        if _take_part(words, thread) == 0:
            _wake(words + RANGES)
