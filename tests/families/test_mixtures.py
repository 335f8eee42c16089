"""Stand-ins of the families with experts, against transformers and llama.cpp."""

import json
import math
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from llm_from_scratch import LLM, LLMError, SamplingParams, load_ops
from llm_from_scratch.bench.run import share_read_each_step
from llm_from_scratch.checkpoint.model_config import read_model_config
from llm_from_scratch.families.sublayers.experts import ExpertsSpec
from llm_from_scratch.kernels import reference
from llm_from_scratch.models import tensor_shapes
from llm_from_scratch.text.load import read_tokenizer
from llm_from_scratch.writers.standin import MOE_3B, STAND_INS
from tests.checkpoint.conftest import write_json
from tests.gguf_files import llama_quantize
from tests.mixtures import MIXTURES
from tests.models.test_gguf import gguf, relative_error, write_gguf
from tests.parallel.support import in_threads
from tests.speculation.proposers import Knowing, always_draft
from tests.standins import (
    HAS_TRITON,
    Oracle,
    assert_idle,
    divergence,
    edited_copy,
    random_prompt,
    write_standin,
)
from tests.text.conftest import write_sentencepiece

SLOW = pytest.mark.slow
each_family = pytest.mark.parametrize("name", MIXTURES)
PROMPT = random_prompt(37)
CROWDED = {"block_size": 3, "num_blocks": 10, "max_num_batched_tokens": 11, "dtype": "float32"}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def logits(model, **options):
    options = options if "ops" in options else {"backend": "reference"} | options
    with LLM(model, max_model_len=128, dtype="float32", **options) as llm:
        return llm.logits(PROMPT)


def matches(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-4)


def run_crowd(llm, judge):
    prompts = [random_prompt(10) + random_prompt(1 + i, seed=1 + i) for i in range(3)]
    completions = llm.generate([*prompts, [5]], GREEDY)
    for completion in completions:
        judge.assert_greedy(completion)
    assert llm.engine.scheduler.preemptions > 0
    assert max(completion.cached_tokens for completion in completions) >= 9
    assert len(set(completions[0].token_ids)) > 2
    assert_idle(llm)
    return completions


@each_family
@pytest.mark.parametrize(
    "backend",
    ["reference", "simd", *([pytest.param("triton", marks=SLOW)] if HAS_TRITON else [])],
)
def test_a_crowded_batch_matches_transformers_with_and_without_drafts(
    standin, oracle, name, backend
):
    llm = LLM(standin(name), backend=backend, **CROWDED)
    matches(llm.logits(PROMPT[:29]), oracle(name).logits(PROMPT[:29]))
    drafts = {"method": Knowing(run_crowd(llm, oracle(name)), 0.3), "num_speculative_tokens": 3}
    if backend != "reference":
        assert llm.engine.runner.graphs.captured
        assert not llm.engine.runner.graphs.failed
    llm = always_draft(LLM(standin(name), backend=backend, speculative_config=drafts, **CROWDED))
    done = run_crowd(llm, oracle(name))
    assert 0 < sum(c.accepted_tokens for c in done) < sum(c.drafted_tokens for c in done)


def biased_shares(logits, bias, *options):
    chosen, _ = reference.route(logits, bias, *options)
    return chosen, torch.nn.functional.normalize(
        (logits.sigmoid() + bias).gather(1, chosen.long()), 1
    )


