// A packed tree over the ordered boxes. It answers two questions: which open box is best, and
// which boxes can that one hit.
//
//   row    a box's number in the caller's arrays     slot   its place in the order
//   pack   one vector of slots                       leaf   kLeaf slots; an entry of level 0
//   entry  the hull of the cores below it and their best score; it has kFanOut entries below it
#pragma once

#include "bitset.hpp"
#include "order.hpp"

namespace crowdnms::CROWDNMS_ISA {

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
  static constexpr uint32_t kLeaf = 16, kPacks = kLeaf / W;
  static constexpr uint32_t kFanBits = 5, kFanOut = 1 << kFanBits;
  static constexpr uint32_t kMostWithoutLevels = 16 * W;  // so few are quicker to scan whole
  static_assert(kMostWithoutLevels <= BitSet::kCapacity);
  static constexpr int kMaxLevels = 5;  // enough for kMaxBoxes
  static constexpr uint32_t kLeavesPerPoll = 1 << 15;

 public:
  // `rows` must be ascending, with room for kPadding more. It is left in slot order.
  static constexpr uint32_t kPadding = kLeaf;
  Tree(const Image<T>& image, const Rule& rule, uint32_t* rows, uint32_t size, Arena& arena,
       const Poll& poll)
      : shrink_(rule.shrink), poll_(poll) {
    const bool is_flat = size <= kMostWithoutLevels && !image.classes;
    if (!is_flat) classes_ = Sorter<T>(image, rule, rows, size, arena).sort();
    const uint32_t slots = round_up(size, is_flat ? W : kLeaf);
    std::fill(rows + size, rows + slots, rows[size - 1]);
    packs_ = arena.take<Pack<T>>(pack_count_ = slots / W);
    fill_packs(image, rule, rows, size);
    if (is_flat) return;
    add_leaves(arena);
    while (levels_[top_].size > BitSet::kCapacity) add_level(arena);
    top_span_ = {0, levels_[top_].size};
  }

  uint32_t pack_count() const { return pack_count_; }
  Boxes<T> box(uint32_t slot) const { return packs_[slot / W].boxes.repeat(slot % W); }

  // The best open box, the lowest row on a tie. Its score is -inf if there is none.
  CROWDNMS_INLINE Pick<T> best() const {
    if (top_ >= 0) return best_among(top_, top_span_);
    const V best = highest(flat_best_);
    if (best[0] == kClosed) return {kClosed, 0, 0};
    auto holds = [&](size_t slot) { return packs_[slot / W].score == best; };
    return pick_at(BitSet(0, pack_count_ * W, holds).pop(), best);  // slots are in row order
  }

  // Calls visit(pack, its number, lanes of the same class) for each pack that the box in `slot`
  // may hit, its own included. With Rescore, `visit` may lower scores.
  template <bool Rescore, class Visit>
  CROWDNMS_INLINE void for_each_near(uint32_t slot, Visit visit) {
    if (top_ < 0) {
      flat_best_ = visit_packs<false>(0, pack_count_, {}, visit);
      return;
    }
    const Boxes<T> core = box(slot).core(shrink_);
    if (classes_) {
      search<Rescore, true>(core, classes_[slot], visit);
    } else {
      search<Rescore, false>(core, {}, visit);
    }
  }

 private:
  struct Level {
    Level() = default;
    Level(uint32_t entries, Arena& arena) : size(entries) {
      uint32_t padded = round_up(size, kFanOut);
      hulls = arena.take<Boxes<T>>(padded / W);
      best = arena.take<T>(padded);
      found = arena.take<uint32_t>(size + W);
      std::fill(hulls + size / W, hulls + padded / W, Boxes<T>::none());
      std::fill(best + size, best + padded, kClosed);
    }
    uint32_t size;
    Boxes<T>* hulls;
    T* best;
    Pick<T>* picks;   // the box that holds `best`; leaves look it up when asked
    uint32_t* found;  // the entries that the last search reached
  };

  static uint32_t round_up(uint32_t n, uint32_t step) { return (n + step - 1) / step * step; }
  static Span children(uint32_t entry) { return {entry * kFanOut, (entry + 1) * kFanOut}; }
  static Mask<V> within(uint32_t first, Span span) {
    V at = iota<V>() + T(int32_t(first));
    return (at >= T(int32_t(span.begin))) & (at < T(int32_t(span.end)));
  }

  void fill_packs(const Image<T> image, const Rule rule, const uint32_t* rows, uint32_t size) {
    V best = splat(kClosed);
    for (Pack<T>*pack = packs_, *end = pack + pack_count_; pack < end; ++pack, rows += W) {
      auto row_of = [=](size_t lane) { return rows[lane]; };
      // `max` drops a NaN that another thread may have written since the check.
      V score = max(read_scores(image, row_of), splat(kClosed));
      score = select(iota<V>() < T(int32_t(size)), score, splat(kClosed));
      *pack = {read_boxes(image, rule, row_of), score,
               __builtin_convertvector(load<Vec<int32_t, W>>(rows), V)};
      best = max(best, score), size -= W;
    }
    flat_best_ = best;
  }

  void add_leaves(Arena& arena) {
    const Level leaves = levels_[top_ = 0] = Level(pack_count_ / kPacks, arena);
    const Pack<T>* pack = packs_;
    for (uint32_t leaf = 0; leaf < leaves.size; ++leaf) {
      Boxes<T> hull = Boxes<T>::none();
      V best = splat(kClosed);
      for (uint32_t i = 0; i < kPacks; ++i, ++pack)
        hull = hull.join(pack->boxes.core(shrink_)), best = max(best, pack->score);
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
      for (uint32_t i = 0; i < kFanOut; i += W)
        hull = hull.join(below.hulls[(entry * kFanOut + i) / W]);
      level.hulls[entry / W].set(entry % W, hull.hull());
      refresh(top_, entry);
    }
  }

