"""The kernels for quantised weights, against the formats' specification."""

import pytest
import torch

from llm_from_scratch import LLM, SamplingParams, lab
from llm_from_scratch.core.weights import Format, Weight
from llm_from_scratch.kernels import reference
from llm_from_scratch.kernels.ops import Ops, load_ops
from llm_from_scratch.kernels.triton import _internals, overrides, planes, quantised_cublas
from llm_from_scratch.kernels.triton.formats import PLANES
from llm_from_scratch.kernels.triton.planes import pack
from llm_from_scratch.kernels.triton.quantised_cublas import unpacked_project
from llm_from_scratch.lab.blocks import random_blocks
from llm_from_scratch.quantised import BLOCK_FORMATS
from llm_from_scratch.quantised.stack import Stack
from tests.blocks import EACH_NAME
from tests.kernels.triton.support import DEVICE, assert_matches, ints, needs_internals, randn
from tests.kernels.triton.test_chunk_attention import CARDS
from tests.standins import random_prompt, write_standin

formats = pytest.mark.parametrize("name", EACH_NAME)


def matrix(name, outputs, inputs):
    if name == "dense":
        return Weight.from_dense(randn(outputs, inputs, dtype=torch.float16, scale=inputs**-0.5))
    seed = int(torch.randint(2**31, ()))
    return random_blocks(name, outputs, inputs, torch.Generator(DEVICE).manual_seed(seed))


def assert_composes(op, *inputs):
    """The reference is given GGUF's own blocks. The tolerance is that of the dense fused ops."""
    actual, expected = (getattr(ops, op)(*inputs) for ops in (load_ops("triton"), Ops()))
    assert_matches(actual, expected, roundings=3, atol=4 * torch.finfo(expected.dtype).eps + 1e-5)


@formats
@pytest.mark.parametrize("blocks", [1, 3, 8])
def test_packing_loses_no_bit_and_adds_only_padding(name, blocks, monkeypatch):
    monkeypatch.setattr(planes, "WEIGHTS_AT_ONCE", 512)
    weight = matrix(name, 7, blocks * BLOCK_FORMATS[name].block_weights)
    packed = pack(weight)
    assert torch.equal(packed.dense(), weight.dense())
    assert packed.data.stride(0) % 16 == 0
    assert 0 <= packed.data.shape[1] - weight.data.shape[1] < 16
    assert pack(packed) is packed


@formats
def test_every_decoded_weight_is_the_specifications(name, tiles):
    table = matrix(name, 5, 1024 + BLOCK_FORMATS[name].block_weights)
    ids = ints([4, 0, 4])
    rows = load_ops("triton").lookup(ids, table, torch.float32)
    # A GPU may fuse the K formats' multiplication and subtraction, and so round once less.
    torch.testing.assert_close(rows, table.dense()[ids], rtol=0, atol=1e-7 * (DEVICE == "cuda"))


@formats
@pytest.mark.parametrize("tokens", [0, 1, 3, 19])
def test_products_whose_last_tile_is_part_empty(name, tokens):
    weight = matrix(name, 5, 256 + BLOCK_FORMATS[name].block_weights * (1 + name.endswith("K")))
    with overrides.use_target("hopper" if DEVICE == "cpu" else None):
        assert_composes("project", randn(tokens, weight.shape[1], dtype=torch.float16), weight)


def test_one_token_with_rows_longer_than_a_tile():
    weight = matrix("Q5_K", 2, 33_024)
    with overrides.use_target("hopper" if DEVICE == "cpu" else None):
        assert_composes("norm_project", randn(1, 33_024), randn(33_024), 1e-5, weight)


@pytest.mark.parametrize("tokens", [1, 2, 17])
def test_formats_may_differ_within_one_op(tokens, dtype):
    x, norm = randn(tokens, 256, dtype=dtype), randn(256, dtype=dtype)
    stack = Stack.of([matrix("Q4_K", 5, 256), matrix("dense", 3, 256), matrix("Q6_K", 2, 256)])
    assert_composes("norm_project", x, norm, 1e-5, stack)
    assert_composes("project_add", x, stack, randn(tokens, 10, dtype=dtype))
    for names in [("Q5_0", "Q8_0"), ("dense", "Q5_K")]:
        assert_composes("norm_gate", x, norm, 1e-5, *(matrix(name, 7, 256) for name in names))


