// The kernels on AVX-512 with BF16 and VNNI.
#include <immintrin.h>

#include <cmath>
#include <cstring>

#include "jobs.h"
#include "threads.h"

// After the includes, so that no code shared with other files uses these instructions.
#pragma GCC target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni")

namespace {

#include "avx512.h"

constexpr long kTileRows = 8;
using Factor = bf16;

inline void store(bf16* p, Floats x) { _mm256_storeu_epi16(p, __m256i(_mm512_cvtneps_pbh(x))); }
inline void store(bf16* p, Floats low, Floats high) {
  _mm512_storeu_si512(p, __m512i(_mm512_cvtne2ps_pbh(high, low)));
}

inline Floats dot(Floats sum, Words x, Words weights) {
  return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(weights));
}

#include "vnni.h"

#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "float12.h"
#include "linear.h"
#include "lookup.h"
#include "mamba.h"

}  // namespace

const InstructionSet kAvx512Bf16{
    kLanes, kLongestSpan, linear, read_rows, norm_rows, attention, experts, delta, mamba};
