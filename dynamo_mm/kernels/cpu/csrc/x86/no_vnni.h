// Integer products without VNNI, on instructions that multiply and add neighbouring pairs.
//
// Pairs of bytes are multiplied twice as fast as pairs of int16, so long as their sums stay in 16
// bits for a whole span. Those of small levels do. Those of whole bytes drop three bits to fit,
// which adds far less noise than the rounding of their inputs. Plain int8 levels may meet outliers,
// so they are widened and meet 16-bit inputs.
#pragma once

#include "tile.h"

constexpr long kLongestSpan = 32;
constexpr bool kSumsInHalves = true;

using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

template <Format format>
using Level = std::conditional_t<format == kInt16 || format == kInt8, int16_t, int8_t>;

// One word of each row, times both vectors of levels. In assembly, because the tile fills AVX2's
// registers exactly and g++ would move sums out of them.
#define ADD_WORD(multiply, add)                                                              \
  UNROLLED for (int r = 0; r < Rows; ++r) {                                                  \
    Words first = tile.sums[r][0], second = tile.sums[r][1], inputs, product;                \
    asm volatile("vpbroadcastd %6, %2;" multiply("%4", "%3") add " %3, %0, %0;"              \
                 multiply("%5", "%2") add " %2, %1, %1"                                      \
                 : "+v"(first), "+v"(second), "=&v"(inputs), "=&v"(product)                  \
                 : "v"(low), "v"(high), "m"(x[r * stride]));                                 \
    tile.sums[r][0] = first, tile.sums[r][1] = second;                                       \
  }
#define SHORTS(levels, to) "vpmaddwd %2, " levels ", " to ";"
#define BYTES(levels, to) "vpmaddubsw %2, " levels ", " to ";"
#define EIGHTHS(levels, to) BYTES(levels, to) "vpsraw $3, " to ", " to ";"

template <bool Full, int Rows>
INLINE void add_word(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride, Words low,
                     Words high) {
  if (Full) ADD_WORD(EIGHTHS, "vpaddw")
  else ADD_WORD(BYTES, "vpaddw")
}

// These are read from memory, where they take no register.
constexpr Words kLowNibbles = Words{} + kNibbles, kLowBytes = Words{} + 0x00ff00ff;
constexpr Words kUnits[] = {Words{} + 0x00010001, Words{} + 0x00080008};

INLINE Words masked(Words bits, const Words& mask) {
  asm volatile("vandps %1, %0, %0" : "+v"(bits) : "m"(mask));
  return bits;
}

template <bool Full, int Rows>
INLINE void join_halves(Tile<Words, Rows, 2>& tile) {
  UNROLLED for (int i = 0; i < 2 * Rows; ++i) {
    Words halves = tile.sums[i / 2][i % 2];
    asm volatile("vpmaddwd %1, %0, %0" : "+v"(halves) : "m"(kUnits[Full]));
    tile.sums[i / 2][i % 2] = halves;
  }
}

// As in vnni.h, but each word of `tile` comes in as two sums of 16 bits.
template <int Steps, bool Full, int Rows, class Column>
INLINE void add_bytes(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride, Column column) {
  UNROLLED for (int k = 0; k < Steps; ++k)
    add_word<Full>(tile, x + k, stride, column(k, 0), column(k, 1));
  join_halves<Full>(tile);
}

// Adds `words` of a panel, times as many inputs of each row.
template <Format format, int Rows>
INLINE void add_levels(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride,
                       const int32_t* panel, long words, Prefetcher& ahead) {
  constexpr bool kBytes = sizeof(Level<format>) == 1;
  const Words& mask = format == kInt4 ? kLowNibbles : kLowBytes;
  auto add = [&](auto&& part) {
    const int32_t* words = afresh(panel);
    const Words low = part(load(words)), high = part(load(words + kLanes));
    if (!kBytes) ADD_WORD(SHORTS, "vpaddd")
    else add_word<format == kMixedInt8>(tile, x, stride, low, high);
    ++x;
  };
  ROLLED for (long w = 0; w < words; ++w, panel += kPanel) {
    ahead.step();
    add([](Words all) { return format == kInt4 || format == kInt8 ? masked(all, mask) : all; });
    if (format == kInt8) add([](Words bytes) { return Words(Shorts(bytes) >> 8); });
    if (format == kInt4) add([](Words nibbles) { return masked(nibbles >> 4, mask); });
  }
  if (kBytes) join_halves<format == kMixedInt8>(tile);
}
