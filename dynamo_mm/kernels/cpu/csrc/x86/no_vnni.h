// Integer products without VNNI, on instructions that multiply and add neighbouring pairs.
//
// Two products of whole bytes overflow 16 bits, so int8 levels are widened and meet 16-bit inputs.
// Products of nibbles are small, and a span of them is summed in 16 bits.
#pragma once

#include "tile.h"

constexpr long kLongestInt4Span = 32;

template <Format format>
using Level = std::conditional_t<format == kInt4, int8_t, int16_t>;

// One word of a row, times both vectors of levels. In assembly, because the tile fills AVX2's
// registers exactly and g++ would move sums out of them.
#define ADD_WORD(multiply, add)                                                            \
  asm volatile("vpbroadcastd %6, %2;" multiply " %2, %4, %3;" add " %3, %0, %0;" multiply  \
               " %2, %5, %2;" add " %2, %1, %1"                                            \
               : "+v"(first), "+v"(second), "=&v"(inputs), "=&v"(product)                  \
               : "v"(low), "v"(high), "m"(x[r * stride]))

// These are read from memory, where they take no register.
constexpr Words kLowNibbles = Words{} + kNibbles, kLowBytes = Words{} + 0x00ff00ff;
constexpr Words kOnes = Words{} + 0x00010001;

INLINE Words masked(Words bits, const Words& mask) {
  asm volatile("vandps %1, %0, %0" : "+v"(bits) : "m"(mask));
  return bits;
}

// Adds `words` of a panel, times as many inputs of each row. `tile` is zero at first.
template <Format format, int Rows>
INLINE void add_levels(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride,
                       const int32_t* panel, long words, Prefetcher& ahead) {
  const Words& mask = format == kInt4 ? kLowNibbles : kLowBytes;
  auto add = [&](auto&& part) {
    const int32_t* words = afresh(panel);
    const Words low = part(load(words)), high = part(load(words + kLanes));
    UNROLLED for (int r = 0; r < Rows; ++r) {
      Words first = tile.sums[r][0], second = tile.sums[r][1], inputs, product;
      if (format == kInt4) ADD_WORD("vpmaddubsw", "vpaddw");
      else ADD_WORD("vpmaddwd", "vpaddd");
      tile.sums[r][0] = first, tile.sums[r][1] = second;
    }
    ++x;
  };
  ROLLED for (long w = 0; w < words; ++w, panel += kPanel) {
    ahead.step();
    add([](Words all) { return format == kInt16 ? all : masked(all, mask); });
    if (format == kInt8) add([](Words bytes) { return Words(Shorts(bytes) >> 8); });
    if (format == kInt4) add([](Words nibbles) { return masked(nibbles >> 4, mask); });
  }
  UNROLLED for (int i = 0; i < (format == kInt4 ? 2 * Rows : 0); ++i) {
    Words halves = tile.sums[i / 2][i % 2];
    asm volatile("vpmaddwd %1, %0, %0" : "+v"(halves) : "m"(kOnes));
    tile.sums[i / 2][i % 2] = halves;
  }
}
