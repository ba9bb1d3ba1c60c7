// The kernels on plain NEON. The later levels replace only those that multiply integers.
#include <arm_neon.h>

#include <cmath>
#include <cstring>

#include "jobs.h"
#include "threads.h"

namespace {

#include "neon.h"

#include "levels.h"

// Inputs are never -128, so the sum of two products fits in 16 bits.
template <int Rows>
INLINE void add_sixteen(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride,
                        const Columns& columns) {
  UNROLLED for (int r = 0; r < Rows; ++r)
    UNROLLED for (int w = 0; w < 4; w += 2) {
      const int8x16_t first = int8x16_t(splat(x[r * stride + w]));
      const int8x16_t second = int8x16_t(splat(x[r * stride + w + 1]));
      UNROLLED for (int v = 0; v < 2; ++v) {
        const int8x16_t a = int8x16_t(columns[w][v]), b = int8x16_t(columns[w + 1][v]);
        const int16x8_t low = vmlal_s8(vmull_s8(vget_low_s8(a), vget_low_s8(first)),
                                       vget_low_s8(b), vget_low_s8(second));
        const int16x8_t high = vmlal_high_s8(vmull_high_s8(a, first), b, second);
        tile.sums[r][v] += vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
      }
    }
}

template <int Rows>
INLINE void sort_sums(Tile<Words, Rows, 2>&) {}

#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "linear.h"
#include "lookup.h"
#include "mamba.h"

}  // namespace

const InstructionSet kNeon{
    kLanes, kLongestSpan, linear, read_rows, norm_rows, attention, experts, delta, mamba};
