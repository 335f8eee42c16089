"""ARM's i8mm, whose `smmla` multiplies 8 bytes of two tokens by 8 bytes of two rows of weights.

That is twice the work of `sdot`, so it serves the products of several tokens.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from llvmlite import ir

from llm_from_scratch.kernels.simd.language.lanes import (
    FEATURES,
    I8,
    I32,
    I64,
    LANES,
    call,
    join,
    shuffle,
    spread,
)

I8MM = "+i8mm" in FEATURES
TWO_QUADS, REGISTER = ir.VectorType(I32, 2), ir.VectorType(I8, 16)


def zip_quads(b: Any, codes: Iterable[Any]) -> Iterator[Any]:
    """Put each row's quad beside its next. Two vectors become the upper rows', then the lower's."""
    codes = iter(codes)
    for first, second in zip(codes, codes, strict=True):
        for rows in range(LANES // 2), range(LANES // 2, LANES):
            yield shuffle(b, first, second, [row + side for row in rows for side in (0, LANES)])


def matrix_dots(
    b: Any, zipped: Iterable[Any], words: list[Any], factor: Any, offsets: list[Any] | None
) -> list[Any]:
    """For each token, factor * (its offset + the products of zipped codes and its next words)."""
    zipped, offsets, totals = list(zipped), offsets or [I32(0)] * len(words), []
    for first in range(0, len(words), 2):
        two = first, min(first + 1, len(words) - 1)  # an odd token out is its own partner
        xs = [join(b, [_quads(b, words[i], j) for i in two]) for j in range(0, len(zipped), 2)]
        start = join(b, [spread(b, offsets[i], 2) for i in two])
        sums = join(b, [_two_rows(b, start, xs, zipped, row) for row in range(0, LANES, 2)])
        for token in range(2):  # sums is [LANES / 2, 2 tokens, 2 rows]
            lanes = [row // 2 * 4 + 2 * token + row % 2 for row in range(LANES)]
            totals.append(shuffle(b, sums, sums, lanes))
    return [total if factor is None else b.mul(total, factor) for total in totals[: len(words)]]


def _quads(b: Any, words: Any, j: int) -> Any:
    return b.load(b.bitcast(b.gep(words, [I64(j)]), TWO_QUADS.as_pointer()), align=4)


def _two_rows(b: Any, sums: Any, xs: list[Any], zipped: list[Any], row: int) -> Any:
    half, lane = divmod(2 * row, LANES)
    for x, vector in zip(xs, zipped[half::2], strict=True):
        weights = shuffle(b, vector, vector, range(lane, lane + 4))
        operands = (b.bitcast(quads, REGISTER) for quads in (x, weights))
        sums = call(b, "llvm.aarch64.neon.smmla.v4i32.v16i8", sums.type, sums, *operands)
    return sums
