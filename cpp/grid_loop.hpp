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
    if (!suits_grid(rule_) || size < least + W || size > most_for_grid(image_)) return false;
    const std::optional<T> aspect = typical_aspect(rows, size);
    if (!aspect) return false;
    auto* items = arena_.take<Keyed<Bits<T>>>(2 * size);
    for (uint32_t at = 0; at < size; ++at) items[at] = {rank_of(image_.scores[rows[at]]), rows[at]};
    sort_by_key(items, items + size, size);
    std::fill_n(items + size, W, items[0]);
    sure = arena_.take<uint32_t>(size), unsure = is_shared ? arena_.take<uint32_t>(size) : nullptr;
    Grid<T> grid(rule_, *aspect, size, std::min<int64_t>(size / 4, limit), arena_);
    std::optional<Grid<T>> doubts;
    if (is_shared) doubts.emplace(rule_, *aspect, size, size / 16, arena_);

    for (uint32_t first = 0, step = kGroup; first < size && sure_count < limit;) {
      uint32_t places[Grid<T>::kMostTested + W], group[kGroup];
      const auto* next = items + first;
      step = std::min(step, size - first);
      auto row_at = [=](size_t at) { return next[at].row; };
      const uint32_t unhit = grid.list_unhit(image_, rule_, row_at, step, places);
      const uint32_t count = std::min(unhit, kGroup);
      for (uint32_t at = 0; at < kGroup; ++at) group[at] = row_at(at < count ? places[at] : 0);
      first += unhit > kGroup ? places[kGroup] : step;
      // The next step should nearly fill a group too.
      step = std::min(step * (kGroup - 4) / (unhit + 1) / W * W + W, Grid<T>::kMostTested);
      if (!count) continue;

      uint32_t doubted = 0;
      if (doubts) {
        auto member = [&](size_t at) { return group[at]; };
        doubted = ~0u;
        for (uint32_t i = doubts->list_unhit(image_, rule_, member, count, places); i--;)
          doubted ^= uint32_t(!is_shared[group[places[i]]]) << places[i];
      }
      Group blocks;
      uint32_t hitters[kGroup], winners = 0, waiting = 0;
      compare(group, blocks, hitters);
      for (uint32_t at = 0; at < count; ++at) {
        const uint32_t bit = uint32_t(!(hitters[at] & winners)) << at;
        const bool waits = doubts && ((doubted & bit) | (hitters[at] & waiting));
        (waits ? waiting : winners) |= bit;
      }
      for (uint32_t rest = winners; rest && sure_count < limit; rest &= rest - 1)
        sure[sure_count++] = group[__builtin_ctz(rest)];
      for (uint32_t rest = waiting; rest; rest &= rest - 1)
        unsure[unsure_count++] = group[__builtin_ctz(rest)];
      if (first == size) break;
      grid.file(blocks, winners);
      if (waiting) doubts->file(blocks, waiting);
      if (grid.gave_up() || (doubts && doubts->gave_up())) return false;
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
