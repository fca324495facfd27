// What a caller hands to the engine. engine.cpp is compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace crowdnms {

constexpr int64_t kMaxBoxes = 1 << 24;  // row numbers stay exact in float32 lanes
constexpr double kMaxAngle = 6.3;
constexpr int64_t kBadValue = -1;
constexpr uint32_t kRegionSize = 1400;  // so that most regions get one level of tree

// These enums and Rule mirror crowdnms/_options.py, which explains and checks the fields.
enum Kind { kHard, kDecay, kNoh, kMa };
enum Decay { kZero, kLinear, kGaussian };
enum BoxFormat { kXyxy, kXywh, kCxcywh };
enum Metric { kIou, kIos };

// clang-format off
#define CROWDNMS_RULE_FIELDS(FIELD)                                                            \
  FIELD(int, kind) FIELD(int, box_format) FIELD(int, metric) FIELD(bool, adaptive_gate)        \
  FIELD(bool, allow_inverted) FIELD(bool, check_values) FIELD(double, gate)                    \
  FIELD(double, shrink) FIELD(double, score_floor) FIELD(int, decay) FIELD(double, sigma)      \
  FIELD(double, density_threshold) FIELD(double, nearby_spread) FIELD(double, rescue_weight)   \
  FIELD(double, c1) FIELD(double, c2) FIELD(double, c3)
// clang-format on

struct Rule {
#define CROWDNMS_DECLARE(Type, name) Type name;
  CROWDNMS_RULE_FIELDS(CROWDNMS_DECLARE)
#undef CROWDNMS_DECLARE
};

// Gives u for shapes other than boxes: from a kept row to rows[i], for each bit i of `lanes`.
template <class T>
struct Measure {
  virtual void overlaps(uint32_t kept, const uint32_t* rows, uint32_t lanes, T* u) = 0;
  // If it has them, by row: two shapes hit only if the ratio of their areas is at least this.
  const T* areas = nullptr;
  T least_ratio = 0;
};

// One image's rows; `boxes` and `nearby` have four numbers a row. Absent columns are null.
template <class T>
struct Image {
  const T *boxes, *scores, *density, *count, *nearby;
  const int64_t* classes;
  uint32_t size;
  const T* angles = nullptr;
  const T* thresholds = nullptr;  // each row's own score threshold, beside the rule's
  // These two change speed, never results.
  int threads = 1;                     // that may work on it, the caller's included
  uint32_t region_size = kRegionSize;  // the boxes in each part of a large image
  Measure<T>* measure = nullptr;       // if given, shapes can hit only where their `boxes` meet
};

// [N, height, width] masks or keypoints, or else [N, width] overlaps. Only keypoints have areas.
template <class T>
struct Shapes {
  const uint8_t* masks;
  const T *numbers, *areas, *sigmas;
  size_t height, width;
};
constexpr double kMaxKeypoint = 1e12, kMaxPoseArea = 1e24;  // so that no square overflows

template <class T>
struct Kept {
  int64_t* rows;
  T* scores;
  int64_t capacity;
  // For greedy NMS with no cap: if given, each row's -1 becomes the pick that closed the row.
  int64_t* groups = nullptr;
};

// `partner` is the row that a box overlaps most, or its own row.
template <class T>
struct Neighbours {
  T *density, *count;
  int64_t* partner;
};

// One image's [anchors, classes] scores from a one-stage head. One of the two strides is 1.
struct Head {
  enum Type { kFloat32, kFloat64, kFloat16, kBfloat16 } type;
  const void* scores;
  int64_t anchors, classes, anchor_stride, class_stride;
};

// A candidate's score is above both.
struct Thresholds {
  double lowest;
  const double* by_class;  // or null
};

struct Candidate {
  uint32_t anchor, label;
  double score;
};

// Called every millisecond or so of work. It throws to cancel the call.
using Poll = std::function<void()>;

// The first three return the number of rows written, or kBadValue.
template <class T>
struct Engine {
  int64_t (*suppress)(const Image<T>&, const Rule&, const Kept<T>&, const Poll&);
  int64_t (*describe)(const Image<T>&, const Rule&, const Neighbours<T>&, const Poll&);
  // The image's boxes are zeros.
  int64_t (*suppress_shapes)(const Shapes<T>&, const Image<T>&, const Rule&, const Kept<T>&,
                             const Poll&);
};

struct Engines {
  Engine<float> float32;
  Engine<double> float64;
  // It lists at most one more than kMaxBoxes.
  std::vector<Candidate> (*find_candidates)(const Head&, const Thresholds&, bool multi_label);
};

namespace baseline {
extern const Engines engines;
}
namespace avx2 {
extern const Engines engines;
}

}  // namespace crowdnms
