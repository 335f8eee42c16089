"""Finding the CPU's extensions, in fresh processes, since numba chooses its target only once."""

import pytest

from tests.emulators import arm

SCRIPT = """
from llm_from_scratch.kernels.simd.language.lanes import FEATURES
print(*sorted(FEATURES))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "before", "expected"),
    [
        ("neon", "", "+neon"),
        ("dotprod", "", "+dotprod +neon"),
        ("i8mm", "", "+bf16 +dotprod +i8mm +neon"),
        # An instruction that numba's target lacks would abort the compiler.
        ("i8mm", "import numba; numba.njit(lambda: 0)", "+neon"),
        ("i8mm", "import numba; numba.config.CPU_FEATURES = '+dotprod'", "+dotprod"),
    ],
)
def test_arms_extensions_are_those_that_numba_compiles_for(cpu, before, expected):
    done = arm.python(cpu, "-c", before + SCRIPT)
    assert done.stdout.strip() == expected, done.stderr
