"""Files made by llama.cpp's quantiser, run by this engine and by llama.cpp."""

from contextlib import closing
from functools import cache
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from llm_from_scratch import LLM, SamplingParams
from llm_from_scratch.bench.peers.llama_cpp_binding import Context, Model
from llm_from_scratch.writers.standin import LLAMA_3_2_1B, STAND_INS, write_standin
from tests.gguf_files import llama_quantize
from tests.llama3 import write_llama3_tokenizer
from tests.standins import FAMILY_SHAPES, SHAPES, Oracle, divergence, random_prompt

gguf, llama_cpp = pytest.importorskip("gguf"), pytest.importorskip("llama_cpp")

from llm_from_scratch.writers.to_gguf import write_gguf  # noqa: E402

pytestmark = pytest.mark.slow

TYPES = ["Q8_0", "Q4_0", "Q5_0", "Q4_K_M", "Q5_K_M", "Q6_K"]
TYPES += ["Q4_1", "Q5_1", "Q2_K", "Q3_K_M", "IQ4_NL", "IQ4_XS"]
RAMBLING = {"Q4_1", "IQ4_NL", "IQ4_XS"}  # in these, SmolLM2 135M runs past 200 tokens
TEXT = (Path(__file__).parent / "canal.txt").read_text(encoding="utf-8")
# Llama 3.2 1B's vocabulary, RoPE, tied embeddings and heads. A K-quant's block is 256 wide.
NARROW_LLAMA = LLAMA_3_2_1B | {
    "hidden_size": 512,
    "intermediate_size": 768,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
}


class Files:
    """A model's GGUF files, its first 512 tokens of the text, and transformers' logits on them."""

    def __init__(self, folder, scratch):
        self.ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids[:512]
        self.exact = Oracle(folder).logits(self.ids)
        self.f16 = write_gguf(folder, scratch / "F16.gguf")
        self.of = cache(lambda type: llama_quantize(self.f16, scratch / f"{type}.gguf", type))


@pytest.fixture(scope="module")
def smol(smollm2, tmp_path_factory):
    return Files(smollm2, tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="module")
