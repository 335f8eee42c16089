"""Kernels for the CPU's vector units, compiled by numba.

Like a Triton kernel, each takes addresses and sizes, and a launcher beside it checks the tensors
first. Activations are float32; weights and caches may also be float16 or bfloat16.
A product may round its own input, to bytes or to bfloat16, if its weights were packed for that.

The kernels are in `ops/`. They are written in `language/`, and run on `runtime/`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from llm_from_scratch.kernels.backend import Backend, Kernels

if TYPE_CHECKING:
    import torch

    from llm_from_scratch.core.engine.graphs import Capture


def _kernels(**options: bool) -> Kernels:
    from llm_from_scratch.kernels.simd.backend import kernels

    return kernels()


def _capture(device: "torch.device") -> "Capture":
    from llm_from_scratch.kernels.simd.runtime.replay import capture

    return capture


def _compile_ahead(steps: Callable[[], object]) -> None:
    from llm_from_scratch.kernels.simd.runtime.ahead import compile_ahead

    compile_ahead(steps)


SIMD = Backend(
    name="simd",
    kernels=_kernels,
    needs="numba",
    devices=("cpu",),
    activations="float32",  # a CPU's vector units work in it, so 16 bits would save nothing
    quantised_cache="float16",  # such a model's products round the activations far more coarsely
    int8_cache=True,
    capture=_capture,
    compile_ahead=_compile_ahead,
)
