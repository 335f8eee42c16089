"""Work shared out among copies of this process.

A fork starts in milliseconds, with all that its parent has imported, and never runs the main script
again. A new interpreter would spend seconds on importing PyTorch. The price is that a fork has only
one thread, and may wait for a lock that another held. So it gets a time limit, and its parent must
be ready to do any job itself.
"""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

CAN_FORK = sys.platform == "linux"  # Windows has no fork, and macOS's libraries do not survive one
MOST_JOBS = 256  # a job's number is one byte, so that no two workers can each read a part of it
PATIENCE = 120  # seconds for one job

Jobs = Sequence[Callable[[], Any]]


def run_in_forks(jobs: Jobs, workers: int) -> Generator[tuple[int, Any], None, None]:
    """Yield the number and the result of each job that succeeds. Closing this ends the workers."""
    queue, entrance = os.pipe()
    os.write(entrance, bytes(range(min(len(jobs), MOST_JOBS))))
    os.close(entrance)
    inboxes: list[Connection] = []
    with ExitStack() as stack:
        stack.callback(os.close, queue)
        with suppress(OSError), warnings.catch_warnings():  # too little memory, or too many tasks
            warnings.simplefilter("ignore", DeprecationWarning)  # about the other threads
            for _ in range(workers if CAN_FORK else 0):
                inbox, outbox = Pipe(duplex=False)
                inboxes.append(stack.enter_context(inbox))
                with outbox:
                    if (worker := os.fork()) == 0:
                        _work(jobs, queue, outbox, inboxes)
                    stack.callback(_end, worker)
        while inboxes:
            ready: list[Any] = wait(inboxes)
            for inbox in ready:
                try:
                    result = inbox.recv()
                except (EOFError, OSError):  # its worker has ended
                    inboxes.remove(inbox)
                else:
                    yield result


def _work(jobs: Jobs, queue: int, outbox: Connection, inboxes: list[Connection]) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)  # or the parent's event loop would get our signals
        gc.freeze()  # the parent's objects are for the parent to finalise
        gc.enable()
        for ending in signal.SIGINT, signal.SIGTERM, signal.SIGALRM:
            signal.signal(ending, signal.SIG_DFL)
        for inbox in inboxes:
            inbox.close()  # so that sending fails once the parent has gone
        while number := os.read(queue, 1):
            signal.alarm(PATIENCE)
            outbox.send((number[0], jobs[number[0]]()))
    finally:
        os._exit(0)


def _end(worker: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):  # the program reaps children itself
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)
