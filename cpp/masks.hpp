// The overlap of two masks, in pixels. Each is read once, and kept as the bits within its hull.
#pragma once

#include <array>

#include "arena.hpp"
#include "engine.hpp"

namespace crowdnms::CROWDNMS_ISA {

template <class T>
class Masks {
  using Bytes = Vec<int8_t>;
  using Words = Vec<uint64_t>;

 public:
  Masks(const Shapes<T>& shapes, const Rule& rule, uint32_t size, Arena& arena)
      : pixels_(shapes.masks),
        height_(shapes.height),
        width_(shapes.width),
        row_words_((width_ + 63) / 64),
        is_ios_(rule.metric == kIos),
        gate_(rule.gate),
        arena_(arena),
        crops_(arena.take<Crop>(size)),
        whole_(arena.take<uint64_t>(height_ * row_words_)),
        columns_(arena.take<uint64_t>(row_words_)) {}

  size_t bytes_per_row() const { return height_ * width_; }

  // Returns its hull.
  std::array<T, 4> read(uint32_t row) {
    Crop& crop = crops_[row] = {};
    std::fill_n(columns_, row_words_, 0);
    const uint8_t* line = pixels_ + row * bytes_per_row();
    for (size_t y = 0; y < height_; ++y, line += width_) {
      if (is_blank(line)) continue;
      if (!crop.area) crop.top = crop.bottom = y;
      std::fill(whole_ + crop.bottom * row_words_, whole_ + y * row_words_, 0);
      crop.bottom = y + 1;
      for (size_t word = 0; word < row_words_; ++word) {
        const uint64_t set = whole_[y * row_words_ + word] = bits_from(line, word * 64);
        columns_[word] |= set;
        crop.area += __builtin_popcountll(set);
      }
    }
    if (!crop.area) return {};
    while (!columns_[crop.left]) ++crop.left;
    for (crop.right = row_words_; !columns_[crop.right - 1];) --crop.right;
    uint64_t* out = crop.words = arena_.take<uint64_t>((crop.right - crop.left) * crop.height());
    for (size_t word = crop.left; word < crop.right; ++word)
      for (size_t y = crop.top; y < crop.bottom; ++y) *out++ = whole_[y * row_words_ + word];
    const size_t x1 = 64 * crop.left + __builtin_ctzll(columns_[crop.left]);
    const size_t x2 = 64 * crop.right - __builtin_clzll(columns_[crop.right - 1]);
    return {T(x1), T(crop.top), T(x2), T(crop.bottom)};
  }

  T overlap(uint32_t kept, uint32_t row) const {
    const Crop &a = crops_[kept], &b = crops_[row];
    const int64_t smaller = std::min(a.area, b.area);
    if (!is_ios_ && smaller < 0.999 * gate_ * std::max(a.area, b.area)) return 0;
    const size_t top = std::max(a.top, b.top), height = std::min(a.bottom, b.bottom) - top;
    int64_t shared = 0;
    for (size_t word = std::max(a.left, b.left); word < std::min(a.right, b.right); ++word) {
      const uint64_t *own = a.from(word, top), *other = b.from(word, top);
      for (size_t y = 0; y < height; ++y) shared += __builtin_popcountll(own[y] & other[y]);
    }
    return double(shared) / (is_ios_ ? smaller : a.area + b.area - shared);
  }

 private:
  // Columns of 64 pixels, one after another, each from `top` to `bottom`.
  struct Crop {
    size_t left, right, top, bottom;
    int64_t area;
    uint64_t* words;
    size_t height() const { return bottom - top; }
    const uint64_t* from(size_t word, size_t y) const {
      return words + (word - left) * height() + (y - top);
    }
  };

  CROWDNMS_INLINE bool is_blank(const uint8_t* line) const {
    if (width_ < kVectorBytes) return !bits_from(line, 0);
    Bytes any = load<Bytes>(line + width_ - kVectorBytes);
    for (size_t x = 0; x + kVectorBytes < width_; x += kVectorBytes) any |= load<Bytes>(line + x);
    return !bits((Vec<int32_t>)any != 0);
  }

  // A bit for each of up to 64 pixels, from `first` on.
  CROWDNMS_INLINE uint64_t bits_from(const uint8_t* line, size_t first) const {
    const size_t end = std::min(first + 64, width_);
    uint64_t set = 0;
    size_t x = first;
    for (; x + kVectorBytes <= end; x += kVectorBytes) set |= bits_of(line + x) << (x - first);
    if (x < end && end >= kVectorBytes)  // a last vector that overlaps the one before
      return set | bits_of(line + end - kVectorBytes) >> (x + kVectorBytes - end) << (x - first);
    for (; x < end; ++x) set |= uint64_t(line[x] != 0) << (x - first);
    return set;
  }

  static CROWDNMS_INLINE uint64_t bits_of(const uint8_t* pixels) {
    const Bytes is_set = load<Bytes>(pixels) != 0;
#if defined(__AVX2__)
    return uint32_t(_mm256_movemask_epi8((__m256i)is_set));
#elif defined(__SSE2__)
    return _mm_movemask_epi8((__m128i)is_set);
#else
    // Byte i of a word keeps its bit i, and the product sums the bytes into the top one.
    const Words packed = ((Words)is_set & 0x8040201008040201) * 0x0101010101010101 >> 56;
    return packed[0] | packed[1] << 8;
#endif
  }

  const uint8_t* const pixels_;
  const size_t height_, width_, row_words_;
  const bool is_ios_;
  const T gate_;
  Arena& arena_;
  Crop* const crops_;
  uint64_t *const whole_, *const columns_;  // the mask being read, and the union of its lines
};

}  // namespace crowdnms::CROWDNMS_ISA
