// Serves the C interface over standard input and output, for driver.py. So a build for another
// processor can be checked without a Python for it.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "crowdnms.h"
#ifdef WITH_ENGINE  // crowd_attributes is no part of the C interface
#include "../cpp/engine.hpp"
#endif

template <class T>
std::vector<T> receive(size_t count) {
  std::vector<T> values(count);
  if (count && std::fread(values.data(), sizeof(T), count, stdin) != count) std::exit(0);
  return values;
}

template <class T>
struct Column {
  std::vector<T> values = receive<T>(receive<int64_t>(1)[0]);
  operator const T*() const { return values.empty() ? nullptr : values.data(); }
};

template <class T>
void send(const T* values, int64_t count) {
  std::fwrite(&count, sizeof count, 1, stdout);
  if (count) std::fwrite(values, sizeof(T), count, stdout);
}

crowdnms_options receive_options(int method, int count) {
  crowdnms_options options = crowdnms_defaults(method);
  while (count--) {
    const Column<char> name;
    const double value = receive<double>(1)[0];
#define SET(field) \
  if (!std::strcmp(name, #field)) options.field = value
    SET(box_format);
    SET(metric);
    SET(decay);
    SET(max_detections);
    SET(iou_threshold);
    SET(score_threshold);
    SET(sigma);
    SET(density_threshold);
    SET(nearby_sigma);
    SET(rescue_weight);
    SET(c1);
    SET(c2);
    SET(c3);
    SET(weak_suppression);
    SET(check_values);
  }
  return options;
}

template <class T, class Image>
void suppress(crowdnms_result (*function)(const Image*, const crowdnms_options*, int64_t*, T*),
              crowdnms_result (*rotated)(const Image*, const T*, const crowdnms_options*, int64_t*,
                                         T*),
              const crowdnms_options& options, int64_t size, int64_t room) {
  const Column<T> boxes, scores, density, count, nearby;
  const Column<int64_t> classes;
  const Column<T> angles;
  const Image image{size, boxes, scores, classes, density, count, nearby};
  std::vector<int64_t> rows(room);
  std::vector<T> kept(room);
  const crowdnms_result result = angles
                                     ? rotated(&image, angles, &options, rows.data(), kept.data())
                                     : function(&image, &options, rows.data(), kept.data());
  const int64_t outcome[] = {result.error, result.bad_row};
  send(outcome, 2), send(result.message, std::strlen(result.message));
  send(rows.data(), result.count), send(kept.data(), result.count);
}

#ifdef WITH_ENGINE
template <class T>
void describe(const crowdnms::Engine<T>& engine, double gate, uint32_t size) {
  const Column<T> boxes;
  const Column<int64_t> classes;
  crowdnms::Rule rule{};
  rule.gate = gate;
  std::vector<T> density(size), count(size);
  std::vector<int64_t> partner(size);
  engine.describe({boxes, nullptr, nullptr, nullptr, nullptr, classes, size}, rule,
                  {density.data(), count.data(), partner.data()}, [] {});
  send(density.data(), size), send(count.data(), size);
}
#endif

int main() {
  for (;; std::fflush(stdout)) {
    const auto head = receive<int64_t>(6);
    const int64_t describes = head[0], is_float = head[1] == 4, size = head[2], room = head[3];
    const crowdnms_options options = receive_options(head[4], head[5]);
    if (!describes && is_float)
      suppress(crowdnms_suppress, crowdnms_suppress_rotated, options, size, room);
    if (!describes && !is_float)
      suppress(crowdnms_suppress_f64, crowdnms_suppress_rotated_f64, options, size, room);
#ifdef WITH_ENGINE
    const auto& engines = crowdnms::baseline::engines;
    if (describes && is_float) describe(engines.float32, options.iou_threshold, size);
    if (describes && !is_float) describe(engines.float64, options.iou_threshold, size);
#endif
  }
}
