// exp, log, cos, sin and pow on vectors, good to a few units in the last place.
#pragma once

#include "simd.hpp"

namespace crowdnms::CROWDNMS_ISA {

template <class T>
struct Format {
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds a small number to an integer and leaves it in the low bits.
  static constexpr T kRounder = T(3) * T(Bits<T>(1) << (kMantissa - 1));
};

// ln 2 and pi / 2 in two parts, the first so short that its multiples are exact.
constexpr double kLn2High = 0.693359375, kLn2Low = -2.121944400546905827679e-4;
constexpr double kQuarterTurnHigh = 1.5703125, kQuarterTurnLow = 4.838267948966192313e-4;

constexpr double factorial(int n) { return n > 1 ? n * factorial(n - 1) : 1; }

// Terms First..First+Count of a power series, split in halves to shorten the dependency chain.
template <int First, int Count, class V, class F>
CROWDNMS_INLINE V series(V x, F coefficient) {
  if constexpr (Count == 1) {
    constexpr Lane<V> value = coefficient(First);
    return splat(value);
  } else {
    constexpr int half = Count > 8 ? 8 : Count > 4 ? 4 : Count > 2 ? 2 : 1;
    V scale = x;
    for (int i = 1; i < half; i *= 2) scale *= scale;
    return series<First, half>(x, coefficient) +
           scale * series<First + half, Count - half>(x, coefficient);
  }
}

// For x <= 0. It underflows gradually, as NumPy's does.
template <class V>
CROWDNMS_INLINE V exp(V x) {
  using T = Lane<V>;
  using F = Format<T>;
  constexpr int kHeadroom = 64;  // keeps 2^n normal until the last product
  x = max(x, splat(T(-kLn2High) * (F::kBias + F::kMantissa + 2)));  // this rounds to 0
  V rounded = x * T(1.4426950408889634) + F::kRounder;
  V n = rounded - F::kRounder;
  V rest = (x - n * T(kLn2High)) - n * T(kLn2Low);
  V sum =
      series<0, sizeof(T) == 4 ? 7 : 13>(rest, [](int term) { return 0x1p-64 / factorial(term); });
  return sum * (V)(((Vec<Bits<T>>)rounded + (F::kBias + kHeadroom)) << F::kMantissa);
}

// For x > 0.
template <class V>
CROWDNMS_INLINE V log(V x) {
  using T = Lane<V>;
  using F = Format<T>;
  using U = Vec<Bits<T>>;
  const Mask<V> is_subnormal = x < std::numeric_limits<T>::min();
  x = select(is_subnormal, x * T(0x1p64), x);
  // x = m * 2^n with m in [sqrt(1/2), sqrt(2))
  U exponent = ((U)x + ((U)splat(T(1)) - (U)splat(T(0.7071067811865476)))) >> F::kMantissa;
  V m = (V)((U)x - ((exponent - F::kBias) << F::kMantissa));
  V n = (V)(exponent + (U)splat(F::kRounder)) - (F::kRounder + F::kBias);
  n = select(is_subnormal, n - 64, n);
  V s = (m - 1) / (m + 1);
  V sum = series<0, sizeof(T) == 4 ? 4 : 10>(s * s, [](int term) { return 2.0 / (2 * term + 1); });
  return s * sum + n * T(kLn2High + kLn2Low);
}

// For |x| up to a turn or two.
template <class V>
CROWDNMS_INLINE std::pair<V, V> cos_and_sin(V x) {
  using T = Lane<V>;
  constexpr int kTerms = sizeof(T) == 4 ? 6 : 10;
  const V rounded = x * T(0.6366197723675814) + Format<T>::kRounder;
  const V quarters = rounded - Format<T>::kRounder;
  const V rest = (x - quarters * T(kQuarterTurnHigh)) - quarters * T(kQuarterTurnLow);
  const V cos = series<0, kTerms>(-rest * rest, [](int term) { return 1 / factorial(2 * term); });
  const V sin =
      rest * series<0, kTerms>(-rest * rest, [](int term) { return 1 / factorial(2 * term + 1); });
  const Mask<V> is_odd = ((Mask<V>)rounded & 1) != 0, is_opposite = ((Mask<V>)rounded & 2) != 0;
  const V sign = select(is_opposite, splat(T(-1)), splat(T(1)));
  return {sign * select(is_odd, -sin, cos), sign * select(is_odd, cos, sin)};
}

// Raises numbers in [0, 1] to one positive power; by squaring if that is small and whole.
template <class T>
class Power {
 public:
  explicit Power(double exponent)
      : exponent_(exponent),
        whole_(exponent >= 1 && exponent <= 16 && exponent == int(exponent) ? int(exponent) : 0) {}

  CROWDNMS_INLINE Vec<T> operator()(Vec<T> base) const {
    if (!whole_) return select(base > 0, exp(exponent_ * log(base)), Vec<T>{});
    Vec<T> result = whole_ & 1 ? base : splat(T(1));
    for (int rest = whole_ >> 1; rest; rest >>= 1) {
      base *= base;
      if (rest & 1) result *= base;
    }
    return result;
  }

 private:
  T exponent_;
  int whole_;
};

}  // namespace crowdnms::CROWDNMS_ISA
