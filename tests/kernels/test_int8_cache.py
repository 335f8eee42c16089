"""The int8 cache's format, against the same rule worked out with NumPy's scalars and `struct`."""

import math
import struct

import numpy as np
import pytest
import torch

from llm_from_scratch import LLMError
from llm_from_scratch.kernels import reference
from llm_from_scratch.kernels.reference import dequantise_heads, quantise_heads


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_a_head_is_its_codes_and_then_its_scale():
    x = randn(200, 3, 24) * 10 ** (3 * randn(200, 3, 1))
    for head, stored in zip(x.flatten(0, 1).numpy(), quantise_heads(x).flatten(0, 1), strict=True):
        amax, top = max(map(abs, head)), np.float32(127)
        codes = [round(float(value * (top / amax))) for value in head]
        assert stored.numpy().tobytes() == struct.pack("<24bf", *codes, amax / top)


def test_ties_go_to_the_even_code():
    stored = quantise_heads(torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, -127]))
    assert dequantise_heads(stored).tolist() == [127, 0, 2, 2, 0, -2, -2, -127]


@pytest.mark.parametrize("head_dim", [6, 64])
def test_no_value_moves_by_more_than_half_a_step(head_dim):
    x = randn(50, 2, head_dim)
    moved = (dequantise_heads(quantise_heads(x)) - x).abs()
    assert (moved <= x.abs().amax(dim=-1, keepdim=True) / 254 * 1.001).all()


def test_zeros_stay_zeros_and_the_tiniest_heads_stay_tiny():
    assert not quantise_heads(torch.zeros(2, 8)).any()
    tiny = torch.tensor([1e-38, 0, -1e-38, 0])  # 127 / 1e-38 is infinite
    assert quantise_heads(tiny)[:4].tolist() == [127, 0, -127, 0]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_spoils_its_own_head_and_no_other(bad):
    x = randn(3, 8)
    x[1, 5] = bad
    assert dequantise_heads(quantise_heads(x)).isfinite().sum(dim=1).tolist() == [8, 0, 8]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [None, 4])
def test_attention_sees_what_was_written(dtype, window):
    q, k, v = randn(3, 4, 8).to(dtype), *randn(2, 7, 2, 8).to(dtype)
    caches = torch.full((2, 4, 3, 2, 12), -1, dtype=torch.int8)  # such a scale is NaN
    reference.write_cache(k, v, *caches, torch.tensor([9, 10, 11, 0, 1, 2, 6]))
    where = torch.tensor([[3, 0, 2]]), torch.tensor([0, 3]), torch.tensor([7]), 3
    if window:
        got = reference.window_attention(q, *caches, *where, window)
    else:
        got = reference.paged_attention(q, *caches, *where)
    k, v = (dequantise_heads(quantise_heads(x)).to(dtype) for x in (k, v))
    assert torch.equal(got, reference.slide(q, k, v, window or 7))


@pytest.mark.parametrize(("width", "v_dtype"), [(8, torch.int8), (12, torch.float16)])
def test_caches_that_are_not_in_the_format_are_refused(width, v_dtype):
    k, cache = randn(1, 2, 8), torch.zeros(1, 1, 2, width, dtype=torch.int8)
    with pytest.raises(LLMError, match="last dimension of 12"):
        reference.write_cache(k, k, cache, cache.to(v_dtype), torch.tensor([0]))
