// A tile of prepared rows times one panel of weights, for each format.
#pragma once

#include "tile.h"

// Rounded rows are followed by one of these for each span.
struct SpanScale {
  float scale;
  float sum;  // of the rounded inputs, from the start of the weights' group
};

constexpr long levels_per_word(long format) {
  return format == kInt4 ? 8 : format == kInt16 ? 2 : 4;
}

inline Floats scale_of(Words head) { return Floats(head & ~0xff); }
inline Floats zero_of(Words head) { return __builtin_convertvector(head & 0xff, Floats); }

// The e4m3 number in each word's top byte.
inline Floats fp8_value(Words top) {
  const Floats normal = Floats((top >> 4 & 0x07f00000) + (120 << 23));
  const Floats subnormal = dot(splat(-0x1p-6f), normal, splat(2.f));
  return Floats(Words(subnormal < normal ? subnormal : normal) | (top & INT32_MIN));
}

template <int Rows>
__attribute__((noinline))
void multiply_floats(const int32_t* x, long stride, const int32_t* panel, long words,
                     Prefetcher ahead, float* out) {
  Tile<Floats, Rows, 2> tile{};
  for (long w = 0; w < words; ++w, panel += kPanel) {
    ahead.step();
    tile.add_pairs((const Factor*)x + 2 * w, stride * (4 / sizeof(Factor)), panel, panel + kLanes);
  }
  tile.write(out, kPanel);
}

// Levels are summed as integers within a span. A group's zero is taken off afterwards.
template <int Rows, Format format>
void multiply_levels(const int32_t* x, long stride, const int32_t* panel, const Weights& weights,
                     Prefetcher ahead, float* out) {
  const long span_words = weights.span / levels_per_word(format);
  const long row_words = weights.span * sizeof(Level<format>) / 4;
  const long per_group = weights.group / weights.span;
  long left = weights.spans;
  const auto* spans = (const SpanScale*)(x + left * row_words);
  float partial[Rows * kPanel];
  std::fill_n(out, Rows * kPanel, 0.f);
  while (left) {
    const int32_t* head = panel;
    panel += kPanel;
    ahead.step();
    const long count = std::min(per_group, left);
    for (long span = 0; span < count; ++span, ++spans, x += row_words) {
      Tile<Words, Rows, 2> tile{};
      add_levels<format>(tile, x, stride, panel, span_words, ahead);
      panel += span_words * kPanel;
      auto each = [&](auto&& use) {
        UNROLLED for (int r = 0; r < Rows; ++r)
          UNROLLED for (int v = 0; v < 2; ++v)
            use(r * kPanel + v * kLanes, v, __builtin_convertvector(tile.sums[r][v], Floats),
                spans[r * stride / 2]);
      };
      auto close = [&](auto&& scaled) {
        const Floats scales[] = {scale_of(load(head)), scale_of(load(head + kLanes))};
        const Floats zeros[] = {-zero_of(load(head)), -zero_of(load(head + kLanes))};
        each([&](long at, int v, Floats sums, SpanScale of) {
          const Floats centered = dot(scaled(at, sums, of), zeros[v], splat(of.sum));
          store(out + at, dot(load(out + at), centered, scales[v]));
        });
      };
      auto first = [](long, Floats sums, SpanScale of) { return sums * of.scale; };
      auto later = [&](long at, Floats sums, SpanScale of) {
        return dot(load(partial + at), sums, splat(of.scale));
      };
      auto keep = [&](auto&& scaled) {
        each([&](long at, int, Floats sums, SpanScale of) {
          store(partial + at, scaled(at, sums, of));
        });
      };
      if (span + 1 < count) span ? keep(later) : keep(first);
      else span ? close(later) : close(first);
    }
    left -= count;
  }
}

// Writes an FP8 panel as one of bfloat16.
void widen_fp8(const int32_t* panel, const Weights& weights, Prefetcher ahead, int32_t* out) {
  const long pairs = weights.spans * weights.span / 2, per_group = weights.group / 2;
  for (long start = 0; start < pairs; start += per_group) {
    const Floats scales[] = {scale_of(load(panel)), scale_of(load(panel + kLanes))};
    panel += kPanel;
    ahead.step();
    for (long pair = start; pair < std::min(pairs, start + per_group); pair += 2) {
      ahead.step();
      UNROLLED for (int v = 0; v < 2; ++v) {
        const Words bytes = load(panel + v * kLanes);
        auto rounded = [&](int byte) {
          return Words(fp8_value(bytes << (24 - 8 * byte)) * scales[v]) + 0x8000;
        };
        UNROLLED for (int half = 0; half < 2; ++half)
          store((float*)out + half * kPanel + v * kLanes,
                Floats((rounded(2 * half) >> 16 & 0xffff) | (rounded(2 * half + 1) & ~0xffff)));
      }
      panel += kPanel, out += 2 * kPanel;
    }
  }
}
