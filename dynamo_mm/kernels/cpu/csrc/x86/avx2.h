// The vector primitives of AVX2 with FMA. bfloat16 is widened in registers.
#pragma once

constexpr long kLanes = 8;
constexpr long kTileRows = 6;
using Factor = float;

using Floats = float __attribute__((vector_size(32)));
using Words = int32_t __attribute__((vector_size(32)));

inline Floats splat(float x) { return _mm256_set1_ps(x); }
inline Words splat(int32_t x) { return Words(_mm256_set1_epi32(x)); }
inline Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Words nearest(Floats x) { return Words(_mm256_cvtps_epi32(x)); }

inline float max_lane(Floats x) {
  x = maximum(x, _mm256_permute2f128_ps(x, x, 1));
  return std::max(std::max(x[0], x[1]), std::max(x[2], x[3]));
}
inline float sum_lanes(Floats x) {
  x += _mm256_permute2f128_ps(x, x, 1);
  return (x[0] + x[1]) + (x[2] + x[3]);
}

inline __m128i narrow(Words x) {
  return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)),
                         _mm256_extracti128_si256(__m256i(x), 1));
}
inline Floats load(const bf16* p) {
  return Floats(Words(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p))) << 16);
}
inline void store(bf16* p, Floats x) {
  const Words bits = x == x ? Words(x) : splat(0x7fc00000);
  _mm_storeu_si128((__m128i*)p, narrow((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}
inline void store(int16_t* p, Words x) { _mm_storeu_si128((__m128i*)p, narrow(x)); }
inline void store(int8_t* p, Words x) {
  _mm_storel_epi64((__m128i*)p, _mm_packs_epi16(narrow(x), narrow(x)));
}

// Each byte picks one of the 16 bytes that `table` repeats.
inline Words look_up(Words table, Words nibbles) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(nibbles)));
}

inline Floats dot(Floats sum, Floats x, Floats weights) { return _mm256_fmadd_ps(x, weights, sum); }
// g++ would put the result elsewhere, for which a tile leaves no spare register.
inline Floats dot_in_place(Floats sum, Floats x, Floats weights) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
  return sum;
}

// The two ends give exactly zero and infinity.
inline Floats clamp_exponent(Floats x) {
  return _mm256_min_ps(splat(128.f), maximum(splat(-127.f), x));
}
inline Floats fraction(Floats x) { return clamp_exponent(x) - _mm256_floor_ps(clamp_exponent(x)); }
// y * 2^floor(x)
inline Floats scale_by_floor(Floats y, Floats x) {
  return y * Floats((nearest(_mm256_floor_ps(clamp_exponent(x))) + 127) << 23);
}