def llama3(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(STAND_INS, "narrow", NARROW_LLAMA)
        folder = write_standin("narrow", tmp_path_factory.mktemp("narrow"))
    write_llama3_tokenizer(folder)
    return Files(folder, tmp_path_factory.mktemp("llama3"))


def their_logits(file, ids):
    """llama.cpp's logits after every token, from one batch, without flash attention."""
    settings = {"n_ctx": len(ids), "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    with closing(llama_cpp.Llama(str(file), logits_all=True, **settings)) as model:
        model.eval(ids)
        return torch.tensor(model.scores[: len(ids)])


def assert_greedy_but_for_rounding(file, prompt, reply):
    """Both engines round activations to 8 bits, so either may break a near tie the wrong way.

    Without that rounding, a token of the reply may trail the best one only by as much as
    llama.cpp's rounding moves the gap between the best two, somewhere along the same reply.
    """
    ids, first = prompt + reply[:-1], len(prompt) - 1
    with LLM(file, backend="reference", dtype="float32", max_model_len=512) as llm:
        unrounded = llm.logits(ids)[first:]
    best, tokens = unrounded.topk(2)
    theirs = their_logits(file, ids)[first:].gather(1, tokens)
    near_tie = (theirs.diff() - best.diff()).abs().max()

    def lag(reply):
        return (best[:, :1] - unrounded.gather(1, torch.tensor(reply)[:, None])).max()

    assert lag(reply) <= near_tie < lag(reply[1:] + reply[:1])  # a reply out of step would fail


@pytest.mark.parametrize("model", ["smol", "llama3"])
def test_llama_cpp_gets_transformers_logits_from_our_file(request, model):
    files = request.getfixturevalue(model)
    # It rounds activations, keys and values to float16. Q8_0 costs SmolLM2 4e-3.
    assert divergence(files.exact, their_logits(files.f16, files.ids)) < 1e-5
    with closing(llama_cpp.Llama(str(files.f16), vocab_only=True, verbose=False)) as theirs:
        assert theirs.tokenize(TEXT.encode())[:512] == files.ids


@pytest.mark.parametrize("name", SHAPES)
def test_so_it_does_for_every_shape_of_stand_in(standin, oracle, tmp_path, name):
    ids = random_prompt(300)
    file = write_gguf(standin(name), tmp_path / "model.gguf", "F32")
    with closing(Model(file)) as model, closing(Context(model, 512, 1, False)) as context:
        logits = torch.stack([torch.tensor(context.feed([token])) for token in ids])
    assert divergence(oracle(name).logits(ids), logits) < 1e-4  # from its float16 KV cache


@pytest.mark.parametrize("name", FAMILY_SHAPES)
def test_both_engines_agree_on_each_familys_files(standin, oracle, tmp_path, name):
    ids = random_prompt(100)
    exact = write_gguf(standin(name), tmp_path / "F32.gguf", "F32")
    ours, theirs = [], []
    for file in (exact, llama_quantize(exact, tmp_path / "Q4_0.gguf", "Q4_0")):
        with closing(Model(file)) as model, closing(Context(model, 256, 1, False)) as context:
            theirs.append(torch.stack([torch.tensor(context.feed([token])) for token in ids]))
        with LLM(file, backend="reference", max_model_len=128) as llm:
            ours.append(llm.logits(ids))
    seen = 7 if name == "mistral" else None  # its file has no window
    assert divergence(oracle(name).logits(ids)[:seen], theirs[0][:seen]) < 1e-4
    assert divergence(ours[0], theirs[0]) < 1e-4
    # llama.cpp rounds activations to 8 bits too, which costs far less than 4-bit weights do.
    assert divergence(ours[1], theirs[1]) < 0.05 * divergence(ours[0], ours[1])


@pytest.mark.parametrize("flash_attention", [False, True])
def test_the_benchmarks_loop_continues_from_the_context_that_it_keeps(smol, flash_attention):
    with (
        closing(Model(smol.f16)) as model,
        closing(Context(model, 256, 1, flash_attention)) as context,
        LLM(smol.f16, device="cpu") as llm,
    ):
        context.feed(smol.ids[:64] + smol.ids[200:230])
        context.keep(64)
        [ours] = llm.generate([smol.ids[:80]], SamplingParams(temperature=0, max_tokens=8))
        assert list(context.greedy_tokens(smol.ids[64:80], 8)) == ours.token_ids


@pytest.mark.parametrize("type", TYPES)
def test_smollm2_answers_and_loses_no_more_than_in_llama_cpp(smol, type):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(smol.of(type), device="cpu") as llm:
        reply = llm.chat(question, SamplingParams(temperature=0, max_tokens=200))
        ours = divergence(smol.exact, llm.logits(smol.ids))
    theirs = divergence(smol.exact, their_logits(smol.of(type), smol.ids))
    print(f"\n{type}: KL {ours:.5f}, llama.cpp {theirs:.5f}, ratio {ours / theirs:.3f}")
    assert_greedy_but_for_rounding(smol.of(type), reply.prompt_token_ids, reply.token_ids)
    if type not in RAMBLING:
        assert "Paris" in reply.text
        assert reply.finish_reason == "stop"
    assert len(smol.ids) == 512
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize("type", TYPES)
def test_the_llama_3_stand_in_generates_from_each_type(llama3, type):
    file = llama3.of(type)
    stored = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert stored["blk.0.attn_q.weight"] == type.removesuffix("_M")
    assert stored["token_embd.weight"] == ("Q8_0" if type == "Q8_0" else "Q6_K")

    ids = llama3.ids[:128]
    with LLM(file, device="cpu") as llm:
        assert llm.tokenizer.encode(TEXT)[:128] == ids
        [output] = llm.generate([ids], SamplingParams(temperature=0, max_tokens=16))
        ours = divergence(llama3.exact[:128], llm.logits(ids))
    assert ours <= 1.1 * divergence(llama3.exact[:128], their_logits(file, ids))
    assert_greedy_but_for_rounding(file, ids, output.token_ids)
    assert len(set(output.token_ids)) > 8
