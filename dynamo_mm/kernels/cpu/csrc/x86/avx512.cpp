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

#include "no_vnni.h"

#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "linear.h"
#include "lookup.h"
#include "mamba.h"

}  // namespace

const InstructionSet kAvx512{
    kLanes, kLongestSpan, linear, read_rows, norm_rows, attention, experts, delta, mamba};