MISTAKES = {
    "no renormalising": ("qwen3_moe", lambda x, b, k, s, r, c: reference.route(x, b, k, s, 0, c)),
    "an expert too few": ("mixtral", lambda x, b, k, *rest: reference.route(x, b, k - 1, *rest)),
    "a softmax": ("lfm2_moe", lambda x, b, k, s, *rest: reference.route(x, b, k, False, *rest)),
    "no bias": ("lfm2_moe", lambda x, b, *rest: reference.route(x, None, *rest)),
    "the bias in the shares": ("lfm2_moe", biased_shares),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_caught(standin, oracle, mistake):
    name, route = MISTAKES[mistake]
    found = logits(standin(name), ops=load_ops("reference").replace(route=route))
    assert relative_error(found, oracle(name).logits(PROMPT)) > 0.02


@each_family
def test_experts_may_be_saved_in_three_dimensions(standin, oracle, tmp_path, name):
    assert any(".experts.1." in key for key in load_file(standin(name) / "model.safetensors"))
    shutil.copy(standin(name) / "config.json", tmp_path)
    tensors = {key: value.clone() for key, value in oracle(name).model.state_dict().items()}
    assert any(key.endswith("experts.gate_up_proj") for key in tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    matches(logits(tmp_path), oracle(name).logits(PROMPT))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mixtral", {"sliding_window": 5, "intermediate_size": 36}),
        ("qwen3_moe", {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 5}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("lfm2_moe", {"routed_scaling_factor": 2.5, "num_dense_layers": 0}),
    ],
)
def test_the_other_settings_match_too_and_gguf_refuses_what_it_lacks(tmp_path, name, changes):
    folder = write_standin(tmp_path / name, **MIXTURES[name] | changes)
    matches(logits(folder), Oracle(folder).logits(PROMPT))
    if name != "mixtral":
        with pytest.raises(LLMError, match="GGUF cannot hold"):
            write_gguf(folder, tmp_path / "a.gguf")


@each_family
def test_a_gguf_file_gives_the_same_logits(standin, oracle, tmp_path, name):
    file = write_gguf(standin(name), tmp_path / "a.gguf", "F32")
    matches(logits(file), oracle(name).logits(PROMPT))


@pytest.mark.parametrize("layout", ["a tensor for each expert", "gate and up in one"])
def test_so_do_the_other_layouts_of_gguf(standin, tmp_path, monkeypatch, layout):
    from llm_from_scratch.writers.gguf_architectures import ARCHITECTURES
    from llm_from_scratch.writers.gguf_layout import Source

    def tensors(config, sources):
        sources = usual.tensors(config, sources)
        for layer in range(config.num_layers):
            names = [f"blk.{layer}.ffn_{part}_exps.weight" for part in ("gate", "up", "down")]
            values = {name: sources[name].read().view(sources[name].shape) for name in names}
            if layout == "gate and up in one":
                fused = torch.cat([values[name] for name in names[:2]], dim=1)
                sources[f"blk.{layer}.ffn_gate_up_exps.weight"] = Source.of(fused)
                del sources[names[0]], sources[names[1]]
                continue
            for name in names:
                del sources[name]
                for index, expert in enumerate(values[name]):
                    sources[name.replace("_exps", f".{index}")] = Source.of(expert)
        return sources

    usual, folder = ARCHITECTURES["mixtral"], standin("mixtral")
    expected = logits(write_gguf(folder, tmp_path / "a.gguf", "Q8_0"))
    monkeypatch.setitem(ARCHITECTURES, "mixtral", replace(usual, tensors=tensors))
    assert torch.equal(logits(write_gguf(folder, tmp_path / "b.gguf", "Q8_0")), expected)


def test_quantize_rounds_the_experts_but_not_the_router(standin, tmp_path, caplog):
    folder = standin("qwen3_moe")
    with LLM(folder, backend="reference", quantize="q8_0", max_model_len=64) as llm:
        layer = llm.model.sublayers[1]
        assert [w.format.name for w in (layer.gate, layer.down, layer.router)] == [
            "Q8_0", "Q8_0", "dense",
        ]  # fmt: skip
        matches(llm.logits(PROMPT), logits(write_gguf(folder, tmp_path / "a.gguf", "Q8_0")))
    assert "stay dense" not in caplog.text


@SLOW
@each_family
def test_llama_cpp_runs_the_same_files_and_agrees(standin, oracle, tmp_path, name):
    from llm_from_scratch.bench.peers.llama_cpp_binding import Context, Model

    exact = write_gguf(standin(name), tmp_path / "F32.gguf", "F32")
    files, theirs = (exact, llama_quantize(exact, tmp_path / "Q4_0.gguf", "Q4_0")), []
    for file in files:
        with closing(Model(file)) as model, closing(Context(model, 256, 1, False)) as context:
            theirs.append(torch.stack([torch.tensor(context.feed([token])) for token in PROMPT]))

    def typical(first, second):
        """The median over tokens: any rounding may send a few of them to another expert."""
        each = [divergence(a[None], b[None]) for a, b in zip(first, second, strict=True)]
        return torch.tensor(each).median().item()

    assert typical(oracle(name).logits(PROMPT), theirs[0]) < 1e-4  # from its float16 KV cache
    for backend in ("reference", "simd"):
        ours = logits(files[1], backend=backend)
        # It rounds activations to 8 bits too, which costs far less than 4-bit weights do.
        assert typical(ours, theirs[1]) < 0.05 * typical(theirs[0], ours)


@pytest.mark.parametrize(
    ("name", "type"), [("lfm2_moe", None), pytest.param("mixtral", "Q8_0", marks=SLOW)]
)
def test_ranks_share_every_expert(tmp_path, name, type):
    shape = MIXTURES[name] | {"hidden_size": 192}  # so that half of the heads are whole blocks
    model = write_standin(tmp_path / name, **shape)
    model = write_gguf(model, tmp_path / "a.gguf", type) if type else model
    with in_threads(model, backend="reference", dtype="float32", max_model_len=64) as llm:
        matches(llm.logits(PROMPT), logits(model))
        assert llm.model.sublayers[-1].down.shape[1] == 32


@SLOW
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "lfm2_moe"])
def test_it_works_with_gpu_layers_and_in_cuda_graphs(standin, oracle, name):
    pytest.importorskip("triton")
    from tests.simulated_cuda import simulated_cuda
    from tests.simulated_cuda.test_engine import assert_both_kinds_captured

    folder, judge = standin(name), oracle(name)
    with simulated_cuda(compute=True), LLM(folder, device="cuda", gpu_layers=1, **CROWDED) as llm:
        run_crowd(llm, judge)
        assert_both_kinds_captured(llm)


