// The vector primitives. Nothing else depends on the instruction set.
#pragma once

#include <cstdint>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NEVER_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

namespace {

#if defined(__AVX512BW__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

template <typename T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
using Floats = VectorOf<float, kLanes>::Type;
using Ints = VectorOf<int32_t, kLanes>::Type;
using Words = VectorOf<uint32_t, kLanes>::Type;
using Halves = VectorOf<uint16_t, kLanes>::Type;
using Bytes = VectorOf<int8_t, kLanes>::Type;
using Shorts = VectorOf<int16_t, 2 * kLanes>::Type;
using UnsignedShorts = VectorOf<uint16_t, 2 * kLanes>::Type;

template <typename T>
ALWAYS_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
ALWAYS_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// A vector's first `count` lanes, or all if that is more. The others are zero, and their memory is not touched.
template <typename T>
ALWAYS_INLINE T load_first(const void* from, int count) {
  if (count >= kLanes) return load<T>(from);
#ifdef __AVX512BW__
  if constexpr (sizeof(T) == 64) return T(_mm512_maskz_loadu_epi32((1u << count) - 1, from));
#endif
  char padded[sizeof(T)] = {};
  __builtin_memcpy(padded, from, count * (sizeof(T) / kLanes));
  return load<T>(padded);
}

ALWAYS_INLINE void store_first(float* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
#ifdef __AVX512BW__
  _mm512_mask_storeu_ps(to, (1u << count) - 1, __m512(value));
#else
  const Floats copy = value;  // so that only this rare way keeps it in memory
  __builtin_memcpy(to, &copy, count * sizeof(float));
#endif
}

enum Cache { kFirstLevelOnly = 0, kSecondLevel = 2 };

template <Cache Into = kSecondLevel>
ALWAYS_INLINE void prefetch(const void* from, int bytes) {
  for (int at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<const char*>(from) + at, 0, Into);
}

// Whether weights that are read once should pass the larger caches by. That decodes an eighth faster on a Zen 5. Intel's
// cores are known to keep too few first-level misses in flight, and it has not been timed on AMD's before AVX-512.
ALWAYS_INLINE bool streams_through_first_level() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

template <typename T>
ALWAYS_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <typename T>
constexpr ALWAYS_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <typename T, int N = kLanes, typename Combine>
ALWAYS_INLINE T reduce(typename VectorOf<T, N>::Type vector, Combine combine) {
  if constexpr (N == 2) {
    return combine(vector[0], vector[1]);
  } else {
    typename VectorOf<T, N / 2>::Type halves[2];
    __builtin_memcpy(halves, &vector, sizeof vector);
    return reduce<T, N / 2>(combine(halves[0], halves[1]), combine);
  }
}

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return larger(a, b); };

ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }

// Compared as integers, a NaN is the largest, and so reaches the result.
ALWAYS_INLINE Ints magnitude_bits(Floats value) { return Ints(value) & 0x7FFFFFFF; }

ALWAYS_INLINE float largest_of(Ints magnitudes) {
  const int32_t bits = reduce<int32_t>(magnitudes, kLarger);
  return load<float>(&bits);
}

template <int... Lane>
constexpr Ints number_lanes(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
constexpr Ints kLaneNumbers = number_lanes(std::make_integer_sequence<int, kLanes>{});

// For constant sources, which count through the first vector's lanes and then the second's.
ALWAYS_INLINE Words shuffle(Words first, Words second, Ints sources) {
#ifdef __clang__
  Words moved;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) moved[lane] = (sources[lane] < kLanes ? first : second)[sources[lane] % kLanes];
  return moved;
#else
  return __builtin_shuffle(first, second, sources);
#endif
}

// Each stage swaps the two blocks off the diagonal of every square that is 2 * Width wide.
template <int Width = kLanes / 2>
ALWAYS_INLINE void transpose(Words (&square)[kLanes]) {
  const Ints upper = kLaneNumbers & Width;
  UNROLL for (int row = 0; row < kLanes; ++row) {
    if (row & Width) continue;
    const Words first = square[row], second = square[row + Width];
    square[row] = shuffle(first, second, upper ? kLaneNumbers + (kLanes - Width) : kLaneNumbers);
    square[row + Width] = shuffle(first, second, upper ? kLaneNumbers + kLanes : kLaneNumbers + Width);
  }
  if constexpr (Width > 1) transpose<Width / 2>(square);
}

// Lane i of the result combines all the lanes of vector i, in a quarter of the steps that each would take alone.
template <int Width = kLanes / 2, typename Combine>
ALWAYS_INLINE Words reduce_each(Words (&vectors)[kLanes], Combine combine) {
  const Ints upper = kLaneNumbers & Width;
  UNROLL for (int i = 0; i < Width; ++i) {
    const Words first = vectors[i], second = vectors[i + Width];
    vectors[i] = combine(shuffle(first, second, upper ? kLaneNumbers + (kLanes - Width) : kLaneNumbers),
                         shuffle(first, second, upper ? kLaneNumbers + kLanes : kLaneNumbers + Width));
  }
  if constexpr (Width > 1) return reduce_each<Width / 2>(vectors, combine);
  return vectors[0];
}

