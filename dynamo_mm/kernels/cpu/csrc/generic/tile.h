// The register tile under every product: a few rows by one or two vectors of columns.
//
// Outputs lie along the lanes and each one sums its inputs in order. A row's result is therefore
// the same in any tile, whatever the batch and the thread count.
//
// Columns are words of two bfloat16, or of four or eight levels. For bfloat16, rows are `Factor`s:
// bfloat16 where the processor multiplies that, and otherwise float.
#pragma once

#include "rowwise.h"

constexpr long kPanel = 2 * kLanes;
constexpr int32_t kNibbles = 0x0f0f0f0f;

// Makes the compiler load again, where keeping the value would push a sum out of the registers.
INLINE const int32_t* afresh(const int32_t* address) {
  if (kLanes == 8) asm volatile("" : "+r"(address));
  return address;
}

INLINE Words high_halves() {
  static constexpr Words kMask = Words{} + ~0xffff;
  return load(afresh((const int32_t*)&kMask));
}

// Weights that will be needed soon, requested a little at each step so that memory stays busy.
struct Prefetcher {
  const char* next;
  long half_step;

  INLINE void step() {
    __builtin_prefetch(next, 0, 2);
    if (kLanes == 16) __builtin_prefetch(next + half_step, 0, 2);
    next += 2 * half_step;
  }
};

template <class Sum, int Rows, int Vectors>
struct Tile {
  Sum sums[Rows][Vectors];

  // Adds one element of each row of `x`, times the one that `columns` holds for each output.
  template <class Element, class Vector, class Dot>
  INLINE void add(const Element* x, long x_stride, const Vector (&columns)[Vectors], Dot dot) {
    UNROLLED for (int r = 0; r < Rows; ++r) {
      const Vector element = splat(x[r * x_stride]);
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = dot(sums[r][v], element, columns[v]);
    }
  }

  // Adds two elements of each row, times the pair in each output's word. One vector ignores `high`.
  template <class Element>
  INLINE void add_pairs(const Element* x, long x_stride, const int32_t* low, const int32_t* high) {
    auto add_part = [&](auto* elements, long stride, auto&& part) {
      decltype(part(Words{})) columns[Vectors];
      UNROLLED for (int v = 0; v < Vectors; ++v) columns[v] = part(load(afresh(v ? high : low)));
      add(elements, stride, columns, [](Floats sum, auto element, auto column) {
        if constexpr (kLanes == 8) return dot_in_place(sum, element, column);
        else return dot(sum, element, column);
      });
    };
    if constexpr (std::is_same_v<Element, bf16>) {
      add_part((const int32_t*)x, x_stride / 2, [](Words pair) { return pair; });
    } else {
      add_part(x, x_stride, [](Words pair) { return Floats(pair << 16); });
      add_part(x + 1, x_stride, [](Words pair) { return Floats(pair & high_halves()); });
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
