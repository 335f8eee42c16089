"""Python in a process that has AMX: the CPU's own if it has it, and amx.c's if not.

    done = amx.python("-m", "pytest", "tests/kernels/simd/test_products.py")
    assert done.returncode == 0, done.stdout + done.stderr

There `lanes.FEATURES` has +amx-tile, +amx-int8 and +amx-bf16. As on the hardware, the process must
ask for the tiles first, here through `ctypes.CDLL(None)`'s `syscall` or `arch_prctl`, and each
thread must configure them. An emulated instruction takes some microseconds, so keep shapes small.

By hand: `python -m tests.emulators.amx script.py`, or `python -m tests.emulators.amx -m pytest`.
"""

import ctypes
import platform
import sys
from contextlib import suppress

import llvmlite.binding as llvm
import pytest

from tests.emulators.build import build, run_python

AMX = {"amx-tile", "amx-int8", "amx-bf16"}
HOST = llvm.get_host_cpu_features()
NATIVE = all(HOST.get(feature) for feature in AMX)


def environment():
    """The variables to add to a process's environment. Skips the test where there are none."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("AMX needs Linux on x86-64")
    features = (("+" if has or name in AMX else "-") + name for name, has in sorted(HOST.items()))
    variables = {"NUMBA_CPU_FEATURES": ",".join(features)}
    if NATIVE:
        return variables
    return variables | {
        "LD_PRELOAD": str(build("amx.c", "-shared", "-fPIC", "-march=native", "-lm", "-ldl")),
        "PYTEST_ADDOPTS": "-p no:faulthandler",  # which would take SIGILL for itself
        "PYTHONFAULTHANDLER": "",
    }


def python(*arguments, capture_output=True):
    """Run Python with these arguments in the repository's root, and return the finished process."""
    return run_python(environment(), *arguments, capture_output=capture_output)


def emulated_products():
    """How many products of tiles amx.c has made in this process, or None if it is not loaded."""
    with suppress(ValueError):
        return ctypes.c_long.in_dll(ctypes.CDLL(None), "amx_products").value


if __name__ == "__main__":
    sys.exit(python(*sys.argv[1:], capture_output=False).returncode)
