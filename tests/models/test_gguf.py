"""Stand-ins as GGUF files, against transformers on the weights that the gguf package decodes."""

from dataclasses import replace

import pytest
import torch

from llm_from_scratch import LLM, LLMError
from llm_from_scratch.checkpoint import open_checkpoint
from llm_from_scratch.models import choose_placement
from llm_from_scratch.quantised import BLOCK_FORMATS
from tests.blocks import random_weight
from tests.checkpoint.gguf.forge import TENSORS, Forge
from tests.crowds import assert_crowd_matches
from tests.standins import HAS_TRITON, SHAPES, Oracle, random_prompt, write_standin

gguf = pytest.importorskip("gguf")
TYPES = gguf.GGMLQuantizationType

WIDE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "attention_bias": True,
    "dtype": "float32",
}
PARTS = ["token_embd", "attn_q", "attn_k", "attn_v", "attn_output"]
PARTS += ["ffn_gate", "ffn_up", "ffn_down", "output"]
MIXTURES = {
    "packed": "Q6_K Q4_K Q4_K Q6_K Q5_K Q4_0 Q4_0 Q5_0 Q8_0",
    "with dense": "Q4_0 Q8_0 F16 Q8_0 BF16 Q4_K Q6_K F32 F16",
    "few bits and tables": "IQ4_XS Q3_K Q2_K Q5_1 IQ4_NL IQ4_XS IQ4_XS Q4_1 Q3_K",
    "widened": "MXFP4 TQ2_0 MXFP4 Q8_0 Q8_0 Q8_0 Q8_0 TQ2_0 Q8_0",
}
PROMPT = random_prompt(40)


def write_gguf(*arguments):
    from llm_from_scratch.writers.to_gguf import write_gguf

    return write_gguf(*arguments)


def relative_error(logits, expected):
    return ((logits - expected).norm() / expected.norm()).item()


