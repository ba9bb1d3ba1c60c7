// int8 products on AVX-512 with VNNI.
#pragma once

// VNNI multiplies unsigned by signed bytes, so weights are stored shifted.
constexpr long kInt8Offset = 128;

inline Words dot(Words sum, Words x, Words weights) {
  return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
}
