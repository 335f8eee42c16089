"""A GPU's back end run on the CPU, beside the back end that was written for the CPU."""

import logging
import os
from contextlib import ExitStack, closing
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from llm_from_scratch.bench import ours
from llm_from_scratch.bench.isolate import Resident, isolated
from llm_from_scratch.bench.report import compare_rounds
from llm_from_scratch.bench.results import Comparison
from llm_from_scratch.bench.rounds import Match
from llm_from_scratch.bench.workload import Workload
from llm_from_scratch.kernels.ops import choose_backend
from llm_from_scratch.llm import LLM

logger = logging.getLogger("llm_from_scratch")


def compare(folder: Path, workload: Workload, options: dict[str, Any]) -> list[Comparison]:
    """The two back ends in turns, with the same options, and the time that compiling takes."""
    asked, native = options["backend"], choose_backend("auto", "cpu").name
    with ExitStack() as stack:
        players = {}
        for backend in (asked, native):
            logger.info("Loading the %s back end", backend)
            player = Resident(ours.Player, folder, workload, options | {"backend": backend})
            players[backend] = stack.enter_context(closing(player))
        match = Match(players, workload)
        prefill = match.prefill()
        decode = match.decode()
    rows = [
        compare_rounds(measure, "tokens/s", rates[asked], {f"the {native} back end": rates[native]})
        for measure, rates in (("prefill", prefill), ("decode", decode))
    ]
    logger.info("Timing a first start")
    if seconds := isolated(compile_seconds, folder, options):
        rows.append(Comparison("compiling at a first start", "s", seconds, "", None, None))
    return rows


def compile_seconds(folder: Path, options: dict[str, Any]) -> float:
    """The time that a new process spends compiling Triton kernels to warm up, with none on disk."""
    compiler, log = logging.getLogger("llm_from_scratch.cpu_compiler"), BufferingHandler(10_000)
    compiler.addHandler(log)
    compiler.setLevel(logging.DEBUG)
    compiler.propagate = False
    with TemporaryDirectory() as empty:
        os.environ["TRITON_CACHE_DIR"] = empty
        with LLM(folder, **options) as llm:
            llm.warm_up()
    return float(sum(vars(record)["took"] for record in log.buffer))
