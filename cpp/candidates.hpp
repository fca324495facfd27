// Finds the candidates in a one-stage head's scores.
#pragma once

#include <algorithm>
#include <cmath>

#include "arena.hpp"
#include "engine.hpp"
#include "half.hpp"
#include "ranking.hpp"

namespace crowdnms::CROWDNMS_ISA {

// Passes over a vector of scores as they are stored. It flags each word that may hold one above
// the threshold or a NaN.
template <class Stored, bool IsHalf = sizeof(Stored) == 2>
class Sieve {
 public:
  using Word = Stored;
  explicit Sieve(double threshold) {
    const double most = std::numeric_limits<Stored>::max();
    Stored limit = threshold < -most ? -kInfinity<Stored> : Stored(std::min(threshold, most));
    limit_ = splat(limit > threshold ? std::nextafter(limit, -kInfinity<Stored>) : limit);
  }
  CROWDNMS_INLINE auto operator()(const Stored* at) const {
    return ~(load<Vec<Stored>>(at) <= limit_);
  }

 private:
  Vec<Stored> limit_;
};

// Positive 16-bit floats order as their bits do, so none needs converting. A word holds two.
template <class Stored>
class Sieve<Stored, true> {
 public:
  using Word = int32_t;
  explicit Sieve(double threshold) {
    uint16_t limit = 0;  // the highest number that is not above the threshold
    for (uint16_t bit = 0x4000; bit; bit >>= 1)
      if (Stored{uint16_t(limit | bit)} <= threshold) limit |= bit;
    limit_ = splat(int16_t(limit));
    always_ = splat(int16_t(threshold < 0 ? -1 : 0));
  }
  CROWDNMS_INLINE Vec<Word> operator()(const Stored* at) const {
    const auto patterns = load<Vec<int16_t>>(at);
    const auto is_nan = (patterns & 0x7fff) > int16_t(Stored::kInfinityBits);
    return (Vec<Word>)((patterns > limit_) | is_nan | always_) != 0;
  }

 private:
  Vec<int16_t> limit_, always_;
};

// Calls visit(i) for each value that the sieve flags, and perhaps for others. Few are flagged.
template <class Stored, class Visit>
void sift(const Stored* values, size_t size, const Sieve<Stored> sieve, Visit visit) {
  using Word = typename Sieve<Stored>::Word;
  constexpr size_t kPerVector = kVectorBytes / sizeof(Stored), kVectors = 8;
  constexpr size_t kPerWord = sizeof(Word) / sizeof(Stored), kPerBlock = kVectors * kPerVector;
  auto visit_words = [&](size_t first, uint64_t words) {
    for (; words; words &= words - 1)
      for (size_t i = 0; i < kPerWord; ++i) visit(first + __builtin_ctzll(words) * kPerWord + i);
  };
  size_t at = 0;
  // A load that crosses a cache line costs two.
  for (; at < size && uintptr_t(values + at) % kVectorBytes; ++at) visit(at);
  while (at + kPerBlock <= size) {
    // Flagged blocks are listed first: a mispredicted branch would stall the stream of loads.
    size_t flagged[128], count = 0;
    for (size_t left = std::min<size_t>((size - at) / kPerBlock, 128); left--; at += kPerBlock) {
      auto flags = sieve(values + at);
      for (size_t i = 1; i < kVectors; ++i) flags |= sieve(values + at + i * kPerVector);
      flagged[count] = at;
      count += bits(flags) != 0;
    }
    for (const size_t* first = flagged; first < flagged + count; ++first) {
      uint64_t words = 0;
      for (size_t i = 0; i < kVectors; ++i)
        words |= uint64_t(bits(sieve(values + *first + i * kPerVector))) << i * kLanes<Word>;
      visit_words(*first, words);
    }
  }
  for (; at + kPerVector <= size; at += kPerVector) visit_words(at, bits(sieve(values + at)));
  for (; at < size; ++at) visit(at);
}

// Reads the scores in memory order. A NaN wins its anchor, so that NMS gets to report it.
template <class Stored>
std::vector<Candidate> scan(const Head& head, const Thresholds& thresholds, bool multi_label) {
  const double threshold = thresholds.lowest;
  auto fails = [&](const Candidate& each) {
    return thresholds.by_class && each.score <= thresholds.by_class[each.label];
  };
  std::vector<Candidate> found;
  found.reserve(1024);
  std::vector<uint32_t> place(multi_label ? 0 : head.anchors);  // in `found`, from 1
  auto add = [&](const Candidate candidate) {
    if (multi_label) {
      if (!fails(candidate) && found.size() <= kMaxBoxes) found.push_back(candidate);
    } else if (uint32_t& own = place[candidate.anchor]; !own) {
      found.push_back(candidate);
      own = found.size();
    } else if (candidate.score > found[own - 1].score || std::isnan(candidate.score)) {
      found[own - 1] = candidate;
    }
  };
  // A line is an anchor's scores or a class's. Lines with no gap between them are read as one.
  const bool by_anchor = head.class_stride == 1;
  const int64_t lines = by_anchor ? head.anchors : head.classes;
  const int64_t length = by_anchor ? head.classes : head.anchors;
  const int64_t stride = by_anchor ? head.anchor_stride : head.class_stride;
  const int64_t joined = stride == length ? lines : 1;
  const Sieve<Stored> sieve(threshold);
  for (int64_t first = 0; first < lines; first += joined) {
    const Stored* scores = static_cast<const Stored*>(head.scores) + first * stride;
    sift(scores, joined * length, sieve, [&](size_t at) {
      const double score = scores[at];
      if (score <= threshold) return;
      const uint32_t line = first + at / length, offset = at % length;
      add(by_anchor ? Candidate{line, offset, score} : Candidate{offset, line, score});
    });
  }
  // Only now, since an anchor whose best class fails does not get its second.
  if (thresholds.by_class)
    found.erase(std::remove_if(found.begin(), found.end(), fails), found.end());
  return found;
}

// The result is ordered by anchor, then label.
inline std::vector<Candidate> find_candidates(const Head& head, const Thresholds& thresholds,
                                              bool multi_label) {
  auto* const scan_type = head.type == Head::kFloat32   ? scan<float>
                          : head.type == Head::kFloat64 ? scan<double>
                          : head.type == Head::kFloat16 ? scan<Half>
                                                        : scan<Bfloat>;
  std::vector<Candidate> found = scan_type(head, thresholds, multi_label);
  if (head.class_stride == 1) return found;
  Arena arena;
  const uint32_t size = found.size();
  auto* items = arena.take<Keyed<uint32_t>>(size_t(2) * size);
  for (uint32_t at = 0; at < size; ++at) items[at] = {found[at].anchor, at};
  sort_by_key(items, items + size, size);
  std::vector<Candidate> sorted(size);
  for (uint32_t at = 0; at < size; ++at) sorted[at] = found[items[at].row];
  return sorted;
}

}  // namespace crowdnms::CROWDNMS_ISA
