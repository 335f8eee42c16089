"""Holding every engine to an older instruction set, to see how they compare on a lesser CPU."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from llm_from_scratch.core.errors import LLMError

AVX2_FEATURES = ("avx", "avx2", "fma", "f16c", "bmi2")  # as LLVM names them
AVX2_VARIABLES = {
    # LLVM's model of a CPU with AVX2, whoever made it. "generic" is tuned for those without.
    "NUMBA_CPU_NAME": "x86-64-v3",
    "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in AVX2_FEATURES),
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
LLAMA_CPP_AVX2 = Path(sys.prefix, "llama-cpp-avx2", "llama_cpp", "lib")  # `make llama-cpp-avx2`
HELD = "LLM_FROM_SCRATCH_BENCH_CPU"  # tells the processes that we start


def host_features() -> Mapping[str, bool]:
    from llvmlite.binding import get_host_cpu_features

    try:
        return dict(get_host_cpu_features())
    except RuntimeError:  # LLVM cannot ask every operating system
        return {}


def held_to() -> str:
    """The instruction set that this process is held to, or "native"."""
    return os.getenv(HELD, "native")


@contextmanager
def hold(cpu: str) -> Iterator[None]:
    """Processes that start inside the block use only these instructions: "avx2" or "native"."""
    from unittest.mock import patch  # which is too slow to import for every command

    variables = {HELD: cpu}
    if cpu == "avx2":
        if missing := [name for name in AVX2_FEATURES if not host_features().get(name)]:
            raise LLMError(f"--cpu avx2 needs {', '.join(missing)}, which this CPU lacks.")
        variables |= AVX2_VARIABLES
        if LLAMA_CPP_AVX2.exists() and "LLAMA_CPP_LIB_PATH" not in os.environ:
            variables["LLAMA_CPP_LIB_PATH"] = str(LLAMA_CPP_AVX2)
    with patch.dict(os.environ, variables):
        yield


def require_held(backend: str, device: str) -> None:
    """Check, in this engine's own process, that the hold has taken."""
    if held_to() == "native":
        return
    if device != "cpu" or backend not in ("simd", "reference"):
        raise LLMError(f"--cpu cannot hold the {backend} back end on {device}. Add --backend simd.")
    import torch

    from llm_from_scratch.kernels.simd.language.lanes import FEATURES

    beyond = {name.removeprefix("+") for name in FEATURES if name[:1] == "+"} - {*AVX2_FEATURES}
    if beyond or torch.backends.cpu.get_cpu_capability() != "AVX2":
        raise LLMError(
            "numba or PyTorch had chosen its instructions before --cpu could hold it. Run "
            "`llm-from-scratch bench` as a command of its own."
        )
