"""Intel's AMX: eight registers that each hold a matrix, and an instruction that multiplies them.

Here every register has 16 rows of 16 words. Registers are named by constants from 0 to 7.
"""

import ctypes
import struct
import sys
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from llm_from_scratch.kernels.simd.language.compiler import Address, intrinsic
from llm_from_scratch.kernels.simd.language.lanes import FEATURES, I8, I64, call
from llm_from_scratch.kernels.simd.language.pairs import AMX_PAIR

SIDE = 16  # a register's rows, and the words in each

# Palette 1, then the bytes in a row of each register, then its rows. All else must be zero.
CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[4 * SIDE] * 8, *[SIDE] * 8)

NEEDED = {"+amx-tile", "+amx-bf16", "+avx512f", "+avx512bf16"}  # one token uses the last two
SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA = 158, 0x1023, 18


@cache
def has_amx() -> bool:
    """Whether this process may use AMX for bfloat16.

    The registers add 8 kB to a thread's state, so Linux kills a process that uses them without
    asking. Its permission holds for every thread, and after a fork.
    """
    if sys.platform != "linux" or NEEDED - FEATURES:
        return False
    request = map(ctypes.c_long, (SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


@intrinsic(lambda weights, first, second: first if weights.dtype == AMX_PAIR else second)
def if_amx(b: Any, weights: Address, first: Any, second: Any) -> Any:
    """The first of two helpers or constants if the weights are for AMX, and else the second."""
    return first if weights.dtype == AMX_PAIR else second


def _emit(b: Any, instruction: str, *operands: Any) -> None:
    call(b, f"llvm.x86.{instruction}", ir.VoidType(), *operands)


def _move(b: Any, instruction: str, register: Any, p: Address, stride: Any) -> None:
    start = b.bitcast(p.value, I8.as_pointer())
    _emit(b, instruction, I8(register.constant), start, b.mul(stride, I64(4)))


@intrinsic(types.void)
def configure_matrices(b: Any) -> None:
    """Give this thread's registers their shape. Any other library may have left another."""
    data = cgutils.make_bytearray(CONFIGURATION)
    place = cgutils.global_constant(b, b.module.get_unique_name("amx_configuration"), data)
    _emit(b, "ldtilecfg", b.bitcast(place, I8.as_pointer()))


@intrinsic(types.void)
def release_matrices(b: Any) -> None:
    """Empty the registers, so that the system need not save them and the core can sleep."""
    _emit(b, "tilerelease")


@intrinsic(types.void)
def load_matrix(b: Any, register: Any, p: Address, stride: Any) -> None:
    """Fill a register from rows that lie `stride` words apart."""
    _move(b, "tileloadd64", register, p, stride)


@intrinsic(types.void)
def store_matrix(b: Any, register: Any, p: Address, stride: Any) -> None:
    """Write a register's rows `stride` words apart."""
    _move(b, "tilestored64", register, p, stride)


@intrinsic(types.void)
def add_matrix_product(b: Any, sums: Any, x: Any, weights: Any) -> None:
    """sums [16, 16] += x [16, 16 pairs] @ weights [16 pairs, 16], on three different registers."""
    _emit(b, "tdpbf16ps", *(I8(register.constant) for register in (sums, x, weights)))
