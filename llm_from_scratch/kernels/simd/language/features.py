"""Which extensions of its instruction set this CPU has, by LLVM's names for them."""

import numba
import torch
from llvmlite import binding as llvm
from numba.core import codegen
from numba.core.registry import cpu_target

ARM = llvm.get_process_triple().startswith(("aarch64", "arm64"))
ARM_EXTENSIONS = {"neon": "+neon", "dot": "+dotprod", "i8mm": "+i8mm", "bf16": "+bf16"}


def find_features() -> set[str]:
    """The features that numba compiles for. NUMBA_CPU_FEATURES overrides the CPU's own."""
    if ARM and numba.config.CPU_FEATURES is None:
        # LLVM does not detect ARM's dot products on Linux, nor anything on macOS. PyTorch does.
        has = torch.cpu.get_capabilities()
        found = [feature for name, feature in ARM_EXTENSIONS.items() if has.get(name)]
        everything = [codegen.get_host_cpu_features(), *found]
        numba.config.CPU_FEATURES = ",".join(filter(None, everything))
    # numba fixes its target once. If other code made it do so earlier, that choice stands.
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return set(features.split(","))
