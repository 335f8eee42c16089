"""A layer of experts at full size, compiled for each generation of card."""

import pytest
import torch

from llm_from_scratch import lab, load_ops
from llm_from_scratch.core.weights import Weight
from llm_from_scratch.lab.blocks import random_blocks
from llm_from_scratch.quantised import BLOCK_FORMATS
from tests.kernels.triton.support import needs_internals

pytestmark = needs_internals

CARDS = {f"sm_{gpu.architecture}": gpu for gpu in lab.GPUS.values()}
# Experts, how many are chosen, the hidden size, and an expert's width.
QWEN3_30B, MIXTRAL = (128, 8, 2048, 768), (8, 2, 4096, 14_336)
ON_EVERY_CARD = "Q4_K", "Q2_K", "Q3_K", "Q4_1", "Q5_1", "IQ4_NL", "IQ4_XS"


def layer(sizes, name, dtype, steps):
    ops, (experts, top_k, hidden, width) = load_ops("triton"), sizes

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def weight(outputs, inputs):
        if name == "dense":
            return Weight.from_dense(empty(outputs, inputs))
        row = ops.pack(random_blocks(name, 1, inputs, torch.Generator()))
        data = empty(outputs, row.data.shape[1], dtype=torch.uint8)
        return Weight(data, (outputs, inputs), row.format)

    up, down = weight(experts * width, hidden), weight(experts * hidden, width)
    for tokens in steps:
        x, bias = empty(tokens, hidden), empty(experts, dtype=torch.float32)
        ops.route(empty(tokens, experts), bias, top_k, True, True, 1.0)  # as LFM2-MoE routes
        chosen, shares = ops.route(empty(tokens, experts), None, top_k, False, True, 1.0)
        ops.mix_experts(x, chosen, shares, up, up, down, x)


def case(card, name, sizes=QWEN3_30B, steps=(1, 16, 2048), marks=pytest.mark.slow):
    return pytest.param(card, name, sizes, steps, marks=marks, id=f"{card}-{name}-{sizes[0]}")


@pytest.mark.parametrize(
    ("card", "name", "sizes", "steps"),
    [
        case("sm_90", "dense", MIXTRAL, (16,), marks=[]),
        *(case(card, name) for card in CARDS for name in ("dense", *ON_EVERY_CARD)),
        *(case("sm_86", name) for name in BLOCK_FORMATS if name not in ON_EVERY_CARD),
        *(case("sm_80", name, MIXTRAL, (1,)) for name in ("dense", "Q6_K")),
    ],
)
def test_the_kernels_fit_the_card_and_use_it_well(card, name, sizes, steps):
    dtype = torch.float16 if card == "sm_75" else torch.bfloat16
    report = lab.compile_report(layer, sizes, name, dtype, steps, gpu=card)
    products = [kernel for kernel in report if kernel.name == "grouped_project_kernel"]
    assert len(products) == 2 * len(steps)
    for kernel in report:
        assert kernel.spilled_bytes == 0, kernel
        assert kernel.shared_bytes <= CARDS[card].shared_limit, kernel
    for kernel in products:
        has_dot = kernel.arguments["TILE_TOKENS"] > 1
        assert kernel.tensor_cores == (has_dot and card != "sm_75"), kernel
        if card != "sm_75" or not has_dot:
            # A thread loads 32 codes or more at once, and these two have planes of 2 bits.
            least = 64 if name in ("Q2_K", "Q3_K") else 128
            assert kernel.load_bits["weight_ptr"][1] >= least, kernel
