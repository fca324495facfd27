// Finds the candidates in a one-stage head's scores. Memory is the limit, so baseline SIMD does.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.hpp"

namespace crowdnms::baseline {

template <class T>
struct Candidate {
  int64_t anchor, label;
  T score;
};

// Calls found(i) for each value that is above the threshold or NaN. Few are.
template <class T, class Found>
void for_each_above(const T* values, size_t size, T threshold, Found found) {
  constexpr size_t W = kLanes<T>, kBlock = 4 * W;
  const Vec<T> limit = splat(threshold);
  size_t begin = 0;
  for (; begin + kBlock <= size; begin += kBlock) {
    __builtin_prefetch(values + begin + 512);
    auto above = [&](size_t i) { return ~(load<Vec<T>>(values + begin + i * W) <= limit); };
    if (__builtin_expect(!bits(above(0) | above(1) | above(2) | above(3)), 1)) continue;
    uint32_t lanes = 0;
    for (size_t i = 0; i < 4; ++i) lanes |= bits(above(i)) << i * W;
    for (; lanes; lanes &= lanes - 1) found(begin + __builtin_ctz(lanes));
  }
  for (; begin < size; ++begin)
    if (!(values[begin] <= threshold)) found(begin);
}

// One image's [anchors, classes] scores, read in memory order: one of the two strides must be 1.
// The result is ordered by anchor, then label. A NaN wins its anchor, so that NMS gets to report
// it.
template <class T>
std::vector<Candidate<T>> find_candidates(const T* scores, int64_t anchors, int64_t classes,
                                          int64_t anchor_stride, int64_t class_stride, T threshold,
                                          bool multi_label) {
  std::vector<Candidate<T>> found;
  std::vector<uint32_t> place(multi_label ? 0 : anchors);  // in `found`, from 1
  auto add = [&](int64_t anchor, int64_t label) {
    const Candidate<T> next{anchor, label, scores[anchor * anchor_stride + label * class_stride]};
    if (multi_label || !place[anchor]) {
      found.push_back(next);
      if (!multi_label) place[anchor] = found.size();
    } else if (auto& best = found[place[anchor] - 1];
               next.score > best.score || next.score != next.score) {
      best = next;
    }
  };
  if (class_stride == 1) {
    for (int64_t anchor = 0; anchor < anchors; ++anchor)
      for_each_above(scores + anchor * anchor_stride, classes, threshold,
                     [&](size_t label) { add(anchor, label); });
    return found;
  }
  for (int64_t label = 0; label < classes; ++label)
    for_each_above(scores + label * class_stride, anchors, threshold,
                   [&](size_t anchor) { add(anchor, label); });
  std::stable_sort(found.begin(), found.end(),
                   [](auto& a, auto& b) { return a.anchor < b.anchor; });
  return found;
}

}  // namespace crowdnms::baseline
