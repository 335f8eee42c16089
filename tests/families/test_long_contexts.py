"""YaRN and LongRoPE in every family, against transformers and llama.cpp."""

from contextlib import closing
from functools import cache

import pytest
import torch

from llm_from_scratch import LLM, LLMError
from tests.crowds import assert_crowd_matches
from tests.families.qwen3_5 import support as qwen3_5
from tests.mixtures import MIXTURES
from tests.models.test_gguf import write_gguf
from tests.standins import (
    FAMILY_SHAPES,
    HAS_TRITON,
    SMALL,
    Oracle,
    divergence,
    longrope,
    random_prompt,
    write_standin,
)

SLOW = pytest.mark.slow
ORIGINAL = "original_max_position_embeddings"
SHAPES = {"llama": SMALL, "qwen3_5": qwen3_5.SHAPE} | FAMILY_SHAPES | MIXTURES
SHAPES["mixtral"] = MIXTURES["mixtral"] | {"head_dim": 16}  # transformers needs it, to scale RoPE
PAIRS = {"qwen3": 16, "qwen3_moe": 16, "gemma3": 16, "phi3": 6, "qwen3_5": 4}  # 8 in the others
# In a Phi-3's config, "yarn" is an old name for LongRoPE.
CASES = [(n, k) for n in SHAPES for k in ("yarn", "longrope") if (n, k) != ("phi3", "yarn")]
QUICK = [("qwen3_5", "yarn"), ("phi3", "longrope")]
PROMPT = random_prompt(60)


def write(folder, name, kind, **more):
    """Every prompt is longer than LongRoPE's original context, so it gets the long factors."""
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, ORIGINAL: 64}
    if kind == "longrope":
        rope = longrope(PAIRS.get(name, 8)) | {ORIGINAL: 8}
    shape, rope = SHAPES[name] | {"max_position_embeddings": 256}, rope | more
    if name == "qwen3_5":
        return qwen3_5.write_qwen3_5(folder, **shape, rope_parameters=qwen3_5.ROPE | rope)
    if name == "gemma3":  # for its global layers
        return write_standin(folder, **shape | {"rope_scaling": rope})
    if name == "phi3":
        shape, rope = shape | {ORIGINAL: 8}, shape["rope_parameters"] | rope
    return write_standin(folder, **shape | {"rope_parameters": rope})


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    return cache(lambda name, kind: write(tmp_path_factory.mktemp(name), name, kind))


def logits(model):
    with LLM(model, backend="reference", dtype="float32", max_model_len=64) as llm:
        return llm.logits(PROMPT)


def typical_divergence_in_llama_cpp(file, expected):
    """The median over tokens, since its float16 KV cache may send a few to another expert."""
    from llm_from_scratch.bench.peers.llama_cpp_binding import Context, Model

    pytest.importorskip("llama_cpp")
    with closing(Model(file)) as model, closing(Context(model, 256, 1, False)) as context:
        theirs = [torch.tensor(context.feed([token])) for token in PROMPT]
    each = [divergence(a[None], b[None]) for a, b in zip(expected, theirs, strict=True)]
    return torch.tensor(each).median().item()


@pytest.mark.parametrize(
    ("name", "kind", "backend"),
    [
        *(pytest.param(*case, "simd", marks=() if case in QUICK else SLOW) for case in CASES),
        *(pytest.param(*case, "triton", marks=SLOW) for case in QUICK if HAS_TRITON),
    ],
)
def test_a_crowd_with_drafts_matches_transformers(scaled, name, kind, backend):
    assert_crowd_matches(scaled(name, kind), Oracle(scaled(name, kind)), backend)


@SLOW
@pytest.mark.parametrize(("name", "kind"), [case for case in CASES if case[0] != "mistral"])
def test_both_engines_get_transformers_logits_from_gguf(scaled, tmp_path, caplog, name, kind):
    """Mistral's file would be Llama's, with no window."""
    folder = scaled(name, kind)
    expected = Oracle(folder).logits(PROMPT)
    torch.testing.assert_close(logits(folder), expected, atol=1e-3, rtol=0)
    if kind == "longrope" and name not in ("llama", "mixtral", "phi3"):
        with pytest.raises(LLMError, match="no LongRoPE"):
            write_gguf(folder, tmp_path / "a.gguf", "F32")
        return
    file = write_gguf(folder, tmp_path / "a.gguf", "F32")
    torch.testing.assert_close(logits(file), expected, atol=1e-3, rtol=0)
    assert typical_divergence_in_llama_cpp(file, expected) < 1e-4
    assert "llama.cpp" not in caplog.text


UNUSUAL = {
    "beta_fast": lambda folder: write(folder, "llama", "yarn", beta_fast=2.0, beta_slow=0.1),
    "local layers": lambda folder: write(folder, "gemma3", "yarn", attention_factor=1.5),
    "after 7 tokens": lambda folder: write_standin(folder, **SHAPES["phi3"], sliding_window=7),
}


@SLOW
@pytest.mark.parametrize("warning", UNUSUAL)
def test_the_writer_warns_where_only_this_engine_follows_the_file(tmp_path, caplog, warning):
    folder = UNUSUAL[warning](tmp_path / "model")
    expected, file = Oracle(folder).logits(PROMPT), write_gguf(folder, tmp_path / "a.gguf", "F32")
    assert warning in caplog.text
    torch.testing.assert_close(logits(file), expected, atol=1e-3, rtol=0)
    assert typical_divergence_in_llama_cpp(file, expected) > 0.01
