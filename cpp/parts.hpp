// Suppresses an image in parts, each class and each region of a large class by itself, and then
// sorts what is kept. docs/architecture.md says why that is exact.
#pragma once

#include "grid_loop.hpp"
#include "loop.hpp"
#include "ranking.hpp"
#include "regions.hpp"

namespace crowdnms::CROWDNMS_ISA {

// Fewer boxes fit in the cache as they are. One grid beats its regions on two threads, too.
template <class T>
uint32_t least_for_regions(const Image<T>& image, const Rule& rule) {
  return suits_grid(rule) && image.threads <= 2 ? most_for_grid(image) : 24 * image.region_size;
}

// With a low cap the one loop ends sooner.
template <class T>
bool suits_regions(const Image<T>& image, const Rule& rule, uint32_t size, int64_t cap) {
  return !image.measure && size >= least_for_regions(image, rule) && cap > size / 16;
}

// Calls work(rows, their number, poll) for each class of two boxes or more. It leaves out boxes
// without area, which hit nothing but would all meet in the tree.
template <class T, class Work>
void for_each_class(const Image<T>& image, const Rule& rule, const uint32_t* rows, OpenRows open,
                    Arena& arena, const Poll& poll, Work work) {
  uint32_t size = open.size;
  if (open.lack_area) {
    uint32_t *with_area = arena.take<uint32_t>(size), count = 0;
    for_each_vector(image, rule, rows, size, [&](uint32_t at, const Boxes<T>& box, uint32_t lanes) {
      const uint32_t has_area = bits(box.area() > 0);
      for (uint32_t lane = 0; lane < lanes; ++lane) {
        with_area[count] = rows[at + lane];
        count += has_area >> lane & 1;
      }
    });
    rows = with_area, size = count;
  }
  if (size < 2) return;
  if (!image.classes) return work(rows, size, poll);

  auto* items = arena.take<Keyed<uint64_t>>(size_t(2) * size);
  for (uint32_t at = 0; at < size; ++at) items[at] = {uint64_t(image.classes[rows[at]]), rows[at]};
  sort_by_key(items, items + size, size);
  uint32_t* sorted = arena.take<uint32_t>(size);
  uint32_t* starts = arena.take<uint32_t>(size + 1);
  uint32_t count = 0;
  for (uint32_t at = 0; at < size; ++at) {
    const bool starts_class = at == 0 || items[at].key != items[at - 1].key;
    sorted[at] = items[at].row;
    starts[count] = at;
    count += starts_class;
  }
  starts[count] = size;
  // Small classes share the threads, a few thousand boxes at a time. A large one has them to
  // itself.
  constexpr uint32_t kStep = 4096;
  auto work_on = [&](uint32_t begin, uint32_t end, bool are_large, const Poll& own_poll) {
    for (auto* start = std::lower_bound(starts, starts + count, begin);
         *start < std::min(end, size); ++start)
      if (uint32_t own = start[1] - *start;
          own > 1 && (own >= least_for_regions(image, rule)) == are_large)
        work(sorted + *start, own, own_poll);
  };
  parallel_for(1 + size / kStep, std::min<int>(image.threads, 1 + size / (2 * kStep)), poll,
               [&](uint32_t task, const Poll& own_poll) {
                 work_on(task * kStep, (task + 1) * kStep, false, own_poll);
               });
  if (size >= least_for_regions(image, rule)) work_on(0, size, true, poll);
}

template <class T>
class Parts {
  enum Flag : uint8_t {
    kFinal = 1,   // it is kept, with the score that it has
    kShared = 2,  // by several regions
    kNeeded = 4,  // in the next round
  };

 public:
  Parts(const Image<T>& image, const Rule& rule, const Kept<T>& kept, Arena& arena)
      : image_(image), rule_(rule), kept_(kept), arena_(arena) {}

