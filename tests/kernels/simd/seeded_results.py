"""Saves what each op gives on seeded inputs, on whatever instruction set this process has.

    python -m tests.kernels.simd.seeded_results FILE [PART_OF_A_NAME ...]

No size is a multiple of a tile, and each product has a single token, a few, and over one pass.
"""

import sys
from functools import partial

import torch

from llm_from_scratch.core.weights import Weight
from llm_from_scratch.kernels.ops import choose_backend
from llm_from_scratch.kernels.reference import quantise_heads, rope_tables
from llm_from_scratch.kernels.simd.language.integers import DOT
from llm_from_scratch.kernels.simd.language.lanes import FEATURES
from llm_from_scratch.kernels.simd.ops.products.panels import pack_pairs
from llm_from_scratch.quantised import BLOCK_FORMATS
from tests.blocks import random_weight, uniform_weight
from tests.emulators import amx
from tests.kernels.simd.helpers import DTYPES, SIMD, ints, strided_heads

TOKENS, ROWS, WIDTH = (1, 2, 7, 37, 135), 75, 768


def coarse(*shape):
    """Numbers that bfloat16 holds exactly, so that it does not matter which paths round to it."""
    return torch.randn(shape).bfloat16().float()


def products(gate, up):
    yield SIMD.lookup(ints([ROWS - 1, 0, 33]), up, torch.float32)
    for tokens in TOKENS:
        x, norm = coarse(tokens, up.shape[1]), coarse(up.shape[1])
        yield SIMD.project_add(x, up, torch.randn(tokens, ROWS))
        # The norm of signs is exact. An inexact one could tip an activation to the next byte.
        yield SIMD.norm_gate(torch.ones_like(x).copysign(x), norm, 0.0, gate, up)


def quantised(kind):
    yield from products(*(SIMD.pack(random_weight(kind, ROWS, WIDTH)) for _ in range(2)))
    for byte in 0x00, 0x7F, 0x80, 0xFF:  # the largest sums, which a narrow one would overflow
        weight = uniform_weight(kind, ROWS, 256, byte)
        yield from (SIMD.project(-torch.ones(tokens, 256), weight) for tokens in (1, 37))


def dense(dtype, pack=SIMD.pack):
    for width in 77, 1120:
        gate, up = (torch.randn(2, ROWS, width) / width**0.5).to(dtype)
        yield from products(pack(Weight.from_dense(gate)), pack(Weight.from_dense(up)))
        yield SIMD.linear(torch.randn(3, width), up)


def experts():
    """The last matrix is dense, since the activations before it are inexact."""
    down = Weight.from_dense(torch.randn(3 * 41, ROWS) / ROWS)
    for make in (
        lambda: random_weight(BLOCK_FORMATS["Q4_K"], 3 * ROWS, WIDTH),
        lambda: Weight.from_dense((torch.randn(3 * ROWS, WIDTH) / WIDTH**0.5).bfloat16()),
    ):
        matrices = [SIMD.pack(weight) for weight in (make(), make(), down)]
        for tokens in TOKENS:
            x, logits = coarse(tokens, WIDTH), torch.randn(tokens, 3)
            routed = SIMD.route(logits, None, 2, tokens % 2 == 0, True, 1.0)
            yield from (*routed, SIMD.mix_experts(x, *routed, *matrices, torch.randn(tokens, 41)))


def attention(dtype):
    for head_dim in 24, 64:
        values = torch.randn(2, 40, 16, 2, head_dim)
        caches = quantise_heads(values) if dtype == torch.int8 else values.to(dtype)
        q, k, v = strided_heads(71, head_dim, 6, 2, 2)
        SIMD.write_cache(k, v, *caches, torch.randperm(640)[:71].int())
        yield caches
        tables = torch.randperm(40).view(2, 20).int()
        for starts in [0, 1, 2], [0, 1, 8], [0, 1, 71]:  # one decodes, beside a draft or a prompt
            where = tables, ints(starts), ints([301, 150]), starts[2] - 1
            yield SIMD.paged_attention(q[: starts[2]], *caches, *where)
            yield SIMD.window_attention(q[: starts[2]], *caches, *where, 45)


def rows():
    x, y = torch.randn(2, 5, 111)
    yield from (SIMD.add(x, y), SIMD.silu_mul(9 * x, y), SIMD.rms_norm(x, y[0], 1e-5))
    yield SIMD.gelu_mul(9 * x, y)
    q, k, v = strided_heads(5, 40, 6, 2, 2)
    angles, caches = (torch.arange(5), *rope_tables(torch.rand(20), 5)), torch.zeros(2, 1, 5, 2, 40)
    yield SIMD.rope(q, *angles)
    yield from (SIMD.rope_write_cache(q, k, v, *angles, *caches, ints([3, 1, 4, 0, 2])), caches)
    where = ints([[0]]), ints([0, 5]), ints([5]), 16
    yield SIMD.short_conv(x, torch.randn(3, 37), torch.zeros(1, 2, 37), *where)
    slots, state = (ints([1]), ints([-1, 0, -1, -1, 1]), ints([0, 5])), torch.randn(2, 3, 111)
    yield from (SIMD.causal_conv(x, y[:4], state, *slots), state)
    gates, state = (x[:, :6], y[:, :6], -x[0, :6].exp(), y[0, :6]), torch.randn(2, 6, 40, 40)
    yield from (SIMD.delta_rule(k, v, q, *gates, state, *slots), state)
    yield from (SIMD.gated_norm(k, v, y[0, :40], 1e-5), SIMD.sigmoid_mul(k, v))


def sampling():
    logits = 3 * torch.randn(8, 1001)
    yield SIMD.argmax(logits.round())
    mask = torch.randint(-(2**31), 2**31, (8, 32)).int()
    yield from (SIMD.apply_mask(logits.to(dtype), mask).isinf() for dtype in DTYPES)
    yield SIMD.apply_mask(logits, mask).clamp(min=-20)
    for settings in (0.7, 1001, 1.0, 0.0), (1.0, 40, 0.9, 0.05):
        yield SIMD.sample(logits, *(torch.full((8,), s) for s in settings), torch.rand(8))


def replay():
    """Many short jobs for the thread pool, from a step that is replayed on new inputs."""
    x, weight = torch.randn(1, 64), SIMD.pack(Weight.from_dense(torch.randn(2000, 64) / 8))
    capture = choose_backend("simd").capture(torch.device("cpu"))
    again, out = capture(lambda: SIMD.project(SIMD.add(x, x), weight))
    for _ in range(200):
        x.normal_()
        again()
        yield out.clone()


CASES = {
    **{f"{name} product": partial(quantised, kind) for name, kind in BLOCK_FORMATS.items()},
    **{f"{dtype} product": partial(dense, dtype) for dtype in DTYPES},
    "product of pairs": partial(dense, torch.bfloat16, pack_pairs),
    **{f"{dtype} attention": partial(attention, dtype) for dtype in (*DTYPES, torch.int8)},
    "experts": experts,
    "rows": rows,
    "sampling": sampling,
    "replay": replay,
}

if __name__ == "__main__":
    file, *wanted = sys.argv[1:]
    results = {}
    for name, case in CASES.items():
        if any(part in name for part in wanted or [""]):
            torch.manual_seed(0)
            results[name] = list(case())
    path = {"features": sorted(FEATURES), "dot": DOT.__name__, "tiles": amx.emulated_products()}
    torch.save((path, results), file)
