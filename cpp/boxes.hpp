// Geometry on a vector of boxes at a time.
#pragma once

#include "simd.hpp"

namespace crowdnms::CROWDNMS_ISA {

template <class T>
struct Boxes {
  using V = Vec<T>;
  V x1, y1, x2, y2;

  // Meets nothing, and is neutral in `join`.
  static Boxes none() {
    V far = splat(kInfinity<T>);
    return {far, far, -far, -far};
  }

  V width() const { return x2 - x1; }
  V height() const { return y2 - y1; }
  V area() const { return width() * height(); }

  Boxes repeat(uint32_t lane) const {
    return {splat(x1[lane]), splat(y1[lane]), splat(x2[lane]), splat(y2[lane])};
  }

  Boxes join(const Boxes& b) const {
    return {min(b.x1, x1), min(b.y1, y1), max(b.x2, x2), max(b.y2, y2)};
  }

  Boxes hull() const { return {lowest(x1), lowest(y1), highest(x2), highest(y2)}; }

  Mask<V> meets(const Boxes& b) const {
    return (x1 <= b.x2) & (b.x1 <= x2) & (y1 <= b.y2) & (b.y1 <= y2);
  }

  // Above 0 only if the boxes share some area, and then that area.
  V intersection(const Boxes& b) const {
    return max(min(x2, b.x2) - max(x1, b.x1), V{}) * (min(y2, b.y2) - max(y1, b.y1));
  }

  // u, or 0 or less or NaN if the boxes share no area. A NaN for `b_area` makes it NaN.
  static V overlap(V inter, V area, V b_area, bool is_ios) {
    return inter / (is_ios ? min(area, b_area) : (area + b_area) - inter);
  }

  // False for boxes so small that their IoU may underflow. No bound on where they hit is safe.
  CROWDNMS_INLINE Mask<V> is_sizeable() const {
    constexpr T kTiny = std::numeric_limits<T>::min() * T(0x1p44);
    return min(min(width(), height()), area()) > kTiny;
  }

  // Two boxes can reach the gate only if their cores meet (docs/architecture.md has the proof).
  CROWDNMS_INLINE Boxes core(T shrink) const {
    V w = width(), h = height();
    V margin = select(is_sizeable(), splat(shrink), V{});
    return {x1 + margin * w, y1 + margin * h, x2 - margin * w, y2 - margin * h};
  }
};

// Two boxes can reach the gate only if their extents meet: their cores, and their ranges of area.
// The second keeps giants and small boxes apart.
template <class T>
struct Extent {
  using V = Vec<T>;
  Boxes<T> core;
  V least, most;

  static Extent none() { return {Boxes<T>::none(), splat(kInfinity<T>), splat(-kInfinity<T>)}; }

  Extent join(const Extent& b) const {
    return {core.join(b.core), min(b.least, least), max(b.most, most)};
  }
  Mask<V> meets(const Extent& b) const {
    return core.meets(b.core) & (least <= b.most) & (b.least <= most);
  }

  // One lane becomes the hull of all of `from`'s.
  void set_to_hull(uint32_t lane, const Extent& from) {
    const Boxes<T> hull = from.core.hull();
    core.x1[lane] = hull.x1[0], core.y1[lane] = hull.y1[0];
    core.x2[lane] = hull.x2[0], core.y2[lane] = hull.y2[0];
    least[lane] = lowest(from.least)[0], most[lane] = highest(from.most)[0];
  }
};

// A 4x4 transpose within each group of four lanes.
template <class V, size_t... I>
CROWDNMS_INLINE Boxes<Lane<V>> transpose(V a, V b, V c, V d, std::index_sequence<I...>) {
  constexpr size_t n = sizeof...(I);
  auto zip_low = [](V p, V q) { return shuffle<(I / 4 * 4 + I % 4 / 2 + I % 2 * n)...>(p, q); };
  auto zip_high = [](V p, V q) {
    return shuffle<(I / 4 * 4 + I % 4 / 2 + I % 2 * n + 2)...>(p, q);
  };
  V ac_low = zip_low(a, c), bd_low = zip_low(b, d);
  V ac_high = zip_high(a, c), bd_high = zip_high(b, d);
  return {zip_low(ac_low, bd_low), zip_high(ac_low, bd_low), zip_low(ac_high, bd_high),
          zip_high(ac_high, bd_high)};
}

// Lane i holds row row_of(i) of an [N, 4] array.
template <class T, class RowOf>
CROWDNMS_INLINE Boxes<T> gather4(const T* table, RowOf row_of) {
  using V = Vec<T>;
  auto row = [&](size_t lane) { return table + size_t(4) * row_of(lane); };
  if constexpr (kLanes<T> == 2) {
    const T *a = row(0), *b = row(1);
    return {V{a[0], b[0]}, V{a[1], b[1]}, V{a[2], b[2]}, V{a[3], b[3]}};
  } else {
    auto part = [&](size_t lane) -> V {
      if constexpr (kLanes<T> == 4) {
        return load<V>(row(lane));
      } else {
        using Row = Vec<T, 4>;
        return shuffle<0, 1, 2, 3, 4, 5, 6, 7>(load<Row>(row(lane)), load<Row>(row(lane + 4)));
      }
    };
    return transpose(part(0), part(1), part(2), part(3), EachLane<V>{});
  }
}

template <class T, class RowOf>
CROWDNMS_INLINE Vec<T> gather(const T* column, RowOf row_of) {
  return generate<Vec<T>>([&](size_t lane) { return column[row_of(lane)]; });
}

}  // namespace crowdnms::CROWDNMS_ISA
