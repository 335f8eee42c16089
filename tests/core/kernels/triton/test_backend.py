"""The core's Triton back end needs nothing but Triton itself."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import triton

PROGRAM = """
import sys
import torch
from llm_from_scratch.core.kernels.ops import Ops
from llm_from_scratch.core.kernels.reference import rope_tables
from llm_from_scratch.core.kernels.triton.backend import kernels
from llm_from_scratch.core.kernels.triton.targets import target_of
from llm_from_scratch.core.weights import Weight

torch.manual_seed(0)
matrices = torch.randn(130, 16).div(4).split([50, 32, 16, 16, 16])
table, qkv, output, gate, up = map(Weight.from_dense, matrices)
norm, (cos, sin) = torch.randn(16), rope_tables(torch.rand(4), 32)

def ints(values):
    return torch.tensor(values, dtype=torch.int32)

def step(ops, caches, start, end):
    positions, slots = ints(range(start, end)), ints(range(start, end))
    x = ops.lookup(positions, table, torch.float32)
    q, k, v = ops.norm_project(x, norm, 1e-5, qkv).view(-1, 4, 8).split([2, 1, 1], dim=1)
    turned = ops.rope_write_cache(q, k, v, positions, cos, sin, *caches, slots)
    starts = ints([0, len(x)])
    paged = ops.paged_attention(turned, *caches, ints([[0, 1]]), starts, ints([end]), len(x))
    ragged = ops.ragged_attention(q, k, v, starts, starts, len(x))
    x = ops.project_add(paged.flatten(1), output, x)
    logits = ops.project(ops.norm_gate(x, norm, 1e-5, gate, up), table)
    others = ragged, ops.attention(q, k, v), ops.rope(q, positions, cos, sin), ops.softmax(logits)
    return logits, ops.argmax(logits), *others

def run(ops):
    caches = torch.zeros(2, 2, 16, 1, 8)
    return [step(ops, caches, *span) for span in [(0, 20), (20, 23), (23, 24)]]

torch.testing.assert_close(run(Ops("triton", **kernels())), run(Ops()), rtol=1e-4, atol=1e-5)
assert target_of(norm) == "interpreter"
assert not [name for name in sys.modules if name.startswith("llm_from_scratch.kernels.triton.")]
"""


@pytest.mark.xfail(
    triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="Triton 3.6's interpreter calls int() on an array for any loop, which numpy 2.4 refuses",
    strict=True,
)
def test_a_layer_runs_in_the_stock_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    root = Path(__file__).parents[4]
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, cwd=root, env=environment)
