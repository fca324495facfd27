// A packed tree over the ordered boxes. It answers two questions: which open box is best, and
// which boxes can that one hit.
//
//   row    a box's number in the caller's arrays     slot   its place in the order
//   pack   one vector of slots                       leaf   kLeaf slots; an entry of level 0
//   entry  the hull of the extents below it and their best score; it has kFanOut entries below it
#pragma once

#include "bitset.hpp"
#include "order.hpp"

namespace crowdnms::CROWDNMS_ISA {

template <class T>
struct Pack {
  Boxes<T> boxes;
  Vec<T> score;  // -inf once the box is kept or dropped
  Vec<T> row;
  Vec<T> area;  // NaN for a box that nothing may hit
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
  static constexpr uint32_t kMostForGuessing = 24;
  static constexpr int kMaxLevels = 5;  // enough for kMaxBoxes
  static constexpr uint32_t kLeavesPerPoll = 1 << 15;

 public:
  static constexpr uint32_t kMostWithoutLevels = 16 * W;  // so few are quicker to scan whole
  static_assert(kMostWithoutLevels <= BitSet::kCapacity);

  // `rows` must have room for kPadding more, and ascend if there are so few. It is left in slot
  // order.
  static constexpr uint32_t kPadding = kLeaf;
  Tree(const Image<T>& image, const Rule& rule, uint32_t* rows, uint32_t size, Arena& arena,
       const Poll& poll)
      : shrink_(rule.shrink),
        least_ratio_(image.measure ? image.measure->least_ratio : shrink_ / (1 - shrink_)),
        areas_(image.measure ? image.measure->areas : nullptr),
        poll_(poll) {
    const bool is_flat = size <= kMostWithoutLevels;
    if (!is_flat) Sorter<T>(image, rule, rows, size, arena).sort();
    const uint32_t slots = round_up(size, is_flat ? W : kLeaf);
    std::fill(rows + size, rows + slots, rows[size - 1]);
    packs_ = arena.take<Pack<T>>(pack_count_ = slots / W);
    fill_packs(image, rule, rows, size);
    if (is_flat) return;
    add_leaves(arena);
    while (levels_[top_].size > BitSet::kCapacity) add_level(arena);
  }

  uint32_t pack_count() const { return pack_count_; }
  Boxes<T> box(uint32_t slot) const { return packs_[slot / W].boxes.repeat(slot % W); }
  bool is_open(uint32_t slot) const { return packs_[slot / W].score[slot % W] > kClosed; }

  void shield(uint32_t slot) {
    packs_[slot / W].area[slot % W] = std::numeric_limits<T>::quiet_NaN();
  }

  // The best open box, the lowest row on a tie. Its score is -inf if there is none.
  CROWDNMS_INLINE Pick<T> best() const {
    if (is_next_known_) return next_;
    if (top_ >= 0) return best_among(top_, {0, levels_[top_].size});
    const V best = highest(flat_best_);
    if (best[0] == kClosed) return {kClosed, 0, 0};
    auto holds = [&](size_t slot) { return packs_[slot / W].score == best; };
    return pick_at(BitSet(0, pack_count_ * W, holds).pop(), best);  // slots are in row order
  }

  // Calls visit(pack, its number) for each pack that the box in `slot` may hit, its own included.
  // With Rescore, `visit` may lower scores, and leaves of closed boxes are passed over.
  template <bool Rescore, class Visit>
  CROWDNMS_INLINE void for_each_near(uint32_t slot, Visit visit) {
    if (top_ < 0) {
      if (Rescore && pack_count_ * W <= kMostForGuessing) return search_few(slot, visit);
      flat_best_ = visit_packs(0, pack_count_, visit);
    } else if (Rescore && top_ == 0) {
      search_leaves(extent_at(slot), visit);
    } else {
      search_levels<Rescore>(extent_at(slot), visit);
    }
  }

