// The loop of a hard run on many boxes of one class. Scores never change there, so it sorts them
// once, and asks a grid which boxes the kept ones hit.
#pragma once

#include <optional>

#include "grid.hpp"
#include "math.hpp"
#include "ranking.hpp"

namespace crowdnms::CROWDNMS_ISA {

// Below this gate a box can hit others so far away that the tree is faster.
inline bool suits_grid(const Rule& rule) {
  return rule.kind == kHard && rule.metric == kIou && rule.gate >= 0.4;
}

// More would not fit in the cache.
template <class T>
uint32_t most_for_grid(const Image<T>& image) {
  return 96 * image.region_size;
}

template <class T>
class GridLoop {
  using V = Vec<T>;
  using Group = typename Grid<T>::Group;
  static constexpr uint32_t W = kLanes<T>, kGroup = Grid<T>::kGroupSize;

 public:
  GridLoop(const Image<T>& image, const Rule& rule, Arena& arena)
      : image_(image), rule_(rule), arena_(arena) {}

  // The picks, in order. An unsure one is as in `Loop::doubt`.
  uint32_t *sure = nullptr, *unsure = nullptr;
  uint32_t sure_count = 0, unsure_count = 0;

  // False if the tree must do it. `rows` ascend. `is_shared`, by row, may be null.
  bool run(const uint32_t* rows, uint32_t size, int64_t limit, const bool* is_shared = nullptr) {
    const uint32_t least = image_.region_size * sizeof(T) / 8;  // below it the tree is as fast
    if (image_.measure) return false;
    if (!suits_grid(rule_) || size < least + W || size > most_for_grid(image_)) return false;
    const std::optional<T> aspect = typical_aspect(rows, size);
    if (!aspect) return false;
    auto* items = arena_.take<Keyed<Bits<T>>>(2 * size);
    for (uint32_t at = 0; at < size; ++at) items[at] = {rank_of(image_.scores[rows[at]]), rows[at]};
    sort_by_key(items, items + size, size);
    std::fill_n(items + size, W, items[0]);
    sure = arena_.take<uint32_t>(size), unsure = is_shared ? arena_.take<uint32_t>(size) : nullptr;
    Grid<T> grid(rule_, *aspect, size, std::min<int64_t>(size / 4, limit), arena_);
    std::optional<Grid<T>> unsure_grid;
    if (is_shared) unsure_grid.emplace(rule_, *aspect, size, size / 16, arena_);

    for (uint32_t first = 0, step = kGroup; first < size && sure_count < limit;) {
      if (grid.gave_up() || (unsure_grid && unsure_grid->gave_up())) return false;
      uint32_t places[Grid<T>::kMostTested + W], group[kGroup];
      const auto* next = items + first;
      step = std::min(step, size - first);
      auto row_at = [=](size_t at) { return next[at].row; };
      const uint32_t unhit = grid.list_unhit(image_, rule_, row_at, step, places);
      const uint32_t count = std::min(unhit, kGroup);
      for (uint32_t at = 0; at < kGroup; ++at) group[at] = row_at(at < count ? places[at] : 0);
      first += unhit > kGroup ? places[kGroup] : step;
      // At this rate of unhit boxes, so many nearly fill the next group.
      const uint32_t enough = step * (kGroup - 4) / (unhit + 1);
      step = std::min(enough / W * W + W, Grid<T>::kMostTested);
      if (!count) continue;

      // A bit for each member. It can be sure only if it is not shared and no unsure pick hits it.
      uint32_t may_be_sure = 0, sure_bits = 0, unsure_bits = 0;
      if (unsure_grid) {
        auto member = [&](size_t at) { return group[at]; };
        for (uint32_t i = unsure_grid->list_unhit(image_, rule_, member, count, places); i--;)
          may_be_sure |= uint32_t(!is_shared[group[places[i]]]) << places[i];
      }
      Group blocks;
      uint32_t hitters[kGroup];
      compare(group, blocks, hitters);
      for (uint32_t at = 0; at < count; ++at) {
        const uint32_t pick = uint32_t(!(hitters[at] & sure_bits)) << at;
        const bool is_unsure = unsure_grid && ((pick & ~may_be_sure) | (hitters[at] & unsure_bits));
        (is_unsure ? unsure_bits : sure_bits) |= pick;
      }
      for (uint32_t rest = sure_bits; rest && sure_count < limit; rest &= rest - 1)
        sure[sure_count++] = group[__builtin_ctz(rest)];
      for (uint32_t rest = unsure_bits; rest; rest &= rest - 1)
        unsure[unsure_count++] = group[__builtin_ctz(rest)];
      if (first == size) break;
      grid.file(blocks, sure_bits);
      if (unsure_bits) unsure_grid->file(blocks, unsure_bits);
    }
    return true;
  }

 private:
  // Reads a group. Bit j of hitters[i], for j < i, tells whether box j hits box i.
  CROWDNMS_INLINE void compare(const uint32_t* group, Group& blocks, uint32_t* hitters) const {
    for (uint32_t own = 0; own < kGroup / W; ++own) {
      auto row_of = [=](size_t lane) { return group[own * W + lane]; };
      const V n_t = splat(T(rule_.gate));
      blocks.gates[own] = rule_.adaptive_gate ? max(gather(image_.density, row_of), n_t) : n_t;
      blocks.boxes[own] = read_boxes(image_, rule_, row_of);
      for (uint32_t lane = 0; lane < W; ++lane) {
        const Boxes<T> box = blocks.boxes[own].repeat(lane);
        uint32_t found = 0;
        for (uint32_t other = 0; other <= own; ++other)
          found |= lanes_that_hit(blocks.boxes[other], blocks.gates[other], box, box.area())
                   << other * W;
        hitters[own * W + lane] = found;
      }
    }
  }

  // From a sample. Nothing for a few large piles, which the tree takes without a sort.
  std::optional<T> typical_aspect(const uint32_t* rows, uint32_t size) const {
    uint32_t sample[kGroup], hitters[kGroup], pairs = 0;
    Group blocks;
    for (uint32_t i = 0; i < kGroup; ++i) sample[i] = sample_of(rows, size, i);
    compare(sample, blocks, hitters);
    for (uint32_t i = 0; i < kGroup; ++i) pairs += __builtin_popcount(hitters[i] & ((1u << i) - 1));
    const uint64_t pile = uint64_t(pairs) * size / (kGroup * (kGroup - 1) / 2);
    if (pairs >= 4 && pile >= 64) return {};
    V logs{};
    for (const Boxes<T>& box : blocks.boxes) {
      const V aspect = select(box.area() > 0, box.width() / box.height(), splat(T(1)));
      logs += log(min(max(aspect, splat(T(1e-4))), splat(T(1e4))));
    }
    return std::exp(total(logs)[0] / kGroup);
  }

  const Image<T> image_;
  const Rule rule_;
  Arena& arena_;
};

}  // namespace crowdnms::CROWDNMS_ISA
