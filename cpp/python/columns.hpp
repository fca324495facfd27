// Reads arrays, tensors and lists of the usual dtypes and any strides. A conversion in Python would
// take longer than the NMS of a small frame.
#pragma once

#include <pybind11/numpy.h>

#include <cmath>

#include "../arena.hpp"
#include "../half.hpp"
#include "tensors.hpp"

namespace crowdnms {

namespace py = pybind11;
using baseline::Arena;

// Up to four axes of numbers, in someone else's memory or the arena's.
class View {
 public:
  int ndim = -1;                                     // stays so for what cannot be read
  int64_t shape[4] = {1, 1, 1, 1}, strides[4] = {};  // in bytes
  const char* data = nullptr;

  View(py::handle object, Arena& arena) {
    if (object.is_none()) return;
    if (py::array::check_(object)) {
      read_array(py::reinterpret_borrow<py::array>(object));
    } else if (dlpack::torch.owns(object)) {
      read_tensor(object);
    } else if (PyList_CheckExact(object.ptr())) {
      read_list(object.ptr(), arena);
    } else if (double number; read_number(object.ptr(), number)) {
      data = reinterpret_cast<char*>(&(*arena.take<double>(1) = number));
      ndim = 0;
    }
  }

  bool is_float() const { return code_ == dlpack::kFloat || code_ == dlpack::kBfloat; }
  bool is_double() const { return is_float() && bytes_ == 8; }

  // Calls visit(a zero of the type that is stored). False if that type is unknown.
  template <class Visit>
  bool with_type(Visit visit) const {
    using namespace dlpack;
    if (code_ == kFloat && bytes_ == 4) return visit(float{});
    if (code_ == kFloat && bytes_ == 8) return visit(double{});
    if (code_ == kFloat && bytes_ == 2) return visit(baseline::Half{});
    if (code_ == kBfloat && bytes_ == 2) return visit(baseline::Bfloat{});
    if (code_ == kInt && bytes_ == 8) return visit(int64_t{});
    if (code_ == kInt && bytes_ == 4) return visit(int32_t{});
    if (code_ == kInt && bytes_ == 2) return visit(int16_t{});
    if (code_ == kUnsigned && bytes_ == 2) return visit(uint16_t{});
    return code_ == kUnsigned && bytes_ == 1 && visit(uint8_t{});
  }

  // The same numbers as a contiguous array, or null. A scalar is repeated `count` times.
  template <class Item>
  const Item* as(int64_t count, Arena& arena) const {
    if (is_ready<Item>()) return reinterpret_cast<const Item*>(data);
    Item* out = arena.take<Item>(count);
    if (ndim == 0) {
      Item value;
      return convert(&value) ? std::fill_n(out, count, value), out : nullptr;
    }
    return convert(out) ? out : nullptr;
  }

 private:
  void read_array(const py::array& array) {
    const py::dtype dtype = array.dtype();
    const char kind = dtype.kind();
    if (array.ndim() > 4 || dtype.byteorder() == '>' || (kind != 'f' && kind != 'i' && kind != 'u'))
      return;
    code_ = kind == 'f' ? dlpack::kFloat : kind == 'i' ? dlpack::kInt : dlpack::kUnsigned;
    data = static_cast<const char*>(array.data()), bytes_ = dtype.itemsize(), ndim = array.ndim();
    for (int axis = 0; axis < ndim; ++axis)
      shape[axis] = array.shape()[axis], strides[axis] = array.strides()[axis];
  }

  void read_tensor(py::handle object) {
    dlpack::Tensor tensor;
    if (!dlpack::torch.borrow(object, tensor) || tensor.ndim > 4) return;
    data = static_cast<const char*>(tensor.data) + tensor.byte_offset;
    code_ = tensor.code, bytes_ = tensor.bits / 8, ndim = tensor.ndim;
    for (int axis = 0; axis < ndim; ++axis)
      shape[axis] = tensor.shape[axis], strides[axis] = tensor.strides[axis] * bytes_;
  }

  // Only integers that a double holds exactly. As in NumPy, one float makes all floats.
  bool read_number(PyObject* item, double& number) {
    if (PyFloat_CheckExact(item)) return number = PyFloat_AS_DOUBLE(item), true;
    if (!PyLong_CheckExact(item)) return false;
    int overflows;
    number = PyLong_AsLongLongAndOverflow(item, &overflows), ++integers_;
    return !overflows && std::abs(number) < 0x1p53;
  }

