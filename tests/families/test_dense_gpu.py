"""Gemma 3 1B's launches, with its heads of 256, compiled for each generation of card."""

import json

import pytest
import torch

from llm_from_scratch import LLM, SamplingParams, lab
from llm_from_scratch.checkpoint.model_config import read_model_config
from llm_from_scratch.writers.standin import GEMMA_3_1B
from tests.engine import dry_run
from tests.engine.test_compile import CARDS
from tests.kernels.triton.support import needs_internals
from tests.simulated_cuda.conftest import cuda  # noqa: F401
from tests.simulated_cuda.test_engine import assert_both_kinds_captured
from tests.standins import random_prompt

pytestmark = [needs_internals, pytest.mark.slow]


def traffic(run):
    """A long prompt, a chunk as short as a draft, a crowd of prompts, and their decode steps."""
    for lengths in [100], [7], range(1, 41):
        for length in lengths:
            run.add(length, 3)
        run.drain()


def assert_steps_fit(keys, card, dtype, folder, monkeypatch):
    """Every launch of a model's first two layers. Returns the kernels' names."""
    (file := folder / "config.json").write_text(json.dumps(keys | {"num_hidden_layers": 2}))
    monkeypatch.setitem(dry_run.FAMILY_SHAPES, "model", read_model_config(file))
    report = lab.compile_report(traffic, dry_run.DryRun("model", dtype, layers=2), gpu=card)
    for kernel in report:
        assert kernel.spilled_bytes == 0, kernel
        assert kernel.shared_bytes <= CARDS[card].shared_limit, kernel
    return {kernel.name for kernel in report}


@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_fits_the_card(tmp_path, monkeypatch, card):
    dtype = torch.float32 if card == "sm_75" else torch.bfloat16  # as dtype="auto" chooses
    keys = GEMMA_3_1B | {"sliding_window_pattern": 2}
    names = assert_steps_fit(keys, card, dtype, tmp_path, monkeypatch)
    assert {"gelu_mul_kernel", "window_attention_kernel", "chunk_attention_kernel"} <= names


@pytest.mark.parametrize("name", ["smollm3", "phi3", "gemma3"])
def test_its_steps_are_captured(standin, oracle, cuda, name):  # noqa: F811
    folder, judge, _ = standin(name), oracle(name), cuda(compute=True)
    llm = LLM(folder, device="cuda:1", dtype="float32", max_num_seqs=2, max_num_batched_tokens=16)
    prompts = [random_prompt(length, length) for length in (3, 20, 2)]
    for output in llm.generate(prompts, SamplingParams(max_tokens=3, temperature=0)):
        judge.assert_greedy(output)
    assert_both_kinds_captured(llm)
