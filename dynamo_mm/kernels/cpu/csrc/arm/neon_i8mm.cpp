// The products on NEON with i8mm, which multiplies eight bytes of two outputs by eight of two rows.
// A last row on its own uses dotprod. The sums are integers, so both ways give the same.
#include <arm_neon.h>

#include <cmath>
#include <cstring>

#include "jobs.h"
#include "threads.h"

// After the includes, so that no code shared with other files uses these instructions.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("dotprod,i8mm"))), apply_to = function)
#else
#pragma GCC target("arch=armv8.2-a+dotprod+i8mm")
#endif

namespace {

#include "neon.h"

#include "dotprod.h"

INLINE Words multiply_pairs(Words sums, Words outputs, int64x2_t rows) {
  asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(outputs), "w"(rows));
  return sums;
}

// An even row's place holds two outputs of each vector, for it and the next row in turn. The next
// row's place holds the other two.
template <int Rows>
INLINE void add_sixteen(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride,
                        const Columns& columns) {
  UNROLLED for (int r = 0; r + 1 < Rows; r += 2) {
    const int64x2_t even = int64x2_t(load(x + r * stride));
    const int64x2_t odd = int64x2_t(load(x + (r + 1) * stride));
    UNROLLED for (int w = 0; w < 4; w += 2) {
      const int64x2_t rows = w ? vzip2q_s64(even, odd) : vzip1q_s64(even, odd);
      UNROLLED for (int v = 0; v < 2; ++v) {
        const Words a = columns[w][v], b = columns[w + 1][v];
        tile.sums[r][v] = multiply_pairs(tile.sums[r][v], vzip1q_s32(a, b), rows);
        tile.sums[r + 1][v] = multiply_pairs(tile.sums[r + 1][v], vzip2q_s32(a, b), rows);
      }
    }
  }
  if (Rows % 2) add_row(tile.sums[Rows - 1], load(x + (Rows - 1) * stride), columns);
}

template <int Rows>
INLINE void sort_sums(Tile<Words, Rows, 2>& tile) {
  UNROLLED for (int r = 0; r + 1 < Rows; r += 2)
    UNROLLED for (int v = 0; v < 2; ++v) {
      const Words first = tile.sums[r][v], last = tile.sums[r + 1][v];
      tile.sums[r][v] = vuzp1q_s32(first, last), tile.sums[r + 1][v] = vuzp2q_s32(first, last);
    }
}

#include "experts.h"
#include "linear.h"

}  // namespace

#ifdef __clang__
#pragma clang attribute pop
#endif

const InstructionSet kNeonI8mm = kNeon.with_products(kLongestSpan, linear, experts);