 private:
  struct Level {
    Level() = default;
    Level(uint32_t entries, Arena& arena) : size(entries) {
      uint32_t padded = round_up(size, kFanOut);
      hulls = arena.take<Extent<T>>(padded / W);
      best = arena.take<T>(padded);
      found = arena.take<uint32_t>(size + W);
      std::fill(hulls + size / W, hulls + padded / W, Extent<T>::none());
      std::fill(best + size, best + padded, kClosed);
    }
    uint32_t size;
    Extent<T>* hulls;
    T* best;
    Pick<T>* picks;   // the box that holds `best`; leaves look it up when asked
    uint32_t* found;  // the entries that the last search reached
  };

  struct Ties {
    V score, row;
  };

  static uint32_t round_up(uint32_t n, uint32_t step) { return (n + step - 1) / step * step; }
  static Span children(uint32_t entry) { return {entry * kFanOut, (entry + 1) * kFanOut}; }

  // No IoU is above the ratio of the areas.
  CROWDNMS_INLINE Extent<T> extent_of(const Boxes<T>& boxes, V area) const {
    return {boxes.core(shrink_), area * least_ratio_, area};
  }

  CROWDNMS_INLINE Extent<T> extent_at(uint32_t slot) const {
    const Boxes<T> own = box(slot);
    return extent_of(own, areas_ ? splat(packs_[slot / W].area[slot % W]) : own.area());
  }

  void fill_packs(const Image<T> image, const Rule rule, const uint32_t* rows, uint32_t size) {
    V best = splat(kClosed);
    for (Pack<T>*pack = packs_, *end = pack + pack_count_; pack < end; ++pack, rows += W) {
      auto row_of = [=](size_t lane) { return rows[lane]; };
      // `max` drops a NaN that another thread may have written since the check.
      V score = max(read_scores(image, row_of), splat(kClosed));
      score = select(iota<V>() < T(int32_t(size)), score, splat(kClosed));
      pack->boxes = read_boxes(image, rule, row_of);
      pack->score = score, pack->area = areas_ ? gather(areas_, row_of) : pack->boxes.area();
      pack->row = __builtin_convertvector(load<Vec<int32_t, W>>(rows), V);
      best = max(best, score), size -= W;
    }
    flat_best_ = best;
  }

  void add_leaves(Arena& arena) {
    const Level leaves = levels_[top_ = 0] = Level(pack_count_ / kPacks, arena);
    const uint32_t vectors = round_up(leaves.size, kFanOut) / W;  // padded like the level
    std::fill_n(ties_ = arena.take<Ties>(vectors), vectors, Ties{splat(kClosed), V{}});
    const Pack<T>* pack = packs_;
    for (uint32_t leaf = 0; leaf < leaves.size; ++leaf) {
      Extent<T> hull = Extent<T>::none();
      V best = splat(kClosed);
      for (uint32_t i = 0; i < kPacks; ++i, ++pack)
        hull = hull.join(extent_of(pack->boxes, pack->area)), best = max(best, pack->score);
      leaves.hulls[leaf / W].set_to_hull(leaf % W, hull);
      leaves.best[leaf] = highest(best)[0];
    }
  }

