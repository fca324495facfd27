// The two 16-bit floats, for reading only.
#pragma once

#include "simd.hpp"

namespace crowdnms::CROWDNMS_ISA {

struct Half {
  static constexpr uint16_t kInfinityBits = 0x7c00;
  uint16_t bits;
  operator float() const {
    // No step makes a subnormal float, which a process may be set to flush to 0.
    const uint32_t rest = bits & 0x7fffu;
    const float small = float(int32_t(rest)) * 0x1p-24f;
    const uint32_t moved = (rest << 13) + (rest >= 0x7c00u ? 224u << 23 : 112u << 23);
    const uint32_t is_small = -uint32_t(rest < 0x400u);
    const uint32_t size = (load<uint32_t>(&small) & is_small) | (moved & ~is_small);
    const uint32_t result = size | (bits & 0x8000u) << 16;
    return load<float>(&result);
  }
};

struct Bfloat {
  static constexpr uint16_t kInfinityBits = 0x7f80;
  uint16_t bits;
  operator float() const {
    const uint32_t moved = uint32_t(bits) << 16;
    return load<float>(&moved);
  }
};

}  // namespace crowdnms::CROWDNMS_ISA
