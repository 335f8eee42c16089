"""Offsets past 2^31 elements, on memory that is reserved but, on a CPU, hardly touched.

Each tensor starts 2^31 elements into its allocation. An offset that wraps to a negative number then
lands on other elements of the same allocation, and the test fails without crashing.
"""

import mmap
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.core.kernels.triton import backend
from llm_from_scratch.core.kernels.triton.attention import attention
from llm_from_scratch.core.weights import Weight
from llm_from_scratch.kernels import reference
from llm_from_scratch.kernels.ops import Ops, load_ops
from llm_from_scratch.kernels.triton.apply_mask import apply_mask
from llm_from_scratch.kernels.triton.fused_sample import fused_sample
from llm_from_scratch.kernels.triton.grouped_project import grouped_project, sort_pairs
from llm_from_scratch.kernels.triton.planes import pack
from llm_from_scratch.kernels.triton.quantised_cublas import unpacked_project
from llm_from_scratch.kernels.triton.sample import sample
from llm_from_scratch.memory import available_memory
from llm_from_scratch.quantised import quantise
from tests.kernels.triton.support import (
    DEVICE,
    assert_attends,
    assert_matches,
    ints,
    randn,
    rope_tables,
)

HALF = torch.float16
STRIDE = 2**30 + 64  # fits int32, but twice it does not
LENGTH = 2**31 + 2**20
SPARE_BYTES = 2**31  # for whatever else is using the GPU


@pytest.fixture
def memory():
    size = 2**31 + LENGTH
    if DEVICE == "cuda" and available_memory(torch.device(DEVICE)) < 2 * size + SPARE_BYTES:
        pytest.skip("needs 8 GiB of the GPU's memory, and 2 GiB to spare")
    try:
        if DEVICE == "cuda":
            return torch.zeros(size, dtype=HALF, device=DEVICE)[2**31 :]
        return torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=HALF)[2**31 :]
    except (OSError, torch.OutOfMemoryError):
        pytest.skip("cannot reserve 8 GiB")


def far_rows(memory, *shape):
    """Three random rows, the last of which starts past 2^31 elements."""
    rows = memory.as_strided((3, 64), (STRIDE, 1)).copy_(randn(3, 64))
    return rows.unflatten(1, shape or (64,))


@triton.jit
def careless_copy(x_ptr, out_ptr, stride):
    row, column = tl.program_id(0), tl.arange(0, 64)
    tl.store(out_ptr + row * 64 + column, tl.load(x_ptr + row * stride + column))


def test_an_int32_offset_is_caught(memory):
    x, out = far_rows(memory), randn(3, 64, dtype=HALF).contiguous()
    if DEVICE == "cpu":
        with pytest.raises(LLMError, match=r"(?s)Program 2 .* out of bounds of x_ptr.*overflowed"):
            careless_copy[(3,)](x, out, STRIDE)
    else:
        careless_copy[(3,)](x, out, STRIDE)
        assert (out == x).all(dim=1).tolist() == [True, True, False]


@pytest.mark.parametrize(
    "name", ["embedding", "rms_norm", "add", "silu_mul", "linear", "softmax", "argmax"]
)
def test_rows(name, memory):
    x = far_rows(memory)
    inputs = {
        "embedding": (ints([2, 0]), x),
        "rms_norm": (x, x[0], 1e-5),
        "softmax": (x,),
        "argmax": (x,),
    }.get(name, (x, x))
    actual, expected = getattr(backend, name)(*inputs), getattr(reference, name)(*inputs)
    assert_matches(actual.to(HALF), expected.to(HALF), roundings=2, atol=1e-4)


def test_masks(memory):
    inputs = far_rows(memory), ints([[5, -3], [-1, 0], [77, 2**30]])
    assert torch.equal(apply_mask(*inputs), reference.apply_mask(*inputs))


@pytest.mark.parametrize("sampler", [sample, fused_sample])
def test_samplers(sampler, memory):
    each = torch.full((3,), 0.75, device=DEVICE)
    inputs = (far_rows(memory), each, ints([20] * 3), each, each / 100, each)
    assert torch.equal(sampler(*inputs), reference.sample(*inputs))


