"""Compiling the kernels that a model needs, before its first step and on all cores.

numba's compiler holds a lock for the whole process, so more cores need more processes.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numba
from tqdm import tqdm

from llm_from_scratch.kernels.recording import dry_run
from llm_from_scratch.kernels.simd.language.compiler import NOTICE, logger
from llm_from_scratch.kernels.simd.language.pipeline import Helper, compile_in_fork
from llm_from_scratch.kernels.simd.runtime.forks import run_in_forks
from llm_from_scratch.kernels.simd.runtime.threads import current_pool

Job = tuple[Any, tuple[Any, ...]]  # a kernel, and the types of its arguments


def compile_ahead(steps: Callable[[], object]) -> None:
    """Compile each kernel that `steps` would call, unless it is in memory or on disk."""
    jobs = sorted(_missing(steps), key=lambda job: _size(job[0]), reverse=True)
    if not jobs:
        return
    NOTICE.give()
    shown = logger.isEnabledFor(logging.INFO) and bool(sys.stderr) and sys.stderr.isatty()
    workers = min(current_pool().threads, len(jobs))
    with tqdm(total=len(jobs), unit=" kernels", leave=False, disable=not shown) as bar:
        work = [partial(compile_in_fork, *job) for job in jobs]
        with closing(run_in_forks(work, workers if workers > 1 else 0)) as results:
            for number, code in results:
                kernel, signature = jobs[number]
                kernel.cache.adopt(kernel, signature, code)
                bar.update()
        for kernel, signature in jobs:  # an error that ended a worker is raised here
            if signature not in kernel.overloads:
                kernel.compile(signature)
                bar.update()


def _missing(steps: Callable[[], object]) -> list[Job]:
    # numba.typeof is slow, and every layer makes the same calls.
    calls = {(call.function, _kinds(call.arguments)): call for call in dry_run(steps)}
    jobs: dict[Job, None] = dict.fromkeys(
        (kernel, tuple(map(numba.typeof, values))) for kernel, values, _ in calls.values()
    )
    return [
        (kernel, signature)
        for kernel, signature in jobs
        if signature not in kernel.overloads and not kernel.cache.has(kernel, signature)
    ]


def _kinds(value: Any) -> Any:
    """What tells apart two values of different numba types."""
    if isinstance(value, tuple):
        return tuple(map(_kinds, value))
    return type(value) if isinstance(value, int | float) else value


def _size(function: Any) -> int:
    """The bytecode of a kernel and its helpers. The largest go first, so the cores end together."""
    found = [function.py_func]
    for each in found:
        named = map(each.__globals__.get, each.__code__.co_names)
        found += [f.py_func for f in named if isinstance(f, Helper) and f.py_func not in found]
    return sum(len(each.__code__.co_code) for each in found)
