// include/crowdnms.h. It does for C what crowdnms/_options.py does for Python, and the tests
// hold the two to the same results and refusals.
#include <algorithm>
#include <initializer_list>
#include <limits>
#include <new>
#include <optional>

#include "crowdnms.h"
#include "instruction_sets.hpp"

namespace crowdnms {
namespace {

constexpr double kNone = std::numeric_limits<double>::infinity();

Kind kind_of(const crowdnms_options& o) {
  if (o.method == CROWDNMS_NOH) return kNoh;
  if (o.method == CROWDNMS_MA) return kMa;
  return o.method != CROWDNMS_SOFT && o.decay == CROWDNMS_HARD ? kHard : kDecay;
}

struct Requirement {
  bool holds;
  const char* message;
};

const char* first_unmet(std::initializer_list<Requirement> requirements) {
  for (const Requirement& each : requirements)
    if (!each.holds) return each.message;
  return nullptr;
}

const char* check_options(const crowdnms_options& o) {
  const crowdnms_options usual = crowdnms_defaults(o.method);
  const bool is_noh = o.method == CROWDNMS_NOH, is_ma = o.method == CROWDNMS_MA;
  auto within = [](double value, double most) { return value >= 0 && value <= most; };
#define CROWDNMS_OWN(name, is_read, in_range, range, reader)                    \
  Requirement{!(is_read) || (in_range), #name " must be " range}, Requirement { \
    (is_read) || o.name == usual.name, #name " is read only by " reader         \
  }
  return first_unmet({
      {within(o.method, CROWDNMS_MA), "method is unknown"},
      {within(o.box_format, CROWDNMS_CXCYWH), "box_format is unknown"},
      {within(o.iou_threshold, 1), "iou_threshold must be in [0, 1]"},
      {o.max_detections >= 0, "max_detections must be at least 0"},
      CROWDNMS_OWN(metric, o.method <= CROWDNMS_SOFT, within(o.metric, CROWDNMS_IOS), "IoU or IoS",
                   "greedy and Soft-NMS"),
      CROWDNMS_OWN(decay, o.method != CROWDNMS_GREEDY && !is_ma, within(o.decay, CROWDNMS_GAUSSIAN),
                   "hard, linear or Gaussian", "Soft, Adaptive and NOH-NMS"),
      CROWDNMS_OWN(sigma, o.decay == CROWDNMS_GAUSSIAN, o.sigma > 0, "above 0", "Gaussian decay"),
      CROWDNMS_OWN(density_threshold, is_noh, within(o.density_threshold, 1), "in [0, 1]",
                   "NOH-NMS"),
      CROWDNMS_OWN(nearby_sigma, is_noh, o.nearby_sigma > 0, "above 0", "NOH-NMS"),
      CROWDNMS_OWN(rescue_weight, is_noh, within(o.rescue_weight, 1) || o.rescue_weight == kNone,
                   "in [0, 1], or INFINITY", "NOH-NMS"),
      CROWDNMS_OWN(c1, is_ma, o.c1 > 0, "above 0", "MA-NMS"),
      CROWDNMS_OWN(c2, is_ma, o.c2 >= 1, "at least 1", "MA-NMS"),
      CROWDNMS_OWN(c3, is_ma, o.c3 >= 1, "at least 1", "MA-NMS"),
      {is_ma || o.weak_suppression, "weak_suppression is read only by MA-NMS"},
      {o.score_threshold == -kNone || o.score_threshold >= (kind_of(o) == kHard ? -kNone : 0),
       "score_threshold must be a number, and at least 0 where the method rescores"},
  });
}

template <class T>
Rule rounded_rule(const crowdnms_options& o) {
  // These divide or are exponents, so they must round neither to 0 nor to infinity.
  auto normal = [](double value) {
    return T(
        std::clamp<double>(value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  };
  Rule rule{};
  rule.kind = kind_of(o);
  rule.box_format = o.box_format, rule.metric = o.metric, rule.decay = o.decay;
  rule.adaptive_gate = o.method == CROWDNMS_ADAPTIVE || !o.weak_suppression;
  rule.check_values = o.check_values;
  rule.gate = T(o.iou_threshold);
  if (rule.gate > 1e-6 && rule.metric == kIou)
    rule.shrink = T(rule.gate / (1 + rule.gate) * (1 - 1e-5));
  rule.score_floor = T(rule.kind == kHard ? o.score_threshold : std::max(o.score_threshold, 0.0));
  rule.sigma = normal(o.sigma);
  rule.density_threshold = T(o.density_threshold);
  rule.nearby_spread = normal(2 * o.nearby_sigma * o.nearby_sigma);
  rule.rescue_weight = T(std::min(o.rescue_weight, 2.0));
  rule.c1 = normal(o.c1), rule.c2 = normal(o.c2), rule.c3 = normal(o.c3);
  return rule;
}

// The engine only flags a bad value, so bisect. With no row above the floor it does no other work.
template <class T>
int64_t first_bad_row(const Engine<T>& engine, Image<T> image, Rule rule) {
  rule.score_floor = kNone;
  uint32_t good = 0, bad = image.size;  // lengths of a good and a bad beginning
  while (bad - good > 1) {
    image.size = (good + bad) / 2;
    (engine.suppress(image, rule, {nullptr, nullptr, 0}, [] {}) == kBadValue ? bad : good) =
        image.size;
  }
  return good;
}

template <class T, class Given>
crowdnms_result suppress(Engine<T> Engines::* dtype, const Given* given,
                         std::optional<const T*> angles, const crowdnms_options* options,
                         int64_t* indices, T* scores) try {
  if (!given || !options) return {CROWDNMS_BAD_ARGUMENT, "image or options is NULL", 0, -1};
  if (const char* cause = check_options(*options)) return {CROWDNMS_BAD_OPTION, cause, 0, -1};
  if (angles && options->method == CROWDNMS_NOH)
    return {CROWDNMS_BAD_OPTION, "NOH-NMS takes no rotated boxes", 0, -1};
  if (given->size == 0) return {CROWDNMS_OK, "", 0, -1};
  const Rule rule = rounded_rule<T>(*options);
  const bool reads_density = options->method >= CROWDNMS_ADAPTIVE;
  const int64_t capacity = std::min(given->size, options->max_detections);
  if (const char* cause = first_unmet({
          {given->size > 0 && given->size <= kMaxBoxes, "size must be in [0, 2^24]"},
          {given->boxes && given->scores, "boxes or scores is NULL"},
          {!angles || *angles, "angles is NULL"},
          {given->density || !reads_density, "density is NULL, and the method needs it"},
          {given->count || rule.kind != kMa, "count is NULL, and the method needs it"},
          {given->nearby || rule.kind != kNoh, "nearby is NULL, and the method needs it"},
          {(indices && scores) || !capacity, "an output is NULL"},
      }))
    return {CROWDNMS_BAD_ARGUMENT, cause, 0, -1};

  static const Engines* const fastest = supported_instruction_sets().back().second;
  const Engine<T>& engine = fastest->*dtype;
  const Image<T> image{given->boxes,
                       given->scores,
                       reads_density ? given->density : nullptr,
                       rule.kind == kMa ? given->count : nullptr,
                       rule.kind == kNoh ? given->nearby : nullptr,
                       given->classes,
                       uint32_t(given->size),
                       angles.value_or(nullptr)};
  const int64_t count = engine.suppress(image, rule, {indices, scores, capacity}, [] {});
  if (count != kBadValue) return {CROWDNMS_OK, "", count, -1};
  return {CROWDNMS_BAD_VALUE,
          "a row has a NaN or an infinity, an inverted box (is box_format right?), too large an "
          "area, a density above 1, an angle beyond 6.3 radians either way, or a negative score "
          "where the method rescores",
          0, first_bad_row(engine, image, rule)};
} catch (const std::bad_alloc&) {
  return {CROWDNMS_OUT_OF_MEMORY, "out of memory", 0, -1};
}

}  // namespace
}  // namespace crowdnms

crowdnms_options crowdnms_defaults(int32_t method) {
  const bool is_hard = method == CROWDNMS_GREEDY || method == CROWDNMS_ADAPTIVE;
  crowdnms_options o{};
  o.method = method;
  o.decay = method == CROWDNMS_SOFT ? CROWDNMS_LINEAR : CROWDNMS_HARD;
  o.max_detections = INT64_MAX;
  o.iou_threshold = 0.5, o.score_threshold = is_hard ? -crowdnms::kNone : 0.001, o.sigma = 0.5;
  o.density_threshold = 0.3, o.nearby_sigma = 0.2, o.rescue_weight = crowdnms::kNone;
  o.c1 = 4, o.c2 = 3, o.c3 = 4;
  o.weak_suppression = o.check_values = true;
  return o;
}

crowdnms_result crowdnms_suppress(const crowdnms_image* image, const crowdnms_options* options,
                                  int64_t* indices, float* scores) {
  return crowdnms::suppress<float>(&crowdnms::Engines::float32, image, {}, options, indices,
                                   scores);
}

crowdnms_result crowdnms_suppress_f64(const crowdnms_image_f64* image,
                                      const crowdnms_options* options, int64_t* indices,
                                      double* scores) {
  return crowdnms::suppress<double>(&crowdnms::Engines::float64, image, {}, options, indices,
                                    scores);
}

crowdnms_result crowdnms_suppress_rotated(const crowdnms_image* image, const float* angles,
                                          const crowdnms_options* options, int64_t* indices,
                                          float* scores) {
  return crowdnms::suppress<float>(&crowdnms::Engines::float32, image, angles, options, indices,
                                   scores);
}

crowdnms_result crowdnms_suppress_rotated_f64(const crowdnms_image_f64* image, const double* angles,
                                              const crowdnms_options* options, int64_t* indices,
                                              double* scores) {
  return crowdnms::suppress<double>(&crowdnms::Engines::float64, image, angles, options, indices,
                                    scores);
}
