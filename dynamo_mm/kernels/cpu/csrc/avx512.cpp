// The kernels on AVX-512 with neither VNNI nor BF16.
#include <immintrin.h>

#include <cmath>
#include <cstring>

#include "jobs.h"
#include "threads.h"

// After the includes, so that no code shared with other files uses these instructions.
#pragma GCC target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")

namespace {

#include "avx512.h"
#include "widening.h"

constexpr long kInt8Offset = 0;

inline Words dot(Words sum, Words x, Words weights) {
  // With the sign moved to the inputs, a pair's sum stays under the 16-bit saturation.
  const __m512i inputs = _mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(weights)),
                                              _mm512_setzero_si512(), __m512i(x));
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(__m512i(weights)), inputs);
  return sum + Words(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

#include "attention.h"
#include "linear.h"

}  // namespace

const InstructionSet kAvx512{kLanes, kInt8Offset, linear, read_rows, norm_rows, attention};
