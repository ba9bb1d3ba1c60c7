// Products with the blocks of a GGUF file. A few rows read them as they are, and more share a panel
// that is unpacked once. Both take the same float steps, so they give the same bits.
#pragma once

#include "ggml.h"

// One group: its scale, its offset if it has one, and its levels as bytes.
template <int Steps, int Zero, bool HasOffset>
struct Unpacked : Unit<Steps, Zero, HasOffset, 1, 1 + HasOffset + Steps> {
  INLINE Words levels(int, int step) const { return this->word(1 + HasOffset + step); }
};

// A zero below 128 only reaches the product through the inputs, so such types share their code.
template <class Reader>
using UnpackedOf = Unpacked<Reader::kSteps, Reader::kZero == 128 ? 128 : 1, Reader::kHasOffset>;

// Requests one group's share of a unit.
template <class Reader>
INLINE void fetch(const int32_t* unit, int group) {
  constexpr int kLines = ceil_div(Reader::kWords * kPanel, 16), kGroups = Reader::kGroups;
  UNROLLED for (int line = group * kLines / kGroups; line < (group + 1) * kLines / kGroups; ++line)
    __builtin_prefetch(unit + 16 * line, 0, 2);
}

template <class Reader>
constexpr long kHeadWords = (1 + Reader::kHasOffset) * kPanel;

// Writes each group's scale, and its offset if it has one. Together, they share most of the work.
template <class Reader>
INLINE void put_heads(const int32_t* __restrict unit, float* __restrict out) {
  UNROLLED for (int v = 0; v < 2; ++v) {
    const Reader reader{{unit + v * kLanes}};
    UNROLLED for (int g = 0; g < Reader::kGroups; ++g) {
      float* head = out + g * kHeadWords<Reader> + v * kLanes;
      store(head, reader.scale(g));
      if constexpr (Reader::kHasOffset) store(head + kPanel, reader.offset(g));
    }
  }
}

// Valid until the next call.
template <class Reader>
__attribute__((noinline)) const int32_t* unpack(const int32_t* panel, long groups) {
  int32_t* const first = widened_panel(groups * UnpackedOf<Reader>::kWords);
  float* __restrict out = (float*)first;
  for (; groups; groups -= Reader::kGroups, panel += Reader::kWords * kPanel) {
    float heads[Reader::kGroups * kHeadWords<Reader>];
    put_heads<Reader>(panel, heads);
    UNROLLED for (int g = 0; g < Reader::kGroups; ++g) {
      fetch<Reader>(panel + 16 * kPanel, g);
      const Reader low{{panel}}, high{{panel + kLanes}};
      std::copy_n(heads + g * kHeadWords<Reader>, kHeadWords<Reader>, out);
      out += kHeadWords<Reader>;
      UNROLLED for (int k = 0; k < Reader::kSteps; ++k, out += kPanel)
        store(out, Floats(low.levels(g, k)), Floats(high.levels(g, k)));
    }
  }
  return first;
}

// With AVX-512, a low tile is faster, because its float totals stay in registers beside its sums.
constexpr bool kHoldsTotals = kLanes == 16;
constexpr long kUnpackedRows = kHoldsTotals ? 4 : kTileRows;

// Adds group `g` of a unit, times that span of each row.
template <int Rows, class Reader>
INLINE void add_group(const int32_t* x, const int32_t* spans, long stride, const int32_t* unit,
                      int g, const float* head, float* __restrict out) {
  // Or g++ works out every address ahead of the loop, and keeps them all on the stack.
  asm volatile("" : "+r"(x), "+r"(spans), "+r"(stride), "+r"(unit));
  if (!kHoldsTotals) asm volatile("" : "+r"(out));
  const Reader halves[] = {{{unit}}, {{unit + kLanes}}};
  x += g * Reader::kSteps, spans += g * kSpanWords;
  Tile<Words, Rows, 2> tile{};
  UNROLLED for (int r = 0; r < (Reader::kZero ? Rows : 0); ++r)
    tile.sums[r][0] = tile.sums[r][1] = splat(scale_at(spans + r * stride).start);
  add_bytes<Reader::kSteps, Reader::kZero == 128>(
      tile, x, stride, [&](int step, int v) INLINED { return halves[v].levels(g, step); });
  UNROLLED for (int v = 0; v < 2; ++v) {
    const Floats scale = load(head + v * kLanes);
    const Floats offset = Reader::kHasOffset ? load(head + kPanel + v * kLanes) : Floats{};
    UNROLLED for (int r = 0; r < Rows; ++r) {
      const SpanScale& span = scale_at(spans + r * stride);
      float* total = out + r * kPanel + v * kLanes;
      Floats sum = load(total);
      if (Reader::kHasOffset) sum = dot(sum, offset, splat(span.sum));
      store(total, dot(sum, as_floats(tile.sums[r][v]), scale * span.scale));
    }
  }
}

template <int Rows, class Reader>
__attribute__((noinline))
void multiply_unpacked(const int32_t* x, long stride, const int32_t* panel, long groups,
                       Prefetcher ahead, float* __restrict out) {
  const int32_t* spans = x + groups * Reader::kSteps;
  Tile<Floats, Rows, 2> totals{};
  for (; groups--; panel += Reader::kWords * kPanel, x += Reader::kSteps, spans += kSpanWords) {
    ahead.step(), ahead.step();
    add_group<Rows, Reader>(x, spans, stride, panel, 0, (const float*)panel, (float*)&totals);
  }
  totals.write(out, kPanel);
}

template <int Rows, class Reader>
__attribute__((noinline))
void multiply_blocks(const int32_t* x, long stride, const int32_t* panel, long groups,
                     Streams streams, float* __restrict out) {
  constexpr int kGroups = Reader::kGroups, kTurn = 16 / Reader::kSteps;
  const long count = 1 + streams.last<Rows>();
  const long ahead =
      kMostStreams == 1 ? kPrefetchBytes / 4 : (kGroups > 2 || count < 3 ? 16 : 8) * kPanel;
  const int32_t* spans = x + groups * Reader::kSteps;
  alignas(64) float heads[kMostStreams][kGroups][kHeadWords<Reader>];
  Tile<Floats, Rows, 2> totals[kMostStreams]{};
  for (; groups; groups -= kGroups) {
    UNROLLED for (int first = 0; first < kGroups; first += kTurn)
      ROLLED for (long s = 0; s < count; ++s) {
        const int32_t* unit = panel + s * streams.gap;
        if (first == 0) put_heads<Reader>(unit, (float*)heads[s]);
        UNROLLED for (int g = first; g < first + kTurn; ++g) {
          fetch<Reader>(unit + ahead, g);
          add_group<Rows, Reader>(x, spans, stride, unit, g, heads[s][g], (float*)&totals[s]);
        }
      }
    panel += Reader::kWords * kPanel, x += kGroups * Reader::kSteps, spans += kGroups * kSpanWords;
  }
  for (long s = 0; s < count; ++s) totals[s].write(out + s * Rows * kPanel, kPanel);
}
