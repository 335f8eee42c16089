"""The matrix product on packed weights, and the ops that are fused with it."""

from typing import Any

from torch import Tensor

from llm_from_scratch.core.weights import Weight
from llm_from_scratch.kernels.simd.ops.products.block_panels import BlockPanels
from llm_from_scratch.kernels.simd.ops.products.block_product import block_product_kernel
from llm_from_scratch.kernels.simd.ops.products.dense_product import dense_product_kernel
from llm_from_scratch.kernels.simd.ops.products.panels import element, pack
from llm_from_scratch.kernels.simd.ops.products.product import ADD, GATE, PLAIN
from llm_from_scratch.kernels.simd.runtime.tensors import activations, empty, floats, misfit
from llm_from_scratch.kernels.simd.runtime.threads import launch
from llm_from_scratch.quantised.stack import Stack


def _kernel_for(packed: Weight) -> tuple[Any, Any]:
    """The kernel that reads a packed matrix, and the dtype to give it."""
    if isinstance(packed.format, BlockPanels):
        return block_product_kernel, packed.format.layout.dtype
    return dense_product_kernel, element(packed)


def _read_alike(first: Weight, second: Weight) -> bool:
    alike = first.format is second.format and first.data.dtype is second.data.dtype
    return alike and not isinstance(first, Stack)


def _project(
    x: Tensor,
    weight: Weight,
    norm: Tensor | None = None,
    eps: float = 0.0,
    residual: Tensor | None = None,
    gate: Weight | None = None,
) -> Tensor:
    """All four ops in one call, since a small model's products take little longer than a call."""
    x = activations(x)
    (tokens, width), (outputs, inputs) = x.shape, weight.shape
    if width != inputs:
        raise misfit("the matrix product", x=x, weight=weight)
    out = empty(tokens, outputs)
    norm_at, other, finish, first = 0, out, PLAIN, 0
    if norm is not None:
        if (norm := floats(norm, 1)).numel() != width:
            raise misfit("rms_norm", x=x, weight=norm)
        norm_at = norm.data_ptr()
    if residual is not None:
        if (residual := activations(residual)).shape != out.shape:
            raise misfit("the matrix product", x=x, weight=weight, residual=residual)
        other, finish = residual, ADD
    weight, gate_at = pack(weight), 0
    if gate is not None:
        if (gate := pack(gate)).shape != weight.shape:
            raise misfit("the gate", gate=gate, up=weight)
        finish = GATE
        if _read_alike(gate, weight):
            gate_at = gate.data.data_ptr()
        else:
            other = _project(x, gate, norm, eps)
    for part in weight.parts if isinstance(weight, Stack) else [weight]:  # a call reads one format
        kernel, dtype = _kernel_for(part)
        places = other.data_ptr() + 4 * first, out.data_ptr() + 4 * first
        sizes = tokens, width, part.shape[0], outputs
        fields = part.data.data_ptr(), gate_at, *places, finish, *sizes  # those of `Operands`
        launch(kernel, x.data_ptr(), norm_at, float(eps), fields, dtype)
        first += part.shape[0]
    return out


def project(x: Tensor, weight: Weight) -> Tensor:
    """Dot each row of x [tokens, in] with each row of weight [out, in], giving [tokens, out]."""
    return _project(x, weight)


def norm_project(x: Tensor, norm: Tensor, eps: float, weight: Weight) -> Tensor:
    """Normalise, then project."""
    return _project(x, weight, norm, eps)


def project_add(x: Tensor, weight: Weight, residual: Tensor) -> Tensor:
    """Project, then add the residual [tokens, out]."""
    return _project(x, weight, residual=residual)


def norm_gate(x: Tensor, norm: Tensor, eps: float, gate: Weight, up: Weight) -> Tensor:
    """Normalise, project twice, and gate."""
    return _project(x, up, norm, eps, gate=gate)
