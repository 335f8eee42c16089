"""How llama.cpp stores SmolLM3, Phi-3 and Gemma 3."""

from gguf import MODEL_ARCH, GGUFWriter

from llm_from_scratch.core.config import RopeConfig
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.families.config import FamilyConfig
from llm_from_scratch.families.rope import extended, yarn_magnitude
from llm_from_scratch.families.sublayers.attention import AttentionSpec
from llm_from_scratch.writers.gguf_layout import (
    Architecture,
    Source,
    Sources,
    joined,
    warn_of_llama_cpp,
)


def attentions(config: FamilyConfig) -> list[AttentionSpec]:
    return [spec for spec in config.sublayers if isinstance(spec, AttentionSpec)]


def gemma3_keys(writer: GGUFWriter, config: FamilyConfig) -> None:
    specs = attentions(config)
    if not (local := next((spec for spec in specs if spec.window), None)):
        return
    rope = local.rope or config.rope
    if rope != RopeConfig(rope.theta):
        raise LLMError("GGUF has no scaled RoPE for local layers. Use the safetensors model.")
    wide = extended(config.rope)
    if wide.scaling == "yarn" and wide.magnitude != yarn_magnitude(wide.factor):
        warn_of_llama_cpp("applies YaRN's attention_factor to Gemma's local layers too")
    writer.add_sliding_window(local.window or 0)
    writer.add_rope_freq_base_swa(rope.theta)
    pattern = [bool(spec.window) for spec in specs]
    if pattern != [n % 6 != 5 for n in range(len(specs))]:  # which is what llama.cpp assumes
        writer.add_sliding_window_pattern(pattern)


def gemma3_tensors(config: FamilyConfig, sources: Sources) -> Sources:
    """The file has no key for the scores' scale, so Q's norms make up any difference."""
    size = config.hidden_size / config.num_heads if config.num_layers == 62 else config.head_dim
    for layer, spec in enumerate(attentions(config)):
        name = f"model.layers.{layer}.self_attn.q_norm.weight"
        ratio = (spec.scale or config.head_dim**-0.5) * size**0.5
        sources[name] = Source.of(sources[name].read() * ratio)
    return sources


def smollm3_keys(writer: GGUFWriter, config: FamilyConfig) -> None:
    if any((spec.rope is None) != (n % 4 != 3) for n, spec in enumerate(attentions(config))):
        raise LLMError("In GGUF, just every fourth layer lacks RoPE. Use the safetensors model.")


def phi3_keys(writer: GGUFWriter, config: FamilyConfig) -> None:
    window = attentions(config)[0].window or 0
    if 0 < window < config.context_length:
        warn_of_llama_cpp(f"ignores Phi-3's sliding window, which matters after {window:,} tokens")
    writer.add_sliding_window(window)


def phi3_tensors(config: FamilyConfig, sources: Sources) -> Sources:
    for layer in range(config.num_layers):
        prefix = f"model.layers.{layer}"
        qkv = (sources.pop(f"{prefix}.self_attn.{part}_proj.weight") for part in "qkv")
        sources[f"blk.{layer}.attn_qkv.weight"] = joined(*qkv)
        gate_up = (sources.pop(f"{prefix}.mlp.{part}_proj.weight") for part in ("gate", "up"))
        sources[f"blk.{layer}.ffn_up.weight"] = joined(*gate_up)
    return sources


GEMMA3 = Architecture(
    MODEL_ARCH.GEMMA3, adjacent_pairs=False, windows=True, keys=gemma3_keys, tensors=gemma3_tensors
)
SMOLLM3 = Architecture(MODEL_ARCH.SMOLLM3, adjacent_pairs=True, keys=smollm3_keys)
PHI3 = Architecture(
    MODEL_ARCH.PHI3, adjacent_pairs=False, windows=True, keys=phi3_keys, tensors=phi3_tensors
)
