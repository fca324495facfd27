// Kept boxes, filed so that one cell holds all that can hit a given box. docs/architecture.md says
// why one is enough.
//
//   level  boxes whose areas are within a factor of 4; the size of its cells follows theirs
//   zone   where the centre of a box must lie for a kept box to hit it
//   block  one vector of kept boxes. A cell is a chain of them, and cells share a chain by hashing
#pragma once

#include <cmath>

#include "arena.hpp"
#include "input.hpp"

namespace crowdnms::CROWDNMS_ISA {

// The lanes of `kept` that hit `box`, at gates above 0.
template <class T>
CROWDNMS_INLINE uint32_t lanes_that_hit(const Boxes<T>& kept, Vec<T> gates, const Boxes<T>& box,
                                        Vec<T> area) {
  return bits(box.overlap(kept.intersection(box), kept.area(), area, false) >= gates);
}

// Its loops run over lists, since a branch on each box would often be mispredicted.
template <class T>
class Grid {
  using V = Vec<T>;
  static constexpr uint32_t W = kLanes<T>, kMostPending = 512;
  // Lanes: 8 at first for each filed box, and at most 6 more for each tested one.
  static constexpr uint32_t kFirstLanes = 8, kMoreLanes = 6;
  // For each box so far, in blocks after its first. The tree would be faster than more.
  static constexpr int64_t kMostTests = 256 / W;
  using Ints = Vec<int32_t, W>;
  using Words = Vec<uint32_t, W>;
  using Floats = Vec<float, W>;

 public:
  static constexpr uint32_t kMostTested = 256, kGroupSize = 32;

  struct Group {
    Boxes<T> boxes[kGroupSize / W];
    V gates[kGroupSize / W];
  };

  // `aspect` is a typical width over height. `size` boxes will be tested, and about `filed` filed.
  Grid(const Rule& rule, T aspect, uint32_t size, uint32_t filed, Arena& arena)
      : gate_(rule.gate * (1 - 1e-4)),  // the slack covers all rounding
        x_scale_(gate_ / std::sqrt(aspect)),
        y_scale_(gate_ * std::sqrt(aspect)),
        chains_(1 << (31 - __builtin_clz(filed * kFirstLanes / W + 16))),
        used_(chains_),
        room_(chains_ + size * kMoreLanes / W + kMostPending),
        tests_left_(size * kMostTests / 4),
        blocks_(arena.take<Boxes<T>>(room_)),
        gates_(rule.adaptive_gate ? arena.take<V>(room_) : nullptr),
        links_(arena.take<int32_t>(room_)),
        next_slots_(arena.take<uint32_t>(chains_)) {
    for (uint32_t chain = 0; chain < chains_; ++chain) start_block(chain, chain);
  }

  // Slivers, specks or long chains made it stop filing, so it may now miss a hit.
  bool gave_up() const { return tests_left_ < 0; }

  // Lists those of `size` rows that no filed box hits, by position. Returns their number.
  template <class RowAt>
  uint32_t list_unhit(const Image<T>& image, const Rule& rule, RowAt row_at, uint32_t size,
                      uint32_t* places) {
    T x1[kMostTested], y1[kMostTested], x2[kMostTested], y2[kMostTested], area[kMostTested];
    int32_t next[kMostTested + W];  // the block to try: 0 if none is left, and negative once hit
    for (uint32_t at = 0; at < size; at += W) {
      const Boxes<T> b = read_boxes(image, rule, [&](size_t lane) { return row_at(at + lane); });
      const Ints level = level_of(b.area());
      const Ints x = step_of(b.x1 * T(0.5) + b.x2 * T(0.5), level, x_scale_);
      const Ints y = step_of(b.y1 * T(0.5) + b.y2 * T(0.5), level, y_scale_);
      store(x1 + at, b.x1), store(y1 + at, b.y1), store(x2 + at, b.x2), store(y2 + at, b.y2);
      store(area + at, b.area());
      store(next + at, chain_of(level, x, y));
    }
    store(next + size, Ints{} - 1);
    tests_left_ += size * kMostTests;
    auto test = [&, blocks = blocks_, gates = gates_, links = links_,
                 n_t = splat(T(rule.gate))](size_t at) __attribute__((always_inline)) {
      const Boxes<T> box{splat(x1[at]), splat(y1[at]), splat(x2[at]), splat(y2[at])};
      const uint32_t block = next[at];
      const int32_t hits =
          lanes_that_hit(blocks[block], gates ? gates[block] : n_t, box, splat(area[at]));
      next[at] =
          links[block] - (hits << 23);  // negative if any hits: no block has so high a number
    };
    auto list = [&](auto is_wanted) __attribute__((always_inline)) {
      uint32_t* end = places;
      for (uint32_t at = 0; at < size; at += W)
        end = append(end, at, is_wanted(load<Ints>(next + at)));
      return uint32_t(end - places);
    };
    for (uint32_t at = 0; at < size; ++at) test(at);
    while (const uint32_t count = list([](Ints block) { return block > 0; })) {
      for (uint32_t i = 0; i < count; ++i) test(places[i]);
      tests_left_ -= count;
    }
    return list([](Ints block) { return block == 0; });
  }

