// Rotated boxes. The tree gets the core of each one's upright hull, and this measure gives u.
#pragma once

#include "arena.hpp"
#include "input.hpp"
#include "math.hpp"

namespace crowdnms::CROWDNMS_ISA {

template <class T>
class Rotated final : public Measure<T> {
  using V = Vec<T>;
  static constexpr uint32_t W = kLanes<T>;

  // (x, y) is as the caller gave it, a corner or the centre: a sum would round far from the origin.
  struct Rectangle {
    V x, y, half_w, half_h, cos, sin;
  };

 public:
  // Changes `image` and `rule` to those that the loop runs on.
  Rotated(Image<T>& image, Rule& rule, Arena& arena)
      : is_ios_(rule.metric == kIos),
        to_centre_(rule.box_format == kCxcywh ? 0 : 1),
        table_(arena.take<T>(size_t(4) * (image.size + W))),
        cos_(arena.take<T>(image.size + W)),
        sin_(arena.take<T>(image.size + W)) {
    T* cores = arena.take<T>(size_t(4) * (image.size + W));
    T* areas = arena.take<T>(image.size + W);
    for (size_t first = 0; first < image.size; first += W) {
      auto row_of = [&](size_t lane) { return std::min<size_t>(first + lane, image.size - 1); };
      const Boxes<T> given = gather4(image.boxes, row_of);
      const V w = max(rule.box_format == kXyxy ? given.width() : given.x2, V{});
      const V h = max(rule.box_format == kXyxy ? given.height() : given.y2, V{});
      const auto [cos, sin] = cos_and_sin(gather(image.angles, row_of));
      const Rectangle own{given.x1, given.y1, w * T(0.5), h * T(0.5), cos, sin};
      store4(table_ + 4 * first, {own.x, own.y, own.half_w, own.half_h});
      store(cos_ + first, cos), store(sin_ + first, sin), store(areas + first, w * h);
      store4(cores + 4 * first, core_of(own, rule.shrink));
    }
    this->areas = areas, this->least_ratio = rule.shrink / (1 - rule.shrink);
    image.boxes = cores, image.measure = this;
    rule.box_format = kXyxy, rule.shrink = 0;
  }

  void overlaps(uint32_t kept, const uint32_t* rows, uint32_t, T* u) override {
    const T* numbers = table_ + size_t(4) * kept;
    const Rectangle own{splat(numbers[0]), splat(numbers[1]), splat(numbers[2]),
                        splat(numbers[3]), splat(cos_[kept]), splat(sin_[kept])};
    auto row_of = [=](size_t lane) { return rows[lane]; };
    const auto [x, y, half_w, half_h] = gather4(table_, row_of);
    const Rectangle other{x, y, half_w, half_h, gather(cos_, row_of), gather(sin_, row_of)};
    const V own_area = own.half_w * own.half_h * 4, other_area = half_w * half_h * 4;

    // In the frame of the smaller one, rounding stays small beside its area.
    const Mask<V> swaps = other_area < own_area;
    const V inter = shared_area(choose(swaps, other, own), choose(swaps, own, other));
    const V within = min(inter, min(own_area, other_area));
    const V ratio = Boxes<T>::overlap(within, own_area, other_area, is_ios_);
    store(u, select(within > 0, min(ratio, splat(T(1))), V{}));
  }

 private:
  static CROWDNMS_INLINE V abs(V a) { return max(a, -a); }
  static CROWDNMS_INLINE V clamp(V a, V limit) { return min(max(a, -limit), limit); }

  static CROWDNMS_INLINE Rectangle choose(Mask<V> mask, const Rectangle& a, const Rectangle& b) {
    return {select(mask, a.x, b.x),           select(mask, a.y, b.y),
            select(mask, a.half_w, b.half_w), select(mask, a.half_h, b.half_h),
            select(mask, a.cos, b.cos),       select(mask, a.sin, b.sin)};
  }

  static void store4(T* table, const Boxes<T>& b) {
    for (uint32_t lane = 0; lane < W; ++lane, table += 4)
      table[0] = b.x1[lane], table[1] = b.y1[lane], table[2] = b.x2[lane], table[3] = b.y2[lane];
  }

