"""Qwen3.5 on GPUs: compiled for each generation of card, and run on a simulated one."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton exists only for Linux")

from llm_from_scratch import LLM, lab, load_ops
from llm_from_scratch.kernels.triton import _internals
from llm_from_scratch.writers.standin_qwen3_5 import QWEN3_5_0_8B
from tests.engine.test_compile import CARDS
from tests.families.test_dense_gpu import assert_steps_fit
from tests.kernels.triton.support import needs_internals
from tests.kernels.triton.test_dependent_launch import MACHINE_CODE, waits_first
from tests.simulated_cuda import simulated_cuda
from tests.simulated_cuda.test_engine import SMALL, assert_both_kinds_captured, serve

pytestmark = needs_internals

NEW = ["causal_conv_kernel", "delta_rule_kernel", "gated_norm_kernel", "sigmoid_mul_kernel"]


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def new_kernels(dtype, heads=16, tiled=False, pdl=False):
    """At the 0.8B's shape, in a prefill and in a decode step."""
    ops, channels = load_ops("triton", pdl=pdl), (32 + heads) * 128
    for tokens in (2048, 1):
        where = [empty(torch.int32, size) for size in (1, tokens, 2)]
        widths = [channels, heads * 128, heads, heads]
        qkv, gate, alpha, beta = empty(dtype, tokens, sum(widths)).split(widths, dim=1)
        state = empty(torch.float32, 8, 3, channels)
        qkv = ops.causal_conv(qkv, empty(dtype, 4, channels), state, *where)
        q, k, v = qkv.view(tokens, -1, 128).split([16, 16, heads], dim=1)
        each, state = empty(dtype, heads), empty(torch.float32, 8, heads, 128, 128)
        found = ops.delta_rule(q, k, v, alpha, beta, each, each, state, *where, tiled)
        ops.gated_norm(found, gate.view(found.shape), empty(dtype, 128), 1e-6)
        ops.sigmoid_mul(empty(dtype, tokens, 10, 256)[:, 2:], empty(dtype, tokens, 8, 256))


def assert_fit(card, launch, *arguments):
    dtype = torch.float16 if card == "sm_75" else torch.bfloat16
    report = lab.compile_report(launch, dtype, *arguments, gpu=card)
    for kernel in report:
        assert kernel.spilled_bytes == 0, kernel
        assert kernel.shared_bytes <= CARDS[card].shared_limit, kernel
    return sorted(kernel.name for kernel in report)


@pytest.mark.parametrize(
    "card", [pytest.param(c, marks=[] if c == "sm_90" else [pytest.mark.slow]) for c in CARDS]
)
def test_the_new_kernels_fit_the_card(card):
    assert assert_fit(card, new_kernels) == NEW


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
def test_so_they_do_with_the_27bs_heads_in_ggufs_order(card):
    assert assert_fit(card, new_kernels, 48, True) == NEW


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
def test_every_launch_of_the_08bs_steps_fits_the_card(card, tmp_path, monkeypatch):
    dtype = torch.float16 if card == "sm_75" else torch.bfloat16
    keys = QWEN3_5_0_8B | {"full_attention_interval": 2}
    names = assert_steps_fit(keys, card, dtype, tmp_path, monkeypatch)
    assert {*NEW, "dependent_paged_kernel", "chunk_attention_kernel"} <= names


@pytest.mark.slow
def test_under_dependent_launch_each_waits_first():
    with _internals.compile_for(90) as launches:
        new_kernels(torch.bfloat16, pdl=True)
    assert sorted({launch.name for launch in launches}) == NEW
    for launch in launches:
        assert launch.compiled.metadata.launch_pdl, launch.name
        assert waits_first(launch.machine_code(), MACHINE_CODE), launch.name


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real card is better")
@pytest.mark.parametrize("card", ["H100", pytest.param("T4", marks=pytest.mark.slow)])
def test_its_steps_are_captured_and_after_warm_up_nothing_compiles(folder, card):
    with simulated_cuda(card) as machine, LLM(folder, device="cuda:1", **SMALL) as llm:
        llm.warm_up()
        machine.compiled.clear()
        serve(llm, [1, 2, 3, 16, 17, 40, 120, 5])
        assert machine.compiled == []
        assert list(machine.launches) == [1]
        assert_both_kinds_captured(llm)
