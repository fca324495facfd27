"""Rotated boxes, by the same steps as in cpp/rotated.hpp.

A rectangle is a tuple (x, y, half width, half height, cos, sin). (x, y) is as the caller gave it,
a corner or the centre: a sum would round far from the origin.
"""

import triton
import triton.language as tl

from .basics import Block, Box, divide


@triton.jit
def cos_and_sin(angle: Block) -> tuple[Block, Block]:
    """For a turn or two. The library's would bring a long path for huge angles."""
    quarters = tl.floor(angle * 0.63661977 + 0.5)
    low_part = tl.full((), 4.838267948966192313e-4, angle.dtype)  # of pi / 2
    rest = (angle - quarters * 1.5703125) - quarters * low_part
    cos, sin = tl.zeros_like(rest) + 1, tl.zeros_like(rest) + 1
    TERMS: tl.constexpr = 5 if angle.dtype == tl.float32 else 9
    for n in tl.static_range(2 * TERMS, 0, -2):
        cos = 1 - cos * (rest * rest) * tl.full((), 1 / (n * (n - 1)), angle.dtype)
        sin = 1 - sin * (rest * rest) * tl.full((), 1 / (n * (n + 1)), angle.dtype)
    is_odd = (quarters.to(tl.int32) & 1) != 0
    sign = tl.where((quarters.to(tl.int32) & 2) != 0, -1.0, 1.0)
    return sign * tl.where(is_odd, -sin * rest, cos), sign * tl.where(is_odd, cos, sin * rest)


@triton.jit
def core_of(own: Box, margin: Block, to_centre: Block) -> Box:
    """Of the upright hull. Each side is one sum with x or y, so rounding parts none that meet."""
    x, y, half_w, half_h, cos, sin = own
    share = 1 - 2 * margin + 1e-5
    reach_x = (tl.abs(cos) * half_w + tl.abs(sin) * half_h) * share + 1e-6 * half_w
    reach_y = (tl.abs(sin) * half_w + tl.abs(cos) * half_h) * share + 1e-6 * half_h
    dx, dy = to_centre * half_w, to_centre * half_h
    return x + (dx - reach_x), y + (dy - reach_y), x + (dx + reach_x), y + (dy + reach_y)


@triton.jit
def _clamp(value: Block, limit: Block) -> Block:
    return tl.minimum(tl.maximum(value, -limit), limit)


@triton.jit
def _ratio(a: Block, b: Block) -> Block:
    """A zero would send the division down its slow path. No result is used where b is 0."""
    return tl.where(a == 0, 0.0, divide(tl.where(a == 0, 1.0, a), tl.where(b == 0, 1.0, b)))


@triton.jit
def _edge_integral(x: Block, y: Block, end_y: Block, slope: Block, a: Block, b: Block) -> Block:
    """The integral of clamp(x) d clamp(y) along an edge, in the box [-a, a] x [-b, b]."""
    first_y, last_y = _clamp(y, b), _clamp(end_y, b)
    first_x, last_x = x + (first_y - y) * slope, x + (last_y - y) * slope
    low, high = tl.minimum(first_x, last_x), tl.maximum(first_x, last_x)
    left = tl.maximum(tl.minimum(high, -a) - low, 0.0)
    right = tl.maximum(high - tl.maximum(low, a), 0.0)
    start, end = _clamp(low, a), _clamp(high, a)
    length = left + (end - start) + right
    total = a * (right - left) + (end - start) * ((start + end) * 0.5)
    mean = tl.where(length > 0, _clamp(_ratio(total, length), a), start)
    return tl.where(last_y != first_y, (last_y - first_y) * mean, 0.0)


@triton.jit
def shared_area(first: Box, second: Box, to_centre: Block) -> Block:
    """In the frame of the smaller one, where rounding stays small beside its area."""
    swaps = second[2] * second[3] < first[2] * first[3]
    own = [tl.where(swaps, second[i], first[i]) for i in (0, 1, 2, 3, 4, 5)]
    other = [tl.where(swaps, first[i], second[i]) for i in (0, 1, 2, 3, 4, 5)]
    a, b, p, q = own[2], own[3], other[2], other[3]
    dx, dy = (other[0] - own[0]) + to_centre * (p - a), (other[1] - own[1]) + to_centre * (q - b)
    x, y = dx * own[4] + dy * own[5], dy * own[4] - dx * own[5]
    sin, cos = other[5] * own[4] - other[4] * own[5], other[4] * own[4] + other[5] * own[5]
    cos = tl.where(sin == 0, _clamp(cos * 2, 1.0), cos)

    c, s = tl.abs(cos), tl.abs(sin)
    touches = (tl.abs(x) < a + (c * p + s * q)) & (tl.abs(y) < b + (s * p + c * q))
    apart_w, reach_w = tl.abs(x * cos + y * sin), c * a + s * b
    apart_h, reach_h = tl.abs(y * cos - x * sin), s * a + c * b
    touches &= (apart_w < p + reach_w) & (apart_h < q + reach_h)
    is_inside = (apart_w + reach_w <= p) & (apart_h + reach_h <= q)

    x1, y1, x2, y2 = p * cos + q * sin, p * sin - q * cos, p * cos - q * sin, p * sin + q * cos
    along_h, along_w = _clamp(_ratio(-sin, cos), 1e30), _clamp(_ratio(cos, sin), 1e30)
    sides = _edge_integral(x + x1, y + y1, y + y2, along_h, a, b)
    sides += _edge_integral(x - x1, y - y1, y - y2, along_h, a, b)
    ends = _edge_integral(x + x2, y + y2, y - y1, along_w, a, b)
    ends += _edge_integral(x - x2, y - y2, y + y1, along_w, a, b)
    whole = 4 * (a * b)
    return tl.where(is_inside, whole, tl.where(touches, tl.minimum(sides + ends, whole), 0.0))
