// Integer products with VNNI, which multiplies four unsigned bytes by four signed ones, or two
// int16 by two.
#pragma once

#include "tile.h"

constexpr long kLongestInt4Span = 256;

template <Format format>
using Level = std::conditional_t<format == kInt16, int16_t, int8_t>;

// Adds `words` of a panel, times as many inputs of each row.
template <Format format, int Rows>
INLINE void add_levels(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride,
                       const int32_t* panel, long words, Prefetcher& ahead) {
  auto add = [&](Words low, Words high) {
    tile.add(x++, stride, {low, high}, [](Words sum, Words inputs, Words levels) {
      // g++ 12 copies the sums around the intrinsic.
      if (format == kInt16) asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(inputs));
      else asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(inputs));
      return sum;
    });
  };
  ROLLED for (long w = 0; w < words; ++w, panel += kPanel) {
    ahead.step();
    const Words low = load(panel), high = load(panel + kLanes);
    if (format != kInt4) {
      add(low, high);
    } else {
      add(low & kNibbles, high & kNibbles);
      add(low >> 4 & kNibbles, high >> 4 & kNibbles);
    }
  }
}
