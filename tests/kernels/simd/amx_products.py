"""What test_amx.py runs where there is AMX: `python -m tests.kernels.simd.amx_products LIBRARY`."""

import ctypes
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from llm_from_scratch.kernels.simd.language.amx import has_amx
from llm_from_scratch.kernels.simd.ops.products.panels import PAIRS
from tests.emulators.amx import emulated_products
from tests.kernels.simd.helpers import REFERENCE, SIMD, close, same
from tests.kernels.simd.test_pairs import matrix, rounded_product

other_library = ctypes.CDLL(sys.argv[1])
ONE_SMALL_TILE = struct.pack("<B15xH30xB15x", 1, 8, 3)

# Half a tile, one, one and a half, and two passes; part of a panel; one step, and past a block.
SHAPES = [(1, 70, 64), (2, 1, 32), (16, 33, 96), (17, 301, 64), (33, 40, 1056), (200, 70, 32)]


def check(tokens, rows, width):
    x, norm, residual = torch.randn(tokens, width), torch.randn(width), torch.randn(tokens, rows)
    gate, up = matrix(rows, width), matrix(rows, width)
    first, second = SIMD.pack_bfloat16(gate), SIMD.pack_bfloat16(up)
    assert first.format is PAIRS

    other_library.configure(ONE_SMALL_TILE)
    close(SIMD.project_add(x, first, residual), rounded_product(x, gate) + residual)

    theirs = x.bfloat16() @ gate.data.T  # on real AMX, oneDNN uses the same registers
    close(theirs.float(), rounded_product(x, gate), rtol=2**-7, atol=2**-7)

    normed = SIMD.rms_norm(x, norm, 1e-5)
    expected = REFERENCE.silu_mul(rounded_product(normed, gate), rounded_product(normed, up))
    close(SIMD.norm_gate(x, norm, 1e-5, first, second), expected)
    if tokens > 2:
        same(SIMD.project(x[-2:], first), SIMD.project(x, first)[-2:])


assert has_amx()
torch.manual_seed(0)
for threads in 1, 2:
    with SIMD.use_threads(threads):
        for shape in SHAPES:
            check(*shape)
with ThreadPoolExecutor(3) as callers:
    list(callers.map(check, *zip(*SHAPES, strict=True)))
assert emulated_products() != 0
