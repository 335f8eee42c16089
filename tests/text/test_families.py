"""The newer families' tokenizer rules, on small stand-in vocabularies and on SmolLM3's own."""

import json
import re
import unicodedata
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from llm_from_scratch.checkpoint.gguf.generation_config import read_end_ids
from llm_from_scratch.core.config_file import ConfigFile
from llm_from_scratch.text.gguf_splitting import SPLITTINGS
from llm_from_scratch.text.gguf_tokenizer import gguf_tokenizer
from llm_from_scratch.text.load import read_tokenizer
from tests.chat.families import HI, TOOLS
from tests.text.conftest import TEXT, write_sentencepiece
from tests.text.gguf_metadata import converted, with_keys
from tests.text.published import FAMILIES, MIXED, as_gguf, write_published
from tests.text.test_gguf_llama_cpp import assert_same_ids


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """A family's tokenizer, ours and transformers', and its keys in a GGUF file."""

    @cache
    def load(family):
        folder = write_published(tmp_path_factory.mktemp(family), family)
        theirs = AutoTokenizer.from_pretrained(folder)
        return read_tokenizer(folder), theirs, as_gguf(folder, family)

    return load


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(TEXT, st.data())
def test_ids_and_text_are_those_of_transformers(loaded, family, text, data):
    ours, theirs, _ = loaded(family)
    text = "a" + text + data.draw(st.sampled_from(sorted(ours.added_tokens))) + text
    ids = ours.encode(text)
    assert ids == theirs.encode(text)
    assert ours.decode(ids, True) == theirs.decode(ids, skip_special_tokens=True)
    assert (ours.token(ids[0]) == FAMILIES[family].bos) == bool(FAMILIES[family].bos)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rule_that_a_gguf_file_names_is_the_published_one(loaded, family):
    """llama.cpp does not normalise, and knows the case of ASCII letters alone."""
    ours, theirs, keys = loaded(family)
    assert ours.encode(MIXED) == theirs.encode(MIXED)
    text = "a" + unicodedata.normalize("NFC", MIXED)
    text = re.sub("[^\x00-\x7f]", "猫", text) if family == "phi3" else text
    assert gguf_tokenizer(ConfigFile(keys, Path())).encode(text) == theirs.encode(text)
    if keys["tokenizer.ggml.model"] == "gpt2":
        for other in {"qwen2", "qwen35", "lfm2", "gpt-4o"} - {FAMILIES[family].pre}:
            wrong = gguf_tokenizer(ConfigFile(with_keys(keys, pre=other), Path())).encode(text)
            assert wrong != theirs.encode(text) or (family, other) == ("smollm3", "lfm2")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_those_of_llama_cpp(loaded, family, tmp_path):
    assert_same_ids(loaded(family)[2], tmp_path, 100)


@pytest.mark.slow
def test_smollm3s_own_files(tmp_path):
    files = ["config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.jinja"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=files))
    ours, theirs = read_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.encode(MIXED) == theirs.encode(MIXED)
    options = {"tools": TOOLS, "enable_thinking": False, "add_generation_prompt": True}
    ids = theirs.apply_chat_template(HI, return_dict=False, **options)
    assert ours.encode_chat(HI, **options) == ids
    assert_same_ids(as_gguf(folder, "smollm3"), tmp_path, 200)


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_a_folder_that_names_llamas_class_is_taken_as_it_stands(tmp_path, family):
    (write_sentencepiece(tmp_path) / "config.json").write_text(json.dumps({"model_type": family}))
    ours, theirs = read_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in ("Hello the cat", " the", "the</s>cat </s> the"):
        assert ours.encode(text) == theirs.encode(text)


@settings(max_examples=50)
@given(st.lists(TEXT | st.sampled_from(["नमस्ते", "สวัสดี", "'LL"])).map("".join))
def test_qwen3_5_splits_text_as_in_transformers(text):
    [ours] = SPLITTINGS["qwen35"].patterns
    rules = (tokenizers.Regex(pattern) for pattern in (ours, PRETOKENIZE_REGEX))
    first, second = (tokenizers.pre_tokenizers.Split(rule, "isolated") for rule in rules)
    assert first.pre_tokenize_str(text) == second.pre_tokenize_str(text)


@pytest.fixture(scope="module")
def gemma(sentencepiece):
    """As llama.cpp's converter writes Gemma's: no opening space, and white space and HTML tags
    as tokens that are cut out whole."""
    plain = converted(sentencepiece.folder)
    tokens, types, scores = (
        plain[f"tokenizer.ggml.{k}"] for k in ("tokens", "token_type", "scores")
    )
    more = {"<start_of_turn>": 3, "<end_of_turn>": 3, "</s>": 4, "\n": 4, "\n\n": 4, "   ": 4}
    tokens = ["<unk>", "<bos>", "<eos>", *tokens[3:], *more]
    types, scores = [*types, *more.values()], [*scores, *[-1000.0] * len(more)]
    return with_keys(plain, tokens=tokens, token_type=types, scores=scores, add_space_prefix=False)


def test_gemmas_turn_ends_a_reply_and_its_html_does_not(gemma, tmp_path):
    keys, tokens = ConfigFile(gemma, tmp_path), gemma["tokenizer.ggml.tokens"]
    assert {tokens[at] for at in read_end_ids(keys, len(tokens))} == {"<eos>", "<end_of_turn>"}
    ours, text = gguf_tokenizer(keys), "the   cat</s>\n\n"
    assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


@pytest.mark.slow
def test_gemmas_ids_are_those_of_llama_cpp(gemma, tmp_path):
    assert_same_ids(gemma, tmp_path, 200)
