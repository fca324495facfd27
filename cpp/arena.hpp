// Uninitialised scratch memory for one call. Small calls never reach the heap.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "simd.hpp"

namespace crowdnms::CROWDNMS_ISA {

class Arena {
 public:
  Arena() {}  // not defaulted: that would let `Arena{}` zero the buffer
  Arena(const Arena&) = delete;
  ~Arena() {
    while (last_chunk_) ::operator delete(std::exchange(last_chunk_, last_chunk_->previous));
  }

  template <class Item>
  Item* take(size_t count) {
    const size_t bytes = round_up(count * sizeof(Item), kAlign);
    if (kIsGuarded || bytes > left_) return static_cast<Item*>(take_from_heap(bytes));
    left_ -= bytes;
    return reinterpret_cast<Item*>(std::exchange(next_, next_ + bytes));
  }

  template <class Item>
  Item* zeros(size_t count) {
    return std::fill_n(take<Item>(count), count, Item{}) - count;
  }

  template <class Item>
  Item* copy(const Item* from, size_t count, size_t spare = 0) {
    return std::copy_n(from, count, take<Item>(count + spare)) - count;
  }

 private:
  struct Chunk {
    Chunk* previous;
  };

  // A small array starts a chunk for those that follow. A large one gets a chunk to itself.
  __attribute__((noinline)) void* take_from_heap(size_t bytes) {
    const bool is_shared = !kIsGuarded && bytes < kChunkBytes / 2;
    const bool is_huge = !kIsGuarded && bytes >= kHugePage * 3 / 2;
    const size_t align = is_huge ? kHugePage : kAlign;
    const size_t wanted = is_shared ? kChunkBytes : round_up(bytes, align);
    size_t space = wanted + align;
    last_chunk_ = new (::operator new(sizeof(Chunk) + space)) Chunk{last_chunk_};
    void* start = last_chunk_ + 1;
    std::align(align, wanted, start, space);
    if (is_shared) next_ = static_cast<std::byte*>(start) + bytes, left_ = kChunkBytes - bytes;
#ifdef MADV_HUGEPAGE
    // As NumPy does. Faults on small pages would take a fifth of a large call.
    if (is_huge) madvise(start, wanted, MADV_HUGEPAGE);
#endif
    return start;
  }

  static size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

  static constexpr size_t kAlign = 64, kChunkBytes = 64 << 10, kHugePage = 2 << 20;
#ifdef __SANITIZE_ADDRESS__
  static constexpr bool kIsGuarded = true;  // each array gets guard zones of its own
#else
  static constexpr bool kIsGuarded = false;
#endif
  // Up to four arenas nest, and a thread may have only 64 KB of stack.
  alignas(kAlign) std::byte stack_[4 << 10];
  std::byte* next_ = stack_;
  size_t left_ = sizeof stack_;
  Chunk* last_chunk_ = nullptr;
};

}  // namespace crowdnms::CROWDNMS_ISA