@pytest.mark.parametrize("tokens", [1, 4])
def test_the_norm_spans_the_range_of_float16(tokens):
    x, norm = randn(tokens, 96, dtype=torch.float16), randn(96, dtype=torch.float16)
    x[0, -1], norm[-1] = 60_000, 2
    x[1:2] *= 1e-3
    x[2:3] = 0
    assert_composes("norm_project", x, norm, 1e-5, matrix("Q4_0", 3, 96))


@needs_internals
@formats
def test_one_token_reads_every_packed_byte_and_the_codes_once(name):
    weight = pack(random_blocks(name, 4, 2048, torch.Generator().manual_seed(0)))
    trace = lab.trace(load_ops("triton").project, torch.randn(1, 2048), weight, gpu="H100")
    requested = trace.requested(weight.data)
    assert requested.min() == 1
    code_bits = PLANES[name][0][2]
    assert requested[:, : 2048 * code_bits // 8].max() == 1


@needs_internals
@pytest.mark.parametrize("cublas", [True, False])
@pytest.mark.parametrize("tokens", [1, 16, 17])
def test_no_op_unpacks_a_matrix_in_pytorch_or_reads_a_value(tokens, cublas, monkeypatch):
    launched = []
    ops = load_ops("triton", cublas=cublas)
    monkeypatch.setattr("triton.JITFunction.run", lambda self, *_, **__: launched.append(self))
    sealed = Format("Q4_K planes", lambda _: pytest.fail("a whole matrix was dequantised"))
    weight = Weight(torch.empty(256, 144, dtype=torch.uint8, device="meta"), (256, 256), sealed)
    x = torch.empty(tokens, 256, dtype=torch.bfloat16, device="meta")
    with overrides.use_target("hopper"):
        ops.lookup(torch.empty(tokens, dtype=torch.int32, device="meta"), weight, x.dtype)
        ops.norm_project(x, x[0], 1e-5, Stack.of([weight, weight]))
        ops.project_add(x, weight, x)
        ops.norm_gate(x, x[0], 1e-5, weight, weight)
    assert len(launched) == (5 if tokens <= 16 else 10)


@formats
def test_every_unpacked_weight_is_the_specifications(name, tiles):
    weight = matrix(name, 11, 512 + BLOCK_FORMATS[name].block_weights)
    out = torch.full((10, weight.shape[1]), torch.nan, device=DEVICE)
    quantised_cublas.unpack_rows(pack(weight), 2, out[:9])
    torch.testing.assert_close(out[:9], weight.dense()[2:], rtol=0, atol=1e-7 * (DEVICE == "cuda"))
    assert out[9].isnan().all()


@pytest.mark.parametrize("scratch_rows", [1, 32, 1000])
def test_a_product_unpacked_in_slices(scratch_rows, dtype, monkeypatch):
    monkeypatch.setattr(quantised_cublas, "SCRATCH_BYTES", scratch_rows * 256 * dtype.itemsize)
    stack = Stack.of([matrix("Q4_K", 37, 256), matrix("dense", 3, 256), matrix("Q6_K", 32, 256)])
    x = randn(19, 256, dtype=dtype)
    expected = reference.linear(x.double(), stack.dense().to(dtype)).to(dtype)
    assert_matches(unpacked_project(x, pack(stack)), expected, atol=1e-5)


def absent_matrix(outputs, inputs, name="Q4_K"):
    row = pack(random_blocks(name, 1, inputs, torch.Generator()))
    data = torch.empty(outputs, row.data.shape[1], dtype=torch.uint8, device="meta")
    return Weight(data, (outputs, inputs), row.format)


@needs_internals
@pytest.mark.parametrize(
    ("tokens", "kind", "device", "cublas", "expected"),
    [
        (17, torch.float16, "meta", True, "quantised_unpack_kernel"),
        (16, torch.float16, "meta", True, "quantised_project_kernel"),
        (17, torch.float16, "meta", False, "quantised_project_kernel"),
        (17, torch.float32, "meta", True, "quantised_project_kernel"),
        (17, torch.float16, "cpu", True, "quantised_project_kernel"),
    ],
)
def test_which_products_are_left_to_cublas(tokens, kind, device, cublas, expected, monkeypatch):
    ops, launched = load_ops("triton", cublas=cublas), []
    monkeypatch.setattr("triton.JITFunction.run", lambda self, *_, **__: launched.append(self))
    ops.project(torch.empty(tokens, 256, dtype=kind, device=device), absent_matrix(16, 256))
    assert [kernel.__name__ for kernel in launched] == [expected]


@needs_internals
def test_the_largest_matrix_is_unpacked_into_one_small_buffer_by_one_kernel():
    x = torch.empty(64, 2048, dtype=torch.float16, device="meta")
    with _internals.compile_for(75) as launches:
        load_ops("triton").project(x, absent_matrix(128_256, 2048))
    buffers = [launch.arguments["out_ptr"] for launch in launches]
    assert sum(map(len, buffers)) == 128_256
    assert {buffer.untyped_storage().nbytes() for buffer in buffers} == {32 * 2**20}
    assert len({id(buffer._base) for buffer in buffers}) == 1
    assert len({id(launch.compiled) for launch in launches}) == 1


@needs_internals
@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
def test_unpacking_each_format_fits_the_card(card):
    dtype = torch.float16 if card == "sm_75" else torch.bfloat16
    x = torch.empty(64, 2048, dtype=dtype, device="meta")
    for name in BLOCK_FORMATS:
        [kernel] = lab.compile_report(unpacked_project, x, absent_matrix(512, 2048, name), gpu=card)
        assert kernel.spilled_bytes == 0, (name, kernel)
        assert kernel.shared_bytes <= CARDS[card].shared_limit, (name, kernel)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    return write_standin(tmp_path_factory.mktemp("blocks"), **shape, **heads)


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_a_quantised_stand_in_matches_the_reference(model, name):
    ours, theirs = (
        LLM(model, backend=backend, dtype="float32", quantize=name)
        for backend in ("triton", "reference")
    )
    assert ours.model.sublayers[0].qkv.format.name == f"{name.upper()} planes"
    prompts = [random_prompt(19), random_prompt(3)]
    params = [SamplingParams(temperature=0, max_tokens=count, logprobs=3) for count in (4, 2)]
    pairs = zip(ours.generate(prompts, params), theirs.generate(prompts, params), strict=True)
    for actual, expected in pairs:
        assert actual.token_ids == expected.token_ids
        for step, right in zip(actual.logprobs, expected.logprobs, strict=True):
            assert step == pytest.approx(right, abs=1e-3)


@pytest.mark.parametrize("op", ["linear", "embedding"])
def test_a_replaced_op_is_given_plain_tensors(model, op):
    seen = []

    def mine(x, plain):
        seen.append(plain)
        return getattr(reference, op)(x, plain)

    ops = load_ops("triton").replace(**{op: mine})
    theirs = LLM(model, backend="reference", device=DEVICE, dtype="float32", quantize="q4_0")
    logits = LLM(model, ops=ops, dtype="float32", quantize="q4_0").logits([1, 2, 3])
    torch.testing.assert_close(logits, theirs.logits([1, 2, 3]), rtol=0, atol=1e-3)
    assert len(seen) == (6 if op == "linear" else 1)
    last = theirs.model.output if op == "linear" else theirs.model.embedding
    assert last.format.name in BLOCK_FORMATS
    assert torch.equal(seen[-1], last.dense())


@pytest.mark.slow
def test_a_stand_in_in_llama_cpps_mixture_of_formats_matches_the_reference(tmp_path):
    pytest.importorskip("gguf")
    from llm_from_scratch.writers.to_gguf import write_gguf
    from tests.gguf_files import llama_quantize

    shape = {"hidden_size": 256, "intermediate_size": 288, "num_attention_heads": 4}
    folder = write_standin(tmp_path / "model", num_key_value_heads=2, **shape)
    file = llama_quantize(write_gguf(folder, tmp_path / "a.gguf"), tmp_path / "b.gguf", "Q4_K_M")
    ours, theirs = (LLM(file, backend=name, dtype="float32") for name in ("triton", "reference"))
    parts = ours.model.sublayers[2].qkv.parts
    assert [part.format.name for part in parts] == ["Q4_K planes", "Q6_K planes"]
    for length in (1, 3, 19):
        prompt = random_prompt(length)
        torch.testing.assert_close(ours.logits(prompt), theirs.logits(prompt), rtol=0, atol=1e-3)