def test_heads(memory):
    x = far_rows(memory, 2, 32)
    turn = (x, ints([0, 1, 2]), *rope_tables(32, 3))
    assert_matches(backend.rope(*turn), reference.rope(*turn))
    for kernel, q in [(attention, x), (backend.attention, x), (backend.attention, x[2:])]:
        assert_attends(kernel(q, x, x), reference.attention(q, x, x))
    ragged = (x, x, x, ints([0, 2, 3]), ints([0, 2, 3]), 2)
    assert_attends(backend.ragged_attention(*ragged), reference.ragged_attention(*ragged))


def test_cache(memory):
    x, cache = far_rows(memory, 2, 32), memory.view(-1, 16, 2, 32)
    last = len(cache) - 1
    backend.write_cache(x, x, cache, cache, ints([last * 16 + offset for offset in range(3)]))
    assert torch.equal(cache[last, :3], x)
    out = backend.paged_attention(x, cache, cache, ints([[last]]), ints([0, 3]), ints([3]), 3)
    assert_attends(out, reference.attention(x, x, x))


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("name", ["norm_project", "project_add", "norm_gate"])
def test_fused_products(name, tokens, memory):
    rows = far_rows(memory).div_(4)
    x, weight = rows[-tokens:], Weight.from_dense(rows)
    inputs = {
        "norm_project": (x, rows[0], 1e-5, weight),
        "project_add": (x, weight, x[:, :3]),
        "norm_gate": (x, rows[0], 1e-5, weight, weight),
    }[name]
    actual, expected = getattr(backend, name)(*inputs), getattr(Ops(), name)(*inputs)
    assert_matches(actual, expected, roundings=3, atol=4 * torch.finfo(HALF).eps)


def test_fused_cache(memory):
    x, cache = far_rows(memory, 2, 32), memory.view(-1, 16, 2, 32)
    last, turn = len(cache) - 1, (ints([0, 1, 2]), *rope_tables(32, 3))
    k_cache, v_cache = cache[1:], cache[:-1]  # so that keys and values do not overwrite each other
    slots = ints([(last - 1) * 16 + offset for offset in range(3)])
    q = backend.rope_write_cache(x, x, x, *turn, k_cache, v_cache, slots)
    assert_matches(q, reference.rope(x, *turn))
    assert_matches(k_cache[-1, :3], q)
    assert torch.equal(v_cache[-1, :3], x)

    batch = (x, k_cache, v_cache, ints([[last - 1]] * 3), ints([0, 1, 2, 3]), ints([1, 2, 3]), 1)
    assert_attends(backend.split_attention(*batch), reference.attention(x, k_cache[-1, :3], x))


def test_int8_cache(memory):
    x, ops = far_rows(memory, 2, 32), load_ops("triton")
    cache = memory.view(torch.int8)[: 2**22 * 16 * 2 * 18].view(-1, 16, 2, 36)
    k_cache, v_cache, last = cache[1:], cache[:-1], len(cache) - 2
    slots, turn = ints([last * 16 + i for i in range(3)]), (ints([0, 1, 2]), *rope_tables(32, 3))
    ops.write_cache(x, x, k_cache, v_cache, slots)
    assert torch.equal(k_cache[-1, :3], reference.quantise_heads(x))
    ops.rope_write_cache(x, x, x, *turn, k_cache, v_cache, slots)
    assert torch.equal(k_cache[-1, :3], reference.quantise_heads(reference.rope(x, *turn)))
    batch = (x, k_cache, v_cache, ints([[last]]), ints([0, 3]), ints([3]), 3)
    assert_attends(ops.paged_attention(*batch), reference.paged_attention(*batch))


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("name", ["lookup", "norm_project", "project_add", "norm_gate"])
def test_quantised_rows(name, tokens, memory):
    near = pack(quantise(randn(3, 64, scale=1 / 8), "q4_0"))
    data = memory.view(torch.uint8).as_strided(near.data.shape, (STRIDE, 1), 2**32 + 4096)
    weight, rows = replace(near, data=data.copy_(near.data)), far_rows(memory)
    x = rows[-tokens:]
    inputs = {
        "lookup": (ints([2, 0]), weight, HALF),
        "norm_project": (x, rows[0], 1e-5, weight),
        "project_add": (x, weight, x[:, :3]),
        "norm_gate": (x, rows[0], 1e-5, weight, weight),
    }[name]
    actual, expected = (getattr(ops, name)(*inputs) for ops in (load_ops("triton"), Ops()))
    assert_matches(actual, expected, roundings=3, atol=4 * torch.finfo(HALF).eps)


