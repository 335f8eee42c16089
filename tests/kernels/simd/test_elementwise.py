import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_from_scratch.kernels.reference import rope_tables
from tests.kernels.simd.helpers import DTYPES, REFERENCE, SIMD, close, ints, same, strided_heads


@given(tokens=st.integers(0, 5), width=st.integers(1, 100))
def test_row_ops_match_the_reference(tokens, width):
    x, y = torch.randn(tokens, 2 * width).split(width, dim=1)
    weight = torch.randn(width)
    same(SIMD.add(x, y), x + y)
    same(SIMD.add(x, weight.expand_as(x)), x + weight)
    close(SIMD.silu_mul(x, y), REFERENCE.silu_mul(x, y))
    for norm in weight, weight.bfloat16():
        close(SIMD.rms_norm(x, norm, 0.01), REFERENCE.rms_norm(x, norm, 0.01))


def test_silu_is_accurate_over_the_whole_range():
    gate = torch.cat([torch.linspace(-120, 120, 100_001), torch.tensor([-1e4, 1e30, math.nan])])
    exact = torch.nn.functional.silu(gate.double()).float()
    got = SIMD.silu_mul(gate[None], torch.ones(1, len(gate)))[0]
    torch.testing.assert_close(got, exact, rtol=5e-7, atol=1e-33, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=30)
@given(
    tokens=st.integers(0, 40),
    kv_heads=st.integers(1, 3),
    head_dim=st.sampled_from([2, 6, 24, 40, 64, 80]),
)
def test_rope_and_cache_writes_match_the_reference(dtype, tokens, kv_heads, head_dim):
    q, k, v = strided_heads(tokens, head_dim, 3 * kv_heads, kv_heads, kv_heads)
    angles = torch.randint(50, (tokens,)), *rope_tables(torch.rand(head_dim // 2), 50)
    slots = torch.randperm(45)[:tokens].int()
    got, expected = torch.full((2, 2, 9, 5, kv_heads, head_dim), 7.0, dtype=dtype)
    close(SIMD.rope(q, *angles), REFERENCE.rope(q, *angles))

    SIMD.write_cache(k, v, *got, slots)
    REFERENCE.write_cache(k, v, *expected, slots)
    same(got, expected)

    turned = SIMD.rope_write_cache(q, v, k, *angles, *got, slots)
    close(turned, REFERENCE.rope_write_cache(q, v, k, *angles, *expected, slots))
    torch.testing.assert_close(got, expected)  # a key may round the other way


@pytest.mark.parametrize("head_dim", [6, 40, 64])
def test_an_int8_cache_gets_the_bytes_of_the_reference(head_dim):
    q, k, v = strided_heads(40, head_dim, 4, 2, 2)
    k *= 10 ** (3 * torch.randn(40, 2, 1))
    v[0], v[1], v[2, :, 0] = 0, 1e-38, 127
    v[2, :, 1:] = torch.arange(head_dim - 1) - 2.5  # ties
    v[3, 0, 5], v[4, 0, 0], v[5, 1, -1] = math.nan, math.inf, -math.inf
    slots = torch.randperm(45)[:40].int()
    got, expected = torch.full((2, 2, 9, 5, 2, head_dim + 4), 7, dtype=torch.int8)

    def compare():
        same(got[..., :-4], expected[..., :-4])
        same(*(x[..., -4:].contiguous().view(torch.float32) for x in (got, expected)))

    SIMD.write_cache(v, k, *got, slots)
    REFERENCE.write_cache(v, k, *expected, slots)
    compare()
    # Quarter turns, so that both sides round the same keys.
    angles = torch.randint(2, (40,)), *torch.eye(2)[:, :, None].expand(2, 2, head_dim // 2)
    turned = SIMD.rope_write_cache(q, k, v, *angles, *got, slots)
    same(turned, REFERENCE.rope_write_cache(q, k, v, *angles, *expected, slots))
    compare()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_number_converts_as_in_pytorch(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    same(SIMD.linear(torch.ones(1, 1), every[:, None])[0], every.float())

    wide = every.double()
    ties = ((wide[1:] + wide[:-1]) / 2).float()
    beside = [ties.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf)]
    x = torch.cat([every.float(), ties, *beside, torch.tensor([65519.0, 65520.0, -1e9, 3.4e38])])
    cache = torch.empty(1, 1, 1, len(x), dtype=dtype)
    SIMD.write_cache(x[None, None], x[None, None], cache, cache, ints([0]))
    same(cache.flatten(), x.to(dtype))
