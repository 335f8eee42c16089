"""What is new in SmolLM3, Phi-3 and Gemma 3. test_families.py and test_files.py run them too."""

import copy
import json
import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from llm_from_scratch import LLM, LLMError, load_ops
from llm_from_scratch.checkpoint import open_checkpoint
from llm_from_scratch.checkpoint.generation_config import read_end_ids
from llm_from_scratch.checkpoint.model_config import read_model_config
from llm_from_scratch.cli.inspect import describe, rows
from llm_from_scratch.families import FAMILIES, phi3
from llm_from_scratch.families.sublayers import attention, sandwich, scale
from llm_from_scratch.models import tensor_shapes
from llm_from_scratch.writers import standin as presets
from tests.checkpoint.conftest import write_json
from tests.models.test_gguf import write_gguf
from tests.offload.test_split import assert_crowd_matches, split
from tests.parallel.support import CROWDED, assert_matches, greedy, in_threads
from tests.speculation.proposers import Knowing, always_draft
from tests.standins import (
    HAS_TRITON,
    Oracle,
    edited_copy,
    random_prompt,
)

NAMES = ["smollm3", "phi3", "gemma3"]
PROMPT = random_prompt(30)

# The published models' settings, and their parameters. The rest is as transformers assumes.
SMOLLM3_3B = {
    "model_type": "smollm3",
    "eos_token_id": 128012,
    "layer_types": ["full_attention"] * 36,
    "max_position_embeddings": 65536,
    "max_window_layers": 28,
    "no_rope_layers": [1, 1, 1, 0] * 9,
    "rope_scaling": None,
    "rope_theta": 5e6,
    "sliding_window": None,
    "use_sliding_window": False,
}
PHI_LONG_FACTORS = [
    1, 1.118320672, 1.250641126, 1.398617824, 1.564103225, 1.74916897, 1.956131817, 2.187582649,
    2.446418898, 2.735880826, 3.059592084, 3.421605075, 3.826451687, 4.279200023, 4.785517845,
    5.351743533, 5.984965424, 6.693110555, 7.485043894, 8.370679318, 9.36110372, 10.4687158,
    11.70738129, 13.09260651, 14.64173252, 16.37415215, 18.31155283, 20.47818807, 22.90118105,
    25.61086418, 28.64115884, 32.03, 32.1, 32.13, 32.23, 32.6, 32.61, 32.64, 32.66, 32.7, 32.71,
    32.93, 32.97, 33.28, 33.49, 33.5, 44.16, 47.77,
]  # fmt: skip
PHI_4_MINI = {
    "model_type": "phi3",
    "eos_token_id": 199999,
    "max_position_embeddings": 131072,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "original_max_position_embeddings": 4096,
    "partial_rotary_factor": 0.75,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0] * 48,
        "long_factor": PHI_LONG_FACTORS,
    },
    "sliding_window": 262144,
    "tie_word_embeddings": True,
    "vocab_size": 200064,
}
GEMMA_3_4B = {
    "model_type": "gemma3",
    "architectures": ["Gemma3ForConditionalGeneration"],
    "eos_token_id": [1, 106],
    "text_config": {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "model_type": "gemma3_text",
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}


def error(model, oracle, **options):
    with LLM(model, **{"backend": "reference", "max_model_len": 32} | options) as llm:
        return (llm.logits(PROMPT) - oracle.logits(PROMPT)).abs().max().item()


@pytest.mark.parametrize(
    ("keys", "parameters", "end_ids"),
    [
        (SMOLLM3_3B, 3_075_098_624, {128012}),
        (PHI_4_MINI, 3_836_021_760, {199999}),
        (presets.GEMMA_3_1B, 999_885_952, {1, 106}),
        (GEMMA_3_4B, 3_880_263_168, {1, 106}),
        ({"model_type": "phi3"}, 3_821_079_552, {32000}),
    ],
)
def test_a_published_config_is_read_as_transformers_reads_it(tmp_path, keys, parameters, end_ids):
    whole = AutoConfig.for_model(**copy.deepcopy(keys))
    theirs = whole.get_text_config()
    kinds = getattr(theirs, "layer_types", None) or [None] * theirs.num_hidden_layers
    for spelling in (keys, json.loads(whole.to_json_string())):
        ours = read_model_config(write_json(tmp_path / "config.json", spelling))
        assert sum(math.prod(shape) for _, shape in tensor_shapes(ours)) == parameters
        assert ours.context_length == theirs.max_position_embeddings
        assert ours.norm_eps == theirs.rms_norm_eps
        assert read_end_ids(tmp_path, ours) == end_ids
        for spec, kind in zip((s for s in ours.sublayers if s.keeps_keys), kinds, strict=True):
            assert spec.window == (None if kind == "full_attention" else theirs.sliding_window)
            own, stated = spec.rope or ours.rope, theirs.rope_parameters
            if getattr(own, "turned", None) != 0:
                stated = stated.get(kind, stated)
                assert own.theta == stated["rope_theta"]
                assert own.scaling == stated["rope_type"].replace("default", "none")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("smollm3", "no_rope_layers", [1, 0]),
        ("smollm3", "no_rope_layers", [2] * 36),
        ("smollm3", "layer_types", ["sliding_attention"] * 36),
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "hidden_activation", "relu"),
        ("gemma3_text", "layer_types", ["full_attention"]),
        ("gemma3_text", "query_pre_attn_scalar", 0),
        ("gemma3_text", "rope_local_base_freq", "low"),
        ("gemma3", "text_config", "gemma"),
    ],
)
def test_a_wrong_value_is_refused_by_name(tmp_path, family, key, value):
    with pytest.raises(LLMError, match=rf"config\.json, {key} is "):
        read_model_config(write_json(tmp_path / "config.json", {"model_type": family, key: value}))


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("smollm3", {"no_rope_layers": [1] * 4}),
        ("gemma3", {"query_pre_attn_scalar": 32}),
        ("gemma3", {"sliding_window": 8}),
        ("gemma3", {"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 4}}}),
    ],
)
def test_a_wrong_setting_is_caught(standin, oracle, tmp_path, name, mistake):
    assert error(edited_copy(standin(name), tmp_path, **mistake), oracle(name)) > 0.05