ALWAYS_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

// To nearest, for magnitudes under 2^22.
ALWAYS_INLINE Ints round_to_ints(Floats value) { return Ints(Words(value + 12582912.0f) - 0x4B400000u); }

ALWAYS_INLINE Words widen(Halves value) {
#if defined(__AVX512BW__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(value)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(value)));
#else
  return __builtin_convertvector(value, Words);
#endif
}

// For values that fit. GCC would move the lanes one at a time.
ALWAYS_INLINE Bytes narrow(Ints value) {
#if defined(__AVX512BW__)
  return Bytes(_mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(value)));
#elif defined(__AVX2__)
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(value)), _mm256_extracti128_si256(__m256i(value), 1));
  return Bytes(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  return __builtin_convertvector(__builtin_convertvector(value, Halves), Bytes);
#endif
}

ALWAYS_INLINE Floats from_bfloat16(Halves value) { return Floats(widen(value) << 16); }

ALWAYS_INLINE Floats from_float16(Halves value) {
#if defined(__AVX512BW__)
  return Floats(_mm512_maskz_cvtph_ps(0xFFFF, __m256i(value)));
#elif defined(__AVX2__)
  return Floats(_mm256_cvtph_ps(__m128i(value)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return Floats(vcvt_f32_f16(float16x4_t(value)));
#else
  // Subnormals, common among scales, go through an integer: XLA's threads flush them as floats.
  const Words bits = widen(value), magnitude = bits & 0x7FFF;
  const Words normal = (magnitude << 13) + (112u << 23), subnormal = Words(to_floats(Ints(magnitude)) * 0x1p-24f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return Floats((magnitude < 0x7C00 ? finite : normal | 0x7F800000u) | (bits & 0x8000) << 16);
#endif
}

// Relative error under 3e-7; 0 below -87.
ALWAYS_INLINE Floats exponential(Floats x) {
  const Floats bounded = larger(splat(-87.0f), smaller(splat(87.0f), x));
  const Ints twos = round_to_ints(bounded * 1.44269504f);
  const Floats r = bounded - to_floats(twos) * 0.693359375f + to_floats(twos) * 2.12194440e-4f;
  Floats series = r * (1.0f / 720) + 1.0f / 120;
  series = (series * r + 1.0f / 24) * r + 1.0f / 6;
  series = ((series * r + 0.5f) * r + 1.0f) * r + 1.0f;
  return x < -87.0f ? Floats{} : series * Floats((Words(twos) + 127) << 23);
}

// The upper 16 bits of each product.
ALWAYS_INLINE UnsignedShorts high_product(UnsignedShorts a, uint16_t b) {
#if defined(__AVX512BW__)
  return UnsignedShorts(_mm512_mulhi_epu16(__m512i(a), _mm512_set1_epi16(b)));
#elif defined(__AVX2__)
  return UnsignedShorts(_mm256_mulhi_epu16(__m256i(a), _mm256_set1_epi16(b)));
#else
  return UnsignedShorts((Words(a) & 0xFFFF) * b >> 16 | ((Words(a) >> 16) * b & 0xFFFF0000));
#endif
}

// Each index becomes its entry. The loads are scalar, which on AMD's cores is quicker than a gather, and the asm keeps
// the compiler from making one.
template <int Count>
ALWAYS_INLINE void look_up(const uint32_t* table, uint32_t (&indices)[Count]) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
  // Blended in registers: so few vectors are read again too soon to wait for scalar stores.
  asm("" : "+m"(indices));
  UNROLL for (int at = 0; at < Count; at += kLanes) {
    const auto two = [&](int lane) {
      const uint64_t pair = load<uint64_t>(indices + at + lane);
      return _mm256_blend_epi32(_mm256_set1_epi32(table[uint32_t(pair)]), _mm256_set1_epi32(table[pair >> 32]), 0xAA);
    };
    const auto four = [&](int lane) { return _mm256_blend_epi32(two(lane), two(lane + 2), 0xCC); };
    store(indices + at, _mm256_blend_epi32(four(0), four(4), 0xF0));
  }
#else
  UNROLL for (int at = 0; at < Count; at += 2) {
    const uint64_t pair = load<uint64_t>(indices + at);
    uint64_t entries = table[uint32_t(pair)] | uint64_t{table[pair >> 32]} << 32;
    asm("" : "+r"(entries));
    store(indices + at, entries);
  }
#endif
}

// Sixteen bytes, from which each byte of a vector picks one.
class ByteTable {
 public:
  ALWAYS_INLINE explicit ByteTable(const uint8_t* bytes) {
#if defined(__AVX512BW__)
    repeated_ = Words(_mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(bytes)));
#elif defined(__AVX2__)
    repeated_ = Words(_mm256_broadcastsi128_si256(load<__m128i>(bytes)));
#else
    repeated_ = load<Words>(bytes);
#endif
  }

  ALWAYS_INLINE Words operator[](Words indices) const {
#if defined(__AVX512BW__)
    return Words(_mm512_shuffle_epi8(__m512i(repeated_), __m512i(indices)));
#elif defined(__AVX2__)
    return Words(_mm256_shuffle_epi8(__m256i(repeated_), __m256i(indices)));
#elif defined(__ARM_FEATURE_DOTPROD)
    return Words(vqtbl1q_u8(uint8x16_t(repeated_), uint8x16_t(indices)));
#else
    using Sixteen = VectorOf<uint8_t, 16>::Type;
    Sixteen picked;
    UNROLL for (int i = 0; i < 16; ++i) picked[i] = Sixteen(repeated_)[Sixteen(indices)[i]];
    return Words(picked);
#endif
  }

 private:
  Words repeated_;
};

#if !defined(__AVX512VNNI__) && !defined(__ARM_FEATURE_DOTPROD)
// Unsigned bytes times signed bytes, neighbours added.
ALWAYS_INLINE Shorts multiply_byte_pairs(Words a, Ints b) {
#if defined(__AVX512BW__)
  return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#else
  const Shorts even = Shorts((Words(b) & 0x00FF00FF) << 8) >> 8;
  return Shorts(a & 0x00FF00FF) * even + Shorts(a >> 8 & 0x00FF00FF) * (Shorts(b) >> 8);
#endif
}

ALWAYS_INLINE Ints add_short_pairs(Shorts a) {
#if defined(__AVX512BW__)
  return Ints(_mm512_madd_epi16(__m512i(a), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(a), _mm256_set1_epi16(1)));
#else
  return (Ints(Words(a) << 16) >> 16) + (Ints(a) >> 16);
#endif
}
#endif

#ifdef __AVX2__
#define MOEJAX_HAS_SHORT_PRODUCTS
// Each word is two 16-bit integers, and both products are added.
ALWAYS_INLINE Ints multiply_add(Ints sum, int32_t left, Ints right) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(right), _mm512_set1_epi32(left)));
#elif defined(__AVX512BW__)
  return Ints(Words(sum) + Words(_mm512_madd_epi16(__m512i(right), _mm512_set1_epi32(left))));
