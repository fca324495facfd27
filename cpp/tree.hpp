// A packed tree over the ordered boxes. It answers two questions: which open box is best, and
// which boxes can that one hit.
//
//   row    a box's number in the caller's arrays     slot   its place in the order
//   pack   one vector of slots                       leaf   kLeaf slots; an entry of level 0
//   entry  the hull of the cores below it and their best score; it has kFanOut entries below it
#pragma once

#include "order.hpp"

namespace crowdnms::CROWDNMS_ISA {

#ifndef LEAF
#define LEAF 16
#endif
#ifndef FAN
#define FAN 5
#endif
#ifndef ROOT
#define ROOT 128
#endif

template <class T>
struct Pack {
  Boxes<T> boxes;
  Vec<T> score;  // -inf once the box is kept or dropped
  Vec<T> row;
};

template <class T>
struct Pick {
  T score;
  uint32_t row, slot;
};

template <class T>
class Tree {
  using V = Vec<T>;
  static constexpr uint32_t W = kLanes<T>;
  static constexpr T kClosed = -kInfinity<T>;
  static constexpr uint32_t kLeaf = LEAF, kPacks = kLeaf / W;
  static constexpr uint32_t kFanBits = FAN, kFanOut = 1 << kFanBits;
  static constexpr uint32_t kWidestTop = ROOT;  // one flat scan beats two levels up to here
  static constexpr uint32_t kLeavesPerPoll = 1 << 15;

 public:
  // `rows` must have room for kPadding more.
  static constexpr uint32_t kPadding = kLeaf;
  Tree(const Image<T>& image, const Rule& rule, uint32_t* rows, uint32_t size, Arena& arena,
       const Poll& poll)
      : shrink_(rule.shrink), poll_(poll) {
    classes_ = Sorter<T>(image, rule, rows, size, arena).sort();
    uint32_t leaves = (size + kLeaf - 1) / kLeaf;
    std::fill(rows + size, rows + leaves * kLeaf, rows[size - 1]);
    packs_ = arena.take<Pack<T>>(pack_count_ = leaves * kPacks);
    levels_[0] = Level(leaves, arena);
    fill_leaves(image, rule, rows, size);
    while (levels_[top_].size > kWidestTop) add_level(arena);
    top_span_ = {0, round_up(levels_[top_].size, W)};
  }

  uint32_t pack_count() const { return pack_count_; }
  const Pack<T>& pack(uint32_t number) const { return packs_[number]; }
  Boxes<T> box(uint32_t slot) const { return packs_[slot / W].boxes.repeat(slot % W); }

  // The best open box, the lowest row on a tie. Its score is -inf if there is none.
  CROWDNMS_INLINE Pick<T> best() const { return best_among(top_, top_span_); }

  // Calls visit(pack, its number, lanes of the same class) for each pack that the box in `slot`
  // may hit, its own included. With Rescore, `visit` may lower scores.
  template <bool Rescore, class Visit>
  CROWDNMS_INLINE void for_each_near(uint32_t slot, Visit visit) {
    if (classes_) {
      const Span span = classes_[slot];
      find<true>(box(slot).core(shrink_), span);
      visit_found<Rescore>(visit, [=](uint32_t pack) { return within(pack * W, span); });
    } else {
      find<false>(box(slot).core(shrink_), {});
      visit_found<Rescore>(visit, [](uint32_t) { return ~Mask<V>{}; });
    }
  }

 private:
  struct Level {
    Level() = default;
    Level(uint32_t entries, Arena& arena) : size(entries) {
      uint32_t padded = round_up(size, kFanOut);
      hulls = arena.take<Boxes<T>>(padded / W);
      best = arena.take<T>(padded);
      found = found_end = arena.take<uint32_t>(size + W);
      std::fill(hulls + size / W, hulls + padded / W, Boxes<T>::none());
      std::fill(best + size, best + padded, kClosed);
    }
    uint32_t size;
    Boxes<T>* hulls;
    T* best;
    Pick<T>* picks;               // the box that holds `best`; leaves look it up when asked
    uint32_t *found, *found_end;  // the entries that the last search reached
  };

  static uint32_t round_up(uint32_t n, uint32_t step) { return (n + step - 1) / step * step; }
  static Span children(uint32_t entry) { return {entry * kFanOut, (entry + 1) * kFanOut}; }
  static Mask<V> within(uint32_t first, Span span) {
    V at = iota<V>() + T(int32_t(first));
    return (at >= T(int32_t(span.begin))) & (at < T(int32_t(span.end)));
  }

  void fill_leaves(const Image<T> image, const Rule rule, const uint32_t* rows, uint32_t size) {
    const Level leaves = levels_[0];
    for (uint32_t leaf = 0; leaf < leaves.size; ++leaf) {
      Boxes<T> hull = Boxes<T>::none();
      V best = splat(kClosed);
      for (uint32_t number = leaf * kPacks; number < (leaf + 1) * kPacks; ++number) {
        const uint32_t* first = rows + number * W;
        auto row_of = [=](size_t lane) { return first[lane]; };
        // `max` drops a NaN that another thread may have written since the check.
        V score = max(read_scores(image, row_of), splat(kClosed));
        score = select(within(number * W, {0, size}), score, splat(kClosed));
        Boxes<T> boxes = read_boxes(image, rule, row_of);
        packs_[number] = {boxes, score, __builtin_convertvector(load<Vec<int32_t, W>>(first), V)};
        hull = hull.join(boxes.core(shrink_));
        best = max(best, score);
      }
      leaves.hulls[leaf / W].set(leaf % W, hull.hull());
      leaves.best[leaf] = highest(best)[0];
    }
  }

