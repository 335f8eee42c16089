"""Each family in the dtypes that a GPU computes in, with the tiles of a card that would."""

import pytest
import torch

from llm_from_scratch import LLM
from llm_from_scratch.kernels.triton.overrides import use_target
from tests.families.qwen3_5.support import write_qwen3_5
from tests.mixtures import MIXTURES
from tests.standins import HAS_TRITON, Oracle, random_prompt

pytestmark = pytest.mark.slow

PROMPT = random_prompt(60)
CASES = [("simd", "bfloat16", None)]
if HAS_TRITON:
    CASES += [("triton", "bfloat16", "hopper"), ("triton", "float16", "t4")]


@pytest.mark.parametrize(("backend", "dtype", "target"), CASES)
@pytest.mark.parametrize("name", ["smollm3", "phi3", "gemma3", "qwen3_5", *MIXTURES])
def test_it_is_about_as_exact_as_in_transformers(standin, tmp_path, name, backend, dtype, target):
    folder = write_qwen3_5(tmp_path) if name == "qwen3_5" else standin(name)
    exact = Oracle(folder).logits(PROMPT)

    def error(logits):
        """The median over tokens: any rounding may send a few of them to another expert."""
        assert logits.isfinite().all()
        return (logits - exact).norm(dim=1).median().item()

    theirs = error(Oracle(folder, getattr(torch, dtype)).logits(PROMPT))
    options = {"backend": backend, "device": "cpu", "dtype": dtype, "max_model_len": 64}
    for tokens in 1, 64:  # in a step
        with use_target(target), LLM(folder, max_num_batched_tokens=tokens, **options) as llm:
            assert 0 < error(llm.logits(PROMPT)) < 1.5 * theirs