  // A list of numbers, or of lists or tuples of four.
  void read_list(PyObject* list, Arena& arena) {
    auto is_row = [](PyObject* item) {
      return PyList_CheckExact(item) || PyTuple_CheckExact(item);
    };
    const int64_t rows = PyList_GET_SIZE(list);
    const int width = rows && is_row(PyList_GET_ITEM(list, 0)) ? 4 : 1;
    double* numbers = arena.take<double>(rows * width);
    for (int64_t row = 0; row < rows; ++row) {
      PyObject** items = PySequence_Fast_ITEMS(list) + row;
      if (width > 1) {
        if (!is_row(*items) || PySequence_Fast_GET_SIZE(*items) != width) return;
        items = PySequence_Fast_ITEMS(*items);
      }
      for (int part = 0; part < width; ++part)
        if (!read_number(items[part], numbers[row * width + part])) return;
    }
    if (rows && integers_ == rows * width) {
      for (int64_t at = 0; at < integers_; ++at)
        baseline::store(numbers + at, int64_t(numbers[at]));
      code_ = dlpack::kInt;
    }
    data = reinterpret_cast<char*>(numbers), ndim = 1 + (width > 1);
    shape[0] = rows, shape[1] = width, strides[0] = 8 * width, strides[1] = 8;
  }

  bool is_contiguous() const {
    for (int64_t axis = ndim - 1, step = bytes_; axis >= 0; step *= shape[axis--])
      if (strides[axis] != step && shape[axis] > 1) return false;
    return true;
  }

  template <class Item>
  bool is_ready() const {
    return ndim > 0 && code_ == (std::is_integral_v<Item> ? dlpack::kInt : dlpack::kFloat) &&
           bytes_ == sizeof(Item) && reinterpret_cast<uintptr_t>(data) % sizeof(Item) == 0 &&
           is_contiguous();
  }

  template <class Item>
  bool convert(Item* out) const {
    return with_type([&](auto stored) { return copy<decltype(stored)>(out); });
  }

  // False if a float was to become an integer and is not one.
  template <class Stored, class Item>
  bool copy(Item* out) const {
    bool fits = true;
    auto run = [&](const char* from, int64_t count, int64_t step) __attribute__((always_inline)) {
      Item* __restrict to = std::exchange(out, out + count);
      for (int64_t at = 0; at < count; ++at) {
        const auto value = +baseline::load<Stored>(from + at * step);
        if constexpr (std::is_integral_v<Item> && !std::is_integral_v<Stored>) {
          to[at] = std::abs(value) < 0x1p63 ? Item(value) : 0;
          fits &= to[at] == value;
        } else {
          to[at] = Item(value);
        }
      }
    };
    if (is_contiguous()) return run(data, shape[0] * shape[1] * shape[2], sizeof(Stored)), fits;
    if (ndim == 1) return run(data, shape[0], strides[0]), fits;
    const int64_t rows = shape[ndim - 2], row_step = strides[ndim - 2];
    const int64_t width = shape[ndim - 1], step = strides[ndim - 1];
    for (int64_t image = 0; image < (ndim == 3 ? shape[0] : 1); ++image) {
      const char* from = data + image * strides[0];
      if (width == 4 && step == sizeof(Stored)) {
        for (int64_t row = 0; row < rows; ++row) run(from + row * row_step, 4, sizeof(Stored));
      } else {
        for (int64_t row = 0; row < rows; ++row) run(from + row * row_step, width, step);
      }
    }
    return fits;
  }

  int code_ = dlpack::kFloat;
  int64_t bytes_ = 8, integers_ = 0;
};

// A new array, or a tensor if `like` is one.
template <class Item>
py::object make_like(py::handle like, int ndim, const int64_t* shape, Item*& data) {
  if (dlpack::torch.owns(like)) return dlpack::torch.make(ndim, shape, data);
  // array_t's constructors allocate vectors, which doubles the time.
  static const py::handle dtype = py::dtype::of<Item>().release();
  auto& numpy = py::detail::npy_api::get();
  Py_intptr_t sizes[3];
  std::copy_n(shape, ndim, sizes);
  auto array = py::reinterpret_steal<py::array>(numpy.PyArray_NewFromDescr_(
      numpy.PyArray_Type_, dtype.inc_ref().ptr(), ndim, sizes, nullptr, nullptr, 0, nullptr));
  if (!array) throw py::error_already_set();
  data = static_cast<Item*>(const_cast<void*>(array.data()));
  return array;
}

}  // namespace crowdnms
