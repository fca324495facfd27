// crowdnms._core. Its functions take only arrays that are ready to use, and return None for all
// else, bad values too. Python then converts the input or words the error.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "candidates.hpp"
#include "threads.hpp"

namespace py = pybind11;

namespace crowdnms {
namespace {

constexpr int64_t kBoxesWorthUnlocking = 512;  // about 10 µs; below it the GIL is not worth a swap
constexpr int64_t kBoxesPerThread = 4096;      // several times the cost of starting one

using InstructionSets = std::vector<std::pair<std::string, const Engines*>>;

InstructionSets supported_instruction_sets() {
  InstructionSets sets{{"baseline", &baseline::engines}};
#ifdef CROWDNMS_HAS_AVX2
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"))
    sets.emplace_back("avx2", &avx2::engines);
#endif
  return sets;
}

std::atomic<const Engines*> engines{supported_instruction_sets().back().second};
std::atomic<int> thread_limit{1};

Rule read_rule(py::handle from) {
  auto whole = [&](const char* name) { return from.attr(name).cast<int>(); };
  auto flag = [&](const char* name) { return from.attr(name).cast<bool>(); };
  auto real = [&](const char* name) { return from.attr(name).cast<double>(); };
  Rule rule{whole("kind"),
            whole("decay"),
            whole("box_format"),
            flag("adaptive_gate"),
            flag("allow_inverted"),
            flag("check_values"),
            real("gate"),
            real("shrink"),
            real("score_floor"),
            real("sigma"),
            real("density_threshold"),
            real("nearby_spread"),
            real("rescue_weight"),
            real("c1"),
            real("c2"),
            real("c3")};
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
  Image<T> first{};
  bool batched = false;
  int64_t images = 1;

  bool read_boxes(py::handle boxes) {
    auto array = py::reinterpret_borrow<py::array>(boxes);
    if (array.ndim() != 2 && array.ndim() != 3) return false;
    batched = array.ndim() == 3;
    images = batched ? array.shape(0) : 1;
    if (array.shape(batched) > kMaxBoxes) return false;
    first.size = array.shape(batched);
    return read(boxes, 4, first.boxes);
  }

  template <class Item>
  bool read(py::handle column, int width, const Item*& data) const {
    if (!py::isinstance<py::array_t<Item, py::array::c_style>>(column)) return false;
    auto array = py::reinterpret_borrow<py::array>(column);
    if (array.ndim() != 1 + batched + (width > 1)) return false;
    const py::ssize_t* shape = array.shape();
    if ((batched && *shape++ != images) || shape[0] != first.size) return false;
    if (width > 1 && shape[1] != width) return false;
    if (reinterpret_cast<uintptr_t>(array.data()) % alignof(Item)) return false;
    data = static_cast<const Item*>(array.data());
    return true;
  }

  // A column of one number for each box, or a Python number for all.
  bool read_or_fill(py::handle column, std::vector<T>& storage, const T*& data) const {
    if (!PyFloat_CheckExact(column.ptr()) && !PyLong_CheckExact(column.ptr()))
      return read(column, 1, data);
    const double value = PyFloat_AsDouble(column.ptr());
    if (PyErr_Occurred()) return PyErr_Clear(), false;
    if (!(std::abs(value) <= std::numeric_limits<T>::max())) return false;
    storage.assign(images * first.size, T(value));
    data = storage.data();
    return true;
  }

  int extra_width() const { return rule.kind == kNoh ? 4 : 1; }

  Image<T> image(int64_t number) const {
    auto advance = [&](auto* column, int width) {
      return column ? column + number * first.size * width : nullptr;
    };
    return {advance(first.boxes, 4),   advance(first.scores, 1),
            advance(first.density, 1), advance(first.extra, extra_width()),
            advance(first.classes, 1), first.size};
  }

  // Runs task(image number, poll) on every image. Returns false if one had a bad value.
  template <class Task>
  bool run(Task task) const {
    const int64_t boxes = images * first.size;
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
    if (boxes >= kBoxesWorthUnlocking) unlocked.emplace();
    if (images == 1) return task(0, poll) != kBadValue;
    std::atomic<bool> good{true};
    int64_t threads = std::min<int64_t>({thread_limit, images, boxes / kBoxesPerThread});
    parallel_for(images, threads, poll, [&](int64_t number, const Poll& thread_poll) {
      if (good && task(number, thread_poll) == kBadValue) good = false;
    });
    return good;
  }
};

template <class Function>
py::object dispatch(const Plan& plan, py::handle boxes, py::handle classes, Function function) {
  auto start = [&](auto job) -> py::object {
    if (!job.read_boxes(boxes)) return py::none();
    if (!classes.is_none() && !job.read(classes, 1, job.first.classes)) return py::none();
    return function(job);
  };
  const Engines& chosen = *engines;
  if (py::isinstance<py::array_t<float>>(boxes))
    return start(Job<float>{chosen.float32, plan.float32});
  if (py::isinstance<py::array_t<double>>(boxes))
    return start(Job<double>{chosen.float64, plan.float64});
  return py::none();
}

template <class T>
py::object suppress_image(const Job<T>& job, int64_t max_detections) {
  int64_t capacity = job.first.size, count = 0;
  if (max_detections >= 0) capacity = std::min(capacity, max_detections);
  std::unique_ptr<int64_t[]> rows(new int64_t[capacity]);
  std::unique_ptr<T[]> scores(new T[capacity]);
  bool good = job.run([&](int64_t, const Poll& poll) {
    return count =
               job.engine.suppress(job.first, job.rule, {rows.get(), scores.get(), capacity}, poll);
  });
  if (!good) return py::none();
  py::array_t<int64_t> kept_rows(count);
  py::array_t<T> kept_scores(count);
  std::copy_n(rows.get(), count, kept_rows.mutable_data());
  std::copy_n(scores.get(), count, kept_scores.mutable_data());
  return py::make_tuple(kept_rows, kept_scores);
}

template <class T>
py::object suppress_batch(const Job<T>& job, int64_t max_detections) {
  const int64_t width = max_detections < 0 ? job.first.size : max_detections;
  py::array_t<int64_t> rows({job.images, width});
  py::array_t<T> scores({job.images, width});
  const Kept<T> all{rows.mutable_data(), scores.mutable_data(), width};
  bool good = job.run([&](int64_t number, const Poll& poll) {
    const Kept<T> kept{all.rows + number * width, all.scores + number * width, width};
    int64_t count = job.engine.suppress(job.image(number), job.rule, kept, poll);
    if (count == kBadValue) return count;
    std::fill(kept.rows + count, kept.rows + width, -1);
    std::fill(kept.scores + count, kept.scores + width, T(0));
    return count;
  });
  return good ? py::object(py::make_tuple(rows, scores)) : py::none();
}

py::object suppress(const Plan& plan, py::handle boxes, py::handle scores, py::handle density,
                    py::handle extra, py::handle classes) {
  return dispatch(plan, boxes, classes, [&](auto& job) -> py::object {
    const bool is_noh = job.rule.kind == kNoh, is_ma = job.rule.kind == kMa;
    const bool has_density = is_noh || is_ma || job.rule.adaptive_gate;
    std::vector<std::decay_t<decltype(*job.first.scores)>> densities, counts;
    if (!job.read(scores, 1, job.first.scores) ||
        (has_density && !job.read_or_fill(density, densities, job.first.density)) ||
        (is_ma && !job.read_or_fill(extra, counts, job.first.extra)) ||
        (is_noh && !job.read(extra, 4, job.first.extra)))
      return py::none();
    return (job.batched ? suppress_batch(job, plan.max_detections)
                        : suppress_image(job, plan.max_detections));
  });
}

template <class T>
py::object describe_all(const Job<T>& job) {
  if (job.rule.kind != kHard) return py::none();
  std::vector<int64_t> shape{job.first.size};
  if (job.batched) shape.insert(shape.begin(), job.images);
  py::array_t<T> density(shape), count(shape);
  py::array_t<int64_t> partner(shape);
  const Neighbours<T> all{density.mutable_data(), count.mutable_data(), partner.mutable_data()};
  bool good = job.run([&](int64_t number, const Poll& poll) {
    const int64_t at = number * job.first.size;
    return job.engine.describe(job.image(number), job.rule,
                               {all.density + at, all.count + at, all.partner + at}, poll);
  });
  return good ? py::object(py::make_tuple(density, count, partner)) : py::none();
}

// [B, N, C] scores to [B, M] anchors, labels and scores, padded with anchor 0 and score -inf.
template <class T>
py::object candidates(const py::array_t<T, 0>& scores, double threshold, bool multi_label) {
  constexpr py::ssize_t kSize = sizeof(T);
  if (scores.ndim() != 3) return py::none();
  const py::ssize_t *shape = scores.shape(), *strides = scores.strides();
  const bool aligned =
      (reinterpret_cast<uintptr_t>(scores.data()) | strides[0] | strides[1] | strides[2]) % kSize ==
      0;
  if (!aligned || (scores.size() && strides[1] != kSize && strides[2] != kSize)) return py::none();
  std::vector<std::vector<baseline::Candidate<T>>> images(shape[0]);
  const T* first = scores.data();
  const py::ssize_t anchors = shape[1], classes = shape[2];
  const py::ssize_t steps[] = {strides[0] / kSize, strides[1] / kSize, strides[2] / kSize};
  int64_t most = 0;
  {
    py::gil_scoped_release unlocked;
    for (int64_t n = 0; n < int64_t(images.size()); ++n) {
      images[n] = baseline::find_candidates(first + n * steps[0], anchors, classes, steps[1],
                                            steps[2], T(threshold), multi_label);
      most = std::max<int64_t>(most, images[n].size());
    }
  }
  const std::vector<int64_t> padded{int64_t(images.size()), most};
  py::array_t<int64_t> anchor_column(padded), label_column(padded);
  py::array_t<T> score_column(padded);
  int64_t *anchor = anchor_column.mutable_data(), *label = label_column.mutable_data();
  T* score = score_column.mutable_data();
  for (auto& image : images) {
    image.resize(most, {0, 0, -baseline::kInfinity<T>});
    for (const auto& each : image)
      *anchor++ = each.anchor, *label++ = each.label, *score++ = each.score;
  }
  return py::make_tuple(anchor_column, label_column, score_column);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.attr("MAX_BOXES") = kMaxBoxes;
  py::class_<Plan>(module, "Plan")
      .def(py::init([](py::handle float32, py::handle float64, int64_t max_detections) {
        return Plan{read_rule(float32), read_rule(float64), max_detections};
      }));
  module.def("suppress", suppress);
  module.def("describe", [](const Plan& plan, py::handle boxes, py::handle classes) {
    return dispatch(plan, boxes, classes, [](auto& job) { return describe_all(job); });
  });
  module.def("candidates", candidates<float>, py::arg().noconvert(), py::arg(), py::arg());
  module.def("candidates", candidates<double>, py::arg().noconvert(), py::arg(), py::arg());
  module.def("set_num_threads", [](int count) { thread_limit = std::max(count, 1); });
  module.def("get_num_threads", [] { return thread_limit.load(); });
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : supported_instruction_sets()) names.push_back(set.first);
    return names;
  });
  module.def("use_instruction_set", [](const std::string& name) {
    for (const auto& set : supported_instruction_sets())
      if (set.first == name) return engines.store(set.second);
    throw py::value_error("this processor or build has no instruction set '" + name + "'");
  });
}

}  // namespace crowdnms
