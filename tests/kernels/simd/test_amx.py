"""The product's AMX form: on the CPU's own AMX if it has it, and under emulation if not."""

import ctypes
from types import SimpleNamespace

import pytest

from llm_from_scratch.kernels.simd.language import amx
from tests.emulators import amx as emulator
from tests.emulators.build import build


@pytest.mark.skipif(not emulator.HOST.get("avx512bf16"), reason="AMX comes with AVX512-BF16")
def test_ragged_products_on_several_threads_beside_another_library():
    emulator.environment()
    flags = (f"-m{name}" for name in emulator.AMX)
    library = build("amx_intrinsics.c", "-shared", "-fPIC", *flags)
    done = emulator.python("-m", "tests.kernels.simd.amx_products", library)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("platform", "missing", "answer", "usable"),
    [
        ("linux", "", 0, True),
        ("linux", "", -1, False),
        ("linux", "+amx-bf16", 0, False),
        ("linux", "+avx512bf16", 0, False),
        ("win32", "", 0, False),
    ],
)
def test_amx_is_used_only_with_the_systems_permission(
    monkeypatch, platform, missing, answer, usable
):
    monkeypatch.setattr(amx, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(amx, "FEATURES", amx.NEEDED - {missing})
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(syscall=lambda *_: answer))
    assert amx.has_amx.__wrapped__() == usable
