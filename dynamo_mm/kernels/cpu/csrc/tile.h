// The register tile under every product: a few rows by one or two vectors of columns.
//
// Outputs lie along the lanes and each one sums its inputs in order. A row's result is therefore
// the same in any tile, whatever the batch and the thread count.
//
// Columns are words of two bfloat16 or four int8 inputs. For bfloat16, rows are `Factor`s:
// bfloat16 where the processor multiplies that, and otherwise float.
#pragma once

#include "rowwise.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

constexpr long kPanel = 2 * kLanes;

template <class Sum, int Rows, int Vectors>
struct Tile {
  Sum sums[Rows][Vectors];

  // Adds one element of each row of `x`, times the one that `columns` holds for each output.
  template <class Element, class Vector>
  INLINE void add(const Element* x, long x_stride, const Vector (&columns)[Vectors]) {
    UNROLLED for (int r = 0; r < Rows; ++r) {
      const Vector element = splat(x[r * x_stride]);
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = dot(sums[r][v], element, columns[v]);
    }
  }

  // Adds two elements of each row, times the pair in each output's word.
  INLINE void add_pairs(const bf16* x, long x_stride, const Words (&columns)[Vectors]) {
    add((const int32_t*)x, x_stride / 2, columns);
  }

  INLINE void add_pairs(const float* x, long x_stride, const Words (&columns)[Vectors]) {
    Floats wide[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) wide[v] = Floats(columns[v] << 16);
    add(x, x_stride, wide);
    UNROLLED for (int v = 0; v < Vectors; ++v) wide[v] = Floats(columns[v] & ~0xffff);
    add(x + 1, x_stride, wide);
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
