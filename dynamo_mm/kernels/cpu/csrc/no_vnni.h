// Integer products without VNNI, on instructions that multiply and add neighbouring pairs.
//
// Two products of whole bytes overflow 16 bits, so int8 levels are widened and meet 16-bit inputs.
// Products of nibbles are small, and a span of them is summed in 16 bits.
#pragma once

#include "tile.h"

constexpr long kLongestInt4Span = 32;

template <Format format>
using Level = std::conditional_t<format == kInt4, int8_t, int16_t>;

// Adds `words` of a panel, times as many inputs of each row. `tile` is zero at first.
template <Format format, int Rows>
INLINE void add_levels(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride,
                       const int32_t* panel, long words, Prefetcher& ahead) {
  auto add = [&](auto&& part) {
    const int32_t* words = afresh(panel);
    const Words columns[] = {part(load(words)), part(load(words + kLanes))};
    tile.add(x++, stride, columns, [](Words sum, Words inputs, Words levels) {
      sum = format == kInt8 ? sum + multiply_shorts(inputs, levels)
                            : Words(Shorts(sum) + Shorts(multiply_bytes(levels, inputs)));
      asm("" : "+v"(sum));  // or g++ would hold many products at once, and run out of registers
      return sum;
    });
  };
  ROLLED for (long w = 0; w < words; ++w, panel += kPanel) {
    ahead.step();
    add([](Words both) { return both & (format == kInt8 ? 0x00ff00ff : kNibbles); });
    add([](Words both) { return format == kInt8 ? Words(Shorts(both) >> 8) : both >> 4 & kNibbles; });
  }
  if (format == kInt4)
    UNROLLED for (int r = 0; r < Rows; ++r)
      UNROLLED for (int v = 0; v < 2; ++v)
        tile.sums[r][v] = multiply_shorts(tile.sums[r][v], splat(0x00010001));
}