  // Rounded outwards, so that it has area if the rectangle has.
  Boxes<T> core_of(const Rectangle& r, T shrink) const {
    const Boxes<T> upright{V{}, V{}, r.half_w * 2, r.half_h * 2};
    const V share = select(upright.is_sizeable(), splat(1 - 2 * shrink), splat(T(1))) + T(1e-5);
    const T rounding = 2 * std::numeric_limits<T>::epsilon();
    V half_w = (abs(r.cos) * r.half_w + abs(r.sin) * r.half_h) * share;
    V half_h = (abs(r.sin) * r.half_w + abs(r.cos) * r.half_h) * share;
    const V x = r.x + to_centre_ * r.half_w, y = r.y + to_centre_ * r.half_h;
    half_w = select(upright.area() > 0, half_w + abs(x) * rounding, V{});
    half_h = select(upright.area() > 0, half_h + abs(y) * rounding, V{});
    return {x - half_w, y - half_h, x + half_w, y + half_h};
  }

  // The integral of clamp(x) d clamp(y) along an edge, in the box [-a, a] x [-b, b].
  static CROWDNMS_INLINE V edge_integral(V x, V y, V end_y, V slope, V a, V b) {
    const V first_y = clamp(y, b), last_y = clamp(end_y, b), height = last_y - first_y;
    const V first_x = x + (first_y - y) * slope, last_x = x + (last_y - y) * slope;
    const V low = min(first_x, last_x), high = max(first_x, last_x);
    // The mean of clamp(x), weighed by lengths that are at least 0, so that nothing cancels.
    const V left = max(min(high, -a) - low, V{}), right = max(high - max(low, a), V{});
    const V from = clamp(low, a), to = clamp(high, a), length = left + (to - from) + right;
    const V sum = a * (right - left) + (to - from) * ((from + to) * T(0.5));
    const V mean = select(length > 0, clamp(sum / length, a), from);
    return select(height != 0, height * mean, V{});
  }

  // The sum of the integrals along the other's four edges. No case is special.
  CROWDNMS_INLINE V shared_area(const Rectangle& own, const Rectangle& other) const {
    const V a = own.half_w, b = own.half_h, p = other.half_w, q = other.half_h;
    const V dx = (other.x - own.x) + to_centre_ * (p - a);
    const V dy = (other.y - own.y) + to_centre_ * (q - b);
    const V x = dx * own.cos + dy * own.sin, y = dy * own.cos - dx * own.sin;
    const V sin = other.sin * own.cos - other.cos * own.sin;
    V cos = other.cos * own.cos + other.sin * own.sin;
    cos = select(sin == 0, clamp(cos * 2, splat(T(1))), cos);  // so that a duplicate has u = 1

    // Rounding would leave a little area to boxes that lie apart, and take some from one inside.
    const V c = abs(cos), s = abs(sin);
    const V apart_w = abs(x * cos + y * sin), reach_w = c * a + s * b;  // along the other's sides
    const V apart_h = abs(y * cos - x * sin), reach_h = s * a + c * b;
    const Mask<V> is_inside = (apart_w + reach_w <= p) & (apart_h + reach_h <= q);
    const Mask<V> touches = (abs(x) < a + (c * p + s * q)) & (abs(y) < b + (s * p + c * q)) &
                            (apart_w < p + reach_w) & (apart_h < q + reach_h);

    const V x1 = p * cos + q * sin, y1 = p * sin - q * cos;  // from its centre to two corners
    const V x2 = p * cos - q * sin, y2 = p * sin + q * cos;
    const V steepest = splat(T(1e30));
    const V along_h = clamp(-sin / cos, steepest), along_w = clamp(cos / sin, steepest);
    const V area = (edge_integral(x + x1, y + y1, y + y2, along_h, a, b) +
                    edge_integral(x - x1, y - y1, y - y2, along_h, a, b)) +
                   (edge_integral(x + x2, y + y2, y - y1, along_w, a, b) +
                    edge_integral(x - x2, y - y2, y + y1, along_w, a, b));
    return select(is_inside, a * b * 4, select(touches, area, V{}));
  }

  const bool is_ios_;
  const T to_centre_;                         // from (x, y), in half sides
  T *const table_, *const cos_, *const sin_;  // by row; the first has x, y and the half sides
};

}  // namespace crowdnms::CROWDNMS_ISA
