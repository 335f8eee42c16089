"""The Triton back end: the core's kernels, and more for quantised weights, other families and
sampling. They keep to the core's rules. `cpu/` compiles any of them for a machine with no GPU.
"""

from typing import TYPE_CHECKING

from llm_from_scratch.kernels.backend import Backend, Kernels

if TYPE_CHECKING:
    import torch

    from llm_from_scratch.core.engine.graphs import Capture


def _kernels(**options: bool) -> Kernels:
    from llm_from_scratch.kernels.triton.backend import kernels

    return kernels(**options)


def _start(device: "torch.device") -> None:
    from llm_from_scratch.kernels.triton.toolchain import start_driver

    if device.type == "cuda":
        start_driver()


def _capture(device: "torch.device") -> "Capture":
    from llm_from_scratch.core.engine.graphs import cuda_capture
    from llm_from_scratch.kernels import recording

    return cuda_capture() if device.type == "cuda" else recording.capture


TRITON = Backend(
    name="triton",
    kernels=_kernels,
    needs="Triton, which exists only for Linux",
    devices=("cuda", "cpu"),
    int8_cache=True,
    start=_start,
    capture=_capture,
    full_warm_up=("cuda",),
)
