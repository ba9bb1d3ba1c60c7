// KV in 8 bits. Each token's key or value has levels from -127 to 127, and one float scale.
//
// A group has its levels in the order of flash.h's halves of words, and then its 16 scales.
#pragma once

#include "flash.h"

constexpr long kScaleBytes = sizeof(float);  // SCALE_BYTES in batch.py

// `row` is padded with zeros to `width`. Returns the scale.
inline float round_row(const bf16* row, long width, int8_t* levels) {
  Floats peaks{};
  for (long d = 0; d < width; d += kLanes) peaks = maximum(peaks, absolute(load(row + d)));
  const float scale = std::max(max_lane(peaks), 1e-30f) / 127;
  for (long d = 0; d < width; d += kLanes) store(levels + d, nearest(load(row + d) / scale));
  return scale;
}

inline void put_levels(int8_t* group, bool is_value, long token, const int8_t* levels, long width) {
  if (is_value)
    for (long d = 0; d < width; ++d) group[(token / 2 * width + d) * 2 + token % 2] = levels[d];
  else
    for (long w = 0; w < width / 2; ++w)
      ((int16_t*)group)[w * kGroup + token] = ((const int16_t*)levels)[w];
}

// Pairs of levels as words of two bfloat16. A half is never touched by its neighbour's scale, which
// may be unwritten.
INLINE void widen_pairs(const int16_t* pairs, Floats low_scale, Floats high_scale, int32_t* out) {
  using Halves = uint32_t __attribute__((vector_size(4 * kLanes)));
  const Words both = Words(load((const bf16*)pairs));  // in the upper half of each word
  const Floats low = __builtin_convertvector(both << 8 >> 24, Floats) * low_scale;
  const Floats high = __builtin_convertvector(both >> 24, Floats) * high_scale;
  store((float*)out, Floats((Halves(low) + 0x8000) >> 16 | ((Halves(high) + 0x8000) & ~0xffffu)));
}

inline void widen_group(const int32_t* group, bool is_value, long width, int32_t* out) {
  const int16_t* pairs = (const int16_t*)group;
  const float* scales = (const float*)(pairs + kGroup * width / 2);
  if (is_value) {
    for (long token = 0, at = 0; token < kGroup; token += 2) {
      const Floats even = splat(scales[token]), odd = splat(scales[token + 1]);
      for (long d = 0; d < width; d += kLanes, at += kLanes)
        widen_pairs(pairs + at, even, odd, out + at);
    }
    return;
  }
  for (long token = 0; token < kGroup; token += kLanes) {
    const Floats own = load(scales + token);
    for (long at = token; at < kGroup * width / 2; at += kGroup)
      widen_pairs(pairs + at, own, own, out + at);
  }
}

// Of a token-major cell, whose rows each end in their scale.
inline void widen_row(const int8_t* levels, long dim, bf16* out) {
  float scale;
  std::memcpy(&scale, levels + dim, kScaleBytes);
  for (long d = 0; d < dim; ++d) out[d] = (Words(splat(levels[d] * scale))[0] + 0x8000u) >> 16;
}
