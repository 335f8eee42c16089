"""What there is to know about a back end. Nothing here imports PyTorch, so `--help` can read it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from llm_from_scratch.core.engine.graphs import Capture

Kernels = dict[str, Callable[..., Any]]


@dataclass(frozen=True, kw_only=True)
class Backend:
    """The defaults describe plain PyTorch functions."""

    name: str
    # Imports the kernels, and gives them by their ops' names. It takes load_ops' keywords.
    kernels: Callable[..., Kernels] = lambda **options: {}
    needs: str = "PyTorch"  # what to install if that import fails
    devices: tuple[str, ...] = ("cpu", "cuda")  # the types that it runs on, the best first
    activations: str | None = None  # the dtype that it computes in, if it has only one
    # The cache's dtype for a model that is mostly quantised, if it is not the activations'.
    quantised_cache: str | None = None
    int8_cache: bool = False  # whether its own kernels for the cache's ops know that format
    # Called before the weights are read, so that a device that cannot be used is refused early.
    start: Callable[["torch.device"], None] = lambda device: None
    # How a step is recorded for replay on a device, if it can be.
    capture: Callable[["torch.device"], "Capture | None"] = lambda device: None
    # Given a function that takes some steps, it may compile their kernels without running them.
    compile_ahead: Callable[[Callable[[], object]], None] = lambda steps: None
    # The types of device on which a warm-up should take a step of every size.
    full_warm_up: tuple[str, ...] = ()
