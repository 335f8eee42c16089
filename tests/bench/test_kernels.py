"""A timing means something only if both sides do the same work, and its bytes are right."""

import pytest
import torch

from llm_from_scratch.bench.kernels import TOY_PHASES, KernelTime, least_bytes, table
from llm_from_scratch.bench.peers import torch_ops
from llm_from_scratch.kernels import reference
from llm_from_scratch.lab.catalogue import KERNELS, LLAMA_1B, PHASES, TOY, Example

BY_LABEL = {kernel.label: kernel for kernel in KERNELS}


@pytest.mark.parametrize("label", sorted(BY_LABEL.keys() - {"sample", "fused_sample"}))
def test_pytorchs_side_computes_the_same(label):
    kernel = BY_LABEL[label]
    for batch in filter(kernel.serves, TOY_PHASES.values()):
        mine, theirs = (kernel.inputs(Example(TOY, batch)) for _ in range(2))
        expected, result = kernel.reference(*mine), torch_ops.prepare(kernel.op, theirs)()
        if "attention" in kernel.op:  # PyTorch has the heads before the tokens
            result = (result.transpose(1, 2) if batch[0][0] > 1 else result).reshape(expected.shape)
        torch.testing.assert_close(
            [result, *filter(torch.is_tensor, theirs)],
            [expected, *filter(torch.is_tensor, mine)],
            check_dtype=False,
        )


def test_pytorchs_sampler_draws_with_the_references_probabilities():
    draws = 2000
    logits = torch.randn(12, generator=torch.Generator().manual_seed(0)).expand(draws, -1)
    uniform = (torch.arange(draws) + 0.5) / draws
    for options in ((0.6, 12, 0.9, 0.0), (2.0, 5, 1.0, 0.0), (1.0, 12, 1.0, 0.3)):
        args = logits, *(torch.full((draws,), value) for value in options), uniform
        ours, theirs = (
            f(*args).bincount(minlength=12) for f in (reference.sample, torch_ops.sample)
        )
        assert (ours - theirs).abs().max() <= 1


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("split_attention", 2 * 2 * 2048 * 8 * 64 + 2 * 2 * 2048 + 4 * (128 + 2 + 1)),
        ("write_cache", 4 * 2 * 8 * 64 + 4),
        ("int8_write_cache", 2 * 8 * (2 * 64 + 68) + 4),
        ("int8_attention", 2 * 2048 * 8 * 68 + 2 * 2 * 2048 + 4 * (128 + 2 + 1)),
        ("project_add (output)", 2 * (2048 * 2048 + 3 * 2048)),
    ],
)
def test_the_least_bytes_of_a_decode_step(label, expected):
    kernel = BY_LABEL[label]
    args = kernel.inputs(Example(LLAMA_1B, PHASES["decode"], torch.bfloat16))
    assert least_bytes(kernel.op, args, kernel.reference(*args)) == expected


def test_the_table_gives_shares_and_the_speed_up():
    times = [KernelTime("add", "decode", [], 1000, 2e-6, 5e-6), KernelTime("rope", "decode", ["x"])]
    _, timed, failed = table(times, bandwidth=1e9)
    assert timed == ("decode", "add", "1 kB", "2.0 us", "50%", "5.0 us", "20%", "2.50x", "")
    assert failed == ("decode", "rope", "", "", "", "", "", "", "FAILED")
