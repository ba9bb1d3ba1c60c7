// The register tile under every product: a few rows by one or two vectors of columns.
//
// Outputs lie along the lanes and each one sums its inputs in order. A row's result is therefore
// the same in any tile, whatever the batch and the thread count.
#pragma once

#include "rowwise.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

constexpr long kPanel = 2 * kLanes;

template <class Sum, int Rows, int Vectors>
struct Tile {
  Sum sums[Rows][Vectors];

  // Adds one word of each row of `x`, times the word that `columns` holds for each output.
  INLINE void add(const int32_t* x, long x_stride, const Words (&columns)[Vectors]) {
    UNROLLED for (int r = 0; r < Rows; ++r) {
      const Words word = splat(x[r * x_stride]);
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = dot(sums[r][v], word, columns[v]);
    }
  }

  INLINE void read(const float* from, long stride) {
    UNROLLED for (int r = 0; r < Rows; ++r)
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = load(from + r * stride + v * kLanes);
  }

  INLINE void write(float* to, long stride) const {
    UNROLLED for (int r = 0; r < Rows; ++r)
      UNROLLED for (int v = 0; v < Vectors; ++v) store(to + r * stride + v * kLanes, sums[r][v]);
  }
};

// Calls `body` with `rows` as a compile-time constant.
template <int Rows = kTileRows, class Body>
INLINE void with_rows(long rows, Body&& body) {
  if (rows == Rows) body(std::integral_constant<int, Rows>{});
  else if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}
