"""The real scheduler, runner and decoder at full size, on meta tensors, which have no values."""

from dataclasses import replace
from pathlib import Path

import torch

from llm_from_scratch import SamplingParams, load_ops
from llm_from_scratch.checkpoint import Checkpoint, TensorInfo
from llm_from_scratch.compat.flags import ModelConfig
from llm_from_scratch.core.engine.limits import Limits
from llm_from_scratch.engine.generation import Generation
from llm_from_scratch.engine.pools.limits import PooledLimits
from llm_from_scratch.engine.pools.scheduler import PooledScheduler
from llm_from_scratch.engine.pools.sizes import count_slots
from llm_from_scratch.engine.runner import Runner
from llm_from_scratch.families.recurrence import slot_bytes
from llm_from_scratch.models import Placement, load_model, tensor_shapes

# Every layer makes the same launches, so one of them stands for all.
COMMON = {"num_layers": 1, "head_dim": 64, "context_length": 8192, "tied_embeddings": True}
SHAPES = {
    "llama-1b": ModelConfig(128256, 2048, 8192, num_heads=32, num_kv_heads=8, **COMMON),
    "smollm2": ModelConfig(49152, 576, 1536, num_heads=9, num_kv_heads=3, **COMMON),
}
# LFM2's second layer attends, so it takes two layers to have one of each kind.
FAMILY_SHAPES = {
    "qwen2-0.5b": ModelConfig(151936, 896, 4864, 1, 14, 2, 64, 8192, family="qwen2", qkv_bias=True),
    "qwen3-0.6b": ModelConfig(
        151936, 1024, 3072, 1, 16, 8, 128, 8192, family="qwen3", qk_norm=True
    ),
    "mistral-7b": ModelConfig(
        32000, 4096, 14336, 1, 32, 8, 128, 8192, family="mistral", sliding_window=4096
    ),
    "lfm2-350m": ModelConfig(
        65536, 1024, 4608, 2, 16, 8, 64, 8192, family="lfm2", qk_norm=True, attention_layers=(1,)
    ),
}
LIMITS = Limits(block_size=16, num_blocks=4096, max_num_seqs=64, max_num_batched_tokens=2048)


class Shapes(Checkpoint):
    def read(self, name):
        return torch.empty(self.tensors[name].shape, dtype=self.tensors[name].dtype, device="meta")


class DryRun:
    """With `graphs`, decode steps take the padded shapes that a graph would be captured with."""

    def __init__(self, shape, dtype=torch.bfloat16, layers=1, graphs=True):
        config = replace((SHAPES | FAMILY_SHAPES)[shape], num_layers=layers)
        tensors = {n: TensorInfo(s, dtype, 0, Path(), 0) for n, s in tensor_shapes(config)}
        checkpoint = Shapes(shape, Path(), config, tensors, frozenset(), {})
        placement = Placement(torch.device("meta"), dtype, dtype, None)
        model = load_model(checkpoint, load_ops("triton", cublas=False), placement, 8192)
        slots = count_slots(LIMITS, guesses=0) if slot_bytes(config) else 0
        limits = replace(PooledLimits.of(LIMITS), state_slots=slots)
        self.runner = Runner(model, limits, (lambda step: (step, step())) if graphs else None)
        if graphs:
            self.runner.graphs.shapes = [s for s in self.runner.graphs.shapes if s.is_decode]
        self.scheduler = PooledScheduler(replace(limits, enable_prefix_caching=False))

    def add(self, prompt_len, max_tokens, **options):
        params = SamplingParams(**{"temperature": 0} | options).with_defaults({})
        request = Generation([0] * prompt_len, prompt_len + max_tokens, frozenset(), params, None)
        self.scheduler.add(request)

    def step(self):
        """Launch one step, and return the number of tokens that it took from each request."""
        chunks = self.scheduler.schedule()
        self.runner.launch(chunks)
        for chunk in chunks:
            self.scheduler.commit(chunk, 0 if chunk.samples else None)
        return [chunk.end - chunk.start for chunk in chunks]

    def drain(self):
        steps = []
        while self.scheduler.running or self.scheduler.waiting:
            steps.append(self.step())
        return steps
