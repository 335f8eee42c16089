"""Every kernel passes the laboratory's check, and no kernel is missing from the catalogue."""

import ast
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton", reason="Triton exists only for Linux")

from triton.runtime.jit import JITFunction

import llm_from_scratch
from llm_from_scratch import load_ops
from llm_from_scratch.core.checkpoint.model_config import read_model_config
from llm_from_scratch.kernels.triton import overrides
from llm_from_scratch.lab.catalogue import KERNELS, LLAMA_1B, OP_INPUTS, TOY, TOY_PHASES, Example
from llm_from_scratch.writers.standin import LLAMA_3_2_1B

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HALF = "float16" if GPU and torch.cuda.get_device_capability() < (8, 0) else "bfloat16"

# Each target's tiles in the dtype that it would compute in; on a GPU, its own in each dtype.
DTYPES = {"interpreter": "float32", "t4": "float16"}
SETTINGS = [(target, DTYPES.get(target, "bfloat16")) for target in overrides.TARGETS]
if GPU:
    SETTINGS = [(None, dtype) for dtype in sorted({"float32", "float16", HALF})]


def examples(kernel, dtype=torch.float32):
    for batch in filter(kernel.serves, TOY_PHASES.values()):
        yield kernel.inputs(Example(TOY, batch, dtype, DEVICE))


@pytest.mark.parametrize(("target", "dtype"), SETTINGS)
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.label)
def test_every_kernel_passes_the_check(kernel, target, dtype):
    cases = list(examples(kernel, getattr(torch, dtype)))
    assert cases
    with overrides.use_target(target):
        for args in cases:
            kernel.check(args, audit=not GPU)  # an audit runs in the interpreter


def launched_in_the_source():
    """Each @triton.jit function that is launched by name, or is named as a kernel."""
    jitted, launched = set(), set()
    for file in Path(llm_from_scratch.__file__).parent.glob("**/kernels/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef):
                if any("triton.jit" in ast.unparse(each) for each in node.decorator_list):
                    jitted.add(node.name)
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript):
                launched.add(ast.unparse(node.func.value).rpartition(".")[2])
    return {name for name in jitted if name in launched or name.endswith("_kernel")}


def test_the_catalogue_reaches_every_kernel_that_the_package_launches(monkeypatch):
    reached = set()
    load_ops("triton")
    monkeypatch.setattr(JITFunction, "run", lambda self, *_, **__: reached.add(self.fn.__name__))
    for kernel in KERNELS:
        for args in examples(kernel):
            kernel.launcher(*args)
    assert reached == launched_in_the_source()


def test_every_op_of_the_simd_back_end_has_inputs():
    from llm_from_scratch.kernels.simd import backend

    assert backend.kernels().keys() - OP_INPUTS.keys() == {"pack", "pack_bfloat16", "use_threads"}


def test_the_timings_have_the_shape_of_the_1b(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_2_1B))
    assert replace(read_model_config(tmp_path / "config.json"), rope=LLAMA_1B.rope) == LLAMA_1B
