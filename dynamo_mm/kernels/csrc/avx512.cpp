// The kernels on AVX-512 with VNNI but no BF16. bfloat16 is widened in registers.
#include <immintrin.h>

#include <cmath>
#include <cstring>

#include "jobs.h"
#include "threads.h"

// After the includes, so that no code shared with other files uses these instructions.
#pragma GCC target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

namespace {

#include "avx512.h"

// Widening takes the same ports as multiplying, so it is shared by as many rows as fit.
constexpr long kTileRows = 12;
using Factor = float;

inline void store(bf16* p, Floats x) {
  const Words bits = x == x ? Words(x) : splat(0x7fc00000);
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  _mm256_storeu_epi16(p, _mm512_cvtepi32_epi16(__m512i(rounded)));
}

inline Floats dot(Floats sum, Floats x, Floats weights) { return _mm512_fmadd_ps(x, weights, sum); }

#include "attention.h"
#include "linear.h"

}  // namespace

const InstructionSet kAvx512{kLanes, kInt8Offset, linear, read_rows, norm_rows, attention};
