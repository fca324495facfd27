// Suppresses masks, poses and rows of given overlaps. Each shape gets a box that meets the box of
// every shape that it can hit, so the tree, the loop and the rules serve them unchanged.
//
// A kind of shape has `read(row)`, which returns that box, or NaNs for a bad value; and
// `overlap(kept row, row)`, which is u, and may be 0 where u is below the gate.
#pragma once

#include <array>
#include <cmath>

#include "masks.hpp"
#include "math.hpp"

namespace crowdnms::CROWDNMS_ISA {

template <class T>
constexpr std::array<T, 4> kBadShape{std::numeric_limits<T>::quiet_NaN()};

// The object keypoint similarity.
template <class T>
class Poses {
  using V = Vec<T>;
  static constexpr size_t W = kLanes<T>;

 public:
  Poses(const Shapes<T>& shapes, const Rule& rule, uint32_t size, Arena& arena)
      : given_(shapes),
        vectors_((shapes.height + W - 1) / W),
        xs_(arena.zeros<V>(size * vectors_)),
        ys_(arena.zeros<V>(size * vectors_)),
        factors_(arena.zeros<V>(vectors_)),
        presences_(arena.zeros<V>(vectors_)) {
    for (size_t k = 0; k < shapes.height; ++k) {
      factors_[k / W][k % W] = -1 / (4 * shapes.sigmas[k] * shapes.sigmas[k]);
      presences_[k / W][k % W] = 1;
    }
    // A mean reaches the gate only if one keypoint does. That bounds its distance.
    const double widest = *std::max_element(shapes.sigmas, shapes.sigmas + shapes.height);
    const double exponent = std::max(std::log(rule.gate) - 1e-5, double(kLeastExponent));
    margin_per_side_ = 2.002 * widest * std::sqrt(-exponent);
  }

  size_t bytes_per_row() const { return given_.height * given_.width * sizeof(T); }

  std::array<T, 4> read(uint32_t row) {
    const T* point = given_.numbers + row * given_.height * given_.width;
    const T area = given_.areas[row];
    T x1 = point[0], y1 = point[1], x2 = x1, y2 = y1, sum = 0;
    for (size_t k = 0; k < given_.height; ++k, point += given_.width) {
      const T x = xs_[row * vectors_ + k / W][k % W] = point[0];
      const T y = ys_[row * vectors_ + k / W][k % W] = point[1];
      x1 = std::min(x1, x), y1 = std::min(y1, y), x2 = std::max(x2, x), y2 = std::max(y2, y);
      sum += x + y;
    }
    const T farthest = std::max({-x1, -y1, x2, y2});
    if (sum != sum || !(farthest <= T(kMaxKeypoint)) || !(area >= 0 && area <= T(kMaxPoseArea)))
      return kBadShape<T>;
    // The last term covers the rounding of the corners.
    const T margin = margin_per_side_ * std::sqrt(area + kNoArea) + (farthest + 1) * T(1e-6);
    return {x1 - margin, y1 - margin, x2 + margin, y2 + margin};
  }

  T overlap(uint32_t kept, uint32_t row) const {
    const T areas = given_.areas[kept] + given_.areas[row] + kNoArea;
    V sum{};
    for (size_t i = 0; i < vectors_; ++i) {
      const V dx = xs_[kept * vectors_ + i] - xs_[row * vectors_ + i];
      const V dy = ys_[kept * vectors_ + i] - ys_[row * vectors_ + i];
      const V exponent = (dx * dx + dy * dy) / areas * factors_[i];
      const V similarity = exp(max(exponent, splat(kLeastExponent))) * presences_[i];
      sum += select(exponent > kLeastExponent, similarity, V{});
    }
    return std::min(total(sum)[0] / T(given_.height), T(1));
  }

 private:
  static constexpr T kNoArea = 0x1p-51;  // as in mmpose, so that two points can be equal
  // Below it exp would underflow, which is slow on some processors, so it counts as 0.
  static constexpr T kLeastExponent = sizeof(T) == 4 ? -80 : -700;
  const Shapes<T> given_;
  const size_t vectors_;  // for one pose
  V *const xs_, *const ys_, *const factors_, *const presences_;
  T margin_per_side_;  // of a square of the pose's area
};

// Any row may hit any other, so all get the same box.
template <class T>
class GivenOverlaps {
  using V = Vec<T>;

 public:
  GivenOverlaps(const Shapes<T>& shapes, const T* scores)
      : numbers_(shapes.numbers), scores_(scores), size_(shapes.width) {}

  size_t bytes_per_row() const { return size_ * sizeof(T); }

  std::array<T, 4> read(uint32_t row) const {
    const T* line = numbers_ + row * size_;
    auto is_good = [](auto u) { return (u <= 1) & (u > -kInfinity<T>); };
    auto matters = [&](size_t at) { return at != row && scores_[at] != -kInfinity<T>; };
    for (size_t first = 0; first < size_; first += kLanes<T>) {
      const size_t end = std::min(first + kLanes<T>, size_);
      if (end - first == kLanes<T> && !bits(~is_good(load<V>(line + first)))) continue;
      for (size_t at = first; at < end; ++at)
        if (!is_good(line[at]) && matters(at)) return kBadShape<T>;
    }
    return {0, 0, 1, 1};
  }

  T overlap(uint32_t kept, uint32_t row) const { return numbers_[kept * size_ + row]; }

 private:
  const T *const numbers_, *const scores_;
  const size_t size_;
};

template <class T, class Kind>
class MeasureOf final : public Measure<T> {
 public:
  MeasureOf(Kind kind, const Poll& poll) : kind_(kind), poll_(poll) {}

  // `image.boxes` are added, so that a NaN there still flags its row.
  const T* read_boxes(const Image<T>& image, const Rule& rule, Arena& arena) {
    T* boxes = arena.copy(image.boxes, size_t(4) * image.size);
    for (uint32_t row = 0; row < image.size; ++row) {
      if (image.scores[row] == -kInfinity<T>) continue;
      // A mask has no bad value, so one that takes no part need not be read.
      if (std::is_same_v<Kind, Masks<T>> && image.scores[row] <= T(rule.score_floor)) continue;
      const std::array<T, 4> box = kind_.read(row);
      for (size_t side = 0; side < 4; ++side) boxes[size_t(4) * row + side] += box[side];
      count_work();
    }
    return boxes;
  }

  void overlaps(uint32_t kept, const uint32_t* rows, uint32_t lanes, T* u) override {
    for (; lanes; lanes &= lanes - 1) {
      const uint32_t lane = __builtin_ctz(lanes);
      u[lane] = kind_.overlap(kept, rows[lane]);
    }
    count_work();
  }

 private:
  void count_work() {
    unpolled_ += kind_.bytes_per_row();
    if (unpolled_ > 1 << 24) unpolled_ = 0, poll_();
  }

  Kind kind_;
  const Poll& poll_;
  size_t unpolled_ = 0;
};

}  // namespace crowdnms::CROWDNMS_ISA
