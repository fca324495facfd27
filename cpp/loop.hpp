// The suppression loop, on some rows of one class.
#pragma once

#include "rules.hpp"

namespace crowdnms::CROWDNMS_ISA {

template <class T>
class Loop {
  using V = Vec<T>;
  static constexpr uint32_t W = kLanes<T>;
  static constexpr size_t kDoubtBudget = 32;  // pairs compared, for each box
  static constexpr int kMeasured = -1;        // in place of a Metric: the image's measure gives u

 public:
  // `given` is not empty, and is ascending if the tree will be flat.
  Loop(const Image<T>& image, const Rule& rule, const uint32_t* given, uint32_t size, Arena& arena,
       const Poll& poll)
      : rows(arena.copy(given, size, Tree<T>::kPadding)),
        tree(image, rule, rows, size, arena, poll),
        image_(image),
        rule_(rule),
        size_(size),
        arena_(arena) {}

  uint32_t* const rows;  // by slot
  Tree<T> tree;
  Pick<T>* picks = nullptr;

  // A loop that lacks some of a box's neighbours cannot be sure of its fate, nor then of theirs. A
  // doubted pick hits nothing, and spreads the doubt instead. is_doubted(slot) gives the first
  // ones.
  template <class IsDoubted>
  void doubt(IsDoubted is_doubted) {
    doubts_ = arena_.take<uint8_t>(tree.pack_count());
    for (uint32_t pack = 0; pack < tree.pack_count(); ++pack) {
      uint32_t lanes = 0;
      for (uint32_t lane = 0; lane < W; ++lane) lanes |= is_doubted(pack * W + lane) << lane;
      doubts_[pack] = lanes;
    }
    unsure_ = arena_.take<bool>(size_);
  }
  bool is_doubted(uint32_t slot) const { return doubts_[slot / W] >> slot % W & 1; }
  bool was_unsure(uint32_t pick) const { return unsure_[pick]; }  // doubted before it was picked
  // If so, every box is doubted, and `picks` lacks those that are still open.
  bool gave_up() const { return gave_up_; }

  // Fills `picks`, and returns their number. Only a hard run can track leaders.
  uint32_t run(int64_t limit, bool tracks_leaders = false) {
    limit = std::min<int64_t>(limit, size_);
    picks = arena_.take<Pick<T>>(limit);
    if (image_.measure) {
      if (rule_.kind == kHard) return pick_all<HardRule<T>, kMeasured>(limit);
      return rule_.kind == kMa ? pick_all<MaRule<T>, kMeasured>(limit)
                               : pick_all<DecayRule<T>, kMeasured>(limit);
    }
    if (tracks_leaders)
      return rule_.metric == kIos ? pick_all<HardRule<T, true>, kIos>(limit)
                                  : pick_all<HardRule<T, true>>(limit);
    if (rule_.metric == kIos)
      return rule_.kind == kHard ? pick_all<HardRule<T>, kIos>(limit)
                                 : pick_all<DecayRule<T>, kIos>(limit);
    if (rule_.kind == kHard) return pick_all<HardRule<T>>(limit);
    if (rule_.kind == kNoh) return pick_all<NohRule<T>>(limit);
    if (rule_.kind == kMa) return pick_all<MaRule<T>>(limit);
    return rule_.decay == kLinear ? pick_all<DecayRule<T, true>>(limit)
                                  : pick_all<DecayRule<T>>(limit);
  }

  // u by the image's measure, and 0 in the lanes that are not wanted.
  CROWDNMS_INLINE V measure(uint32_t kept, size_t pack, Mask<V> wanted) const {
    if (!bits(wanted)) return V{};
    T u[W] = {};
    image_.measure->overlaps(kept, rows + pack * W, bits(wanted), u);
    return select(wanted, load<V>(u), V{});
  }

  // The row of the pick that closed this slot, which may be its own.
  uint32_t leader_of(uint32_t slot) const { return states_[slot / W][slot % W]; }

