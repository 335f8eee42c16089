"""Llama 3's real vocabulary, from Meta's llama-models package, in the files that the Hub has.

The chat template is Llama 3.2's published one.
"""

import json
from functools import cache
from pathlib import Path

import pytest
from tokenizers import processors

from tests.chat_templates import published

BOS, EOT = "<|begin_of_text|>", "<|eot_id|>"


def metas_tokenizer():
    """Meta's own tokenizer, over tiktoken. Skips the test if either package is missing."""
    return pytest.importorskip("llama_models.llama3.tokenizer").Tokenizer.get_instance()


def write_llama3_tokenizer(folder):
    """Write tokenizer.json and tokenizer_config.json into a folder."""
    config = {
        "bos_token": BOS,
        "eos_token": EOT,
        "chat_template": published("llama3_2"),
        "clean_up_tokenization_spaces": True,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": 131072,
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    text, added_tokens = _tokenizer_json()
    config["added_tokens_decoder"] = added_tokens
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


@cache
def _tokenizer_json():
    from transformers.convert_slow_tokenizer import TikTokenConverter

    meta = metas_tokenizer()
    vocabulary = Path(pytest.importorskip("llama_models.llama3").__file__).parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", "")  # or it leaves a copy in the temporary folder
        tokenizer = TikTokenConverter(
            str(vocabulary / "tokenizer.model"),
            pattern=meta.pat_str,
            extra_special_tokens=list(meta.special_tokens),
        ).converted()
    add_bos = processors.TemplateProcessing(
        single=f"{BOS} $A", pair=f"{BOS} $A {BOS}:1 $B:1", special_tokens=[(BOS, meta.bos_id)]
    )
    tokenizer.post_processor = processors.Sequence([tokenizer.post_processor, add_bos])
    added = tokenizer.get_added_tokens_decoder()
    return tokenizer.to_str(), {str(id): token.__getstate__() for id, token in added.items()}
