"""A safetensors model written as a GGUF file, laid out as llama.cpp's converter would do it.

This shares no table with the GGUF reader, so the two cannot agree on a mistake.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from llm_from_scratch.checkpoint import Checkpoint, open_checkpoint
from llm_from_scratch.core.config import ModelConfig
from llm_from_scratch.core.errors import LLMError
from llm_from_scratch.families.config import FamilyConfig
from llm_from_scratch.families.rope import extended, turned_dimensions, yarn_magnitude
from llm_from_scratch.families.sublayers.attention import AttentionSpec
from llm_from_scratch.models import tensor_shapes
from llm_from_scratch.writers.gguf_architectures import ARCHITECTURES
from llm_from_scratch.writers.gguf_layout import Architecture, Source, warn_of_llama_cpp
from llm_from_scratch.writers.gguf_vocabulary import add_vocabulary
from llm_from_scratch.writers.standin import GGUF_TAG, is_standin

ROWS_AT_ONCE = 4096  # so that an embedding table is never whole in float32
ALWAYS_F32 = ("shortconv.conv.weight", "ssm_conv1d.weight", "ffn_gate_inp.weight")
WITH_LONGROPE = (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.PHI3)


def write_gguf(folder: str | Path, file: str | Path, type: str = "F16") -> Path:
    """Write a model with every matrix in `type`, a tensor at a time, and return the file.

    Vectors, routers and taps are F32, and a matrix whose rows are not whole blocks is F16.
    """
    wanted = _writable_type(type)
    checkpoint = open_checkpoint(folder)
    if checkpoint.format == "GGUF":  # its tensors have been rearranged once
        raise LLMError(f"{checkpoint.name} is a GGUF file already. Give a safetensors model.")
    checkpoint.require(tensor_shapes(checkpoint.config))
    architecture = _architecture(checkpoint.config)
    sources = list(_tensors(checkpoint, architecture))
    types = [_type_for(name, shape, wanted) for name, (shape, _) in sources]

    name = gguf.MODEL_ARCH_NAMES[architecture.kind]
    with whole_file(Path(file)) as draft, closing(gguf.GGUFWriter(draft, name)) as writer:
        writer.add_name(Path(folder).name)
        if is_standin(checkpoint.folder):
            writer.add_tags([GGUF_TAG])
        file_types = gguf.LlamaFileType
        writer.add_file_type(getattr(file_types, f"MOSTLY_{wanted.name}", file_types.ALL_F32))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_config(writer, checkpoint.config, architecture)
        add_vocabulary(writer, checkpoint.folder, checkpoint.config.vocab_size)
        for (name, (shape, _)), kind in zip(sources, types, strict=True):
            in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
            writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), kind)

        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for (_, (shape, read)), kind in zip(sources, types, strict=True):
            values = read().reshape(-1, shape[-1])
            parts = (rows.float().numpy() for rows in torch.split(values, ROWS_AT_ONCE))
            writer.write_tensor_data(np.concatenate([gguf.quantize(p, kind) for p in parts]))
    return Path(file)


@contextmanager
def whole_file(file: Path) -> Iterator[Path]:
    """A path to write to, which becomes `file` only if all goes well."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=file.parent) as scratch:
            yield Path(scratch, file.name)
            Path(scratch, file.name).replace(file)
    except OSError as error:
        raise LLMError(
            f"Cannot write {file}: {error.strerror or error}. Check that its disk has room, and "
            "the folder's permissions."
        ) from None


def _writable_type(name: str) -> Type:
    try:
        kind = Type[name.upper()]
        gguf.quantize(np.ones((1, 256), np.float32), kind)
    except (KeyError, NotImplementedError):
        raise LLMError(
            f"The gguf package cannot write the type {name!r}. Choose one such as F16, Q8_0 or "
            "Q4_0, or write F16 and give that to llama.cpp's quantiser."
        ) from None
    return kind


