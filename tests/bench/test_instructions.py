import os

import pytest

from llm_from_scratch import LLMError
from llm_from_scratch.bench import instructions
from llm_from_scratch.bench.instructions import AVX2_FEATURES, hold, host_features, require_held
from llm_from_scratch.bench.isolate import isolated

needs_avx2 = pytest.mark.skipif(not host_features().get("avx2"), reason="needs AVX2")


@needs_avx2
@pytest.mark.slow
def test_a_new_process_is_held():
    with hold("avx2"):
        isolated(require_held, "simd", "cpu")


@needs_avx2
def test_a_hold_that_has_not_taken_is_refused_and_leaves_nothing_behind(monkeypatch):
    monkeypatch.setattr("llm_from_scratch.kernels.simd.language.lanes.FEATURES", {"+avx512f"})
    before = dict(os.environ)
    with hold("avx2"):
        with pytest.raises(LLMError, match="had chosen its instructions"):
            require_held("simd", "cpu")
        with pytest.raises(LLMError, match="cannot hold the triton back end"):
            require_held("triton", "cpu")
    assert os.environ == before


def test_a_cpu_cannot_be_held_to_what_it_lacks(monkeypatch):
    features = dict.fromkeys(AVX2_FEATURES, True) | {"f16c": False}
    monkeypatch.setattr(instructions, "host_features", lambda: features)
    with pytest.raises(LLMError, match="needs f16c,"), hold("avx2"):
        pass
