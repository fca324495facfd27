// Cuts a large image into regions that fit in the cache. A box belongs to each region that its core
// meets, so two boxes that can hit each other share one.
#pragma once

#include <cmath>
#include <vector>

#include "input.hpp"
#include "threads.hpp"

namespace crowdnms::CROWDNMS_ISA {

template <class T>
class Regions {
  using V = Vec<T>;
  static constexpr double kLeastCores = 12;    // side by side in a region, or too many are shared
  static constexpr uint32_t kMostSteps = 256;  // on an axis
  static constexpr uint32_t kSamples = 128;

  struct Axis {
    T low, scale;
    uint32_t steps;
    auto step_of(V at) const {
      const V step = min(max((at - low) * scale, V{}), splat(T(steps - 1)));
      return __builtin_convertvector(step, Vec<int32_t, kLanes<T>>);
    }
  };

  using Lists = std::vector<std::vector<uint32_t>>;  // some of the rows, by region

 public:
  // Calls note_shared(row) for each row of several regions. Each `round` puts the cuts elsewhere.
  template <class NoteShared>
  Regions(const Image<T>& image, const Rule& rule, const uint32_t* rows, uint32_t size,
          uint32_t region_size, int round, const Poll& poll, NoteShared note_shared) {
    fit_grid(image, rule, rows, size, region_size, round);
    if (count() == 1) return;
    shares_.resize(std::min<uint32_t>(image.threads, 1 + size / (8 * image.region_size)));
    parallel_for(shares_.size(), image.threads, poll, [&](size_t number, const Poll&) {
      const size_t begin = size * number / shares_.size();
      const size_t end = size * (number + 1) / shares_.size();
      shares_[number] = distribute(image, rule, rows + begin, end - begin, note_shared);
    });
    for (const Lists& share : shares_)
      if (share.empty()) x_.steps = y_.steps = 1;
  }

  // 1 if cutting would not pay.
  uint32_t count() const { return x_.steps * y_.steps; }

  // They ascend, if the rows given did.
  std::vector<uint32_t> take_rows(uint32_t region) {
    std::vector<uint32_t> rows = std::move(shares_[0][region]);
    for (size_t share = 1; share < shares_.size(); ++share)
      rows.insert(rows.end(), shares_[share][region].begin(), shares_[share][region].end());
    return rows;
  }

 private:
  // From a sample's quantiles, so that outliers do no harm.
  void fit_grid(const Image<T>& image, const Rule& rule, const uint32_t* rows, uint32_t size,
                uint32_t region_size, int round) {
    uint32_t sample[kSamples];
    for (uint32_t i = 0; i < kSamples; ++i) sample[i] = sample_of(rows, size, i);
    T columns[4][kSamples];
    for_each_vector(image, rule, sample, kSamples, [&](uint32_t at, Boxes<T> box, uint32_t) {
      box = box.core(rule.shrink);
      int column = 0;  // `max` drops a NaN that another thread may have written since the check
      for (V each : {box.x1, box.y1, box.width(), box.height()})
        store(columns[column++] + at, max(each, splat(std::numeric_limits<T>::lowest())));
    });
    for (auto& column : columns) std::sort(column, column + kSamples);
    auto extent = [&](int axis) {
      return 1.05 * (double(columns[axis][kSamples - 3]) - columns[axis][2]);
    };
    auto most = [&](int axis) {
      const double steps = extent(axis) / (kLeastCores * columns[2 + axis][kSamples / 2]);
      return steps > 1 ? std::min(steps, 1e9) : 1;
    };
    const double wanted = double(size) / region_size;
    const double thinning = std::min(std::sqrt(wanted / (most(0) * most(1))), 1.0);
    auto fit = [&](int axis) -> Axis {
      const double steps =
          std::clamp(std::round(std::min(most(axis) * thinning, wanted)), 1.0, kMostSteps * 1.0);
      const double step = extent(axis) / steps;
      return {T(columns[axis][2] - step * (0.025 * steps + 0.2 * (round % 2))), T(1 / step),
              uint32_t(steps)};
    };
    x_ = fit(0), y_ = fit(1);
  }

  // Returns no lists if too many rows are shared.
  template <class NoteShared>
  Lists distribute(const Image<T>& image, const Rule& rule, const uint32_t* rows, uint32_t size,
                   NoteShared note_shared) const {
    const Axis x = x_, y = y_;
    Lists lists(count());
    for (auto& list : lists) list.reserve(size / count() * 3 / 2);
    int64_t spare = size / 2;  // further copies of shared rows
    auto add = [&](uint32_t at, const Boxes<T>& box, uint32_t lanes) {
      const Boxes<T> core = box.core(rule.shrink);
      const auto left = x.step_of(core.x1), right = x.step_of(core.x2);
      const auto top = y.step_of(core.y1), bottom = y.step_of(core.y2);
      const auto first = top * int32_t(x.steps) + left;
      const uint32_t shared = bits((left != right) | (top != bottom));
      for (uint32_t lane = 0; lane < lanes; ++lane) {
        const uint32_t row = rows[at + lane];
        if (__builtin_expect(!(shared >> lane & 1), 1)) {
          lists[first[lane]].push_back(row);
        } else if (spare >= 0) {
          note_shared(row), ++spare;
          for (int32_t v = top[lane]; v <= bottom[lane]; ++v)
            for (int32_t u = left[lane]; u <= right[lane]; ++u)
              lists[v * x.steps + u].push_back(row), --spare;
        }
      }
    };
    for_each_vector(image, rule, rows, size, add);
    return spare >= 0 ? std::move(lists) : Lists{};
  }

  Axis x_, y_;
  std::vector<Lists> shares_;
};

}  // namespace crowdnms::CROWDNMS_ISA