  void add_level(Arena& arena) {
    const Level& below = levels_[top_++];
    Level& level = levels_[top_] = Level((below.size + kFanOut - 1) / kFanOut, arena);
    level.picks = arena.take<Pick<T>>(level.size);
    for (uint32_t entry = 0; entry < level.size; ++entry) {
      Extent<T> hull = Extent<T>::none();
      for (uint32_t i = 0; i < kFanOut; i += W)
        hull = hull.join(below.hulls[(entry * kFanOut + i) / W]);
      level.hulls[entry / W].set_to_hull(entry % W, hull);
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
    if (__builtin_expect(tied && depth == 0, 0)) return first_of_tied_leaves(span, best);
    while (__builtin_expect(bool(tied), 0))
      if (Pick<T> other = next(); other.row < pick.row) pick = other;
    return pick;
  }

  // Scores only fall, so the first row that held a score in a leaf stays a lower bound. Only the
  // leaf with the lowest bound is opened, until that bound proves true.
  Pick<T> first_of_tied_leaves(Span span, V best) const {
    for (;;) {
      V first = splat(kInfinity<T>), owner{};
      for (uint32_t at = span.begin; at < span.end; at += W) {
        const V bound = select(ties_[at / W].score == best, ties_[at / W].row, splat(T(-1)));
        const V own = select(load<V>(levels_[0].best + at) == best, bound, splat(kInfinity<T>));
        owner = select(own < first, splat(T(int32_t(at))), owner), first = min(own, first);
      }
      const V bound = lowest(first);
      const uint32_t lane = __builtin_ctz(bits(first == bound)), at = int32_t(owner[lane]);
      if (bound[0] >= 0) {
        const Pack<T>* packs = packs_ + (at + lane) * kPacks;
        uint32_t lanes = 0;
        for (uint32_t i = 0; i < kPacks; ++i)
          lanes |= bits((packs[i].row == bound) & (packs[i].score == best)) << i * W;
        if (lanes) return pick_at((at + lane) * kLeaf + __builtin_ctz(lanes), best);
      }
      note_first(at + lane, best);
    }
  }

  CROWDNMS_INLINE V first_row(size_t leaf, V best) const {
    V first = splat(kInfinity<T>);
    for (const Pack<T>*pack = packs_ + leaf * kPacks, *end = pack + kPacks; pack < end; ++pack)
      first = min(first, select(pack->score == best, pack->row, first));
    return lowest(first);
  }

  CROWDNMS_INLINE void note_first(size_t leaf, V best) const {
    const Mask<V> is_own = iota<V>() == T(int32_t(leaf % W));
    Ties& ties = ties_[leaf / W];
    ties = {select(is_own, best, ties.score), select(is_own, first_row(leaf, best), ties.row)};
  }

  CROWDNMS_INLINE Pick<T> best_in_leaf(size_t leaf, V best) const {
    const Pack<T>* packs = packs_ + leaf * kPacks;
    uint32_t lanes = 0;
    for (uint32_t i = 0; i < kPacks; ++i) lanes |= bits(packs[i].score == best) << i * W;
    if (__builtin_expect(lanes & (lanes - 1), 0)) {
      const V first = first_row(leaf, best);
      lanes = 0;
      for (uint32_t i = 0; i < kPacks; ++i) lanes |= bits(packs[i].row == first) << i * W;
    }
    return pick_at(leaf * kLeaf + __builtin_ctz(lanes), best);
  }

  template <bool Rescore>
  static Mask<V> near(const Extent<T>& extent, const Level& level, size_t at) {
    const Mask<V> meets = extent.meets(level.hulls[at / W]);
    return Rescore ? meets & (load<V>(level.best + at) > kClosed) : meets;
  }

  // Among so few, such as one class of many, the runner-up is seldom hit. See `search_leaves`.
  template <class Visit>
  CROWDNMS_INLINE void search_few(uint32_t own, Visit& visit) {
    const V row = splat(packs_[own / W].row[own % W]);
    auto others = [=](size_t slot) {
      return select(packs_[slot / W].row == row, splat(kClosed), packs_[slot / W].score);
    };
    V second = others(0);
    for (size_t slot = W; slot < pack_count_ * W; slot += W) second = max(second, others(slot));
    second = highest(second);
    next_ = pick_at(
        BitSet(0, pack_count_ * W, [=](size_t slot) { return others(slot) == second; }).pop(),
        second);
    flat_best_ = visit_packs(0, pack_count_, visit);
    is_next_known_ = packs_[next_.slot / W].score[next_.slot % W] == second[0];
  }

  // The best box of the leaves that are not near is usually the next pick. Finding it before the
  // visits lets the processor do both at once. Visiting all leaves takes no time worth a poll.
  template <class Visit>
  CROWDNMS_INLINE void search_leaves(const Extent<T> extent, Visit& visit) {
    const Level leaves = levels_[0];
    V far = splat(kClosed), visited = far;
    BitSet found(0, leaves.size, [&](size_t at) {
      const Mask<V> is_near = near<true>(extent, leaves, at);
      far = max(far, select(is_near, splat(kClosed), load<V>(leaves.best + at)));
      return is_near;
    });
    far = highest(far);
    BitSet tied(0, leaves.size, [=](size_t at) { return load<V>(leaves.best + at) == far; });
    const bool is_single = far[0] > kClosed && tied.is_single();
    const bool is_tied = far[0] > kClosed && !is_single;
    if (is_single) next_ = best_in_leaf(tied.pop(), far);
    while (found) {
      const size_t leaf = found.pop();
      const V highs = visit_packs(leaf * kPacks, kPacks, visit);
      leaves.best[leaf] = highest(highs)[0], visited = max(visited, highs);
      if (is_tied) note_first(leaf, highest(highs));
    }
    if (is_tied) {
      next_ = first_of_tied_leaves({0, leaves.size}, max(far, highest(visited)));
      is_next_known_ = true;
      return;
    }
    is_next_known_ = is_single && !bits(visited >= far);
  }

  // Level by level, into lists: depth first would mispredict a branch at every entry.
  template <bool Rescore, class Visit>
  CROWDNMS_INLINE void search_levels(const Extent<T> extent, Visit& visit) {
    const Level leaves = levels_[0];
    auto scan = [&](const Level level, Span span, uint32_t* out) __attribute__((always_inline)) {
      for (size_t at = span.begin; at < span.end; at += W)
        out = append(out, at, near<Rescore>(extent, level, at));
      return out;
    };
    uint32_t* ends[kMaxLevels];
    ends[top_] = scan(levels_[top_], {0, levels_[top_].size}, levels_[top_].found);
    for (int depth = top_ - 1; depth >= 0; --depth) {
      uint32_t* out = levels_[depth].found;
      for (const uint32_t* entry = levels_[depth + 1].found; entry < ends[depth + 1]; ++entry)
        out = scan(levels_[depth], children(*entry), out);
      ends[depth] = out;
    }
    for (const uint32_t *leaf = leaves.found, *end = ends[0]; leaf < end; ++leaf) {
      const V highs = visit_packs(*leaf * kPacks, kPacks, visit);
      if constexpr (Rescore) leaves.best[*leaf] = highest(highs)[0];
    }
    for (int depth = 1; Rescore && depth <= top_; ++depth)
      for (const uint32_t* entry = levels_[depth].found; entry < ends[depth]; ++entry)
        refresh(depth, *entry);
    unpolled_ += ends[0] - leaves.found;
    if (__builtin_expect(unpolled_ > kLeavesPerPoll, 0)) unpolled_ = 0, poll_();
  }

  // Returns the highest scores that are left, lane by lane.
  template <class Visit>
  CROWDNMS_INLINE V visit_packs(size_t first, size_t count, Visit& visit) {
    Pack<T>* packs = packs_ + first;
    V highs{};
    for (size_t i = 0; i < count; ++i) {
      visit(packs[i], first + i);
      highs = i ? max(highs, packs[i].score) : packs[i].score;
    }
    return highs;
  }

  T shrink_;
  T least_ratio_;   // the gate, less its slack
  const T* areas_;  // by row, if they are not the boxes' own
  const Poll& poll_;
  Pack<T>* packs_;
  uint32_t pack_count_;
  Level levels_[kMaxLevels];
  int top_ = -1;  // stays -1 for a flat scan
  Ties* ties_;
  Pick<T> next_{};
  bool is_next_known_ = false;
  V flat_best_;
  size_t unpolled_ = 0;
};

}  // namespace crowdnms::CROWDNMS_ISA