  // Files box i of `group` in every cell that its zone meets, if bit i of `chosen` is set.
  void file(const Group& group, uint32_t chosen) {
    uint32_t entries[kMostPending], places[kMostPending], *end = places, written = 0;
    for (uint32_t first = 0; first < kGroupSize && chosen >> first; first += W) {
      const Boxes<T> boxes = group.boxes[first / W];
      const Boxes<T> zone =
          boxes.core(1 - 1 / (2 * gate_));  // 1 / gate - 1 of its width and height
      const Ints number = iota<Ints>() + int32_t(first);
      Ints in_level = ((Words{} + chosen) >> (Words)number & 1) != 0;
      in_level &= __builtin_convertvector(boxes.area() > 0, Ints);
      if (bits(in_level) & ~bits(boxes.is_sizeable())) tests_left_ = -1;
      const Ints last_level = level_of(boxes.area() / gate_);
      for (Ints level = level_of(boxes.area() * gate_); bits(in_level); level += 1) {
        const Ints left = step_of(zone.x1, level, x_scale_);
        const Ints right = step_of(zone.x2, level, x_scale_);
        const Ints bottom = step_of(zone.y2, level, y_scale_);
        Ints x = left, y = step_of(zone.y1, level, y_scale_);
        for (Ints in_zone = in_level; bits(in_zone); in_zone &= y <= bottom) {
          if (written == kMostPending) {
            add(group, entries, places, end - places);
            if (gave_up()) return;
            end = places, written = 0;
          }
          store(entries + written, chain_of(level, x, y) * kGroupSize + (Words)number);
          end = append(end, written, in_zone);
          written += W;
          const Ints is_row_done = x >= right;  // -1 if so
          x = is_row_done ? left : x + 1;
          y -= is_row_done;
        }
        in_level &= level < last_level;
      }
    }
    add(group, entries, places, end - places);
  }

 private:
  // These two never fall as their first argument rises, which is all that exactness needs.
  static CROWDNMS_INLINE Ints level_of(V area) {
    area = min(max(area, splat(T(1e-30))), splat(T(1e30)));
    return (Ints) __builtin_convertvector(area, Floats) >> 24;  // half of a float's exponent
  }
  static CROWDNMS_INLINE Ints step_of(V position, Ints level, T scale) {
    const Ints bits_of_power = (127 + 63 - level) << 23;  // the float 2^(63 - level)
    const V per_side = __builtin_convertvector((Floats)bits_of_power, V);
    const V steps = position * (per_side * scale);
    return __builtin_convertvector(min(max(steps, splat(T(-1e9))), splat(T(1e9))), Ints);
  }

  CROWDNMS_INLINE Words chain_of(Ints level, Ints x, Ints y) const {
    // Rows of cells start 0.618 of the table apart, the golden ratio, which spreads them evenly.
    const uint32_t row_stride = chains_ * 40503ull >> 16 | 1;
    const Words row = (Words)y + (Words)level * 89;  // any offset keeps the levels apart
    return ((Words)x + row * row_stride) & (chains_ - 1);
  }

  CROWDNMS_INLINE void start_block(uint32_t chain, uint32_t block) {
    blocks_[block] = Boxes<T>::none();
    if (gates_) gates_[block] = V{};
    links_[block] = 0;
    next_slots_[chain] = block * W;
  }

  // An entry is a chain and a box of `group`. One loop for all three steps would be slower: each
  // store would wait for its address.
  void add(const Group& group, uint32_t* entries, uint32_t* places, uint32_t count) {
    if (used_ + count > room_) tests_left_ = -1;
    if (gave_up()) return;
    for (uint32_t i = 0; i < count; ++i) places[i] = entries[places[i]];
    Boxes<T>* blocks = blocks_;
    V* gates = gates_;
    uint32_t *slots = entries, *next_slots = next_slots_;
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t chain = places[i] / kGroupSize, slot = next_slots[chain]++;
      slots[i] = slot;
      if (__builtin_expect(slot % W < W - 1, 1)) continue;
      links_[slot / W] = used_;
      start_block(chain, used_++);
    }
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t member = places[i] % kGroupSize, lane = member % W, to = slots[i] % W;
      const Boxes<T>& from = group.boxes[member / W];
      const T x1 = from.x1[lane], y1 = from.y1[lane], x2 = from.x2[lane], y2 = from.y2[lane];
      Boxes<T>& block = blocks[slots[i] / W];
      block.x1[to] = x1, block.y1[to] = y1, block.x2[to] = x2, block.y2[to] = y2;
      if (gates) gates[slots[i] / W][to] = group.gates[member / W][lane];
    }
  }

  const T gate_, x_scale_, y_scale_;
  const uint32_t chains_;  // a power of two; each starts at the block of its number
  uint32_t used_;
  const uint32_t room_;
  int64_t tests_left_;
  Boxes<T>* const blocks_;
  V* const gates_;        // only where each box has its own
  int32_t* const links_;  // each block's successor, or 0
  uint32_t* const next_slots_;
};

}  // namespace crowdnms::CROWDNMS_ISA
