// The kernels on AVX2 with FMA.
#include <immintrin.h>

#include <cmath>
#include <cstring>

#include "jobs.h"
#include "threads.h"

// After the includes, so that no code shared with other files uses these instructions.
#pragma GCC target("avx2,fma")

namespace {

#include "avx2.h"

#include "no_vnni.h"

#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "linear.h"
#include "lookup.h"
#include "mamba.h"

}  // namespace

const InstructionSet kAvx2{
    kLanes, kLongestSpan, linear, read_rows, norm_rows, attention, experts, delta, mamba};
