"""Python in a process whose numba functions are ARM's, and run under QEMU.

    done = arm.python("dotprod", "-m", "pytest", "tests/kernels/simd/test_products.py")
    assert done.returncode == 0, done.stdout + done.stderr

Python, PyTorch and the compiler run natively, since under QEMU one kernel would take minutes to
compile. arm_host.py says how. On Debian this needs qemu-user-static and gcc-aarch64-linux-gnu.

By hand: `python -m tests.emulators.arm i8mm script.py`.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.emulators.build import HERE, build, needs, run_python

COMPILER = "aarch64-linux-gnu-gcc"
# QEMU refuses the instructions that each of these CPUs lacks. The last one also has bfloat16's.
CPUS = {"neon": "cortex-a72", "dotprod": "neoverse-n1", "i8mm": "max,sve=off,pauth=off"}


def environment(cpu):
    """The variables to add to a process's environment. Skips the test where there are none."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("ARM is emulated only on Linux on x86-64")
    qemu = shutil.which("qemu-aarch64") or needs("qemu-aarch64-static")
    guest = build(
        "arm_guest.c", "-pthread", "-rdynamic", "-Wl,--no-as-needed", "-lm", compiler=COMPILER
    )
    libc = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True).strip()
    root = Path(libc).resolve().parents[1]
    return {
        "ARM_GUEST": json.dumps([qemu, "-cpu", CPUS[cpu], "-L", str(root), str(guest)]),
        "LD_PRELOAD": str(build("shared_heap.c", "-shared", "-fPIC", "-fno-builtin")),
        "PYTHONPATH": os.pathsep.join([str(HERE / "arm_site"), str(HERE.parents[1])]),
        "NUMBA_CPU_NAME": None,
        "NUMBA_CPU_FEATURES": None,
        "NUMBA_USE_LLVMLITE_MEMORY_MANAGER": "1",  # as on ARM, where code must lie near its data
    }


def python(cpu, *arguments, capture_output=True):
    """Run Python with these arguments in the repository's root, and return the finished process."""
    return run_python(environment(cpu), *arguments, capture_output=capture_output)


if __name__ == "__main__":
    sys.exit(python(*sys.argv[1:], capture_output=False).returncode)
