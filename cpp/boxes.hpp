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

  void set(uint32_t lane, const Boxes& from) {
    x1[lane] = from.x1[0], y1[lane] = from.y1[0], x2[lane] = from.x2[0], y2[lane] = from.y2[0];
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

  // Two boxes can reach the gate only if their cores meet (docs/architecture.md has the proof).
  // Boxes so small that their IoU may underflow stay whole.
  CROWDNMS_INLINE Boxes core(T shrink) const {
    constexpr T kTiny = std::numeric_limits<T>::min() * T(0x1p44);
    V w = width(), h = height();
    V margin = select(min(min(w, h), w * h) > kTiny, splat(shrink), V{});
    return {x1 + margin * w, y1 + margin * h, x2 - margin * w, y2 - margin * h};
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
