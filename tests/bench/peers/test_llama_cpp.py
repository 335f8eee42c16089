import pytest

from llm_from_scratch import LLMError
from llm_from_scratch.bench.peers.llama_cpp import Player, Setting, require_avx2, require_features
from llm_from_scratch.bench.workload import Workload


def test_a_build_without_the_hosts_instructions_is_no_peer():
    host = {"avx2": True, "fma": True, "avx512f": True, "amx-int8": False}
    require_features("CPU : AVX2 = 1 | FMA = 1 | AVX512 = 1", host)
    with pytest.raises(LLMError, match="without AVX2, FMA, AVX512, which"):
        require_features("CPU : SSE3 = 1 | LLAMAFILE = 1", host)
    with pytest.raises(LLMError, match="without AVX512, which"):
        require_features("CPU : AVX2 = 1 | FMA = 1 | AVX512 = 0 | AVX512_VNNI = 1", host)


def test_a_peer_that_is_held_to_avx2_has_all_of_it_and_no_more():
    avx2 = "CPU : SSE3 = 1 | AVX = 1 | AVX2 = 1 | F16C = 1 | FMA = 1 | BMI2 = 1 | REPACK = 1"
    require_avx2(avx2)
    for other in (avx2 + " | AVX512 = 1", avx2 + " | AVX_VNNI = 1", avx2.replace("FMA", "X")):
        with pytest.raises(LLMError, match="make llama-cpp-avx2"):
            require_avx2(other)


@pytest.mark.parametrize("flash_attention", [False, True])
def test_a_saved_cache_continues_under_the_other_repacking(tiny, tmp_path, flash_attention):
    pytest.importorskip("llama_cpp")
    from llm_from_scratch.writers.to_gguf import write_gguf

    file = write_gguf(tiny, tmp_path / "tiny.gguf", "F32")
    filler, other = (
        Player(file, Workload(), 256, 1, Setting(flash_attention, on)).context
        for on in (True, False)
    )
    filler.feed(list(range(5, 69)))
    filler.save(tmp_path / "cache")
    alone = other.feed([7]).copy()
    other.load(tmp_path / "cache")
    expected = filler.feed([7])
    assert other.feed([7]) == pytest.approx(expected, abs=1e-5)
    assert alone != pytest.approx(expected, abs=1e-3)
