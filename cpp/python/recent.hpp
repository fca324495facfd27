// The last few settings that Python has checked, so that a small call need not hash its options.
#pragma once

#include <array>

#include "job.hpp"

namespace crowdnms {

class RecentSettings {
 public:
  struct Entry {
    py::object setting, options;  // as in crowdnms/_options.py
    const Plan* plan = nullptr;   // owned by `options`; null if they name another backend
  };

  py::handle check;  // from a setting to its options

  // A copy, since another thread may replace the entry while this call runs.
  Entry find(py::handle setting) {
    if (!PyTuple_CheckExact(setting.ptr())) throw py::type_error("a setting is a tuple");
    for (const Entry& entry : entries_)
      if (entry.setting && are_alike(entry.setting.ptr(), setting.ptr())) return entry;
    Entry entry{py::reinterpret_borrow<py::object>(setting), check(setting)};
    if (entry.options.attr("direct").cast<bool>())
      entry.plan = entry.options.attr("plan").cast<const Plan*>();
    // A tensor or an array may hold another number the next time.
    PyObject** items = PySequence_Fast_ITEMS(setting.ptr());
    const bool is_fixed = std::all_of(items, items + PyTuple_GET_SIZE(setting.ptr()), is_plain);
    if (is_fixed) entries_[next_++ % entries_.size()] = entry;
    return entry;
  }

 private:
  static bool is_plain(PyObject* item) {
    return item == Py_None || PyFloat_Check(item) || PyLong_Check(item) || PyUnicode_Check(item);
  }

  // Types count: 1.0 is no `max_detections`, and True is no threshold.
  static bool are_alike(PyObject* known, PyObject* setting) {
    if (PyTuple_GET_SIZE(known) != PyTuple_GET_SIZE(setting)) return false;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(known); ++at) {
      PyObject *a = PyTuple_GET_ITEM(known, at), *b = PyTuple_GET_ITEM(setting, at);
      if (a == b) continue;
      if (Py_TYPE(a) != Py_TYPE(b)) return false;
      const int is_equal = PyObject_RichCompareBool(a, b, Py_EQ);
      if (is_equal < 0) throw py::error_already_set();
      if (!is_equal) return false;
    }
    return true;
  }

  std::array<Entry, 8> entries_;
  size_t next_ = 0;
};

// Never destroyed: by then Python has shut down.
inline RecentSettings& recent_settings = *new RecentSettings;

}  // namespace crowdnms
