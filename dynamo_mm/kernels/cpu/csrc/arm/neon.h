// The vector primitives that every 64-bit ARM processor has. bfloat16 is widened in registers.
#pragma once

#ifdef __clang__
#define __builtin_shuffle __builtin_shufflevector
#endif

constexpr long kLanes = 4;
// Half of the registers hold sums, which leaves room for 16 inputs' worth of a panel.
constexpr long kTileRows = 8;
using Factor = float;

using Floats = float32x4_t;
using Words = int32x4_t;

inline Floats splat(float x) { return vdupq_n_f32(x); }
inline Words splat(int32_t x) { return vdupq_n_s32(x); }
inline Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline float max_lane(Floats x) { return vmaxvq_f32(x); }
inline float sum_lanes(Floats x) { return vaddvq_f32(x); }
inline Words nearest(Floats x) { return vcvtnq_s32_f32(x); }

inline Floats load(const bf16* p) { return Floats(vshll_n_u16(vld1_u16(p), 16)); }
inline void store(bf16* p, Floats x) {
  const uint32x4_t bits = vbslq_u32(vceqq_f32(x, x), uint32x4_t(x), vdupq_n_u32(0x7fc00000));
  vst1_u16(p, vaddhn_u32(bits, 0x7fff + (bits >> 16 & 1)));
}
inline void store(int16_t* p, Words x) { vst1_s16(p, vqmovn_s32(x)); }
inline void store(int8_t* p, Words x) {
  const int8x8_t bytes = vqmovn_s16(vcombine_s16(vqmovn_s32(x), vqmovn_s32(x)));
  std::memcpy(p, &bytes, kLanes);
}

inline Words look_up(Words table, Words nibbles) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(nibbles)));
}

inline Floats dot(Floats sum, Floats x, Floats weights) { return vfmaq_f32(sum, x, weights); }

// The two ends give exactly zero and infinity.
inline Floats clamp_exponent(Floats x) { return vminq_f32(splat(128.f), maximum(splat(-127.f), x)); }
inline Floats fraction(Floats x) { return clamp_exponent(x) - vrndmq_f32(clamp_exponent(x)); }
// y * 2^floor(x)
inline Floats scale_by_floor(Floats y, Floats x) {
  return y * Floats((vcvtmq_s32_f32(clamp_exponent(x)) + 127) << 23);
}
