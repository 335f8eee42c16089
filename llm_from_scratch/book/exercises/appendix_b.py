"""The same kernels on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from llm_from_scratch.book.exercises import exercise, forbid, require, require_near

MARGIN = 64  # numbers on either side of a row, so that a load past its end is harmless


class _Row:
    """A tensor's address and length, without the arithmetic that is the kernel's job."""

    def __init__(self, tensor: Tensor) -> None:
        self.data_ptr, self.numel, self.size = tensor.data_ptr, tensor.numel, tensor.size
        self.shape = tensor.shape

    def __len__(self) -> int:
        return self.shape[0]

    def contiguous(self) -> "_Row":
        return self

    def __getattr__(self, name: str) -> None:
        require(name.startswith("_"), f"It uses `{name}`. Give a kernel the address and length.")
        raise AttributeError(name)


@exercise("largest-lane", "B.1")
def largest_of_a_row(largest: Callable[..., Any]) -> None:
    """A maximum, whose unused lanes are no longer harmless."""
    for count in (64, 1, 37, 100):
        for shift in (10, -10):
            for best in {0, count // 2, count - 1}:
                memory = torch.full((count + 2 * MARGIN,), 1000.0)
                row = memory[MARGIN:-MARGIN].copy_(torch.rand(count) + shift)
                row[best] = shift + 2
                got = largest(_Row(row))
                require(got is not None, "Return the number, from the kernel and its launcher.")
                require(got != 1000, f"It reads outside a row of length {count}.")
                require(
                    got != 0,
                    f"It gives 0 for a row of length {count} that has no 0 in it. "
                    "What does `load` put into the lanes past the end?",
                )
                require(
                    got == shift + 2,
                    f"In a row of length {count}, the largest is {shift + 2}, at place {best}, "
                    f"but it gives {got:.4g}.",
                )


@exercise("widen-pairs", "B.2")
def bfloat16_pairs(widen_pairs: Callable[..., Any]) -> None:
    """Two bfloat16 numbers from each 32-bit lane."""
    weights = torch.randn(64).bfloat16()
    halves = widen_pairs(weights.clone().view(torch.int32))
    conversions = {"bfloat16", "float", "int16", "to", "type", "type_as", "for", "while"}
    forbid(widen_pairs, conversions, "Use only <<, & and .view(torch.float32).")
    require(
        isinstance(halves, tuple | list) and len(halves) == 2,
        "Return two tensors: the even elements, and the odd ones.",
    )
    for name, got, wanted in zip(("even", "odd"), halves, weights.view(-1, 2).T, strict=True):
        require(
            torch.is_tensor(got) and got.dtype == torch.float32 and got.shape == wanted.shape,
            f"The {name} elements must be a float32 tensor, with one number for each pair.",
        )
        require(
            torch.allclose(got, wanted.float(), rtol=2**-7, atol=0),
            f"The {name} elements are wrong. A pair's even element is its low 16 bits, and a "
            "bfloat16 belongs in the high 16 bits of a float32.",
        )
        require(
            torch.equal(got, wanted.float()),
            f"The {name} elements are close, but not exact. Their neighbours are still in the "
            "low 16 bits, where they pass for more digits.",
        )


@exercise("narrow-sums", "B.3")
def sums_in_16_bits(safe_sums: Callable[..., Any]) -> None:
    """How long AVX2's sums may stay in 16 bits."""

    def fits(pairs: int, bits: int) -> bool:
        products = torch.full((2 * pairs,), (2**bits - 1) * 127)
        return bool(products.sum().short() == products.sum())

    for bits in (4, 5, 6, 8, 2):
        got = safe_sums(bits)
        require(isinstance(got, int) and 0 <= got < 2**15, f"Return a count, not {got!r}.")
        require(
            fits(got, bits),
            f"With codes of {bits} bits, {got} results can overflow. Each is two products, and "
            "the sum is signed.",
        )
        require(not fits(got + 1, bits), f"With codes of {bits} bits, more than {got} fit.")


@exercise("cpu-ridge")
def ridge_of_a_desktop(answer: object) -> None:
    """The tokens at which 8 cores with AVX2, at 3 GHz and 50 GB a second, reach their ridge."""
    advice = "A fused multiply-add is two FLOPs in each lane, and every core does two in a cycle."
    require_near(answer, 8 * 3e9 * 2 * 8 * 2 / 50e9, 0.1, advice)


@exercise("fix-the-tail")
def masks_at_the_end(add_into: Callable[..., Any]) -> None:
    """An addition in place, between margins that show any store past the end."""
    for count in (64, 1, 37, 100):
        memory = torch.rand(2, count + 2 * MARGIN) + 1
        before = memory.clone()
        add_into(*map(_Row, memory[:, MARGIN:-MARGIN]))
        require(
            torch.equal(memory[0, MARGIN:-MARGIN], before.sum(dim=0)[MARGIN:-MARGIN]),
            f"With a length of {count}, x does not hold x + y afterwards.",
        )
        memory[0, MARGIN:-MARGIN] = before[0, MARGIN:-MARGIN]
        require(
            torch.equal(memory, before),
            f"With a length of {count}, the sums are right, but it changes memory outside x. Does "
            "the store have a mask, and does that count the numbers that are left?",
        )


class _SharedCount:
    """A count of tasks, of which another thread claims one before each of the first swaps."""

    def __init__(self, count: int, rivals: int) -> None:
        self._count, self._rivals, self._looks = count, rivals, 0

    def read(self) -> int:
        self._look()
        return self._count

    def compare_and_swap(self, expected: int, value: int) -> bool:
        self._look()
        if self._rivals:
            self._count, self._rivals = self._count - 1, self._rivals - 1
        if swapped := self._count == expected:
            self._count = value
        return swapped

    def _look(self) -> None:
        self._looks += 1
        require(self._looks < 1000, "It never ends. Does it read the count again, and stop at 0?")


@exercise("claim-half")
def half_of_a_range(claim_half: Callable[..., Any]) -> None:
    """A claim by compare-and-swap, while other threads get in first."""
    end = 20
    for count, rivals in (8, 0), (5, 0), (1, 0), (0, 0), (8, 1), (8, 3), (1, 1):
        left, remaining = _SharedCount(count, rivals), count - rivals
        got, wanted = claim_half(left, end), range(end - remaining, end - remaining // 2)
        case = f"With {count} left before task {end}, of which other threads take {rivals}"
        require(isinstance(got, range), f"Return a range, not {got!r}.")
        require(got or not wanted, f"{case}, it gave up while tasks remained.")
        require(got == wanted, f"{case}, it should claim {list(wanted)}, and not {list(got)}.")
        require(
            left.read() == remaining // 2,
            f"{case}, it leaves the count at {left.read()}, but {remaining // 2} remain.",
        )