#else
  return Ints(Words(sum) + Words(_mm256_madd_epi16(__m256i(right), _mm256_set1_epi32(left))));
#endif
}
#endif

ALWAYS_INLINE Floats multiply_add(Floats sum, float left, Floats right) { return sum + left * right; }

// In each lane, the dot product of Steps words of unsigned Bits-wide codes with 4 * Steps activations.
template <int Bits, int Steps>
ALWAYS_INLINE Ints dot_bytes(const Words* codes, const int8_t* activations) {
  Ints sum{};
#ifdef __AVX512VNNI__
  UNROLL for (int s = 0; s < Steps; ++s) {
    const __m512i four = _mm512_set1_epi32(load<int32_t>(activations + 4 * s));
    sum = Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes[s]), four));
  }
#elif defined(__ARM_FEATURE_DOTPROD)
  // Both operands are signed here, so whole bytes lose 128, which the activations' sum puts back.
  const auto code = [&](int s) { return int8x16_t(Bits == 8 ? codes[s] ^ 0x80808080 : codes[s]); };
  UNROLL for (int s = 0; s < Steps; s += 4) {
    const int8x16_t sixteen = vld1q_s8(activations + 4 * s);
    if constexpr (Bits == 8) sum += 128 * vaddlvq_s8(sixteen);
    const int32x4_t half = vdotq_laneq_s32(vdotq_laneq_s32(int32x4_t(sum), code(s), sixteen, 0), code(s + 1), sixteen, 1);
    sum = Ints(vdotq_laneq_s32(vdotq_laneq_s32(half, code(s + 2), sixteen, 2), code(s + 3), sixteen, 3));
  }
#else
  if constexpr (Bits == 8) {  // a pair of products would overflow 16 bits
    Words low[Steps], high[Steps];
    UNROLL for (int s = 0; s < Steps; ++s) low[s] = codes[s] & 0x0F0F0F0F, high[s] = codes[s] >> 4 & 0x0F0F0F0F;
    sum = dot_bytes<4, Steps>(low, activations) + 16 * dot_bytes<4, Steps>(high, activations);
  } else {
    constexpr int kFit = 128 >> Bits, kRun = kFit < Steps ? kFit : Steps;  // steps that 16 bits can hold
    UNROLL for (int first = 0; first < Steps; first += kRun) {
      Shorts run{};
      UNROLL for (int s = first; s < first + kRun; ++s) {
        run += multiply_byte_pairs(codes[s], Ints{} + load<int32_t>(activations + 4 * s));
      }
      sum += add_short_pairs(run);
    }
  }
#endif
  return sum;
}

}  // namespace
