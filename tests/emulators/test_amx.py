"""The emulator against numpy and Intel's manual. On a CPU with AMX, these tests check the CPU."""

from signal import SIGILL, SIGSEGV

import pytest

from tests.emulators import amx
from tests.emulators.build import HERE, build


def run(statements):
    amx.environment()
    library = build("amx_intrinsics.c", "-shared", "-fPIC", *(f"-m{name}" for name in amx.AMX))
    return amx.python(HERE / "amx_cases.py", library, statements)


@pytest.mark.parametrize("case", ["products", "subnormals", "addressing", "state"])
def test_instructions_do_what_the_manual_says(case):
    done = run(f"ask(); {case}()")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("statements", "signal", "reason"),
    [
        ("configure(); tiles.zero()", SIGILL, "arch_prctl"),
        ("ask(); configure(); tiles.release(); tiles.zero()", SIGILL, "not configured"),
        ("ask(); elsewhere(configure); tiles.zero()", SIGILL, "not configured"),
        ("ask(); configure(changes={0: 2})", SIGSEGV, "palette"),
        ("ask(); configure(changes={9: 1})", SIGSEGV, "reserved"),
        ("ask(); configure(changes={32: 4, 56: 1})", SIGSEGV, "only 8"),
        ("ask(); configure(m=17)", SIGSEGV, "at most"),
        ("ask(); configure(n=17)", SIGSEGV, "at most"),
        ("ask(); configure(m=0)", SIGSEGV, "or neither"),
        ("ask(); configure(changes={16: 0, 48: 0}); tiles.zero()", SIGILL, "leaves this tile out"),
        ("ask(); configure(m=1, changes={16: 6}); tiles.store(config().ctypes, 0)", SIGILL, "of 4"),
        ("ask(); configure(changes={48: 8}); tiles.tdpbssd()", SIGILL, "do not fit"),
        ("ask(); configure(changes={55: 8}); tiles.tdpbf16ps()", SIGILL, "do not fit"),
        ("ask(); configure(changes={30: 32}); tiles.tdpbusd()", SIGILL, "do not fit"),
        ("ask(); configure(); tiles.square()", SIGILL, "three different"),
    ],
)
def test_what_the_hardware_refuses_is_fatal(statements, signal, reason):
    done = run(statements)
    assert done.returncode == -signal, done.stderr
    assert amx.NATIVE or reason in done.stderr