def test_so_are_mistakes_in_the_code(standin, oracle):
    def planted(name, owner, attribute, value):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, attribute, value)
            return error(standin(name), oracle(name))

    spec, ops = attention.AttentionSpec, load_ops("reference")
    assert planted("phi3", spec, "row_orders", lambda *_: {}) > 0.1
    assert planted("phi3", phi3, "GATE_AND_UP", phi3.GATE_AND_UP[::-1]) > 0.1
    assert planted("gemma3", spec, "rotary", lambda _, read: read.loader.rotary) > 0.1
    assert planted("gemma3", scale.Scale, "__call__", lambda _, ops, x, *rest: x) > 0.1
    no_norm = lambda _, ops, *arguments: ops.project_add(*arguments)  # noqa: E731
    assert planted("gemma3", sandwich.NormAfter, "project_add", no_norm) > 0.1
    with_silu = ops.replace(gelu_mul=ops.silu_mul)
    assert error(standin("gemma3"), oracle("gemma3"), backend="auto", ops=with_silu) > 0.1


def test_and_a_norm_without_its_one(standin, oracle, monkeypatch):
    plain = replace(FAMILIES["gemma3_text"], views=lambda config, stored: {})
    monkeypatch.setitem(FAMILIES, plain.name, plain)
    assert error(standin("gemma3"), oracle("gemma3")) > 0.1


@pytest.mark.parametrize("name", NAMES)
def test_it_is_replayed_and_verifies_drafts_in_a_crowd(standin, oracle, name):
    prompts = [random_prompt(10) + random_prompt(1 + i, seed=1 + i) for i in range(4)]
    with LLM(standin(name), backend="simd", **CROWDED) as llm:
        plain = llm.generate(prompts, greedy(12))
        assert llm.engine.runner.graphs.captured
        assert not llm.engine.runner.graphs.failed
    speculative = {"method": Knowing(plain, slips=0.3), "num_speculative_tokens": 3}
    with LLM(standin(name), backend="simd", speculative_config=speculative, **CROWDED) as llm:
        always_draft(llm)
        completions = llm.generate(prompts, greedy(12))
        assert llm.engine.scheduler.preemptions > 0
    for completion in completions:
        oracle(name).assert_greedy(completion)
    assert max(completion.cached_tokens for completion in completions) >= 9
    drafted = sum(completion.drafted_tokens for completion in completions)
    assert 0 < sum(completion.accepted_tokens for completion in completions) < drafted


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_two_ranks_share_it(standin, oracle, name):
    with in_threads(standin(name), backend="simd", **CROWDED) as llm:
        assert_matches(llm, oracle(name))


@pytest.mark.slow
@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize("name", NAMES)
def test_its_layers_can_be_on_two_devices(standin, oracle, name):
    llm = split(standin(name), block_size=3, num_blocks=10, max_num_batched_tokens=11)
    assert_crowd_matches(llm, oracle(name))


@pytest.mark.parametrize("name", ["phi3", "gemma3"])
def test_a_quantised_file_is_cut_and_reordered_in_its_blocks(standin, tmp_path, name):
    rounded = open_checkpoint(file := write_gguf(standin(name), tmp_path / "a.gguf", "Q8_0"))
    assert rounded.is_quantised("model.layers.0.self_attn.k_proj.weight")
    assert (torch.float16 in rounded.dtypes) == (name != "gemma3")
    with LLM(file, backend="reference", max_model_len=32) as llm:
        assert llm.model.sublayers[-2].qkv.format.name == "Q8_0"
        from_file = llm.logits(PROMPT)
    with LLM(standin(name), backend="reference", max_model_len=32, quantize="q8_0") as llm:
        torch.testing.assert_close(from_file, llm.logits(PROMPT), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_transformers_reads_a_narrow_gemma_preset_and_agrees(tmp_path, monkeypatch):
    """It has the real head size, pattern of layers and tied embeddings."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 6, "vocab_size": 259}
    narrow = presets.GEMMA_3_1B | sizes | {"sliding_window": 9}
    monkeypatch.setitem(presets.STAND_INS, "narrow", narrow)
    folder = presets.write_standin("narrow", tmp_path / "model")
    assert not any(
        AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1].values()
    )
    assert error(folder, Oracle(folder), backend="simd") < 1e-3
    shown = dict(rows(describe(str(folder))))
    assert shown["Architecture"] == "gemma3_text, 6 layers, a window of 9 in 5"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("phi3", {"target_modules": "all-linear", "use_dora": True}),
        ("gemma3", {"modules_to_save": ["norm"]}),
    ],
)
def test_an_adapter_changes_tensors_as_they_are_stored(standin, tmp_path, name, options):
    from tests.models.test_lora import assert_logits, train

    assert_logits(tmp_path, train(standin(name), tmp_path, **options))