  void add_level(Arena& arena) {
    const Level& below = levels_[top_++];
    Level& level = levels_[top_] = Level((below.size + kFanOut - 1) / kFanOut, arena);
    level.picks = arena.take<Pick<T>>(level.size);
    for (uint32_t entry = 0; entry < level.size; ++entry) {
      Boxes<T> hull = Boxes<T>::none();
      for (uint32_t i = 0; i < kFanOut; i += W) hull = hull.join(below.hulls[(entry * kFanOut + i) / W]);
      level.hulls[entry / W].set(entry % W, hull.hull());
      refresh(top_, entry);
    }
  }

  CROWDNMS_INLINE void refresh(int depth, uint32_t entry) {
    Pick<T> pick = best_among(depth - 1, children(entry));
    levels_[depth].picks[entry] = pick;
    levels_[depth].best[entry] = pick.score;
  }

  CROWDNMS_INLINE Pick<T> best_among(int depth, Span span) const {
    const Level& level = levels_[depth];
    const T* scores = level.best + span.begin;
    V best = load<V>(scores);
    for (uint32_t i = W; i < span.size(); i += W) best = max(best, load<V>(scores + i));
    best = highest(best);
    Pick<T> pick{best[0], UINT32_MAX, 0};
    if (pick.score == kClosed) return pick;
    uint32_t tied[std::max(kWidestTop, kFanOut) + W], *end = tied;
    for (uint32_t i = 0; i < span.size(); i += W)
      end = append(end, span.begin + i, load<V>(scores + i) == best);
    auto holder = [&](uint32_t entry) { return depth ? level.picks[entry] : best_in_leaf(entry, best); };
    pick = holder(tied[0]);
    for (const uint32_t* entry = tied + 1; entry < end; ++entry) {
      Pick<T> other = holder(*entry);
      if (other.row < pick.row) pick = other;
    }
    return pick;
  }

  CROWDNMS_INLINE Pick<T> best_in_leaf(uint32_t leaf, V best) const {
    const Pack<T>* packs = packs_ + leaf * kPacks;
    uint32_t lanes = 0;
    for (uint32_t i = 0; i < kPacks; ++i) lanes |= bits(packs[i].score == best) << i * W;
    if (__builtin_expect(lanes & (lanes - 1), 0)) {
      V first = splat(kInfinity<T>);
      for (uint32_t i = 0; i < kPacks; ++i)
        first = min(first, select(packs[i].score == best, packs[i].row, first));
      first = lowest(first), lanes = 0;
      for (uint32_t i = 0; i < kPacks; ++i) lanes |= bits(packs[i].row == first) << i * W;
    }
    uint32_t lane = __builtin_ctz(lanes);
    return {best[0], uint32_t(int32_t(packs[lane / W].row[lane % W])), leaf * kLeaf + lane};
  }

  // Lists, level by level, the open entries whose hull meets `core`.
  template <bool Classes>
  CROWDNMS_INLINE void find(const Boxes<T> core, Span slots) {
    auto scan = [&](int depth, Span span, uint32_t* out) __attribute__((always_inline)) {
      const Boxes<T>* hulls = levels_[depth].hulls;
      const T* best = levels_[depth].best;
      if constexpr (Classes) {
        span.begin = std::max(span.begin, slots.begin / kLeaf >> depth * kFanBits);
        span.end = std::min(span.end, ((slots.end - 1) / kLeaf >> depth * kFanBits) + 1);
      }
      for (size_t vector = span.begin / W; vector * W < span.end; ++vector) {
        Mask<V> near = core.meets(hulls[vector]) & (load<V>(best + vector * W) > kClosed);
        if constexpr (Classes) near &= within(vector * W, span);
        out = append(out, vector * W, near);
      }
      return out;
    };
    levels_[top_].found_end = scan(top_, top_span_, levels_[top_].found);
    for (int depth = top_ - 1; depth >= 0; --depth) {
      const Level& above = levels_[depth + 1];
      uint32_t* out = levels_[depth].found;
      for (const uint32_t *entry = above.found, *end = above.found_end; entry < end; ++entry)
        out = scan(depth, children(*entry), out);
      levels_[depth].found_end = out;
    }
  }

  template <bool Rescore, class Visit, class SameClass>
  CROWDNMS_INLINE void visit_found(Visit visit, SameClass same_class) {
    const Level leaves = levels_[0];
    Pack<T>* packs = packs_;
    for (const uint32_t* found = leaves.found; found < leaves.found_end; ++found) {
      const size_t leaf = *found;
      V best;
      for (uint32_t i = 0; i < kPacks; ++i) {
        size_t number = leaf * kPacks + i;
        visit(packs[number], number, same_class(number));
        best = i ? max(best, packs[number].score) : packs[number].score;
      }
      if constexpr (Rescore) leaves.best[leaf] = highest(best)[0];
    }
    if constexpr (Rescore)
      for (int depth = 1; depth <= top_; ++depth)
        for (const uint32_t* entry = levels_[depth].found; entry < levels_[depth].found_end; ++entry)
          refresh(depth, *entry);
    unpolled_ += leaves.found_end - leaves.found;
    if (__builtin_expect(unpolled_ > kLeavesPerPoll, 0)) unpolled_ = 0, poll_();
  }

  T shrink_;
  const Poll& poll_;
  const Span* classes_;
  Pack<T>* packs_;
  uint32_t pack_count_;
  Level levels_[8];  // enough for kMaxBoxes
  int top_ = 0;
  Span top_span_;
  size_t unpolled_ = 0;
};

}  // namespace crowdnms::CROWDNMS_ISA