def _architecture(config: FamilyConfig) -> Architecture:
    if config.family not in ARCHITECTURES:
        raise LLMError(
            f"Only {', '.join(ARCHITECTURES)} models can be written as GGUF, and this one is "
            f"{config.family}. Convert it with llama.cpp, and give --model the file."
        )
    architecture = ARCHITECTURES[config.family]
    if extended(config.rope).scaling == "longrope" and architecture.kind not in WITH_LONGROPE:
        raise LLMError(f"llama.cpp has no LongRoPE for {config.family}. Use the safetensors model.")
    windows = [s.window for s in config.sublayers if isinstance(s, AttentionSpec) and s.window]
    if windows and min(windows) < config.context_length and not architecture.windows:
        logging.getLogger("llm_from_scratch").warning(
            f"llama.cpp has no sliding window for {config.family}, so the GGUF file has none, "
            f"and is the same model only for the first {min(windows):,} tokens."
        )
    return architecture


def _type_for(name: str, shape: tuple[int, ...], wanted: Type) -> Type:
    if len(shape) == 1 or name.endswith(ALWAYS_F32):
        return Type.F32
    block_weights, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Type.F16 if shape[-1] % block_weights else wanted


def _add_config(writer: gguf.GGUFWriter, config: FamilyConfig, architecture: Architecture) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context_length)
    writer.add_block_count(config.num_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.ffn_size)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(architecture.kv_heads(config))
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    _add_rope(writer, config, architecture)
    architecture.keys(writer, config)


def _add_rope(writer: gguf.GGUFWriter, config: FamilyConfig, architecture: Architecture) -> None:
    rope = extended(config.rope)
    writer.add_rope_dimension_count(turned_dimensions(rope, config.head_dim))
    writer.add_rope_freq_base(rope.theta)
    if rope.scaling in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.scaling))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.scaling == "yarn":
        if not rope.truncate:
            raise LLMError("GGUF has no key for YaRN's truncate=false. Use the safetensors model.")
        if (rope.beta_fast, rope.beta_slow) != (32, 1):
            warn_of_llama_cpp("takes YaRN's beta_fast and beta_slow to be 32 and 1")
        writer.add_rope_scaling_orig_ctx_len(rope.original_length)
        writer.add_rope_scaling_yarn_beta_fast(rope.beta_fast)
        writer.add_rope_scaling_yarn_beta_slow(rope.beta_slow)
        writer.add_rope_scaling_attn_factors(rope.magnitude / yarn_magnitude(rope.factor))
    if rope.scaling == "longrope":
        if architecture.kind == gguf.MODEL_ARCH.LLAMA:  # Phi's graph looks only for the tensors
            writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(rope.original_length)
        writer.add_rope_scaling_attn_factors(rope.magnitude)


def _tensors(checkpoint: Checkpoint, architecture: Architecture) -> Iterator[tuple[str, Source]]:
    config = checkpoint.config

    def read(name: str) -> Tensor:
        values = checkpoint.read(name)
        if architecture.adjacent_pairs and name.split(".")[-2] in ("q_proj", "k_proj"):
            halves = torch.arange(len(values)).view(-1, 2, config.head_dim // 2)  # of each head
            return values[halves.mT.flatten()]
        return values.squeeze(1) if values.ndim == 3 else values

    rope = extended(config.rope)
    if rope.scaling == "llama3":
        yield "rope_freqs.weight", Source.of(_llama3_divisors(config))
    if rope.scaling == "longrope":
        yield "rope_factors_long.weight", Source.of(torch.tensor(rope.long_factors))
        yield "rope_factors_short.weight", Source.of(torch.tensor(rope.short_factors))
    sources = {}
    for name, shape in tensor_shapes(config):
        stored = (shape[0], shape[2]) if len(shape) == 3 else shape  # taps are [hidden, width]
        sources[name] = Source(stored, partial(read, name))
    names = gguf.get_tensor_name_map(architecture.kind, config.num_layers)
    for name, source in architecture.tensors(config, sources).items():
        yield names.get_name(name, try_suffixes=(".weight", ".bias")) or name, source


def _llama3_divisors(config: ModelConfig) -> Tensor:
    """What each pair's frequency is divided by: 1 if it is fast, and the factor if it is slow."""
    rope, low, high = config.rope, config.rope.low_freq_factor, config.rope.high_freq_factor
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float64) / config.head_dim
    turns = rope.original_length / (math.tau * rope.theta**exponents)
    unscaled = ((turns - low) / (high - low)).clamp(0, 1)
    divisors: Tensor = 1 / (unscaled + (1 - unscaled) / rope.factor)
    return divisors
