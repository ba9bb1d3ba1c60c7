// Integer products on NEON. Bytes are multiplied 16 inputs at a time, and a span is whole sixteens.
#pragma once

#include "tile.h"

constexpr long kLongestSpan = 256;
constexpr bool kSumsInHalves = false;

template <Format format>
using Level = std::conditional_t<format == kInt16, int16_t, int8_t>;

// The levels that meet 16 inputs: four words for each output, of four signed bytes each.
using Columns = Words[4][2];

template <Format format>
INLINE void read_columns(const int32_t*& panel, Prefetcher& ahead, Columns& columns) {
  UNROLLED for (int w = 0; w < (format == kInt4 ? 2 : 4); ++w, panel += kPanel) {
    if (w % 2) ahead.next += 2 * ahead.half_step;  // two words share a cache line
    else ahead.step();
    UNROLLED for (int v = 0; v < 2; ++v) {
      const uint8x16_t bytes = uint8x16_t(load(panel + v * kLanes));
      if constexpr (format == kInt8) columns[w][v] = Words(bytes ^ 128);
      else columns[2 * w][v] = Words(bytes & 15), columns[2 * w + 1][v] = Words(bytes >> 4);
    }
  }
}

// Each level of the architecture defines these two. Sums may lie in any order until they are sorted.
template <int Rows>
INLINE void add_sixteen(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride,
                        const Columns& columns);
template <int Rows>
INLINE void sort_sums(Tile<Words, Rows, 2>& tile);

// Adds `words` of a panel, times as many inputs of each row. `tile` is zero at first.
template <Format format, int Rows>
INLINE void add_levels(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride,
                       const int32_t* panel, long words, Prefetcher& ahead) {
  if constexpr (format == kInt16) {
    ROLLED for (long w = 0; w < words; ++w, panel += kPanel) {
      ahead.step();
      const int16x8x2_t levels = vld2q_s16((const int16_t*)panel);
      UNROLLED for (int r = 0; r < Rows; ++r)
        UNROLLED for (int i = 0; i < 2; ++i) {
          const int16_t input = ((const int16_t*)(x + r * stride + w))[i];
          tile.sums[r][0] = vmlal_n_s16(tile.sums[r][0], vget_low_s16(levels.val[i]), input);
          tile.sums[r][1] = vmlal_high_n_s16(tile.sums[r][1], levels.val[i], input);
        }
    }
  } else {
    ROLLED for (long w = 0; w < (format == kInt4 ? 2 * words : words); w += 4) {
      Columns columns;
      read_columns<format>(panel, ahead, columns);
      add_sixteen(tile, x + w, stride, columns);
    }
    sort_sums(tile);
    // Makes up for the 128 that was taken off each level.
    UNROLLED for (int r = 0; r < (format == kInt8 ? Rows : 0); ++r) {
      int16x8_t inputs{};
      for (long w = 0; w < words; w += 4) inputs = vpadalq_s8(inputs, int8x16_t(load(x + r * stride + w)));
      UNROLLED for (int v = 0; v < 2; ++v) tile.sums[r][v] += 128 * vaddlvq_s16(inputs);
    }
  }
}

// Adds `Steps` words of bytes. `Full` ones are made signed, which is what the tile's start stood for.
template <int Steps, bool Full, int Rows, class Column>
INLINE void add_bytes(Tile<Words, Rows, 2>& tile, const int32_t* x, long stride, Column column) {
  Tile<Words, Rows, 2> added{};
  UNROLLED for (int step = 0; step < Steps; step += 4) {
    Columns columns;
    UNROLLED for (int i = 0; i < 8; ++i)
      columns[i / 2][i % 2] = column(step + i / 2, i % 2) ^ int32_t(Full ? 0x80808080 : 0);
    add_sixteen(added, x + step, stride, columns);
  }
  sort_sums(added);
  UNROLLED for (int r = 0; r < Rows; ++r)
    UNROLLED for (int v = 0; v < 2; ++v)
      tile.sums[r][v] = added.sums[r][v] + (Full ? Words{} : tile.sums[r][v]);
}
