"""The cache's kernels, where it holds int8, or floats of another type than the activations'."""

import math

import pytest
import torch

from llm_from_scratch import LLMError, lab, load_ops
from llm_from_scratch.kernels import reference
from llm_from_scratch.kernels.ops import Ops
from llm_from_scratch.kernels.triton.int8_attention import int8_attention
from llm_from_scratch.kernels.triton.int8_write_cache import int8_rope_write_cache, int8_write_cache
from tests.core.kernels.triton.test_attention import paged
from tests.kernels.triton.support import (
    DEVICE,
    assert_attends,
    assert_matches,
    ints,
    needs_internals,
    randn,
    rope_tables,
)
from tests.kernels.triton.test_window_attention import BATCHES

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def int8_caches(kv_heads, head_dim):
    return torch.full((2, 3, 4, kv_heads, head_dim + 4), 99, dtype=torch.int8, device=DEVICE)


def int8_paged(*shape):
    """As `paged`. The slots that held NaN now have it as their scale."""
    q, k_cache, v_cache, *where = paged(*shape)
    return q, reference.quantise_heads(k_cache), reference.quantise_heads(v_cache), *where


@pytest.mark.parametrize(("kv_heads", "head_dim"), [(3, 20), (1, 128)])
def test_both_writers_store_the_references_bytes(kv_heads, head_dim, dtype):
    q, k, v = (randn(5, heads, head_dim, dtype=dtype) for heads in (6, kv_heads, kv_heads))
    k[0], v[1] = 0, torch.arange(head_dim) - 9.5  # every code of that head is a tie
    v[1, :, -1], v[2] = 127, v[2] * 1e-38
    tables = map(torch.round, rope_tables(head_dim, 9))  # so that fused multiply-adds change no bit
    slots, angles = ints([11, 0, 7, 4, 5]), (ints([0, 8, 3, 1, 2]), *tables)
    ours, theirs = int8_caches(kv_heads, head_dim), int8_caches(kv_heads, head_dim)
    int8_write_cache(k, v, *ours, slots)
    reference.write_cache(k, v, *theirs, slots)
    assert torch.equal(ours, theirs)
    turned = int8_rope_write_cache(q, k, v, *angles, *ours, slots)
    assert_matches(turned, Ops().rope_write_cache(q, k, v, *angles, *theirs, slots))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_reaches_its_own_scale(bad):
    k, v, caches = randn(1, 3, 20), randn(1, 3, 20), int8_caches(3, 20)
    k[0, 1, 2] = v[0, 2, 19] = bad
    int8_write_cache(k, v, *caches, ints([0]))
    finite = reference.dequantise_heads(caches[:, 0, 0]).isfinite().sum(dim=-1)
    assert finite.tolist() == [[20, 0, 20], [20, 20, 0]]


@pytest.mark.parametrize("window", [(), (1,), (290,)], ids=str)
@pytest.mark.parametrize("batch", BATCHES)
def test_int8_attention(batch, window, tiles):
    inputs = *int8_paged(BATCHES[batch], 5, 2, 3, 24, F32), *window
    expected = (reference.window_attention if window else reference.paged_attention)(*inputs)
    assert_attends(int8_attention(*inputs), expected)


def test_a_group_of_more_heads_than_a_tile_has_rows(dtype):
    for batch in ([(1, 70)], [(3, 70), (2, 0)]):
        inputs = int8_paged(batch, 16, 1, 19, 128, dtype)
        assert_attends(int8_attention(*inputs), reference.paged_attention(*inputs))


@needs_internals
def test_a_decode_step_is_split_and_reads_no_code_before_the_window():
    inputs = *int8_paged([(1, 700)], 5, 2, 3, 24, F32), 290
    expected = reference.window_attention(*inputs)
    inputs[3][0, : (700 - 290) // 5] = 2**30  # blocks that do not exist
    assert_attends(load_ops("triton").window_attention(*inputs), expected)
    on_cpu = [x.cpu() if torch.is_tensor(x) else x for x in inputs]
    names = [launch.name for launch in lab.trace(int8_attention, *on_cpu).launches]
    assert names == ["int8_attention_kernel", "dependent_combine_kernel"]


@pytest.mark.parametrize(
    ("head_dim", "change", "complaint"),
    [
        (6, lambda caches: caches, "multiple of 4"),
        (8, lambda caches: caches.float(), "needs int8 caches"),
        (8, lambda caches: caches[..., :8], "room for the scales"),
    ],
)
def test_a_cache_that_the_kernels_would_misread_is_refused(head_dim, change, complaint):
    x, caches = randn(1, 1, head_dim), change(int8_caches(1, head_dim))
    with pytest.raises(LLMError, match=complaint):
        int8_write_cache(x, x, *caches, ints([0]))
    with pytest.raises(LLMError, match=complaint):
        int8_attention(x, *caches, ints([[0]]), ints([0, 1]), ints([1]), 1)


@pytest.mark.parametrize(("dtype", "stored"), [(F16, F32), (BF16, F16), (F16, BF16), (F32, F16)])
def test_a_cache_of_other_floats_than_the_activations(dtype, stored):
    ops = load_ops("triton")
    for batch in ("split", "prompt"):
        q, *inputs = paged(BATCHES[batch], 5, 2, 3, 24, stored)
        q = q.to(dtype)
        assert_attends(ops.paged_attention(q, *inputs), reference.paged_attention(q, *inputs))
    k, v = q[:2, :2], q[2:4, :2]
    ours, theirs = torch.zeros(2, 2, 1, 2, 2, 24, dtype=stored, device=DEVICE)
    angles, slots = (ints([3, 1]), *rope_tables(24, 4)), ints([1, 0])
    ops.rope_write_cache(q[:2], k, v, *angles, *ours, slots)
    Ops().rope_write_cache(q[:2], k, v, *angles, *theirs, slots)
    coarser = max(dtype, stored, key=lambda each: torch.finfo(each).eps)
    assert_matches(ours.to(coarser), theirs.to(coarser), roundings=2)