  CROWDNMS_INLINE void refresh(int depth, uint32_t entry) {
    Pick<T> pick = best_among(depth - 1, children(entry));
    levels_[depth].picks[entry] = pick;
    levels_[depth].best[entry] = pick.score;
  }

  CROWDNMS_INLINE Pick<T> pick_at(uint32_t slot, V score) const {
    return {score[0], uint32_t(int32_t(packs_[slot / W].row[slot % W])), slot};
  }

  CROWDNMS_INLINE Pick<T> best_among(int depth, Span span) const {
    const Level& level = levels_[depth];
    const T* scores = level.best + span.begin;
    V highs = load<V>(scores);
    for (size_t i = W; i < span.size(); i += W) highs = max(highs, load<V>(scores + i));
    const V best = highest(highs);
    if (best[0] == kClosed) return {kClosed, 0, 0};
    BitSet tied(0, span.size(), [=](size_t i) { return load<V>(scores + i) == best; });
    auto next = [&]() __attribute__((always_inline)) {
      const uint32_t entry = span.begin + tied.pop();
      return depth ? level.picks[entry] : best_in_leaf(entry, best);
    };
    Pick<T> pick = next();
    while (__builtin_expect(bool(tied), 0))
      if (Pick<T> other = next(); other.row < pick.row) pick = other;
    return pick;
  }

  CROWDNMS_INLINE Pick<T> best_in_leaf(size_t leaf, V best) const {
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
    return pick_at(leaf * kLeaf + __builtin_ctz(lanes), best);
  }

  template <bool Rescore, bool Classes, class Visit>
  CROWDNMS_INLINE void search(const Boxes<T> core, const Span slots, Visit& visit) {
    // The part of `span` that holds some of `slots`.
    auto own = [=](int depth, Span span) -> Span {
      if constexpr (!Classes) return span;
      return {std::max(span.begin, slots.begin / kLeaf >> depth * kFanBits),
              std::min(span.end, ((slots.end - 1) / kLeaf >> depth * kFanBits) + 1)};
    };
    auto near = [&](const Level& level, Span span, size_t at) __attribute__((always_inline)) {
      Mask<V> meets = core.meets(level.hulls[at / W]) & (load<V>(level.best + at) > kClosed);
      return Classes ? meets & within(at, span) : meets;
    };
    const Level leaves = levels_[0];
    auto visit_leaf = [&](size_t leaf) __attribute__((always_inline)) {
      const V highs = visit_packs<Classes>(leaf * kPacks, kPacks, slots, visit);
      if constexpr (Rescore) leaves.best[leaf] = highest(highs)[0];
    };

    if (top_ == 0) {  // the leaves fit in registers; even visiting all takes no time worth a poll
      const Span span = own(0, top_span_);
      BitSet found(span.begin / W * W, span.end, [&](size_t at) { return near(leaves, span, at); });
      while (found) visit_leaf(found.pop());
      return;
    }

    // Level by level, into lists: depth first would mispredict a branch at every entry.
    auto scan = [&](const Level level, Span span, uint32_t* out) __attribute__((always_inline)) {
      for (size_t at = span.begin / W * W; at < span.end; at += W)
        out = append(out, at, near(level, span, at));
      return out;
    };
    uint32_t* ends[kMaxLevels];
    ends[top_] = scan(levels_[top_], own(top_, top_span_), levels_[top_].found);
    for (int depth = top_ - 1; depth >= 0; --depth) {
      uint32_t* out = levels_[depth].found;
      for (const uint32_t* entry = levels_[depth + 1].found; entry < ends[depth + 1]; ++entry)
        out = scan(levels_[depth], own(depth, children(*entry)), out);
      ends[depth] = out;
    }
    for (const uint32_t *leaf = leaves.found, *end = ends[0]; leaf < end; ++leaf) visit_leaf(*leaf);
    for (int depth = 1; Rescore && depth <= top_; ++depth)
      for (const uint32_t* entry = levels_[depth].found; entry < ends[depth]; ++entry)
        refresh(depth, *entry);
    unpolled_ += ends[0] - leaves.found;
    if (__builtin_expect(unpolled_ > kLeavesPerPoll, 0)) unpolled_ = 0, poll_();
  }

  // Returns the highest scores that are left, lane by lane.
  template <bool Classes, class Visit>
  CROWDNMS_INLINE V visit_packs(size_t first, size_t count, Span slots, Visit& visit) {
    Pack<T>* packs = packs_ + first;
    V highs{};
    for (size_t i = 0; i < count; ++i) {
      visit(packs[i], first + i, Classes ? within((first + i) * W, slots) : ~Mask<V>{});
      highs = i ? max(highs, packs[i].score) : packs[i].score;
    }
    return highs;
  }

  T shrink_;
  const Poll& poll_;
  const Span* classes_ = nullptr;
  Pack<T>* packs_;
  uint32_t pack_count_;
  Level levels_[kMaxLevels];
  int top_ = -1;  // stays -1 for a flat scan
  Span top_span_{};
  V flat_best_;
  size_t unpolled_ = 0;
};

}  // namespace crowdnms::CROWDNMS_ISA
