"""The writer's files, as the gguf package reads them. test_llama_cpp.py has llama.cpp run them."""

import json
import shutil

import numpy as np
import pytest

from llm_from_scratch import LLMError
from llm_from_scratch.checkpoint import Checkpoint, open_checkpoint
from tests.standins import SHAPES, write_standin
from tests.text.conftest import TURNS, write_sentencepiece

gguf = pytest.importorskip("gguf")

from llm_from_scratch.writers.to_gguf import write_gguf  # noqa: E402


def read_back(file):
    reader = gguf.GGUFReader(file)
    keys = {name: field.contents() for name, field in reader.fields.items()}
    return keys, {tensor.name: tensor for tensor in reader.tensors}


def test_transformers_reads_back_the_rows_that_it_saved(standin, oracle, tmp_path):
    from transformers.modeling_gguf_pytorch_utils import LlamaTensorProcessor

    keys, tensors = read_back(write_gguf(standin("llama3"), tmp_path / "model.gguf", "F32"))
    undo = LlamaTensorProcessor({"num_attention_heads": 6, "num_key_value_heads": 2})
    model = oracle("llama3").model.model
    for letter in "qkv":
        name = f"blk.1.attn_{letter}.weight"
        saved = getattr(model.layers[1].self_attn, f"{letter}_proj").weight.detach().numpy()
        assert np.array_equal(undo.process(tensors[name].data, name).weights, saved)
    unscaled = keys["llama.rope.freq_base"] ** -(np.arange(8) / 8)
    scaled = unscaled / tensors["rope_freqs.weight"].data
    np.testing.assert_allclose(scaled, model.rotary_emb.inv_freq, rtol=1e-6)
    assert "output.weight" not in tensors
    assert (keys["tokenizer.ggml.model"], keys["llama.vocab_size"]) == ("none", 211)


@pytest.mark.parametrize("type", ["F16", "BF16", "Q8_0", "q4_0"])
def test_vectors_stay_float32_and_odd_rows_fall_back(standin, tmp_path, type):
    _, tensors = read_back(write_gguf(standin("llama3"), tmp_path / "model.gguf", type))
    up, down, norm = (tensors[f"blk.0.ffn_{name}.weight"] for name in ("up", "down", "norm"))
    assert up.tensor_type.name == type.upper()
    assert down.tensor_type.name == ("BF16" if type == "BF16" else "F16")  # rows of 136
    assert norm.tensor_type.name == "F32"
    saved = open_checkpoint(standin("llama3")).read("model.layers.0.mlp.up_proj.weight")
    expected = gguf.quantize(saved.float().numpy(), up.tensor_type)
    assert up.data.tobytes() == expected.tobytes()


def test_a_sentencepiece_vocabulary_is_scored_in_the_order_of_its_merges(tmp_path):
    folder = write_sentencepiece(write_standin(tmp_path, vocab_size=330, **SHAPES["llama3"]))
    keys, _ = read_back(write_gguf(folder, tmp_path / "model.gguf"))
    pieces, types, scores = (
        keys[f"tokenizer.ggml.{k}"] for k in ("tokens", "token_type", "scores")
    )
    kinds = {piece: gguf.TokenType(kind).name for piece, kind in zip(pieces, types, strict=True)}
    wanted = {"<unk>": "UNKNOWN", "<s>": "CONTROL", "<0x0A>": "BYTE", "▁cat": "NORMAL"}
    assert kinds.items() >= (wanted | {"[PAD329]": "UNUSED"}).items()
    assert scores[pieces.index("▁▁")] > scores[pieces.index("▁the")] > scores[pieces.index("▁cat")]
    assert keys["tokenizer.chat_template"] == TURNS
    assert keys["tokenizer.ggml.add_bos_token"] is keys["tokenizer.ggml.add_space_prefix"] is True


@pytest.mark.parametrize("type", ["Q4_K", "Q4_K_M", "small"])
def test_a_type_that_the_package_cannot_write_is_refused(tiny, tmp_path, type):
    with pytest.raises(LLMError, match=f"cannot write the type '{type}'"):
        write_gguf(tiny, tmp_path / "model.gguf", type)


def test_an_unknown_way_to_split_text_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = {"model": {"type": "BPE", "vocab": {}}, "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(LLMError, match="pre_tokenizer"):
        write_gguf(folder, tmp_path / "model.gguf")


def test_a_gguf_file_is_not_written_again(standin, tmp_path):
    """The heads of this one would be reordered a second time."""
    file = write_gguf(standin("qwen3_5"), tmp_path / "first.gguf")
    with pytest.raises(LLMError, match="is a GGUF file already"):
        write_gguf(file, tmp_path / "second.gguf")


def test_an_interrupted_write_leaves_nothing(tiny, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_gguf(tiny, tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())
