// Integer products with VNNI, which multiplies four unsigned bytes by four signed ones, or two
// int16 by two.
#pragma once

#include "tile.h"

constexpr long kLongestSpan = 256;
constexpr bool kSumsInHalves = false;

template <Format format>
using Level = std::conditional_t<format == kInt16, int16_t, int8_t>;

template <bool Pairs, int Rows>
INLINE void add_word(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride, Words low,
                     Words high) {
  tile.add(x, stride, {low, high}, [](Words sum, Words inputs, Words levels) {
    // g++ 12 copies the sums around the intrinsic.
    if (Pairs) asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(inputs));
    else asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(inputs));
    return sum;
  });
}

// Adds `Steps` words of each row, times the unsigned bytes that `column(step, vector)` gives.
// Those are below 64 unless `Full`.
template <int Steps, bool Full, int Rows, class Column>
INLINE void add_bytes(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride, Column column) {
  UNROLLED for (int k = 0; k < Steps; ++k)
    add_word<false>(tile, x + k, stride, column(k, 0), column(k, 1));
}

// Adds `words` of a panel, times as many inputs of each row.
template <Format format, int Rows>
INLINE void add_levels(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride,
                       const int32_t* panel, long words, Prefetcher& ahead) {
  auto add = [&](Words low, Words high) {
    add_word<format == kInt16>(tile, x++, stride, low, high);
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
