"""Each instruction set's path against the portable one's, run natively or under emulation."""

import pytest
import torch

from llm_from_scratch.kernels.simd.language.lanes import FEATURES
from tests.emulators import amx, arm
from tests.emulators.build import run_python
from tests.kernels.simd.helpers import close

pytestmark = pytest.mark.slow

AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"


def held_to(features):
    if not set(filter(None, features.split(","))) <= FEATURES:
        pytest.skip("this CPU lacks the instructions")
    return {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}


# How to get each path, and the form of the byte dot product that shows that it was taken.
PATHS = {
    "avx2": (lambda: held_to(AVX2), "Avx2Dot"),
    "avx-vnni": (lambda: held_to(f"{AVX2},+avxvnni"), "VnniDot"),
    "avx512": (lambda: held_to(AVX512), "Avx2Dot"),
    "avx512-vnni": (lambda: held_to(f"{AVX512},+avx512vnni"), "VnniDot"),
    "this-cpu": (dict, None),
    "amx": (lambda: held_to(f"{AVX512},+avx512bf16") | amx.environment(), "VnniDot"),
    "arm-neon": (lambda: arm.environment("neon"), "Dot"),
    "arm-dotprod": (lambda: arm.environment("dotprod"), "NeonDot"),
    "arm-i8mm": (lambda: arm.environment("i8mm"), "NeonDot"),
}


def run(variables, folder):
    done = run_python(variables, "-m", "tests.kernels.simd.seeded_results", folder / "results")
    assert done.returncode == 0, done.stdout + done.stderr
    return torch.load(folder / "results")


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    path, results = run(held_to(""), tmp_path_factory.mktemp("portable"))
    assert path["dot"] == "Dot"
    return results


@pytest.mark.parametrize("name", PATHS)
def test_each_path_gives_the_portable_results(name, portable, tmp_path):
    variables, dot = PATHS[name]
    path, results = run(variables(), tmp_path)
    assert dot in (None, path["dot"])
    if name == "amx" and not amx.NATIVE:
        assert path["tiles"] > 0
    if name == "arm-i8mm":
        assert {"+i8mm", "+bf16"} <= set(path["features"])
    close(results, portable)
