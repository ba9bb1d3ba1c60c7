// The products on NEON with dotprod.
#include <arm_neon.h>

#include <cmath>
#include <cstring>

#include "jobs.h"
#include "threads.h"

// After the includes, so that no code shared with other files uses these instructions.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#else
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

namespace {

#include "neon.h"

#include "dotprod.h"

template <int Rows>
INLINE void add_sixteen(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride,
                        const Columns& columns) {
  UNROLLED for (int r = 0; r < Rows; ++r) add_row(tile.sums[r], load(x + r * stride), columns);
}

template <int Rows>
INLINE void sort_sums(Tile<Words, Rows, 2>&) {}

#include "experts.h"
#include "linear.h"

}  // namespace

#ifdef __clang__
#pragma clang attribute pop
#endif

const InstructionSet kNeonDotprod = kNeon.with_products(kLongestSpan, linear, experts);
