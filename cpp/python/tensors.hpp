// Exchanges CPU tensors with torch through DLPack's C interface, so that nothing links to torch.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <new>
#include <numeric>

namespace crowdnms::dlpack {

// The layout of DLPack's version 1.
enum Code : uint8_t { kInt, kUnsigned, kFloat, kBfloat = 4, kBool = 6 };
constexpr int32_t kCpu = 1;

struct Tensor {
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct OwnedTensor {
  uint32_t major, minor;
  void* context;
  void (*release)(OwnedTensor*);
  uint64_t flags;
  Tensor tensor;
};

struct Exchange {
  uint32_t major, minor;
  void *older, *allocate, *own_from_python;
  int (*to_python)(OwnedTensor*, void**);
  int (*borrow_from_python)(void*, Tensor*);
};

class Torch {
 public:
  // With a torch that lacks the interface, tensors come by way of NumPy instead.
  void accept(pybind11::handle type) {
    constexpr const char* kName = "dlpack_exchange_api";
    auto capsule = pybind11::getattr(type, "__dlpack_c_exchange_api__", pybind11::none());
    if (!PyCapsule_IsValid(capsule.ptr(), kName)) return;
    exchange_ = static_cast<Exchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (exchange_->major != 1 || !exchange_->borrow_from_python) return;
    is_negated_ = pybind11::object(type.attr("is_neg")).release().ptr();
    type_ = type.inc_ref().ptr();
  }

  // Subclasses, such as those that tracing uses, may have no memory.
  bool owns(pybind11::handle object) const { return (PyObject*)Py_TYPE(object.ptr()) == type_; }

  bool borrow(pybind11::handle object, Tensor& tensor) const {
    if (exchange_->borrow_from_python(object.ptr(), &tensor)) return PyErr_Clear(), false;
    if (tensor.device_type != kCpu || tensor.lanes != 1 || !tensor.data) return false;
    // DLPack does not tell of a view whose sign torch has yet to flip.
    PyObject* is_negated = PyObject_CallOneArg(is_negated_, object.ptr());
    Py_XDECREF(is_negated);
    return is_negated == Py_False || (PyErr_Clear(), false);
  }

  template <class Item>
  pybind11::object make(int ndim, const int64_t* shape, Item*& data) const {
    struct alignas(16) Block {
      OwnedTensor owned;
      int64_t shape[3], strides[3];
    };
    const int64_t count = std::accumulate(shape, shape + ndim, int64_t(1), std::multiplies());
    auto* block = static_cast<Block*>(::operator new(sizeof(Block) + count * sizeof(Item)));
    data = reinterpret_cast<Item*>(block + 1);
    constexpr Code kCode = std::is_integral_v<Item> ? kInt : kFloat;
    const Tensor tensor{data,         kCpu,           0, ndim, kCode, 8 * sizeof(Item), 1,
                        block->shape, block->strides, 0};
    block->owned = {1, 0, nullptr, [](OwnedTensor* own) { ::operator delete(own); }, 0, tensor};
    for (int64_t axis = ndim, step = 1; axis--; step *= std::max<int64_t>(shape[axis], 1))
      block->shape[axis] = shape[axis], block->strides[axis] = step;
    void* object;
    if (exchange_->to_python(&block->owned, &object)) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(static_cast<PyObject*>(object));
  }

 private:
  PyObject *type_ = nullptr, *is_negated_ = nullptr;
  const Exchange* exchange_ = nullptr;
};

inline Torch torch;

}  // namespace crowdnms::dlpack