def write_mixture(file, model, types, interleave=True):
    """Give transformers' model new matrices of the given types, and write it as GGUF. The output
    projection's bias becomes zero and is left out, as in models derived from Qwen."""
    torch.manual_seed(0)
    writer, names = (
        gguf.GGUFWriter(file, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1),
    )
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 256}
    sizes |= {"feed_forward_length": 256, "attention.head_count": 8, "attention.head_count_kv": 2}
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    for ours, values in model.state_dict().items():
        name = names.get_name(ours, try_suffixes=(".weight", ".bias"))
        part, kind, data = name.split(".")[-2], TYPES.F32, values.numpy()
        if name.endswith("attn_output.bias"):
            values.zero_()
            continue
        if values.ndim == 2:
            kind = TYPES[dict(zip(PARTS, types.split(), strict=True))[part]]
            if kind.name in BLOCK_FORMATS:
                data = random_weight(BLOCK_FORMATS[kind.name], *values.shape).data.numpy()
            else:
                data = gguf.quantize((torch.randn(values.shape) / 16).numpy(), kind)
            values.copy_(torch.tensor(gguf.dequantize(data, kind)))
        if interleave and part in ("attn_q", "attn_k"):
            data = data.reshape(len(data) // 32, 2, 16, -1).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return Oracle(write_standin(tmp_path_factory.mktemp("wide"), **WIDE))


@pytest.mark.parametrize("backend", ["reference", "simd"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [("llama3", "F32"), ("awkward", "BF16"), ("tinyllama", "F16"), ("biased", "F32")],
)
def test_an_unquantised_file_gives_the_safetensors_logits(
    standin, oracle, tmp_path, name, kind, backend
):
    llm = LLM(write_gguf(standin(name), tmp_path / "a.gguf", kind), backend=backend)
    torch.testing.assert_close(llm.logits(PROMPT), oracle(name).logits(PROMPT), atol=1e-3, rtol=0)
    assert llm.config.tied_embeddings == SHAPES[name].get("tie_word_embeddings", False)


def test_llama3_scaling_holds_at_long_positions(standin, oracle, tmp_path):
    file, prompt = write_gguf(standin("llama3"), tmp_path / "a.gguf", "F16"), random_prompt(3000)
    logits = LLM(file, backend="simd").logits(prompt)
    torch.testing.assert_close(logits, oracle("llama3").logits(prompt), atol=1e-3, rtol=0)


# The reference computes in float32 on the very same weights. simd rounds activations to 8 bits,
# which costs each product about 0.5%, and a token passes through five of them in a row.
@pytest.mark.parametrize(("backend", "allowed"), [("reference", 1e-5), ("simd", 0.025)])
@pytest.mark.parametrize("mixture", MIXTURES)
def test_mixed_types_give_the_logits_of_their_weights(wide, tmp_path, mixture, backend, allowed):
    file = write_mixture(tmp_path / "a.gguf", wide.model, MIXTURES[mixture])
    logits = LLM(file, backend=backend, dtype="float32").logits(PROMPT)
    assert relative_error(logits, wide.logits(PROMPT)) < allowed


@pytest.mark.parametrize(
    "backend", ["reference", *([pytest.param("triton", marks=pytest.mark.slow)] * HAS_TRITON)]
)
def test_few_bits_and_tables_match_in_a_crowd_with_drafts(wide, tmp_path, backend):
    file = write_mixture(tmp_path / "a.gguf", wide.model, MIXTURES["few bits and tables"])
    assert_crowd_matches(file, wide, backend)


UNREAD = {
    "Q4_1": slice(2, 4),  # the shift
    "Q5_1": slice(4, 8),  # the fifth bits
    "Q2_K": slice(82, 84),  # the unit of the minimums
    "Q3_K": slice(104, 108),  # the top bits of the scales
    "IQ4_XS": slice(2, 4),  # the same
}


@pytest.mark.parametrize("name", [*UNREAD, "IQ4_NL"])
def test_a_field_or_a_table_that_a_decoder_ignored_would_be_caught(
    wide, tmp_path, monkeypatch, name
):
    def decode(blocks):
        if name == "IQ4_NL":
            return BLOCK_FORMATS["Q4_0"].decode(blocks) * 16  # evenly spaced, over the same range
        blocks = blocks.clone()
        blocks[:, UNREAD[name]] = 0
        return right.decode(blocks)

    right = BLOCK_FORMATS[name]
    file = write_mixture(tmp_path / "a.gguf", wide.model, MIXTURES["few bits and tables"])
    monkeypatch.setitem(BLOCK_FORMATS, name, replace(right, decode=decode))
    logits = LLM(file, backend="reference", dtype="float32").logits(PROMPT)
    assert relative_error(logits, wide.logits(PROMPT)) > 0.025


def test_a_wrong_row_order_would_be_caught(wide, tmp_path):
    file = write_mixture(tmp_path / "a.gguf", wide.model, MIXTURES["packed"], interleave=False)
    assert relative_error(LLM(file, backend="reference").logits(PROMPT), wide.logits(PROMPT)) > 0.1


@pytest.mark.parametrize("dtype", ["auto", "float32", "bfloat16"])
def test_blocks_stay_packed_whatever_the_dtype(wide, tmp_path, caplog, dtype):
    file = write_mixture(tmp_path / "a.gguf", wide.model, MIXTURES["packed"])
    llm = LLM(file, backend="reference", dtype=dtype)
    parts = llm.model.sublayers[0].qkv.parts
    assert [(p.format.name, p.shape[0]) for p in parts] == [("Q4_K", 320), ("Q6_K", 64)]
    packed = sum(t.n_bytes for t in gguf.GGUFReader(file).tensors if len(t.shape) == 2)
    vectors = 3 * 256 + 384  # norms, and the biases of Q, K and V
    assert llm.weight_bytes == packed + vectors * llm.dtype.itemsize
    assert caplog.messages == []
    assert relative_error(llm.logits(PROMPT), wide.logits(PROMPT)) < 0.025  # bfloat16 has 8 bits


def test_other_types_load_densely_with_one_notice(wide, tmp_path, caplog):
    file = write_mixture(tmp_path / "a.gguf", wide.model, MIXTURES["widened"])
    llm = LLM(file, backend="reference")
    [notice] = caplog.messages
    assert "MXFP4, TQ2_0" in notice
    assert f"{(211 + 256 + 64 + 256) * 256 * 2 / 1000:.0f} kB of memory" in notice
    assert llm.model.embedding.data.dtype == torch.float16
    assert relative_error(llm.logits(PROMPT), wide.logits(PROMPT)) < 2**-9  # 11 bits, a few times


def test_room_is_counted_in_packed_bytes(wide, tmp_path, monkeypatch):
    file = write_mixture(tmp_path / "a.gguf", wide.model, MIXTURES["packed"])
    options, size = {"backend": "reference", "num_blocks": 1}, file.stat().st_size
    monkeypatch.setattr("llm_from_scratch.memory.available_memory", lambda _: size * 1.1)
    assert LLM(file, **options).weight_bytes < size * 1.1
    monkeypatch.setattr("llm_from_scratch.memory.available_memory", lambda _: size * 0.9)
    with pytest.raises(LLMError, match=r"a\.gguf, with max_model_len 64, would take"):
        LLM(file, **options)


@pytest.mark.parametrize(("other", "chosen"), [("F32", torch.float16), ("BF16", torch.bfloat16)])
def test_a_gpu_computes_on_blocks_in_float16(monkeypatch, tmp_path, other, chosen):
    placement = "llm_from_scratch.models.placement"
    monkeypatch.setattr(f"{placement}.choose_device", lambda *_: torch.device("cuda", 0))
    monkeypatch.setattr(f"{placement}.lacks_bfloat16", lambda _: False)
    dense = {
        name: (shape, gguf.GGMLQuantizationType[other]) for name, (shape, _) in TENSORS.items()
    }
    del dense["blk.0.attn_q.weight"], dense["rope_freqs.weight"]  # these stay Q8_0 and F32
    dtypes = open_checkpoint(Forge({}, dense).write(tmp_path / "a.gguf")).dtypes
    assert choose_placement("triton", None, "auto", dtypes).activations == chosen
