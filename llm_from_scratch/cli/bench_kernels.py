"""`bench --kernels`: each Triton kernel beside PyTorch."""

import argparse
import json
from contextlib import nullcontext
from dataclasses import asdict

from llm_from_scratch.cli.bench_flags import OPTIONS, WORKLOAD_FLAGS
from llm_from_scratch.cli.options import given
from llm_from_scratch.cli.terminal import print_kernel_times
from llm_from_scratch.core.config import DEFAULT_MODEL
from llm_from_scratch.core.errors import LLMError


def run_kernels(args: argparse.Namespace) -> int:
    unused = given(args, WORKLOAD_FLAGS | OPTIONS).keys() - {"device", "dtype"}
    other_model = args.model != DEFAULT_MODEL or args.stand_in not in (None, "llama-3.2-1b", "tiny")
    if unused or other_model or args.no_peers or args.gguf or args.cpu != "native":
        raise LLMError(
            "--kernels has sizes of its own. Give it only --device, --dtype, --json or "
            "--stand-in tiny."
        )

    import torch

    from llm_from_scratch.bench.kernels import time_kernels
    from llm_from_scratch.bench.machine import hardware_name, memory_bandwidth
    from llm_from_scratch.lab.catalogue import PHASES
    from llm_from_scratch.memory import format_bytes
    from llm_from_scratch.models import choose_placement

    placement = choose_placement("triton", args.device, args.dtype or "auto", {torch.bfloat16})
    device, dtype, toy = placement.device, placement.activations, args.stand_in == "tiny"
    if device.type != "cuda" and not toy:
        raise LLMError(
            "Timing the Triton kernels needs a CUDA GPU. To see the timings run on the "
            "CPU, at toy sizes, add --stand-in tiny."
        )
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        bandwidth = memory_bandwidth(device, torch.get_num_threads())
        times = [row for phase in PHASES for row in time_kernels(phase, device, dtype, toy)]

    name, kind = hardware_name(device), str(dtype).removeprefix("torch.")
    if args.json:
        report = {"device": name, "dtype": kind, "toy": toy, "bandwidth": bandwidth}
        print(json.dumps(report | {"kernels": list(map(asdict, times))}, indent=2))
    else:
        shape = "Toy sizes, which say nothing of speed" if toy else "Llama 3.2 1B's shape"
        print(f"{shape}; {kind}; {name}, {format_bytes(bandwidth)}/s", end="\n\n")
        print_kernel_times(times, bandwidth)
    return int(any(row.problems for row in times))