 private:
  // Doubted picks remove nothing, so a pile of them would be quadratic. The loop gives up once they
  // are the most of its picks and have cost too much.
  __attribute__((noinline)) void spread_doubt(uint32_t own, uint32_t picked) {
    const Boxes<T> box = tree.box(own);
    const V gate = splat(T(rule_.gate));
    const bool is_ios = rule_.metric == kIos;
    size_t pairs = 0;
    auto spread = [=, &pairs, doubts = doubts_](const Pack<T>& pack, size_t number)
                      __attribute__((always_inline)) {
                        const V inter = box.intersection(pack.boxes);
                        const V u = box.overlap(inter, box.area(), pack.boxes.area(), is_ios);
                        doubts[number] |= bits((inter > 0) & (u >= gate)), pairs += W;
                      };
    tree.template for_each_near<false>(own, spread);  // closed boxes too
    doubted_pairs_ += pairs, ++doubted_picks_;
    gave_up_ = doubted_pairs_ > kDoubtBudget * size_ && doubted_picks_ > picked / 2;
    if (gave_up_) std::fill_n(doubts_, tree.pack_count(), 0xff);
  }

  __attribute__((noinline)) void drop(const Pick<T>& pick) {
    tree.template for_each_near<true>(pick.slot, [&](Pack<T>& pack, size_t) {
      pack.score = select(pack.row == T(int32_t(pick.row)), splat(-kInfinity<T>), pack.score);
    });
  }

  template <class Weigher, int Overlap = kIou>
  __attribute__((noinline)) uint32_t pick_all(uint32_t limit) {
    const V closed = splat(-kInfinity<T>), score_floor = splat(T(rule_.score_floor));
    const T n_t = rule_.gate;
    const T* gates = rule_.adaptive_gate ? image_.density : nullptr;
    const T* thresholds = Weigher::kRescores ? image_.thresholds : nullptr;
    Weigher weigher(image_, rule_);
    V* states = states_ = Weigher::kHasState ? arena_.take<V>(tree.pack_count()) : nullptr;
    for (uint32_t pack = 0; states && pack < tree.pack_count(); ++pack) {
      auto row_of = [&](size_t lane) { return rows[pack * W + lane]; };
      if constexpr (Weigher::kRescores)
        states[pack] = image_.count ? gather(image_.count, row_of) : V{};
      else  // each box leads itself until it is hit
        states[pack] = generate<V>(row_of);
    }

    for (uint32_t count = 0;;) {
      const Pick<T> pick = tree.best();
      if (pick.score == -kInfinity<T>) return count;
      // A box that has fallen below its own threshold stays open until it is picked.
      if (thresholds && pick.score <= thresholds[pick.row]) {
        drop(pick);
        continue;
      }
      picks[count] = pick;
      V gate = splat(gates ? std::max(n_t, gates[pick.row]) : n_t);
      if (doubts_ && (unsure_[count] = is_doubted(pick.slot))) {
        spread_doubt(pick.slot, count), gate = splat(kInfinity<T>);
        if (gave_up_) return count;
      }
      if (++count == limit) return count;

      const Boxes<T> box = tree.box(pick.slot);
      const V area = box.area(), row = splat(T(int32_t(pick.row)));
      weigher.keep(pick, box, states);
      auto suppress = [&](Pack<T>& pack, size_t number) __attribute__((always_inline)) {
        const V inter = box.intersection(pack.boxes);
        V u = box.overlap(inter, area, pack.area, Overlap == kIos);
        if constexpr (Overlap == kMeasured)
          u = measure(pick.row, number, (inter > 0) & (pack.score > closed) & (pack.row != row));
        const Mask<V> hit = ((Overlap == kMeasured ? u : inter) > 0) & (u >= gate);
        if constexpr (Weigher::kRescores) {
          V score = select(pack.row == row, closed, pack.score);
          V* state = Weigher::kHasState ? states + number : nullptr;
          V weight = weigher.weight(pack.boxes, u, hit & (score > closed), state);
          V lowered = select(hit, score * weight, score);
          pack.score = select(lowered > score_floor, lowered, closed);
        } else {
          if constexpr (Weigher::kHasState)
            states[number] = select(hit & (pack.score > closed), row, states[number]);
          pack.score = select(hit | (pack.row == row), closed, pack.score);
        }
      };
      tree.template for_each_near<true>(pick.slot, suppress);
    }
  }

  const Image<T>& image_;
  const Rule& rule_;
  uint32_t size_;
  Arena& arena_;
  V* states_ = nullptr;
  uint8_t* doubts_ = nullptr;  // a bit for each slot
  bool* unsure_ = nullptr;
  size_t doubted_pairs_ = 0, doubted_picks_ = 0;
  bool gave_up_ = false;
};

}  // namespace crowdnms::CROWDNMS_ISA
