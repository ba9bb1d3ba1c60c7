// The products on AVX2 with VNNI, which Intel's laptops and desktops have in place of AVX-512.
#include <immintrin.h>

#include <cmath>
#include <cstring>

#include "jobs.h"
#include "threads.h"

// After the includes, so that no code shared with other files uses these instructions.
#pragma GCC target("avx2,fma,avxvnni")

namespace {

#include "avx2.h"

#include "tile.h"

constexpr long kLongestSpan = 256;
constexpr bool kSumsInHalves = false;

template <Format format>
using Level = std::conditional_t<format == kInt16, int16_t, int8_t>;

// One word of a row, times both vectors of levels. In assembly, because the tile leaves one register
// spare. Without {vex}, these would be assembled as AVX-512.
#define ADD_WORD(multiply)                                                                \
  asm volatile("vpbroadcastd %5, %2; %{vex%} " multiply " %2, %3, %0; %{vex%} " multiply \
               " %2, %4, %1"                                                              \
               : "+x"(first), "+x"(second), "=&x"(inputs)                                 \
               : "x"(low), "x"(high), "m"(x[r * stride]))

template <bool kPairs, int Rows>
INLINE void add_word(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride, Words low,
                     Words high) {
  UNROLLED for (int r = 0; r < Rows; ++r) {
    Words first = tile.sums[r][0], second = tile.sums[r][1], inputs;
    if (kPairs) ADD_WORD("vpdpwssd");
    else ADD_WORD("vpdpbusd");
    tile.sums[r][0] = first, tile.sums[r][1] = second;
  }
}

// Adds `words` of a panel, times as many inputs of each row.
template <Format format, int Rows>
INLINE void add_levels(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride,
                       const int32_t* panel, long words, Prefetcher& ahead) {
  auto add = [&](auto&& part) {
    const int32_t* words = afresh(panel);
    add_word<format == kInt16>(tile, x++, stride, part(load(words)), part(load(words + kLanes)));
  };
  ROLLED for (long w = 0; w < words; ++w, panel += kPanel) {
    ahead.step();
    add([](Words all) { return format == kInt4 ? all & kNibbles : all; });
    if (format == kInt4) add([](Words nibbles) { return nibbles >> 4 & kNibbles; });
  }
}

template <int Steps, bool Full, int Rows, class Column>
INLINE void add_bytes(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride, Column column) {
  UNROLLED for (int step = 0; step < Steps; ++step)
    add_word<false>(tile, x + step, stride, column(step, 0), column(step, 1));
}

#include "experts.h"
#include "linear.h"

}  // namespace

const InstructionSet kAvxVnni = kAvx2.with_products(kLongestSpan, linear, experts);
