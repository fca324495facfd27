// crowdnms._core. Its functions return None for all that they cannot read, and for bad values.
// Python then converts the input or words the error.
#include <pybind11/stl.h>

#include <string>

#include "../merging.hpp"
#include "detecting.hpp"
#include "job.hpp"
#include "recent.hpp"

namespace crowdnms {
namespace {

// Calls function(job) with these columns read. `scores` and `classes` may be None.
template <class Function>
py::object dispatch(const Plan& plan, py::handle boxes, py::handle scores, py::handle classes,
                    Function function) {
  Arena arena;
  const View box_view(boxes, arena), score_view(scores, arena);
  return with_job(plan, box_view, score_view, arena, [&](auto job) -> py::object {
    const bool is_read = job.read_boxes(box_view) &&
                         (scores.is_none() || job.read(score_view, 1, job.first.scores)) &&
                         job.read_if_given(classes, job.first.classes);
    return is_read ? function(job) : py::none();
  });
}

py::handle result_type;  // NMSResult

py::object make_result(py::object first, py::object second) {
  auto* tuple_type = reinterpret_cast<PyTypeObject*>(result_type.ptr());
  PyObject* pair = tuple_type->tp_alloc(tuple_type, 2);
  if (!pair) throw py::error_already_set();
  PyTuple_SET_ITEM(pair, 0, first.release().ptr());
  PyTuple_SET_ITEM(pair, 1, second.release().ptr());
  return py::reinterpret_steal<py::object>(pair);
}

// Returns the number kept, or kBadValue.
template <class T>
int64_t suppress_image(const Job<T>& job, const Kept<T>& kept) {
  int64_t count = 0;
  job.run([&](int64_t, const Poll& poll) {
    return count = job.engine.suppress(job.first, job.rule, kept, poll);
  });
  return count;
}

template <class T>
py::object suppress_all(const Job<T>& job, int64_t max_detections, py::handle like) {
  Kept<T> all;
  if (!job.batched) {
    const int64_t count = suppress_image(job, all = job.room_to_keep(max_detections));
    if (count == kBadValue) return py::none();
    return make_result(job.copy(like, all.rows, count), job.copy(like, all.scores, count));
  }
  const int64_t width = max_detections < 0 ? job.first.size : max_detections;
  if (job.pads_too_much(width)) return py::none();
  py::object rows = job.make(like, width, all.rows), scores = job.make(like, width, all.scores);
  bool good = job.run([&](int64_t number, const Poll& poll) {
    const Kept<T> kept{all.rows + number * width, all.scores + number * width, width};
    int64_t count = job.engine.suppress(job.image(number), job.rule, kept, poll);
    if (count == kBadValue) return count;
    std::fill(kept.rows + count, kept.rows + width, -1);
    std::fill(kept.scores + count, kept.scores + width, T(0));
    return count;
  });
  return good ? make_result(rows, scores) : py::none();
}

template <class T>
bool read_attributes(Job<T>& job, py::handle density, py::handle count, py::handle nearby) {
  return (!job.has_density() || job.read({density, job.arena}, 1, job.first.density, true)) &&
         (job.rule.kind != kMa || job.read({count, job.arena}, 1, job.first.count, true)) &&
         (job.rule.kind != kNoh || job.read({nearby, job.arena}, 4, job.first.nearby));
}

py::object suppress(const Plan& plan, py::handle boxes, py::handle scores, py::handle density,
                    py::handle count, py::handle nearby, py::handle classes, py::handle angles,
                    py::handle thresholds) {
  return dispatch(plan, boxes, scores, classes, [&](auto& job) -> py::object {
    const bool is_read = !scores.is_none() && read_attributes(job, density, count, nearby) &&
                         job.read_if_given(angles, job.first.angles) &&
                         job.read_if_given(thresholds, job.first.thresholds);
    return is_read ? suppress_all(job, plan.max_detections, boxes) : py::none();
  });
}

// Python has cast and checked all of these: `shapes` are bytes for masks, and else like `boxes`.
py::object suppress_shapes(const Plan& plan, py::array shapes, py::handle areas, py::handle sigmas,
                           py::handle boxes, py::handle scores, py::handle density,
                           py::handle count, py::handle nearby, py::handle classes) {
  return dispatch(plan, boxes, scores, classes, [&](auto& job) -> py::object {
    using T = std::decay_t<decltype(*job.first.boxes)>;
    if (!read_attributes(job, density, count, nearby)) return py::none();
    auto numbers = [](py::handle array) {
      if (array.is_none()) return static_cast<const T*>(nullptr);
      return static_cast<const T*>(py::reinterpret_borrow<py::array>(array).data());
    };
    const auto* masks =
        static_cast<const uint8_t*>(shapes.itemsize() == 1 ? shapes.data() : nullptr);
    const size_t height = shapes.shape(1), width = shapes.shape(shapes.ndim() - 1);
    const Shapes<T> given{masks, numbers(shapes), numbers(areas), numbers(sigmas), height, width};
    const Kept<T> kept = job.room_to_keep(plan.max_detections);
    int64_t size = 0;
    auto task = [&](int64_t, const Poll& poll) {
      return size = job.engine.suppress_shapes(given, job.first, job.rule, kept, poll);
    };
    if (!job.run(task, 0, job.first.size + shapes.nbytes() / 256)) return py::none();
    return make_result(job.copy(boxes, kept.rows, size), job.copy(boxes, kept.scores, size));
  });
}

template <class T>
py::object merge(const Job<T>& job, bool is_union, py::handle like) {
  if (job.batched || !job.first.scores || job.rule.kind != kHard || job.rule.adaptive_gate)
    return py::none();
  Kept<T> kept = job.room_to_keep(-1);
  py::object groups = job.make(like, job.first.size, kept.groups);
  std::fill_n(kept.groups, job.first.size, -1);
  const int64_t count = suppress_image(job, kept);
  if (count == kBadValue) return py::none();
  T* merged;
  py::object boxes = job.make(like, count, merged, true);
  is_union ? unite_groups(job.first, job.rule.box_format, kept, count, merged)
           : average_groups(job.first, kept, count, merged);
  return py::make_tuple(boxes, job.copy(like, kept.scores, count), job.copy(like, kept.rows, count),
                        groups);
}

template <class T>
py::object describe(Job<T>& job, py::handle angles, py::handle like) {
  if (job.rule.kind != kHard || !job.read_if_given(angles, job.first.angles)) return py::none();
  const int64_t size = job.first.size;
  Neighbours<T> all;
  py::object result =
      py::make_tuple(job.make(like, size, all.density), job.make(like, size, all.count),
                     job.make(like, size, all.partner));
  bool good = job.run([&](int64_t number, const Poll& poll) {
    const int64_t at = number * size;
    return job.engine.describe(job.image(number), job.rule,
                               {all.density + at, all.count + at, all.partner + at}, poll);
  });
  return good ? result : py::none();
}

// Not through pybind11, whose dispatch would take as long as the NMS of a quiet frame.
PyObject* suppress_as_given(PyObject*, PyObject* const* arguments, Py_ssize_t count) try {
  if (count != 8) throw py::type_error("suppress_as_given takes a setting and seven columns");
  const RecentSettings::Entry entry = recent_settings.find(arguments[0]);
  if (!entry.plan) Py_RETURN_NONE;
  PyObject* const* c = arguments + 1;
  return suppress(*entry.plan, c[0], c[1], c[2], c[3], c[4], c[5], c[6], Py_None).release().ptr();
} catch (py::error_already_set& error) {
  error.restore();
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

PyMethodDef fast_functions[] = {
    {"suppress_as_given", PyCFunction(reinterpret_cast<void (*)()>(suppress_as_given)),
     METH_FASTCALL, nullptr},
    {}};

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.attr("MAX_BOXES") = kMaxBoxes;
  module.attr("MAX_PADDING") = kMaxPadding;
  module.attr("MAX_ANGLE") = kMaxAngle;
  module.attr("MAX_KEYPOINT") = kMaxKeypoint;
  module.attr("MAX_POSE_AREA") = kMaxPoseArea;
  py::class_<Plan>(module, "Plan")
      .def(py::init([](py::handle float32, py::handle float64, int64_t max_detections) {
        return Plan{read_rule(float32), read_rule(float64), max_detections};
      }));
  module.def("suppress", suppress);
  module.def("suppress_shapes", suppress_shapes);
  if (PyModule_AddFunctions(module.ptr(), fast_functions)) throw py::error_already_set();
  module.def("options_of", [](py::tuple setting) { return recent_settings.find(setting).options; });
  module.def("connect", [](py::function check_setting, py::type result) {
    recent_settings.check = check_setting.release();
    result_type = result.release();
  });
  module.def("describe",
             [](const Plan& plan, py::handle boxes, py::handle classes, py::handle angles) {
               return dispatch(plan, boxes, py::none(), classes,
                               [&](auto& job) { return describe(job, angles, boxes); });
             });
  module.def("merge", [](const Plan& plan, py::handle boxes, py::handle scores, py::handle classes,
                         bool is_union) {
    return dispatch(plan, boxes, scores, classes,
                    [&](auto& job) { return merge(job, is_union, boxes); });
  });
  module.def("accept_tensors", [](py::handle type) { dlpack::torch.accept(type); });
  module.def("detect", detect);
  module.def("set_num_threads", [](int count) { thread_limit = std::max(count, 1); });
  module.def("swap_region_size", [](uint32_t size) {
    return region_size.exchange(std::clamp<uint32_t>(size, 1, kMaxBoxes));
  });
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
