"""Compiling ahead: only what the steps need, once, and in other processes where there are cores."""

import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import TypingError

from llm_from_scratch.kernels.simd.language import compiler
from llm_from_scratch.kernels.simd.language.vectors import pointer
from llm_from_scratch.kernels.simd.runtime.ahead import compile_ahead
from llm_from_scratch.kernels.simd.runtime.cores import available_cores
from llm_from_scratch.kernels.simd.runtime.forks import CAN_FORK
from llm_from_scratch.kernels.simd.runtime.threads import use_threads
from tests.kernels.simd.test_process import python

needs_workers = pytest.mark.skipif(not CAN_FORK or available_cores() < 2, reason="needs two forks")


@compiler.helper
def twice(x):
    return 2 * x


def write_twice(at, dtype, x):
    pointer(at, dtype)[0] = twice(x)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_FOLDER", tmp_path)
    return tmp_path


def start():
    """Compile ahead as a new process would, and give the number of compilations in this one."""
    kernel, outs = compiler.kernel(write_twice), [np.zeros(1, kind) for kind in ("i4", "f4", "f4")]

    def steps():
        for out in outs:
            kernel(out.ctypes.data, out.dtype, 21)

    compile_ahead(steps)
    assert [out[0] for out in outs] == [0, 0, 0]
    ahead = kernel.__wrapped__.stats.cache_misses.total()
    steps()
    assert [out[0] for out in outs] == [42, 42, 42]
    assert kernel.__wrapped__.stats.cache_misses.total() == ahead
    return ahead


@needs_workers
def test_workers_compile_and_a_second_start_needs_none(folder, monkeypatch):
    assert start() == 0
    assert len(list(folder.glob("*write_twice*"))) == 2
    monkeypatch.delattr("os.fork")
    assert start() == 0


@needs_workers
def test_workers_need_no_cache(monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_FOLDER", None)
    assert start() == 0


def test_one_thread_compiles_in_its_own_process():
    with use_threads(1):
        assert start() == 2


@needs_workers
def test_a_fork_does_not_wait_for_a_thread_that_it_lacks(monkeypatch):
    def fork_while_another_thread_compiles():
        other.submit(global_compiler_lock.acquire).result()
        if worker := fork():
            other.submit(global_compiler_lock.release).result()
        return worker

    fork = os.fork
    monkeypatch.setattr(os, "fork", fork_while_another_thread_compiles)
    with ThreadPoolExecutor(1) as other:
        assert start() == 2


def test_a_kernels_error_reaches_the_caller():
    kernel = compiler.kernel(write_twice)
    with pytest.raises(TypingError, match="twice"):
        compile_ahead(lambda: [kernel(0, np.dtype("f4"), x) for x in (1, None)])


@pytest.mark.parametrize(
    ("level", "terminal", "shown"),
    [(logging.INFO, True, True), (logging.INFO, False, False), (logging.WARNING, True, False)],
)
def test_the_bar_is_for_terminals_that_get_notices(
    level, terminal, shown, caplog, capsys, monkeypatch
):
    caplog.set_level(level, "llm_from_scratch")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    start()
    assert ("0/2" in capsys.readouterr().err) == shown


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "Q4_0"])
def test_a_greedy_request_needs_just_what_was_compiled_ahead(standin, folder, quantize):
    script = f"""
from pathlib import Path
from llm_from_scratch import LLM, SamplingParams
def kept():
    return sorted(file.name for file in Path({str(folder)!r}).glob("*/simd-*/*"))
llm = LLM({str(standin("llama3"))!r}, backend="simd", quantize={quantize!r})
ahead = kept()
assert ahead and not any("sample" in name for name in ahead), ahead
llm.generate([[1] * 70, [2] * 5, [3]], SamplingParams(max_tokens=3, temperature=0))
assert kept() == ahead, set(kept()) - set(ahead)
"""
    python("-c", script, NUMBA_CACHE_DIR=folder)
