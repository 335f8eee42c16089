"""The feed-forward network."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from llm_from_scratch.book.exercises import check_kernel, exercise, require, require_near
from llm_from_scratch.core.config import ModelConfig
from llm_from_scratch.kernels.reference import silu_mul
from llm_from_scratch.lab.tracing import trace

SMOLLM2 = ModelConfig(49_152, 576, 1536, 30, 9, 3, 64, 8192, tied_embeddings=True)
LLAMA_1B = ModelConfig(128_256, 2048, 8192, 16, 32, 8, 64, 131_072, tied_embeddings=True)


@exercise("feed-forward-time")
def feed_forward_time(answer: object) -> None:
    """The milliseconds that it takes to read Llama 3.2 1B's feed-forward weights."""
    advice = (
        "Each of the 16 layers has three matrices of 2,048 by 8,192 weights, of 2 bytes each. "
        "Divide their bytes by the bandwidth, and give milliseconds."
    )
    require_near(answer, 1000 * 16 * 3 * 2048 * 8192 * 2 / 320e9, 0.1, advice)


@exercise("fix-gate")
def fixed_gate(gated: Callable[..., Any]) -> None:
    """SiLU(gate) * up, on a width that is a whole tile and on one that is not."""
    faults = {
        1024: "Even for rows of 1,024, the result is not SiLU(gate) * up. Is that SiLU, or only "
        "the sigmoid?",
        1536: "It is right for rows of 1,024, but not of 1,536. Does a program reach the last "
        "neurons of each row?",
    }
    for width, fault in faults.items():
        gate, up = torch.randn(2, width), torch.randn(2, width)
        traced = trace(gated, gate, up)
        written = traced.written(traced.result)
        require(written.all() or not written.any(), fault)  # reused memory may be right by chance
        require(torch.allclose(traced.result, silu_mul(gate, up), atol=1e-4), fault)
    check_kernel(gated, silu_mul, gate, up)


@exercise("skip-shut-gates")
def sparse_down(down: Callable[..., Any]) -> None:
    """The down product for one token, without reading the weights of neurons that are 0."""
    h, w = torch.randn(100) * (torch.randperm(100) < 20), torch.randn(100, 40)
    traced = trace(down, h, w)
    require(
        not torch.allclose(traced.result, h.clamp(min=0) @ w, atol=1e-4),
        "It skips the neurons whose h is negative too. An open gate may let through either sign.",
    )
    check_kernel(down, torch.matmul, h, w)
    reads = traced.requested(w)
    require(len(traced.launches) == 1, f"It makes {len(traced.launches)} launches. Keep to one.")
    require(reads[h != 0].all(), "The kernel should read w itself, and not a copy of some rows.")
    require(
        not reads[h == 0].any(),
        f"It reads {int(reads.sum()):,} weights, where the neurons that are not 0 have "
        f"{w[h != 0].numel():,}. Mask the others out of the load.",
    )


@exercise("gelu-gate", "7.1")
def gelu_gate(gelu_mul: Callable[..., Any]) -> None:
    """A GELU gate, on the two halves of one tensor."""

    def reference(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=1)
        return torch.nn.functional.gelu(gate, approximate="tanh") * up

    for width in (64, 37):
        check_kernel(gelu_mul, reference, 2 * torch.randn(3, 2 * width))
    large = torch.tensor([[-30.0, 30.0, 1.0, 1.0]])
    require(
        trace(gelu_mul, large).result.isfinite().all(),
        "Gates of 30 and -30 give a result that is not finite. In which form of the sigmoid does "
        "an overflow do no harm?",
    )


@exercise("7.2")
def largest_products(loudest_only: Callable[..., Any]) -> None:
    """Keep each row's largest products."""
    gate, up = torch.randn(2, 3, 40)
    gated = silu_mul(gate, up)
    for keep in (10, 1, 40):
        got = torch.as_tensor(loudest_only(gate.clone(), up.clone(), keep))
        require(got.shape == gated.shape, f"Return shape {list(gated.shape)}, as the inputs have.")
        kept = got != 0
        counts = kept.sum(dim=1).tolist()
        require(set(counts) == {keep}, f"Each row should keep {keep}, but they keep {counts}.")
        require(
            torch.allclose(got[kept], gated[kept], atol=1e-5),
            "The numbers that it keeps are not SiLU(gate) * up.",
        )
        quietest = gated.abs().topk(keep, dim=1).values[:, -1:]
        require(
            torch.equal(kept, gated.abs() >= quietest),
            "It drops a product of greater size than one that it keeps. Count negative ones.",
        )


@exercise("7.3")
def weights_from_config(count_weights: Callable[..., Any]) -> None:
    """A model's size, from its config."""
    models = [("SmolLM2", SMOLLM2, 134_515_008), ("Llama 3.2 1B", LLAMA_1B, 1_235_814_400)]
    for name, config, expected in models:
        got = count_weights(config)
        require(isinstance(got, int), f"Return a whole number, not {got!r}.")
        way = "many" if got > expected else "few"
        require(
            got == expected,
            f"{name} has {expected:,} weights. It counts {abs(got - expected):,} too {way}.",
        )
