// One box for each group of rows. Both take and give boxes in the caller's format.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "engine.hpp"

namespace crowdnms {

template <class T>
std::array<T, 2> ends_of(const T* box, int axis, int box_format) {
  const T point = box[axis], other = box[axis + 2];
  if (box_format == kCxcywh) return {point - other / 2, point + other / 2};
  return {point, box_format == kXywh ? point + other : other};
}

// Sums are taken from the leader's box and score, so that they stay small and a lone box is exact.
template <class T>
void average_groups(const Image<T>& image, const Kept<T>& kept, int64_t count, T* out) {
  std::vector<std::array<double, 5>> sums(count);
  for (size_t row = 0; row < image.size; ++row) {
    const int64_t group = kept.groups[row];
    if (group < 0) continue;
    const T *box = image.boxes + 4 * row, *leader = image.boxes + 4 * kept.rows[group];
    const double best = kept.scores[group], weight = best > 0 ? image.scores[row] / best : 1;
    for (int side = 0; side < 4; ++side)
      sums[group][side] += weight * (double(box[side]) - leader[side]);
    sums[group][4] += weight;
  }
  for (int64_t group = 0; group < count; ++group)
    for (int side = 0; side < 4; ++side)
      *out++ = image.boxes[4 * kept.rows[group] + side] + sums[group][side] / sums[group][4];
}

template <class T>
void unite_groups(const Image<T>& image, int box_format, const Kept<T>& kept, int64_t count,
                  T* out) {
  auto ends = [&](size_t row, int axis) {
    return ends_of(image.boxes + 4 * row, axis, box_format);
  };
  std::vector<std::array<T, 2>> hulls(2 * count);
  for (int64_t at = 0; at < 2 * count; ++at) hulls[at] = ends(kept.rows[at / 2], at % 2);
  for (size_t row = 0; row < image.size; ++row) {
    for (int axis = 0; axis < 2 && kept.groups[row] >= 0; ++axis) {
      auto [low, high] = ends(row, axis);
      auto& hull = hulls[2 * kept.groups[row] + axis];
      hull = {std::min(hull[0], low), std::max(hull[1], high)};
    }
  }
  for (int64_t at = 0; at < 2 * count; ++at) {
    const auto [low, high] = hulls[at];
    const T* own = image.boxes + 4 * kept.rows[at / 2] + at % 2;
    T* to = out + at / 2 * 4 + at % 2;
    to[0] = box_format == kCxcywh ? low / 2 + high / 2 : low;
    to[2] = box_format == kXyxy ? high : high - low;
    // To corners and back would round a box that did not grow.
    if (hulls[at] == ends(kept.rows[at / 2], at % 2)) to[0] = own[0], to[2] = own[2];
  }
}

}  // namespace crowdnms
