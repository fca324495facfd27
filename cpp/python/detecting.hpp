// postprocess in one call. It reads all the scores, and of the other columns only the candidates.
#pragma once

#include "../merging.hpp"
#include "job.hpp"

namespace crowdnms {

struct HeadColumns {
  View boxes, scores, density, count, nearby, angles;
};

template <class T>
struct Detection {
  T box[4], score;
  uint32_t anchor, label;
};

// The first image's scores, if they are floats that lie together along one axis.
inline std::optional<Head> read_head(const View& scores, bool batched) {
  Head head{{}, scores.data, scores.shape[batched], scores.shape[batched + 1], 0, 0};
  const bool is_read = scores.with_type([&](auto stored) {
    using Stored = decltype(stored);
    constexpr int64_t kSize = sizeof stored;
    head.type = kSize == 8                               ? Head::kFloat64
                : kSize == 4                             ? Head::kFloat32
                : std::is_same_v<Stored, baseline::Half> ? Head::kFloat16
                                                         : Head::kBfloat16;
    const int64_t* strides = scores.strides;
    const int64_t offsets = intptr_t(scores.data) | strides[0] | strides[1] | strides[2];
    head.anchor_stride = strides[batched] / kSize;
    head.class_stride = head.classes == 1 ? 1 : strides[batched + 1] / kSize;
    return !std::is_integral_v<Stored> && offsets % kSize == 0;
  });
  const bool has_lines = head.anchor_stride == 1 || head.class_stride == 1 || head.anchors == 0;
  if (!is_read || !has_lines || head.classes < 1 || head.classes > UINT32_MAX) return {};
  return head;
}

// The candidates' rows of a column, which may have a row for each class. Null for an unknown dtype.
template <class T>
const T* gather_rows(const Job<T>& job, const View& column, int width, int64_t image,
                     const std::vector<Candidate>& found, Arena& arena) {
  const char* first = column.data + image * column.strides[0];
  const int64_t anchor_step = column.strides[job.batched];
  const int64_t class_step = column.ndim == 4 ? column.strides[2] : 0;
  const int64_t step = width > 1 ? column.strides[column.ndim - 1] : 0;
  T* rows = arena.take<T>(found.size() * width);
  const bool is_read = column.with_type([&](auto stored) {
    T* to = rows;
    for (const Candidate& each : found) {
      const char* row = first + each.anchor * anchor_step + each.label * class_step;
      for (int part = 0; part < width; ++part)
        *to++ = T(+baseline::load<decltype(stored)>(row + part * step));
    }
    return true;
  });
  return is_read ? rows : nullptr;
}

// Returns the number of detections, or kBadValue for all that Python must look into.
template <class T>
int64_t detect_image(const Job<T>& job, const HeadColumns& given, int64_t number,
                     const std::vector<Candidate>& found, const double* thresholds,
                     bool class_agnostic, int64_t cap, const Poll& poll,
                     std::vector<Detection<T>>& detections) {
  if (found.size() > kMaxBoxes) return kBadValue;
  Arena arena;
  Image<T> image = job.first;
  image.size = found.size();
  auto gather = [&](const View& column, int width, const T*& rows) {
    return (rows = gather_rows(job, column, width, number, found, arena));
  };
  if (!gather(given.boxes, 4, image.boxes) ||
      (job.has_density() && !gather(given.density, 1, image.density)) ||
      (job.rule.kind == kMa && !gather(given.count, 1, image.count)) ||
      (job.rule.kind == kNoh && !gather(given.nearby, 4, image.nearby)) ||
      (given.angles.ndim >= 0 && !gather(given.angles, 1, image.angles)))
    return kBadValue;
  T* scores = arena.take<T>(image.size);
  int64_t* labels = arena.take<int64_t>(image.size);
  for (uint32_t row = 0; row < image.size; ++row)
    scores[row] = found[row].score, labels[row] = found[row].label;
  image.scores = scores, image.classes = class_agnostic ? nullptr : labels;
  if (thresholds) {
    T* own = arena.take<T>(image.size);
    for (uint32_t row = 0; row < image.size; ++row) own[row] = thresholds[found[row].label];
    image.thresholds = own;
  }

  const int64_t room = std::min<uint64_t>(image.size, cap);
  const Kept<T> kept{arena.take<int64_t>(room), arena.take<T>(room), room};
  const int64_t count = job.engine.suppress(image, job.rule, kept, poll);
  detections.reserve(std::max<int64_t>(count, 0));
  for (int64_t at = 0; at < count; ++at) {
    const int64_t row = kept.rows[at];
    const auto [x1, x2] = ends_of(image.boxes + 4 * row, 0, job.rule.box_format);
    const auto [y1, y2] = ends_of(image.boxes + 4 * row, 1, job.rule.box_format);
    detections.push_back({{x1, y1, x2, y2}, kept.scores[at], found[row].anchor, found[row].label});
  }
  return count;
}

// The fields of Detected.
template <class T>
py::object write_detections(const Job<T>& job, std::vector<std::vector<Detection<T>>>& images,
                            int64_t cap, py::handle like) {
  int64_t width = job.batched ? std::max<int64_t>(cap, 0) : 0;
  for (const auto& image : images) width = std::max<int64_t>(width, image.size());
  T *box, *score;
  int64_t *label, *anchor;
  py::object result = py::make_tuple(job.make(like, width, box, true), job.make(like, width, score),
                                     job.make(like, width, label), job.make(like, width, anchor));
  for (const auto& image : images) {
    for (const Detection<T>& each : image) {
      box = std::copy_n(each.box, 4, box);
      *score++ = each.score, *label++ = each.label, *anchor++ = each.anchor;
    }
    const int64_t padding = width - image.size();
    box = std::fill_n(box, 4 * padding, T(0)), score = std::fill_n(score, padding, T(0));
    label = std::fill_n(label, padding, -1), anchor = std::fill_n(anchor, padding, -1);
  }
  return result;
}

template <class T>
bool has_head_shapes(Job<T>& job, const HeadColumns& given) {
  const View &boxes = given.boxes, &scores = given.scores;
  if (scores.ndim < 1 || scores.ndim > 3 || !job.measure(scores, scores.ndim == 3)) return false;
  const bool has_box_for_each_class = boxes.ndim == 4 && job.batched && boxes.shape[3] == 4 &&
                                      std::equal(scores.shape, scores.shape + 3, boxes.shape);
  return (has_box_for_each_class || job.matches(boxes, 4)) &&
         (!job.has_density() || job.matches(given.density, 1, true)) &&
         (job.rule.kind != kMa || job.matches(given.count, 1, true)) &&
         (job.rule.kind != kNoh || job.matches(given.nearby, 4));
}

// From one for each class, or None. Nothing if one is out of range.
template <class T>
std::optional<Thresholds> read_thresholds(const Job<T>& job, py::handle given, int64_t classes) {
  if (given.is_none()) return Thresholds{job.rule.score_floor, nullptr};
  const View view(given, job.arena);
  const T* values =
      view.ndim == 1 && view.shape[0] == classes ? view.as<T>(classes, job.arena) : nullptr;
  auto is_good = [&](T value) { return value >= job.rule.score_floor; };
  if (!values || !std::all_of(values, values + classes, is_good)) return {};
  double* by_class = job.arena.template take<double>(classes);
  std::copy_n(values, classes, by_class);
  return Thresholds{*std::min_element(values, values + classes), by_class};
}

inline py::object detect(const Plan& plan, py::handle boxes, py::handle scores, py::handle density,
                         py::handle count, py::handle nearby, py::handle /* classes */,
                         py::handle angles, py::handle thresholds, bool multi_label,
                         bool class_agnostic) {
  constexpr int64_t kScoresWorthABox = 256, kScoresWorthAnAnchor = 64;
  Arena arena;
  const HeadColumns given{{boxes, arena}, {scores, arena}, {density, arena},
                          {count, arena}, {nearby, arena}, {angles, arena}};
  auto run = [&](auto job) -> py::object {
    using T = std::decay_t<decltype(*job.first.boxes)>;
    const int64_t cap = plan.max_detections;
    if (!has_head_shapes(job, given) || job.pads_too_much(cap)) return py::none();
    const std::optional<Head> first = read_head(given.scores, job.batched);
    if (!first || !(angles.is_none() || job.matches(given.angles, 1))) return py::none();
    const std::optional<Thresholds> floors = read_thresholds(job, thresholds, first->classes);
    if (!floors) return py::none();
    std::vector<std::vector<Detection<T>>> images(job.images);
    auto task = [&](int64_t number, const Poll& poll) {
      Head head = *first;
      head.scores = given.scores.data + number * given.scores.strides[0];
      const auto found = engines.load()->find_candidates(head, *floors, multi_label);
      return detect_image(job, given, number, found, floors->by_class, class_agnostic, cap, poll,
                          images[number]);
    };
    const int64_t anchors = job.images * first->anchors;
    const int64_t likely = anchors * (first->classes + kScoresWorthAnAnchor) / kScoresWorthABox;
    if (!job.run(task, likely, anchors * first->classes)) return py::none();
    return write_detections(job, images, cap, boxes);
  };
  return with_job(plan, given.boxes, given.scores, arena, run);
}

}  // namespace crowdnms
