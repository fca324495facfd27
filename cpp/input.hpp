// Reads and checks the caller's rows.
#pragma once

#include <algorithm>

#include "boxes.hpp"
#include "engine.hpp"

namespace crowdnms::CROWDNMS_ISA {

// For each mask of up to eight lanes, the set lanes in order and their number.
struct SetLanes {
  uint32_t lanes[256][8] = {};
  uint8_t count[256] = {};
  constexpr SetLanes() {
    for (int mask = 0; mask < 256; ++mask)
      for (int lane = 0; lane < 8; ++lane)
        if (mask >> lane & 1) lanes[mask][count[mask]++] = lane;
  }
};
alignas(64) inline constexpr SetLanes kSetLanes;

// Appends first + i for each set lane i, without a branch. It writes a whole vector.
template <class M>
CROWDNMS_INLINE uint32_t* append(uint32_t* out, uint32_t first, M mask) {
  uint32_t set = bits(mask);
  store(out, load<Vec<uint32_t, EachLane<M>::size()>>(kSetLanes.lanes[set]) + first);
  return out + kSetLanes.count[set];
}

template <class T, class RowOf>
CROWDNMS_INLINE Boxes<T> read_boxes(const Image<T>& image, const Rule& rule, RowOf row_of) {
  Boxes<T> b = gather4(image.boxes, row_of);
  if (rule.box_format == kXywh) b = {b.x1, b.y1, b.x1 + b.x2, b.y1 + b.y2};
  if (rule.box_format == kCxcywh) {
    Vec<T> half_w = b.x2 * T(0.5), half_h = b.y2 * T(0.5);
    b = {b.x1 - half_w, b.y1 - half_h, b.x1 + half_w, b.y1 + half_h};
  }
  if (rule.allow_inverted) {
    // Without area it hits nothing. Adding x - x keeps an infinity visible, as NaN.
    b.x2 = max(b.x1, b.x2) + (b.x2 - b.x2);
    b.y2 = max(b.y1, b.y2) + (b.y2 - b.y2);
  }
  return b;
}

template <class T, class RowOf>
CROWDNMS_INLINE Vec<T> read_scores(const Image<T>& image, RowOf row_of) {
  return image.scores ? gather(image.scores, row_of) : Vec<T>{};
}

struct OpenRows {
  int64_t size;    // or kBadValue
  bool lack_area;  // some row may
};

// Lists the rows that take part.
template <class T>
OpenRows list_open_rows(const Image<T> image, const Rule rule, uint32_t* rows) {
  using V = Vec<T>;
  const V least_score = splat(rule.kind == kHard ? -kInfinity<T> : T(0));
  const V score_floor = splat(T(rule.score_floor));
  uint32_t* out = rows;
  Mask<V> bad{}, lack_area{};
  auto check = [&](uint32_t first, auto row_of, Mask<V> present) __attribute__((always_inline)) {
    Boxes<T> b = read_boxes(image, rule, row_of);
    V score = read_scores(image, row_of);
    V zero = score * 0;  // stays 0 while all that is folded in is finite
    Mask<V> good = (score >= least_score) & (min(b.width(), b.height()) >= 0) &
                   (b.area() <= std::numeric_limits<T>::max() / 2);
    if (image.density) {
      V density = gather(image.density, row_of);
      zero *= density;
      good &= density <= 1;
    }
    if (rule.kind == kMa) zero *= gather(image.count, row_of);
    if (rule.kind == kNoh) {
      Boxes<T> nearby = gather4(image.nearby, row_of);
      zero = zero * nearby.x1 * nearby.y1 * nearby.x2 * nearby.y2;
    }
    if (image.angles) {
      V angle = gather(image.angles, row_of);
      good &= max(angle, -angle) <= T(kMaxAngle);
    }
    good &= zero == 0;
    bad |= ~good & (score != -kInfinity<T>);
    good &= present & (score > score_floor);
    if (image.thresholds) good &= score > gather(image.thresholds, row_of);
    lack_area |= good & (b.area() == 0);
    out = append(out, first, good);
  };
  size_t first = 0;
  for (; first + kLanes<T> <= image.size; first += kLanes<T>)
    check(first, [=](size_t lane) { return first + lane; }, ~Mask<V>{});
  if (first < image.size) {
    auto row_of = [&](size_t lane) { return std::min<size_t>(first + lane, image.size - 1); };
    check(first, row_of, iota<V>() < T(image.size - first));
  }
  return {rule.check_values && bits(bad) ? kBadValue : out - rows, bits(lack_area) != 0};
}

// Successive numbers spread evenly over the rows, in step with no pattern that these may have.
inline uint32_t sample_of(const uint32_t* rows, uint32_t size, uint32_t number) {
  return rows[uint64_t(number * 0x9e3779b9u) * size >> 32];
}

// Calls visit(position, the boxes from there on, how many of them are among the rows).
template <class T, class Visit>
CROWDNMS_INLINE void for_each_vector(const Image<T> image, const Rule rule, const uint32_t* rows,
                                     uint32_t size, Visit visit) {
  uint32_t at = 0;
  for (; at + kLanes<T> <= size; at += kLanes<T>)
    visit(at, read_boxes(image, rule, [=](size_t lane) { return rows[at + lane]; }), kLanes<T>);
  auto row_of = [=](size_t lane) { return rows[std::min<size_t>(at + lane, size - 1)]; };
  if (at < size) visit(at, read_boxes(image, rule, row_of), size - at);
}

}  // namespace crowdnms::CROWDNMS_ISA
