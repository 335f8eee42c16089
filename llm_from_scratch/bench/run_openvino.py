"""This engine and OpenVINO GenAI in turns, as an addition to either kind of report."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch

from llm_from_scratch.bench import ours
from llm_from_scratch.bench.isolate import Resident
from llm_from_scratch.bench.openvino_cache import cached_openvino, nearest_format
from llm_from_scratch.bench.peers import openvino
from llm_from_scratch.bench.report import compare_rounds, sat_out
from llm_from_scratch.bench.results import Peer, Report, Run
from llm_from_scratch.bench.rounds import OURS, Match
from llm_from_scratch.checkpoint import Checkpoint
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.memory import format_bytes, require_memory

logger = logging.getLogger("llm_from_scratch")

PEER = "OpenVINO GenAI"


def add_openvino(
    report: Report, source: Checkpoint, model: Path, type: str, options: dict[str, Any]
) -> Report:
    """Where it is installed, time its copy of `source` beside our `model`, which is of `type`."""
    if find_spec("openvino_genai") is None or report.ours.device != "cpu":
        return report
    try:
        if report.cpu != "native":
            raise LLMError("Not all of its kernels can be held to an instruction set.")
        return _compare(report, source, model, nearest_format(type), options)
    except LLMError as error:  # the other figures still stand
        return replace(report, notes=[*report.notes, f"{PEER} was not timed. {error}"])


def _compare(
    report: Report, source: Checkpoint, model: Path, format: str, options: dict[str, Any]
) -> Report:
    folder, workload = cached_openvino(source, format), report.workload
    size = sum(file.stat().st_size for file in folder.glob("*.bin"))
    copies = (1 + len(openvino.SETTINGS)) * size + report.ours.weight_bytes
    require_memory(copies, torch.device("cpu"), "Its weights", "Free some, or use a smaller model.")
    with ExitStack() as stack:
        us = stack.enter_context(closing(Resident(ours.Player, model, workload, options)))
        rivals = {}
        for setting in openvino.SETTINGS:
            logger.info("Loading %s with %s", PEER, setting)
            sizes = workload, source.config.vocab_size, report.ours.threads
            player = Resident(openvino.Player, folder, *sizes, setting)
            rivals[f"{format}, {setting}"] = stack.enter_context(closing(player))
        match = Match({OURS: us} | rivals, workload, settings=rivals)
        prefill, decode = match.prefill(), match.decode()
        runs = [
            Run(name, median(prefill[name]), median(decode[name]), *player.call("peaks"))
            for name, player in rivals.items()
        ]

    measures = {f"prefill beside {PEER}": prefill, f"decode beside {PEER}": decode}
    rows = [
        compare_rounds(measure, "tokens/s", rates[OURS], {name: rates[name] for name in rivals})
        for measure, rates in measures.items()
    ]
    note = (
        f"{PEER} did not run the same file. It converted the model to its own {format}, of "
        f"{format_bytes(size)}, whose accuracy is not measured here."
    )
    return replace(
        report,
        peers=[*report.peers, Peer(PEER, version("openvino-genai"), runs)],
        comparisons=report.comparisons + rows,
        notes=[*report.notes, note, *sat_out(PEER, measures)],
        rates=report.rates | measures,
    )
