"""The thread pool: every task runs once, whoever is there to run it."""

import ctypes
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_from_scratch.kernels.simd.language.compiler import helper
from llm_from_scratch.kernels.simd.language.parallel import atomic_add, atomic_read, parallel, pause
from llm_from_scratch.kernels.simd.language.vectors import pointer
from llm_from_scratch.kernels.simd.runtime import pool
from llm_from_scratch.kernels.simd.runtime.threads import Pool
from tests.kernels.simd.test_process import START, python


@helper
def count_task(task, counts, pauses):
    for _ in range(pauses):
        pause()
    atomic_add(counts + task, 1)


@numba.njit(nogil=True)
def count_kernel(address, counts_at, tasks, jobs, pauses):
    """Whether each job had ended, with every task run once more, when `parallel` returned."""
    counts, whole = pointer(counts_at, np.int64), True
    for job in range(jobs):
        parallel(address, tasks, count_task, counts, pauses)
        for task in range(tasks):
            whole &= atomic_read(counts + task) == job + 1
    return whole


@helper
def meet_task(task, arrived, tasks):
    atomic_add(arrived, 1)
    while atomic_read(arrived) < tasks:
        pause()


@numba.njit(nogil=True)
def meet_kernel(address, arrived_at, tasks):
    parallel(address, tasks, meet_task, pointer(arrived_at, np.int64), tasks)


def counted(address, tasks, jobs, pauses=0):
    counts = np.zeros(tasks + 1, np.int64)
    return count_kernel(address, counts.ctypes.data, tasks, jobs, pauses) and counts[-1] == 0


@pytest.fixture(scope="module")
def pools():
    """Some have more threads than the machine has cores, so threads do lose theirs."""
    made = {threads: Pool(threads) for threads in (1, 2, 3, 7)}
    for each in made.values():
        each.start()
    return made


@settings(max_examples=60)
@given(threads=st.sampled_from([1, 2, 3, 7]), tasks=st.integers(0, 40), pauses=st.integers(0, 3))
def test_each_task_runs_once_and_before_the_job_ends(pools, threads, tasks, pauses):
    assert counted(pools[threads].address, tasks, 300 >> 2 * pauses, 15**pauses)


def test_python_threads_may_call_at_once(pools):
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda tasks: counted(pools[3].address, tasks, 200, 20), range(24)))


def test_the_caller_does_the_whole_job_if_no_worker_ever_comes(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda self: None)
    deserted = Pool(4)
    deserted.start()
    assert counted(deserted.address, 30, 100)


def test_idle_workers_sleep_and_a_job_wakes_them_all():
    before, three = set(threading.enumerate()), Pool(3)
    three.start()
    workers = {thread.native_id for thread in set(threading.enumerate()) - before}

    def seconds_used():
        threads = psutil.Process().threads()
        return sum(t.user_time + t.system_time for t in threads if t.id in workers)

    for _ in range(2):
        arrived = ctypes.c_int64()
        arguments = three.address, ctypes.addressof(arrived), 3  # it ends only if all three come
        caller = threading.Thread(target=meet_kernel, args=arguments, daemon=True)
        caller.start()
        caller.join(120)
        assert arrived.value == 3
        while not three.words[pool.RANGES + pool.LINE + pool.ASLEEP :: pool.LINE][:2].all():
            time.sleep(0.01)
        used = seconds_used()
        time.sleep(0.2)
        assert seconds_used() - used < 0.02


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="forks two threads")
def test_a_forked_child_gets_workers_of_its_own_and_replays(standin):
    script = f"""
import threading
from llm_from_scratch import LLM, SamplingParams
llm = LLM({str(standin("tinyllama"))!r}, backend="simd", threads=2, enable_prefix_caching=False)
params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, presence_penalty=1)
torch.ones(2**20).exp()  # this starts PyTorch's threads, which the child lacks
expected = llm.generate(list(range(40)), params)[0].token_ids
if os.fork() == 0:
    same = llm.generate(list(range(40)), params)[0].token_ids == expected
    print(same, [thread.name for thread in threading.enumerate()], flush=True)
    os._exit(0)
assert os.wait()[1] == 0
"""
    assert "True ['MainThread', 'simd-1']" in python("-c", START + script)
