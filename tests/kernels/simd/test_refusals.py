"""Kernels have no bounds checks, so whatever would lead one astray must be refused first."""

import pytest
import torch
from torch import ones

from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.core.weights import Weight
from tests.kernels.simd.helpers import SIMD, ints

X, TABLE, HEADS, CACHE, ANGLES = ones(2, 4), ones(3, 4), ones(2, 2, 4), ones(2, 3, 2, 4), ones(5, 2)
WEIGHT, IDS = Weight.from_dense(TABLE), ints([0, 1])


def attend(q=HEADS, k=CACHE, v=CACHE, tables=((0, 1),), starts=(0, 2), lens=(4,)):
    return SIMD.paged_attention(q, k, v, ints(tables), ints(starts), ints(lens), 2)


def turn_and_write(q=HEADS, positions=IDS, cache=CACHE, slots=IDS):
    return SIMD.rope_write_cache(q, HEADS, HEADS, positions, ANGLES, ANGLES, cache, cache, slots)


CALLS = {
    "float16 activations": (lambda: SIMD.add(X.half(), X.half()), "float32"),
    "another device": (lambda: SIMD.rms_norm(X.to("meta"), ones(4), 0.1), "on the CPU"),
    "integer weights": (lambda: SIMD.linear(X, TABLE.int()), "bfloat16"),
    "float ids": (lambda: SIMD.embedding(ones(2), TABLE), "int32"),
    "add": (lambda: SIMD.add(X, TABLE), "do not fit"),
    "silu_mul": (lambda: SIMD.silu_mul(X, TABLE), "do not fit"),
    "norm": (lambda: SIMD.rms_norm(X, ones(3), 0.1), "do not fit"),
    "linear": (lambda: SIMD.linear(X, ones(4, 3)), "do not fit"),
    "project": (lambda: SIMD.project(ones(2, 5), WEIGHT), "do not fit"),
    "residual": (lambda: SIMD.project_add(X, WEIGHT, X), "do not fit"),
    "sample": (lambda: SIMD.sample(X, *ones(5, 1)), "do not fit"),
    "negative id": (lambda: SIMD.embedding(ints([-1]), TABLE), "vocabulary"),
    "id that wraps in int32": (lambda: SIMD.embedding(torch.tensor([2**32]), TABLE), "vocabulary"),
    "id in the padding": (lambda: SIMD.lookup(ints([3]), SIMD.pack(WEIGHT), X.dtype), "vocabulary"),
    "position": (lambda: SIMD.rope(HEADS, ints([0, 5]), ANGLES, ANGLES), "position"),
    "angles": (lambda: SIMD.rope(HEADS, IDS, X, X), "do not fit"),
    "slot": (lambda: SIMD.write_cache(HEADS, HEADS, CACHE, CACHE, ints([0, 6])), "slot"),
    "fused position": (lambda: turn_and_write(positions=ints([0, 5])), "position"),
    "fused slot": (lambda: turn_and_write(slots=ints([-1, 0])), "slot"),
    "too few slots": (lambda: turn_and_write(slots=ints([0])), "do not fit"),
    "cache with gaps": (lambda: turn_and_write(cache=CACHE[:, :2]), "contiguous"),
    "no room for scales": (lambda: turn_and_write(cache=CACHE.char()), "last dimension of 8"),
    "no scales to read": (lambda: attend(k=CACHE.char(), v=CACHE.char()), "last dimension of 8"),
    "a cache of int32": (lambda: attend(k=CACHE.int(), v=CACHE.int()), "or int8"),
    "heads": (lambda: attend(q=ones(2, 3, 4)), "do not fit"),
    "two cache dtypes": (lambda: attend(v=CACHE.half()), "one dtype"),
    "block": (lambda: attend(tables=[[0, 2]]), "batch"),
    "context past the table": (lambda: attend(lens=[7]), "batch"),
    "negative context": (lambda: attend(lens=[-1]), "batch"),
    "more queries than keys": (lambda: attend(lens=[1]), "batch"),
    "queries past q": (lambda: attend(starts=[0, 3]), "batch"),
    "falling starts": (lambda: attend(starts=[2, 0]), "batch"),
}


@pytest.mark.parametrize("name", CALLS)
def test_bad_arguments_are_refused(name):
    call, cause = CALLS[name]
    with pytest.raises(LLMError, match=cause):
        call()
