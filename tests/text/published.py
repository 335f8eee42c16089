"""The newer families' tokenizers: their published rules, control tokens and markers, round small
stand-in vocabularies. Each rule is read from a package, and none from ours."""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors, trainers

from tests.chat.families import LFM2S, MISTRALS, PHI_TURNS, PHIS, QWENS
from tests.chat_templates import published
from tests.text.gguf_metadata import converted, with_keys
from tests.text.test_gguf_llama_cpp import PHRASES

SIZE = 1024  # more than any of these vocabularies has
MIXED = "".join(random.Random(1).choices(PHRASES, k=2000))


@cache
def learnt(byte_level):
    """Merges that cross every border between words, so that a wrong rule gives other ids."""
    backend, alphabet = tokenizers.Tokenizer(models.BPE()), []
    if byte_level:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    text = MIXED if byte_level else re.sub("[^!-~é▁]", "", MIXED.replace(" ", "▁"))
    size = 900 if byte_level else 300
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(re.findall("(?s).{1,12}", text), trainer)
    model = json.loads(backend.to_str())["model"]
    pieces = [] if byte_level else ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {piece: at for at, piece in enumerate(dict.fromkeys([*pieces, *model["vocab"]]))}
    return {"vocab": vocab, "merges": list(map(tuple, model["merges"]))}


def as_in_transformers(name, byte_level, **options):
    theirs = getattr(transformers, name)(**learnt(byte_level), **options).backend_tokenizer
    backend = tokenizers.Tokenizer(theirs.model)
    for stage in ("normalizer", "pre_tokenizer", "decoder"):
        if step := getattr(theirs, stage):
            setattr(backend, stage, step)
    return backend


def split_by(pattern, whole_words=False):
    backend = tokenizers.Tokenizer(models.BPE(**learnt(True), ignore_merges=whole_words))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def as_llama3():
    meta = pytest.importorskip("llama_models.llama3.tokenizer")
    return split_by(meta.Tokenizer.pat_str, whole_words=True)


def as_gpt_4o():
    openai = pytest.importorskip("tiktoken_ext.openai_public")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(openai, "load_tiktoken_bpe", lambda *_, **__: {})  # it would download them
        return split_by(openai.o200k_base()["pat_str"])


@dataclass(frozen=True)
class Published:
    rules: Callable[[], tokenizers.Tokenizer]
    tokenizer_class: str
    pre: str  # the rule's name in a GGUF file
    template: str
    control: str  # the first is the tokenizer's EOS
    added: str  # its other added tokens
    ends: str  # those that its configs name
    bos: str | None = None  # if a text opens with one


QWEN = "<|im_end|> <|im_start|> <|endoftext|>"
FAMILIES = {
    "qwen3_moe": Published(
        partial(as_in_transformers, "Qwen2Tokenizer", True),
        *("Qwen2Tokenizer", "qwen2", "qwen3", QWEN, QWENS),
        ends="<|im_end|> <|endoftext|>",
    ),
    "qwen3_5": Published(
        partial(as_in_transformers, "Qwen3_5Tokenizer", True),
        *("Qwen2Tokenizer", "qwen35", "qwen3_5_nothink", QWEN, QWENS),
        ends="<|endoftext|>",
    ),
    "smollm3": Published(
        as_llama3,
        *("PreTrainedTokenizerFast", "smaug-bpe", "smollm3_v2", "<|im_end|> <|im_start|>", QWENS),
        ends="<|im_end|>",
    ),
    "lfm2_moe": Published(
        as_llama3,
        *("PreTrainedTokenizerFast", "lfm2", "lfm2", f"{QWEN} <|startoftext|>"),
        added=f"{LFM2S} <|tool_response_start|> <|tool_response_end|> <think> </think>",
        ends="<|im_end|>",
        bos="<|startoftext|>",
    ),
    "phi3": Published(
        as_gpt_4o,
        *("GPT2Tokenizer", "gpt-4o", "phi4_mini", f"<|endoftext|> {PHI_TURNS}", PHIS),
        ends="<|end|> <|endoftext|>",
    ),
    "gemma3_text": Published(
        partial(as_in_transformers, "GemmaTokenizer", False),
        *("GemmaTokenizer", "default", "gemma3"),
        control="<eos> <bos> <unk> <pad> <mask> <start_of_turn> <end_of_turn>",
        added="\n \n\n </s>",
        ends="<eos> <end_of_turn>",
        bos="<bos>",
    ),
    "mixtral": Published(
        partial(as_in_transformers, "LlamaTokenizer", False, legacy=False),
        *("LlamaTokenizer", "default", "mistral_v2", "</s> <s> <unk>", ""),
        ends="</s>",
        bos="<s>",
    ),
}


def write_published(folder, family, template=None):
    """A family's tokenizer files, with its usual template or another published one."""
    own = FAMILIES[family]
    control, backend = own.control.split(), own.rules()
    if template == "mistral_7b_v0_3":  # Mixtral 8x22B has the tokens that it needs for tools
        control += MISTRALS.split()
    for text in dict.fromkeys([*control, *filter(None, own.added.split(" "))]):
        strips = family == "phi3" and text != "<|endoftext|>"  # the white space after it
        options = {"special": text in control, "rstrip": strips, "normalized": False}
        backend.add_tokens([AddedToken(text, **options)])
    settings = {"tokenizer_class": own.tokenizer_class, "eos_token": control[0]}
    if own.bos:
        first = [(own.bos, backend.token_to_id(own.bos))]
        backend.post_processor = processors.TemplateProcessing(f"{own.bos} $A", None, first)
        settings |= {"bos_token": own.bos, "add_bos_token": True}
    backend.save(str(folder / "tokenizer.json"))
    ends = {"eos_token_id": list(map(backend.token_to_id, own.ends.split()))}
    files = {"tokenizer_config": settings, "generation_config": ends}
    for name, values in (files | {"config": {"model_type": family}}).items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    (folder / "chat_template.jinja").write_text(published(template or own.template), "utf-8")
    return folder


def as_gguf(folder, family):
    """As llama.cpp's converter would: it takes any added token in <| and |> for a control token."""
    keys = converted(folder)
    rows = zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True)
    types = [3 if kind == 4 and re.fullmatch(r"<\|.*\|>", text) else kind for text, kind in rows]
    return with_keys(keys, pre=FAMILIES[family].pre, token_type=types)
