// A call's images: their shapes and dtype, the threads that share them, and their results.
#pragma once

#include <optional>

#include "../instruction_sets.hpp"
#include "../threads.hpp"
#include "columns.hpp"

namespace crowdnms {

constexpr int64_t kMaxPadding = 1 << 26;       // in a batch's result, beyond its number of rows
constexpr int64_t kBoxesWorthUnlocking = 512;  // about 10 µs; below it the GIL is not worth a swap
constexpr int64_t kBoxesPerThread = 4096;      // several times the cost of starting one

inline std::atomic<const Engines*> engines{supported_instruction_sets().back().second};
inline std::atomic<int> thread_limit{1};
inline std::atomic<uint32_t> region_size{kRegionSize};  // tests lower it

template <class T>
const Engine<T>& engine() {
  if constexpr (sizeof(T) == 4)
    return engines.load()->float32;
  else
    return engines.load()->float64;
}

inline Rule read_rule(py::handle from) {
#define CROWDNMS_READ(Type, name) from.attr(#name).cast<Type>(),
  const Rule rule{CROWDNMS_RULE_FIELDS(CROWDNMS_READ)};
  if (rule.kind < kHard || rule.kind > kMa) throw py::value_error("unknown kind of rule");
  return rule;
}

struct Plan {
  Rule float32, float64;
  int64_t max_detections;  // negative for no limit
};

// One image or a batch, with the engine and rule for its dtype.
template <class T>
struct Job {
  const Engine<T>& engine;
  const Rule& rule;
  Arena& arena;
  Image<T> first{};
  bool batched = false;
  int64_t images = 1;

  bool has_density() const { return rule.kind == kNoh || rule.kind == kMa || rule.adaptive_gate; }

  // From a column's first axes.
  bool measure(const View& column, bool is_batch) {
    batched = is_batch;
    images = batched ? column.shape[0] : 1;
    first.size = column.shape[batched];
    first.threads = images == 1 ? thread_limit.load() : 1;
    first.region_size = region_size;
    return column.shape[batched] <= kMaxBoxes;
  }

  bool read_boxes(const View& boxes) {
    return measure(boxes, boxes.ndim == 3) && read(boxes, 4, first.boxes);
  }

  bool pads_too_much(int64_t width) const {
    return batched && double(images) * (width - first.size) > kMaxPadding;
  }

  // A width of 1 may be a last axis of that length, or none.
  bool matches(const View& column, int width, bool may_be_scalar = false) const {
    if (column.ndim == 0) return may_be_scalar;
    const int64_t* shape = column.shape + batched;
    return column.ndim > batched && column.ndim <= 2 + batched &&
           (!batched || column.shape[0] == images) && shape[0] == first.size && shape[1] == width;
  }

  template <class Item>
  bool read(const View& column, int width, const Item*& data, bool may_be_scalar = false) const {
    if (!matches(column, width, may_be_scalar)) return false;
    return (data = column.as<Item>(images * first.size * width, arena));
  }

  template <class Item>
  bool read_if_given(py::handle column, const Item*& data) const {
    return column.is_none() || read({column, arena}, 1, data);
  }

  Image<T> image(int64_t number) const {
    auto advance = [&](auto* column, int width) {
      return column ? column + number * first.size * width : nullptr;
    };
    return {advance(first.boxes, 4),
            advance(first.scores, 1),
            advance(first.density, 1),
            advance(first.count, 1),
            advance(first.nearby, 4),
            advance(first.classes, 1),
            first.size,
            advance(first.angles, 1),
            advance(first.thresholds, 1),
            first.threads,
            first.region_size};
  }

  // For one image. A negative cap is none.
  Kept<T> room_to_keep(int64_t cap) const {
    const int64_t capacity = std::min<uint64_t>(first.size, cap);
    return {arena.take<int64_t>(capacity), arena.take<T>(capacity), capacity};
  }

  // A result of [images, width], or [width] for one image. Boxes have a further axis.
  template <class Item>
  py::object make(py::handle like, int64_t width, Item*& data, bool are_boxes = false) const {
    const int64_t shape[] = {images, width, 4};
    return make_like(like, 1 + batched + are_boxes, shape + !batched, data);
  }

  template <class Item>
  py::object copy(py::handle like, const Item* from, int64_t count) const {
    Item* data;
    py::object result = make(like, count, data);
    std::copy_n(from, count, data);
    return result;
  }

  // Runs task(image number, poll) on every image. Returns false if one had a bad value.
  template <class Task>
  bool run(Task task) const {
    return run(task, images * first.size, images * first.size);
  }

  // It is `likely` as much work as so many boxes, and at `most` as so many.
  template <class Task>
  bool run(Task task, int64_t likely, int64_t most) const {
    // Taking the GIL can cost a whole switch interval, so signals are looked at only now and then.
    std::optional<std::chrono::steady_clock::time_point> last_look;
    const Poll poll = [&last_look] {
      auto now = std::chrono::steady_clock::now();
      if (!last_look) last_look = now;
      if (now - *last_look < std::chrono::milliseconds(100)) return;
      last_look = now;
      py::gil_scoped_acquire locked;
      if (PyErr_CheckSignals()) throw py::error_already_set();
    };
    std::optional<py::gil_scoped_release> unlocked;
    if (most >= kBoxesWorthUnlocking) unlocked.emplace();
    if (images == 1) return task(0, poll) != kBadValue;
    std::atomic<bool> good{true};
    int64_t threads = std::min<int64_t>({thread_limit, images, likely / kBoxesPerThread});
    parallel_for(images, threads, poll, [&](int64_t number, const Poll& thread_poll) {
      if (good && task(number, thread_poll) == kBadValue) good = false;
    });
    return good;
  }
};

// Calls function(job) in the arithmetic dtype. `scores` may be unread.
template <class Function>
py::object with_job(const Plan& plan, const View& boxes, const View& scores, Arena& arena,
                    Function function) {
  if (boxes.ndim < 0) return py::none();
  if (!boxes.is_float() || boxes.is_double() || (scores.ndim >= 0 && scores.is_double()))
    return function(Job<double>{engine<double>(), plan.float64, arena});
  return function(Job<float>{engine<float>(), plan.float32, arena});
}

}  // namespace crowdnms
