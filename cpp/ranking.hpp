// A stable sort of rows by a whole-number key: their label, or their score.
#pragma once

#include <algorithm>

#include "simd.hpp"

namespace crowdnms::CROWDNMS_ISA {

template <class Key>
struct Keyed {
  Key key;
  uint32_t row;
};

// It rises as the score falls.
template <class T>
Bits<T> rank_of(T score) {
  using Signed = std::make_signed_t<Bits<T>>;
  score += 0;  // -0 ties with 0
  const Signed pattern = load<Signed>(&score);
  return pattern ^ (~pattern >> (8 * sizeof(T) - 1) & std::numeric_limits<Signed>::max());
}

template <class Item>
void insertion_sort(Item* items, uint32_t size) {
  for (uint32_t next = 1; next < size; ++next) {
    const Item item = items[next];
    uint32_t at = next;
    for (; at && item.key < items[at - 1].key; --at) items[at] = items[at - 1];
    items[at] = item;
  }
}

constexpr int kMostDigitBits = 11;  // in a digit

// By lead(item), which has a minor digit and perhaps a major one. Inlined, its counts would lie on
// the stack at every depth of sort_by_key.
template <class Item, class Lead>
__attribute__((noinline)) void radix_sort(Item* __restrict items, Item* __restrict spare,
                                          uint32_t size, int digit_bits, bool has_major,
                                          Lead lead) {
  const uint32_t digits = 1 << digit_bits;
  uint32_t minor[1 << kMostDigitBits], major[1 << kMostDigitBits];
  std::fill_n(minor, digits, 0), std::fill_n(major, digits, 0);
  for (uint32_t i = 0; i < size; ++i) {
    ++minor[lead(items[i]) & (digits - 1)];
    if (has_major) ++major[lead(items[i]) >> digit_bits];
  }
  for (uint32_t digit = 0, minors = 0, majors = 0; digit < digits; ++digit) {  // counts to starts
    minors += std::exchange(minor[digit], minors);
    majors += std::exchange(major[digit], majors);
  }
  for (uint32_t i = 0; i < size; ++i) spare[minor[lead(items[i]) & (digits - 1)]++] = items[i];
  if (!has_major) return void(std::copy_n(spare, size, items));
  for (uint32_t i = 0; i < size; ++i) items[major[lead(spare[i]) >> digit_bits]++] = spare[i];
}

// Two radix passes on the keys' leading bits leave few items out of order, whatever the keys'
// range. Each run that those bits cannot tell apart is then sorted in the same way.
template <class Item>
void sort_by_key(Item* __restrict items, Item* __restrict spare, uint32_t size) {
  if (size <= 16) return insertion_sort(items, size);
  auto low = items[0].key, high = low;
  for (uint32_t i = 1; i < size; ++i)
    low = std::min(low, items[i].key), high = std::max(high, items[i].key);
  if (low == high) return;
  const int digit_bits = std::min((38 - __builtin_clz(size)) / 2, kMostDigitBits);
  const int shift = std::max(64 - __builtin_clzll(high - low) - 2 * digit_bits, 0);
  auto lead = [=](const Item& item) { return uint32_t((item.key - low) >> shift); };
  radix_sort(items, spare, size, digit_bits, (high - low) >> digit_bits, lead);
  if (!shift) return;
  for (uint32_t i = 1; i < size; ++i) {
    if (__builtin_expect(items[i - 1].key <= items[i].key, 1)) continue;
    uint32_t first = i - 1;
    while (first && lead(items[first - 1]) == lead(items[i])) --first;
    while (i + 1 < size && lead(items[i + 1]) == lead(items[i])) ++i;
    sort_by_key(items + first, spare, i + 1 - first);
  }
}

}  // namespace crowdnms::CROWDNMS_ISA
