"""The trained SmolLM2 against transformers."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from llm_from_scratch import LLM, SamplingParams
from llm_from_scratch.kernels.triton.overrides import use_target
from tests.standins import HAS_TRITON, Oracle, divergence, on_triton_kernels

TEXT = "The three laws of motion were first stated by Isaac Newton in 1687. They describe"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


@pytest.fixture(scope="module")
def transformers(smollm2):
    return Oracle(smollm2)


@pytest.mark.parametrize(
    ("backend", "dtype"), [("reference", "float32"), ("simd", "float32"), ("simd", "auto")]
)
def test_logits_and_64_greedy_tokens_match(smollm2, transformers, backend, dtype):
    with LLM(smollm2, backend=backend, dtype=dtype) as llm:
        [out] = llm.generate(TEXT, SamplingParams(temperature=0, max_tokens=64, ignore_eos=True))
        ids = out.prompt_token_ids + out.token_ids
        assert len(out.token_ids) == 64
        transformers.assert_greedy(out)
        assert (llm.logits(ids) - transformers.logits(ids)).abs().max() < 1e-3


def test_bfloat16_on_simd_strays_far_less_than_in_transformers(smollm2, transformers):
    """Only the products' inputs and the cache are rounded; transformers rounds every result."""
    with LLM(smollm2, backend="simd", dtype="bfloat16") as llm:
        ids = llm.encode((Path(__file__).parents[1] / "canal.txt").read_text("utf-8"))[:256]
        exact = transformers.logits(ids)
        ours = divergence(exact, llm.logits(ids))
    theirs = divergence(exact, Oracle(smollm2, torch.bfloat16).logits(ids))
    print(f"KL from float32: ours {ours:.2g}, transformers' {theirs:.2g}")
    assert 0 < ours < theirs / 4


@pytest.mark.slow
def test_what_each_type_of_cache_costs_in_kl(smollm2):
    """docs/python.md has these figures, and `-s` prints them."""
    text = (Path(__file__).parents[1] / "canal.txt").read_text(encoding="utf-8")

    def predictions(kind):
        with LLM(smollm2, backend="reference", dtype="float32", kv_cache_dtype=kind) as llm:
            return llm.logits(llm.encode(text)[:512]).double().log_softmax(dim=1)

    exact = predictions("float32")
    for kind, documented in {"float16": 3e-7, "bfloat16": 2e-5, "int8": 6e-4}.items():
        rounded = predictions(kind)
        kl = (exact.exp() * (exact - rounded)).sum(dim=1).mean().item()
        same = (exact.argmax(dim=1) == rounded.argmax(dim=1)).float().mean()
        print(f"{kind}: KL {kl:.1e}, the same likeliest token at {same:.1%} of positions")
        # Sums in another order send other values across a tie, which draws the errors afresh.
        assert documented / 1.5 < kl < documented * 1.5


@needs_triton
@pytest.mark.parametrize("target", ["t4", "ampere", "hopper"])
def test_64_greedy_tokens_on_triton_kernels_with_each_cards_tiles(smollm2, transformers, target):
    with use_target(target):
        transformers.assert_greedy(on_triton_kernels(smollm2, TEXT))


@needs_triton
@pytest.mark.parametrize("target", ["ampere", "hopper"])
def test_the_tiles_for_tensor_cores_in_float16(smollm2, transformers, target):
    """In float32 every card multiplies with the T4's tiles, so only 16 bits reach the others."""
    with use_target(target):
        out = on_triton_kernels(smollm2, TEXT, dtype="float16")
    ids = out.prompt_token_ids + out.token_ids
    # The most that float16 moves a logit in transformers itself.
    rounding = (Oracle(smollm2, torch.float16).logits(ids) - transformers.logits(ids)).abs().max()
    assert transformers.shortfall(out.prompt_token_ids, out.token_ids) <= rounding


@needs_triton
@pytest.mark.slow
def test_the_trained_1_7b_model_on_triton_kernels():
    folder = snapshot_download(LARGE, allow_patterns=["*.json", "model.safetensors"])
    out = on_triton_kernels(folder, [{"role": "user", "content": "Why is the sky blue?"}])
    assert "scatter" in out.text
    Oracle(folder).assert_greedy(out)


@needs_triton
@pytest.mark.slow
def test_the_command_holds_a_conversation_on_the_1_7b_model():
    line = [sys.executable, "-m", "llm_from_scratch", "chat", "--backend", "triton"]
    line += ["--model", LARGE, "--temperature", "0", "--max-tokens", "40"]
    typed = "My cat is called Biscuit. Say hello to her.\nWhat is my cat called?\n"
    said = subprocess.run(line, input=typed, capture_output=True, text=True, check=True).stdout
    assert "Biscuit" in said.strip().splitlines()[-1]
