// bfloat16 products on AVX-512 without BF16: the values are widened in registers.
#pragma once

// Widening takes the same ports as multiplying, so it is shared by as many rows as fit.
constexpr long kTileRows = 12;
using Factor = float;

inline void store(bf16* p, Floats x) {
  const Words bits = x == x ? Words(x) : splat(0x7fc00000);
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  _mm256_storeu_epi16(p, _mm512_cvtepi32_epi16(__m512i(rounded)));
}
