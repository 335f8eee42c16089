"""Forked workers: whatever befalls them or their parent, none is left and nobody hangs."""

import errno
import os
import signal
import time
from contextlib import closing
from functools import partial

import pytest

from llm_from_scratch.kernels.simd.runtime import forks
from llm_from_scratch.kernels.simd.runtime.forks import run_in_forks

pytestmark = pytest.mark.skipif(not forks.CAN_FORK, reason="forks")


@pytest.fixture(autouse=True)
def workers(monkeypatch):
    """The ids of a test's workers, which must all have been reaped by its end."""
    started, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: started.append(fork()) or started[-1])
    yield started
    for worker in started:
        with pytest.raises(ChildProcessError):
            os.waitpid(worker, os.WNOHANG)


def test_each_job_is_done_once_and_by_a_worker(workers):
    results = list(run_in_forks([partial(pow, n, 2) for n in range(20)] + [os.getpid], 3))
    *squares, (_, process) = sorted(results)
    assert squares == [(n, n * n) for n in range(20)]
    assert len(workers) == 3
    assert process in workers


FAILURES = {
    "raises": lambda: 1 / 0,
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "gets ctrl-c": lambda: os.kill(os.getpid(), signal.SIGINT),
    "hangs": lambda: time.sleep(100),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_job_that_fails_is_left_out_in_silence(failure, monkeypatch, capfd):
    monkeypatch.setattr(forks, "PATIENCE", 1)
    assert dict(run_in_forks([FAILURES[failure], lambda: "done"], 2)) == {1: "done"}
    assert capfd.readouterr() == ("", "")


def test_a_parent_that_stops_early_ends_its_busy_workers():
    start = time.monotonic()
    with closing(run_in_forks([FAILURES["hangs"], lambda: "done"], 2)) as results:
        assert next(results) == (1, "done")
    assert time.monotonic() - start < 50


def test_nothing_is_done_where_no_process_can_be_made(monkeypatch):
    def refuse():
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    monkeypatch.setattr(os, "fork", refuse)
    assert list(run_in_forks([os.getpid], 2)) == []
