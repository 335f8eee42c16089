"""Attention with heads of 256, as Gemma 3 and Qwen3.5 have."""

import pytest
import torch

from llm_from_scratch import lab, load_ops
from llm_from_scratch.core.kernels.triton import online_softmax
from llm_from_scratch.families.sublayers.window import windowed
from llm_from_scratch.kernels import reference
from llm_from_scratch.kernels.ops import Ops
from llm_from_scratch.kernels.triton import overrides, wide_heads
from tests.core.kernels.triton.test_attention import paged
from tests.kernels.triton.support import assert_attends, needs_internals
from tests.kernels.triton.test_chunk_attention import CARDS, verify

BATCHES = {
    "prompt": [(37, 90), (1, 5)],
    "draft": [(9, 70), (2, 2)],
    "split": [(1, 70), (1, 0)],
    "unsplit": [(1, 40), *[(1, 1), (0, 0)] * 128],
}
# Sequences, tokens, and the most of one sequence: the same four kinds of step, at full size.
STEPS = [(1, 2048, 2048), (15, 16, 16), (1, 1, 1), (512, 512, 1)]
GEMMA_3_1B, QWEN3_5_0_8B = (4, 1, 256), (8, 2, 256)  # heads, KV heads and head size
SLOW = pytest.mark.slow


def inputs_of(batch, dtype, int8=False, group=4, head_dim=256):
    q, *caches, tables, starts, lens, most = paged(BATCHES[batch], 5, 2, group, head_dim, dtype)
    caches = map(reference.quantise_heads, caches) if int8 else caches
    return q, *caches, tables, starts, lens, most


@pytest.mark.parametrize("int8", [False, pytest.param(True, marks=SLOW)])
@pytest.mark.parametrize("window", [(), pytest.param((33,), marks=SLOW)], ids=str)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    "target", ["ampere", pytest.param("t4", marks=SLOW), pytest.param("hopper", marks=SLOW)]
)
def test_each_cards_tiles_give_the_references_result(target, batch, window, int8):
    inputs = *inputs_of(batch, torch.float16, int8), *window
    op = "window_attention" if window else "paged_attention"
    with overrides.use_target(target):
        assert_attends(getattr(load_ops("triton"), op)(*inputs), getattr(Ops(), op)(*inputs))


@SLOW
@pytest.mark.parametrize("batch", ["prompt", "split"])
def test_heads_that_part_fill_a_tile_in_a_group_of_more_than_its_rows(batch):
    inputs = inputs_of(batch, torch.float32, group=19, head_dim=160)
    assert_attends(load_ops("triton").paged_attention(*inputs), reference.paged_attention(*inputs))


@SLOW
@needs_internals
def test_a_prompt_passes_the_laboratorys_check():
    inputs = inputs_of("prompt", torch.float16)
    lab.check(load_ops("triton").paged_attention, reference.paged_attention, *inputs, gpu="A100")


@pytest.mark.parametrize("head_dim", [8, 64, 96, 128])
def test_narrower_heads_keep_the_cores_tiles(head_dim, dtype, tiles):
    q = torch.empty(1, 4, head_dim, dtype=dtype, device="meta")
    for decode in (False, True):
        assert wide_heads.attention_tiles(q, decode) == online_softmax.attention_tiles(q, decode)


def every_step(dtype, stored, pdl):
    ops = load_ops("triton", pdl=pdl)
    for step in STEPS:
        verify(ops, [GEMMA_3_1B, QWEN3_5_0_8B], dtype, stored, *step)
        verify(windowed(ops, 512), [GEMMA_3_1B], dtype, stored, *step)


@SLOW
@needs_internals
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("card", "kind", "pdl"),
    [
        *((card, "float16" if card == "sm_75" else "bfloat16", False) for card in CARDS),
        ("sm_75", "float32", False),  # which Gemma 3 gets on a card with no bfloat16
        ("sm_90", "bfloat16", True),
    ],
)
def test_every_kind_of_step_fits_the_card(card, kind, pdl, int8):
    dtype = getattr(torch, kind)
    report = lab.compile_report(every_step, dtype, torch.int8 if int8 else dtype, pdl, gpu=card)
    attending = [kernel for kernel in report if "k_cache_ptr" in kernel.arguments]
    assert sum(len(kernel.grids) for kernel in attending) == 3 * len(STEPS)
    for kernel in report:
        assert kernel.spilled_bytes == 0, kernel
        assert kernel.shared_bytes <= CARDS[card].shared_limit, kernel
    for kernel in attending:
        assert kernel.tensor_cores == (card != "sm_75"), kernel
        assert kernel.load_bits["k_cache_ptr"] == ((32, 32) if int8 else (128, 128)), kernel