def test_unpacked_rows(memory):
    near = pack(quantise(randn(3, 64, scale=1 / 8), "q4_0"))
    data = memory.view(torch.uint8).as_strided(near.data.shape, (STRIDE, 1), 2**32 + 4096)
    x, weight = randn(2, 64, dtype=HALF), replace(near, data=data.copy_(near.data))
    assert_matches(unpacked_project(x, weight), Ops().project(x, near), atol=1e-3)


@pytest.mark.parametrize("tokens", [1, 3])
def test_experts(tokens, memory):
    """Three experts of one row each."""
    rows, chosen = far_rows(memory).div_(4), ints([[2, 0], [1, 2], [0, 1]])[:tokens]
    x, weight = rows[-tokens:], Weight.from_dense(rows)
    plain = (x.float() @ rows.float().T).gather(1, chosen.long()).view(-1, 1)
    actual = grouped_project(x, weight, sort_pairs(chosen, 3), gate=weight)
    assert_matches(actual, reference.silu_mul(plain, plain).to(HALF), atol=1e-4)


@pytest.mark.parametrize("name", ["route", "gelu_mul", "sigmoid_mul", "gated_norm"])
def test_gates(name, memory):
    x = far_rows(memory, 2, 32)
    inputs = {
        "route": (x.flatten(1), None, 2, False, True, 1.0),
        "gelu_mul": (x.flatten(1), x.flatten(1)),
        "sigmoid_mul": (x, x),
        "gated_norm": (x, x, x[0, 0], 1e-5),
    }[name]
    actual, expected = (getattr(ops, name)(*inputs) for ops in (load_ops("triton"), reference))
    torch.testing.assert_close(actual, expected, rtol=2 * torch.finfo(HALF).eps, atol=1e-4)


@pytest.mark.parametrize("name", ["causal_conv", "delta_rule"])
def test_recurrent_states(name, memory):
    """A state is float32, so its slots take the whole allocation to pass 2^31 elements."""
    x, each = far_rows(memory, 2, 32), -randn(2, dtype=HALF).abs()
    inputs, shape = {
        "causal_conv": ((x.flatten(1), randn(3, 64, dtype=HALF)), (2, 64)),
        "delta_rule": ((x, x, x, x[:, 0, :2], x[:, 1, :2], each, each), (2, 32, 32)),
    }[name]
    floats = memory.view(torch.float32).as_strided((2**31 + 2**19,), (1,), 0)
    far, near = floats.view(-1, *shape), randn(2, *shape).contiguous()
    far[-2:] = near

    def run(ops, state):
        slots = ints([len(state) - 2]), ints([-1, len(state) - 1, len(state) - 2])
        return getattr(ops, name)(*inputs, state, *slots, ints([0, 3]))

    assert_matches(run(load_ops("triton"), far), run(reference, near), roundings=2, atol=1e-4)
    assert_matches(far[-2:], near, atol=1e-5)


@pytest.mark.parametrize(("free_gib", "runs"), [(9, False), (11, True)])
def test_a_gpu_that_has_no_memory_to_spare_is_left_alone(request, monkeypatch, free_gib, runs):
    asked = []
    monkeypatch.setattr(f"{__name__}.DEVICE", "cuda")
    monkeypatch.setattr(f"{__name__}.available_memory", lambda _: free_gib * 2**30)
    monkeypatch.setattr(torch, "zeros", lambda size, **_: asked.append(size) or [])
    with suppress(pytest.skip.Exception):
        request.getfixturevalue("memory")
    assert bool(asked) == runs
