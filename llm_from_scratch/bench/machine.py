"""The machine under a benchmark: its name, how fast it reads memory, and how much was used."""

import os
import platform
import sys
from collections.abc import Callable

import torch

from llm_from_scratch.bench.instructions import held_to
from llm_from_scratch.bench.system import linux_field
from llm_from_scratch.bench.timer import Call, seconds
from llm_from_scratch.memory import available_memory

PROBE_BYTES = 2**30  # well past any processor's caches


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = linux_field("cpuinfo", "model name") or platform.processor() or platform.machine()
    if held_to() != "native":
        return f"{name} (held to {held_to().upper()})"
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def peak_gpu_bytes(device: torch.device) -> int | None:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def memory_bandwidth(device: torch.device, threads: int, probe_bytes: int | None = None) -> float:
    """Bytes moved a second, at best: this is a ceiling, so noise can only have lowered it."""
    return bandwidth_probe(device, threads, probe_bytes)()


def bandwidth_probe(
    device: torch.device, threads: int, probe_bytes: int | None = None
) -> Callable[[], float]:
    """A function that measures `memory_bandwidth` anew at each call."""
    # A GPU reads 1 GiB so soon that a kernel's start and end would be a visible part of the time.
    size = probe_bytes or PROBE_BYTES * (4 if device.type == "cuda" else 1)
    size = min(size, available_memory(device) // 2)
    if device.type == "cuda":
        return lambda: _gpu_bandwidth(device, size)
    from llm_from_scratch.bench.bandwidth import Probe

    return Probe(threads, size)


def _gpu_bandwidth(device: torch.device, size: int) -> float:
    pairs = size // (2 * 4 * 4096)
    matrix = torch.ones(2 * pairs, 4096, device=device)
    # Which of these comes nearest the hardware's limit depends on the machine.
    passes: list[Call] = [
        matrix.sum,
        lambda: matrix @ matrix[0],
        lambda: matrix[:pairs].copy_(matrix[pairs:]),  # half read, and half written
    ]
    return matrix.nbytes / min(seconds(one, device, one) for one in passes for _ in range(6))
