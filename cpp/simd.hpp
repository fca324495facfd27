// Vectors of the widest size that this translation unit is compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#ifndef CROWDNMS_ISA
#define CROWDNMS_ISA baseline
#endif
#define CROWDNMS_INLINE inline __attribute__((always_inline))

namespace crowdnms::CROWDNMS_ISA {

#if defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr uint32_t kLanes = kVectorBytes / sizeof(T);
template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class T, int N>
struct VectorType {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes<T>>
using Vec = typename VectorType<T, N>::type;
template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
using Mask = decltype(V{} < V{});
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
template <class V>
using EachLane = std::make_index_sequence<sizeof(V) / sizeof(Lane<V>)>;

template <class V>
CROWDNMS_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
CROWDNMS_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
CROWDNMS_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// The vector whose lane i is lane(i).
template <class V, class F, size_t... I>
CROWDNMS_INLINE V generate(F lane, std::index_sequence<I...>) {
  return V{Lane<V>(lane(I))...};
}
template <class V, class F>
CROWDNMS_INLINE V generate(F lane) {
  return generate<V>(lane, EachLane<V>{});
}

template <class V>
CROWDNMS_INLINE V iota() {
  return generate<V>([](size_t i) { return i; });
}

// Both return b where a is NaN. x86 has one instruction for that, which GCC often misses.
#if defined(__AVX2__)
#define CROWDNMS_X86(operation) _mm256_##operation
#elif defined(__SSE2__)
#define CROWDNMS_X86(operation) _mm_##operation
#endif
#ifdef CROWDNMS_X86
CROWDNMS_INLINE Vec<float> min(Vec<float> a, Vec<float> b) { return CROWDNMS_X86(min_ps)(a, b); }
CROWDNMS_INLINE Vec<float> max(Vec<float> a, Vec<float> b) { return CROWDNMS_X86(max_ps)(a, b); }
CROWDNMS_INLINE Vec<double> min(Vec<double> a, Vec<double> b) { return CROWDNMS_X86(min_pd)(a, b); }
CROWDNMS_INLINE Vec<double> max(Vec<double> a, Vec<double> b) { return CROWDNMS_X86(max_pd)(a, b); }
#else
template <class V>
CROWDNMS_INLINE V min(V a, V b) {
  return a < b ? a : b;
}
template <class V>
CROWDNMS_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
#endif

// `mask ? a : b`, for masks that come from comparisons.
template <class V>
CROWDNMS_INLINE V select(Mask<V> mask, V a, V b) {
#if defined(__AVX2__)
  if constexpr (sizeof(Lane<V>) == 4)
    return (V)_mm256_blendv_ps((__m256)b, (__m256)a, (__m256)mask);
  return (V)_mm256_blendv_pd((__m256d)b, (__m256d)a, (__m256d)mask);
#else
  return (V)((mask & (Mask<V>)a) | (~mask & (Mask<V>)b));
#endif
}

// Bit i is set where lane i of the mask is.
template <class M>
CROWDNMS_INLINE uint32_t bits(M mask) {
  if constexpr (sizeof(M) < kVectorBytes) {  // 32-bit numbers beside doubles
    return bits(__builtin_convertvector(mask, Vec<int64_t>));
  } else {
#ifdef CROWDNMS_X86
    if constexpr (sizeof(Lane<M>) == 4) return CROWDNMS_X86(movemask_ps)((Vec<float>)mask);
    return CROWDNMS_X86(movemask_pd)((Vec<double>)mask);
#else
    mask &= generate<M>([](size_t i) { return 1 << i; });
    uint32_t result = 0;
    for (uint32_t i = 0; i < kLanes<Lane<M>>; ++i) result += mask[i];
    return result;
#endif
  }
}

// Lanes I... of a and b laid end to end.
template <size_t... I, class V>
CROWDNMS_INLINE auto shuffle(V a, V b) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, I...);
#else
  constexpr size_t n = sizeof(V) / sizeof(Lane<V>);
  return Vec<Lane<V>, sizeof...(I)>{(I < n ? a[I % n] : b[I % n])...};
#endif
}

// Every lane becomes the combination of all lanes.
template <size_t Step = 1, class V, class F, size_t... I>
CROWDNMS_INLINE V reduce(V v, F combine, std::index_sequence<I...> lanes) {
  if constexpr (Step == sizeof...(I)) {
    return v;
  } else {
    return reduce<2 * Step>(combine(v, shuffle<(I ^ Step)...>(v, v)), combine, lanes);
  }
}
template <class V>
CROWDNMS_INLINE V total(V v) {
  return reduce(v, [](V a, V b) { return a + b; }, EachLane<V>{});
}
template <class V>
CROWDNMS_INLINE V lowest(V v) {
  return reduce(v, [](V a, V b) { return min(a, b); }, EachLane<V>{});
}
template <class V>
CROWDNMS_INLINE V highest(V v) {
  return reduce(v, [](V a, V b) { return max(a, b); }, EachLane<V>{});
}

}  // namespace crowdnms::CROWDNMS_ISA