# What the published config.json files say, where it is not transformers' default.
MIXTRAL_8X7B = {"model_type": "mixtral", "max_position_embeddings": 32_768}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "norm_topk_prob": True,
    "num_experts": 128,
    "num_hidden_layers": 48,
    "rope_theta": 1e6,
    "sliding_window": None,
}
LFM2_8B_A1B = {
    "model_type": "lfm2_moe",
    "num_hidden_layers": 24,
    "layer_types": ["full_attention" if n in (2, 6, 10, 14, 18, 21) else "conv" for n in range(24)],
}


@pytest.mark.parametrize(
    ("values", "billions", "active"),
    [(MIXTRAL_8X7B, 46.7, 12.7), (QWEN3_30B_A3B, 30.5, 3.0), (LFM2_8B_A1B, 8.3, 1.6),
     (MOE_3B, 3.3, 0.9)],
)  # fmt: skip
def test_the_real_configs_have_transformers_sizes(tmp_path, values, billions, active):
    theirs = AutoConfig.for_model(**values)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    for spelling in (values, json.loads(theirs.to_json_string())):
        ours = read_model_config(write_json(tmp_path / "config.json", spelling))
        size = sum(math.prod(s) for name, s in tensor_shapes(ours) if "expert_bias" not in name)
        assert size == model.num_parameters()
        assert round(size / 1e9, 1) == billions
        assert round(size * share_read_each_step(ours) / 1e9, 1) == active
        assert ours.rope.theta == theirs.rope_parameters["rope_theta"]
        assert ours.norm_eps == getattr(theirs, "rms_norm_eps", 1e-5)
        assert ours.context_length == theirs.max_position_embeddings


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mixtral", "num_experts_per_tok", 5),
        ("mixtral", "num_local_experts", 10**9),
        ("qwen3_moe", "mlp_only_layers", 1),
        ("qwen3_moe", "decoder_sparse_step", 0),
        ("lfm2_moe", "routed_scaling_factor", "1"),
    ],
)
def test_a_wrong_value_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(LLMError, match=rf"config\.json, {key} is "):
        read_model_config(write_json(tmp_path / "config.json", MIXTURES[name] | {key: value}))


def test_a_missing_expert_is_named(standin, tmp_path):
    with pytest.raises(LLMError, match=r"no tensor \S+experts\.4\.w1\.weight"):
        LLM(edited_copy(standin("mixtral"), tmp_path, num_local_experts=5))


# Written here to behave as Mixtral Instruct's does.
INST = """{{ bos_token }}{% for turn in messages %}
{%- if turn.role != loop.cycle("user", "assistant") %}{{ raise_exception("Roles must alternate") }}
{%- elif turn.role == "user" %}[INST] {{ turn.content }} [/INST]
{%- else %}{{ turn.content + eos_token }}{% endif %}{% endfor %}"""


def test_mixtrals_chat_is_tokenised_as_transformers_does_it(tmp_path):
    write_json(write_sentencepiece(tmp_path, chat_template=INST) / "config.json", MIXTRAL_8X7B)
    turns = ("user", "Hello"), ("assistant", "the cat"), ("user", "the é")
    chat = [{"role": role, "content": content} for role, content in turns]
    ours = read_tokenizer(tmp_path)
    text = ours.render_chat(chat)
    assert text == "<s>[INST] Hello [/INST]the cat</s>[INST] the é [/INST]"
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat)["input_ids"]
    assert ours.encode(text, add_special_tokens=False) == expected


@pytest.mark.parametrize("type", ["F32", pytest.param("Q8_0", marks=SLOW)])
def test_the_benchmarks_mixture_has_distinct_experts_and_uses_them_all(tmp_path, monkeypatch, type):
    from llm_from_scratch.bench.gguf_cache import cached_mixture
    from llm_from_scratch.bench.run_gguf import _bytes_read_each_step
    from llm_from_scratch.checkpoint import open_checkpoint

    narrow = {"hidden_size": 64, "moe_intermediate_size": 64, "num_attention_heads": 8}
    narrow |= {"num_hidden_layers": 12, "vocab_size": 300, "head_dim": 8}
    monkeypatch.setitem(STAND_INS, "narrow", MOE_3B | narrow)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    file, used = cached_mixture("narrow", type), []
    assert list(file.parent.iterdir()) == [file]

    def route(*arguments):
        used.append(set(reference.route(*arguments)[0].flatten().tolist()))
        return reference.route(*arguments)

    assert logits(file, ops=load_ops("reference").replace(route=route)).isfinite().all()
    assert [len(experts) > 30 for experts in used] == [True] * 12
    checkpoint, tensors = open_checkpoint(file), gguf.GGUFReader(file).tensors
    assert checkpoint.config.layers[0][1] == ExpertsSpec(experts=40, top_k=8, width=64)
    experts = [tensor.data for tensor in tensors if "_exps" in tensor.name]
    assert {len({expert.tobytes() for expert in data}) for data in experts} == {40}
    unread = sum(data.nbytes for data in experts) * 32 / 40
    assert _bytes_read_each_step(checkpoint) == pytest.approx(
        sum(tensor.n_bytes for tensor in tensors) - unread
    )
