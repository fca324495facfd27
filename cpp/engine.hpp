// What a caller hands to the engine. engine.cpp is compiled once for each instruction set.
#pragma once

#include <cstdint>
#include <functional>

namespace crowdnms {

constexpr int64_t kMaxBoxes = 1 << 24;  // row numbers stay exact in float32 lanes
constexpr int64_t kBadValue = -1;

// These enums and Rule mirror crowdnms/_options.py, which explains and checks the fields.
enum Kind { kHard, kDecay, kNoh, kMa };
enum Decay { kZero, kLinear, kGaussian };
enum BoxFormat { kXyxy, kXywh, kCxcywh };

struct Rule {
  int kind, decay, box_format;
  bool adaptive_gate, allow_inverted, check_values;
  double gate, shrink, score_floor, sigma, density_threshold, nearby_spread, rescue_weight;
  double c1, c2, c3;
};

// One image's rows. `extra` is MA's count [N] or NOH's nearby [N, 4]. Absent columns are null.
template <class T>
struct Image {
  const T *boxes, *scores, *density, *extra;
  const int64_t* classes;
  uint32_t size;
};

template <class T>
struct Kept {
  int64_t* rows;
  T* scores;
  int64_t capacity;
};

// `partner` is the row that a box overlaps most, or its own row.
template <class T>
struct Neighbours {
  T *density, *count;
  int64_t* partner;
};

// Called every millisecond or so of work. It throws to cancel the call.
using Poll = std::function<void()>;

// Both functions return the number of rows written, or kBadValue.
template <class T>
struct Engine {
  int64_t (*suppress)(const Image<T>&, const Rule&, const Kept<T>&, const Poll&);
  int64_t (*describe)(const Image<T>&, const Rule&, const Neighbours<T>&, const Poll&);
};

struct Engines {
  Engine<float> float32;
  Engine<double> float64;
};

namespace baseline {
extern const Engines engines;
}
namespace avx2 {
extern const Engines engines;
}

}  // namespace crowdnms