  // Fills `kept`, and returns the number of its rows.
  int64_t run(const uint32_t* rows, OpenRows open, const Poll& poll) {
    image_.scores = scores_ = arena_.copy(image_.scores, image_.size);
    if (!kept_.groups && suits_regions(image_, rule_, open.size, kept_.capacity)) {
      flags_ = arena_.zeros<uint8_t>(image_.size);
      dropped_ = arena_.zeros<bool>(image_.size);
    }
    for_each_class(image_, rule_, rows, open, arena_, poll,
                   [&](const uint32_t* own, uint32_t size, const Poll& own_poll) {
                     if (flags_ && suits_regions(image_, rule_, size, kept_.capacity))
                       return run_regions(own, size, 0, own_poll);
                     run_whole(own, size, kept_.capacity, own_poll);
                   });

    uint32_t *survivors = arena_.take<uint32_t>(open.size + kLanes<T>), *end = survivors;
    for (uint32_t at = 0; at < open.size; at += kLanes<T>) {
      auto row_of = [&](size_t lane) { return rows[std::min<size_t>(at + lane, open.size - 1)]; };
      const auto is_present = iota<Vec<T>>() < T(int32_t(open.size - at));
      end = append(end, at, is_present & (gather(scores_, row_of) > -kInfinity<T>));
    }
    uint32_t count = end - survivors;
    auto* items = arena_.take<Keyed<Bits<T>>>(2 * count);
    for (uint32_t at = 0; at < count; ++at) {
      const uint32_t row = rows[survivors[at]];
      items[at] = {rank_of(scores_[row]), row};
    }
    sort_by_key(items, items + count, count);
    count = std::min<int64_t>(count, kept_.capacity);
    for (uint32_t at = 0; at < count; ++at)
      kept_.rows[at] = items[at].row, kept_.scores[at] = scores_[items[at].row];
    if (int64_t* groups = kept_.groups) {
      for (uint32_t at = 0; at < count; ++at) groups[items[at].row] = at;
      for (uint32_t row = 0; row < image_.size; ++row)
        if (groups[row] < -1) groups[row] = groups[as_pointer(groups[row])];
    }
    return count;
  }

 private:
  // Until a leader has its place, its group holds its row as a number below -1. Its own inverse.
  static int64_t as_pointer(int64_t row) { return -2 - row; }

  // Regions on other threads may flag a shared row meanwhile.
  uint8_t flags_of(uint32_t row) const { return __atomic_load_n(flags_ + row, __ATOMIC_RELAXED); }

  void need(uint32_t row) { __atomic_fetch_or(flags_ + row, kNeeded, __ATOMIC_RELAXED); }

  // Inlined, this arena and run_region's would lie on the stack once for each round.
  __attribute__((noinline)) void run_whole(const uint32_t* rows, uint32_t size, int64_t limit,
                                           const Poll& poll) {
    Arena arena;
    if (GridLoop<T> loop(image_, rule_, arena); !kept_.groups && loop.run(rows, size, limit)) {
      T* scores = arena.take<T>(loop.sure_count);
      for (uint32_t at = 0; at < loop.sure_count; ++at) scores[at] = scores_[loop.sure[at]];
      for (uint32_t at = 0; at < size; ++at) scores_[rows[at]] = -kInfinity<T>;
      for (uint32_t at = 0; at < loop.sure_count; ++at) scores_[loop.sure[at]] = scores[at];
      return;
    }
    Loop<T> loop(image_, rule_, rows, size, arena, poll);
    for (uint32_t slot = 0; slot < size; ++slot) {
      scores_[loop.rows[slot]] = -kInfinity<T>;
      if (flags_ && flags_[loop.rows[slot]] & kFinal) loop.tree.shield(slot);
    }
    const uint32_t count = loop.run(limit, kept_.groups);
    for (const Pick<T>* pick = loop.picks; pick < loop.picks + count; ++pick)
      scores_[pick->row] = pick->score;
    for (uint32_t slot = 0; slot < size && kept_.groups; ++slot)
      kept_.groups[loop.rows[slot]] = as_pointer(loop.leader_of(slot));
  }

  // Each round settles the boxes that are sure within a region, and hands on the rest.
  void run_regions(const uint32_t* rows, uint32_t size, int round, const Poll& poll) {
    std::unique_ptr<uint32_t[]> rest(new uint32_t[size + 1]);
    {
      const uint32_t region_size = image_.region_size * (suits_grid(rule_) ? 12 : 1);
      Regions<T> regions(image_, rule_, rows, size, region_size, round, poll,
                         [&](uint32_t row) { flags_[row] |= kShared; });
      if (regions.count() == 1) return run_whole(rows, size, size, poll);
      // Where most regions give up, the image is too dense for them, and the rest need not try.
      std::atomic<int> credit{2};
      parallel_for(regions.count(), image_.threads, poll,
                   [&](uint32_t region, const Poll& own_poll) {
                     std::vector<uint32_t> own = regions.take_rows(region);
                     if (credit <= 0) {
                       for (uint32_t row : own) need(row);
                       return;
                     }
                     if (own.empty()) return;
                     const bool is_done = run_region_on_grid(own.data(), own.size()) ||
                                          run_region(own.data(), own.size(), round > 0, own_poll);
                     credit += is_done ? 1 : -1;
                   });
    }
    uint32_t left = 0;
    T* scores = scores_;
    uint8_t* flags = flags_;
    const bool* dropped = dropped_;
    for (uint32_t at = 0; at < size; ++at) {
      const uint32_t row = rows[at];
      const T penalties[] = {0, kInfinity<T>};  // a branch here would often be mispredicted
      scores[row] -= penalties[dropped[row]];
      if (__builtin_expect(!(flags[row] & (kShared | kNeeded)), 1)) continue;
      rest[left] = row;
      left += bool(flags[row] & kNeeded) & !dropped[row];
      flags[row] &= kFinal;
    }
    if (left >= least_for_regions(image_, rule_) / 6 && left < size / 4 * 3)
      return run_regions(rest.get(), left, round + 1, poll);
    if (left) run_whole(rest.get(), left, left, poll);
  }

