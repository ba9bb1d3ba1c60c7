// The vector primitives that every AVX-512 processor has.
#pragma once

constexpr long kLanes = 16;

using Floats = float __attribute__((vector_size(64)));
using Words = int32_t __attribute__((vector_size(64)));

inline Floats splat(float x) { return _mm512_set1_ps(x); }
inline Words splat(int32_t x) { return Words(_mm512_set1_epi32(x)); }
inline Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline float max_lane(Floats x) { return _mm512_reduce_max_ps(x); }
inline float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
inline Words nearest(Floats x) { return Words(_mm512_cvtps_epi32(x)); }

inline Floats load(const bf16* p) {
  return Floats(Words(_mm512_cvtepu16_epi32(_mm256_loadu_epi16(p))) << 16);
}
inline void store(int16_t* p, Words x) {
  _mm256_storeu_epi16(p, _mm512_cvtepi32_epi16(__m512i(x)));
}
inline void store(int8_t* p, Words x) { _mm_storeu_epi8(p, _mm512_cvtepi32_epi8(__m512i(x))); }

// Each byte picks one of the 16 bytes that `table` repeats.
inline Words look_up(Words table, Words nibbles) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(nibbles)));
}

inline Floats dot(Floats sum, Floats x, Floats weights) { return _mm512_fmadd_ps(x, weights, sum); }

inline Floats fraction(Floats x) { return _mm512_reduce_ps(x, _MM_FROUND_FLOOR); }
// y * 2^floor(x)
inline Floats scale_by_floor(Floats y, Floats x) { return _mm512_scalef_ps(y, x); }
