// The kernels on AVX-512 with VNNI but no BF16.
#include <immintrin.h>

#include <cmath>
#include <cstring>

#include "jobs.h"
#include "threads.h"

// After the includes, so that no code shared with other files uses these instructions.
#pragma GCC target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

namespace {

#include "avx512.h"
#include "widening.h"

#include "vnni.h"

#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "linear.h"
#include "lookup.h"
#include "mamba.h"

}  // namespace

const InstructionSet kAvx512Vnni{
    kLanes, kLongestSpan, linear, read_rows, norm_rows, attention, experts, delta, mamba};