  // Any one region may drop a shared row for good, so the others must not write over that.
  void note_fates(const uint32_t* rows, uint32_t size, const bool* is_picked) {
    const uint8_t* flags = flags_;
    bool* dropped = dropped_;
    for (uint32_t at = 0; at < size; ++at) {
      const bool is_shared = __atomic_load_n(flags + rows[at], __ATOMIC_RELAXED) & kShared;
      if (__builtin_expect(is_shared, 0) && is_picked[at]) continue;
      __atomic_store_n(dropped + rows[at], !is_picked[at], __ATOMIC_RELAXED);
    }
  }

  // Returns false, and changes nothing, if the tree must do it.
  __attribute__((noinline)) bool run_region_on_grid(const uint32_t* rows, uint32_t size) {
    if (!suits_grid(rule_)) return false;
    // The loop reads in order of score, so it gets a copy that lies together.
    Arena arena;
    T *boxes = arena.take<T>(size_t(4) * size), *scores = arena.take<T>(size);
    T* density = rule_.adaptive_gate ? arena.take<T>(size) : nullptr;
    uint32_t* places = arena.take<uint32_t>(size);
    bool *is_shared = arena.take<bool>(size), *is_picked = arena.zeros<bool>(size);
    Image<T> own = image_;
    for (uint32_t at = 0; at < size; ++at) {
      const uint32_t row = rows[at];
      std::memcpy(boxes + size_t(4) * at, own.boxes + size_t(4) * row, 4 * sizeof(T));
      scores[at] = own.scores[row];
      if (density) density[at] = own.density[row];
    }
    own.boxes = boxes, own.scores = scores, own.density = density;
    for (uint32_t at = 0; at < size; ++at) is_shared[at] = flags_of(rows[at]) & kShared;
    std::iota(places, places + size, 0);
    GridLoop<T> loop(own, rule_, arena);
    if (!loop.run(places, size, size, is_shared)) return false;
    for (uint32_t at = 0; at < loop.sure_count; ++at) is_picked[loop.sure[at]] = true;
    for (uint32_t at = 0; at < loop.unsure_count; ++at)
      is_picked[loop.unsure[at]] = true, need(rows[loop.unsure[at]]);
    note_fates(rows, size, is_picked);
    return true;
  }

  // Returns false if it gave up.
  __attribute__((noinline)) bool run_region(const uint32_t* rows, uint32_t size, bool has_finals,
                                            const Poll& poll) {
    Arena arena;
    Loop<T> loop(image_, rule_, rows, size, arena, poll);
    loop.doubt([&](uint32_t slot) { return bool(flags_of(loop.rows[slot]) & kShared); });
    for (uint32_t slot = 0; slot < size && has_finals; ++slot)
      if (flags_of(loop.rows[slot]) & kFinal) loop.tree.shield(slot);
    const uint32_t count = loop.run(size);
    bool* is_picked = arena.zeros<bool>(size);
    for (uint32_t number = 0; number < count; ++number) {
      const Pick<T> pick = loop.picks[number];
      is_picked[pick.slot] = true;
      if (loop.was_unsure(number)) {
        need(pick.row);
      } else if (rule_.kind != kHard) {
        scores_[pick.row] = pick.score;
        // The unsure start again from their first scores, and so must take this box's hit again.
        // Its rescue need not be carried over: a rescued box has dropped all that it hits.
        if (loop.is_doubted(pick.slot)) flags_[pick.row] = kFinal | kNeeded;
      }
    }
    for (uint32_t slot = 0; slot < size && loop.gave_up(); ++slot)
      if (loop.tree.is_open(slot)) is_picked[slot] = true, need(loop.rows[slot]);
    note_fates(loop.rows, size, is_picked);
    return !loop.gave_up();
  }

  Image<T> image_;
  const Rule& rule_;
  const Kept<T>& kept_;
  Arena& arena_;
  // All by row. A score is as given until its row's fate is known, and -inf if that is to be
  // dropped.
  T* scores_ = nullptr;
  uint8_t* flags_ = nullptr;
  bool* dropped_ = nullptr;
};

}  // namespace crowdnms::CROWDNMS_ISA
