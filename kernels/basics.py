"""The kernels' types, and exact division."""

from typing import TypeAlias

import triton
import triton.language as tl

# A kernel's annotations may name only Triton's own types and named tuples.
Block: TypeAlias = tl.tensor  # a scalar, or a block of values
Pointer: TypeAlias = tl.tensor  # None for an array that the call does not have
Box: TypeAlias = tl.tuple

INF = tl.constexpr(float("inf"))
DIVISION_FLUSHES = tl.constexpr(triton.__version__.startswith("3.5."))  # subnormals, in div_rn


@triton.jit
def divide(a: Block, b: Block) -> Block:
    """Correctly rounded, which `/` is not for float32."""
    a, b = tl.broadcast(a, b)
    if a.dtype == tl.float32 and not DIVISION_FLUSHES:
        return tl.div_rn(a, b)
    else:
        return (a.to(tl.float64) / b.to(tl.float64)).to(a.dtype)
