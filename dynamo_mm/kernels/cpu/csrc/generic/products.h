// A tile of prepared rows times one panel of weights, for each format.
#pragma once

#include "tile.h"

// Rounded rows are followed by one of these for each span.
struct SpanScale {
  float scale;
  float sum;  // of the rounded inputs, from the start of the weights' group
  int32_t start;  // of the integer sums, as `round_inputs` explains
};
constexpr long kSpanWords = sizeof(SpanScale) / 4;

INLINE const SpanScale& scale_at(const int32_t* words) { return *(const SpanScale*)words; }

// Room for one panel in a wider form. Valid until the next call.
inline int32_t* widened_panel(long words) {
  static thread_local Scratch<int32_t> scratch;
  return scratch.get(words * kPanel);
}

// Of each pair of products, so that a span of whole bytes can be summed in 16 bits.
template <Format format>
constexpr int kDroppedBits = format == kMixedInt8 ? 3 : 0;
// Only there does it matter that bytes meet inputs without outliers, or with a scale for every 32.
constexpr Format kQuickInt8 = kSumsInHalves ? kMixedInt8 : kInt8;

// So few rows wait for memory. A Zen 2 reads it twice as fast from several places at once, but a
// Zen 5 reads it a third slower, and gains from asking further ahead.
constexpr long kFewRows = 4, kMostStreams = kLanes == 16 ? 1 : 4;
constexpr long kPrefetchBytes = kLanes == 16 ? 6144 : 3072;

// Panels that lie `gap` words apart, and are multiplied by turns. Their sums follow one another.
struct Streams {
  long count = 1, gap = 0;

  template <int Rows>
  INLINE long last() const { return Rows <= kFewRows && kMostStreams > 1 ? count - 1 : 0; }
  INLINE Prefetcher of(long stream, Prefetcher first) const {
    return {first.next + 4 * stream * gap, first.half_step};
  }
};

constexpr long levels_per_word(long format) {
  return format == kInt4 ? 8 : format == kInt16 ? 2 : 4;
}

INLINE Floats as_floats(Words x) { return __builtin_convertvector(x, Floats); }
inline Floats scale_of(Words head) { return Floats(head & ~0xff); }
inline Floats zero_of(Words head) { return as_floats(head & 0xff); }

// The e4m3 number in each word's top byte.
inline Floats fp8_value(Words top) {
  const Floats normal = Floats((top >> 4 & 0x07f00000) + (120 << 23));
  const Floats subnormal = dot(splat(-0x1p-6f), normal, splat(2.f));
  return Floats(Words(subnormal < normal ? subnormal : normal) | (top & INT32_MIN));
}

template <int Rows>
__attribute__((noinline))
void multiply_floats(const int32_t* x, long stride, const int32_t* panel, long words,
                     Prefetcher ahead, float* out, Streams streams = {}) {
  const long turn = streams.last<Rows>() ? 16 : words;
  for (long start = 0; start < words; start += turn) {
    const Prefetcher first = ahead;
    for (long s = streams.last<Rows>(); s >= 0; --s) {
      Tile<Floats, Rows, 2> tile{};
      if (start) tile.read(out + s * Rows * kPanel, kPanel);
      const int32_t* own = panel + s * streams.gap + start * kPanel;
      ahead = streams.of(s, first);
      for (long w = start, end = std::min(words, start + turn); w < end; ++w, own += kPanel) {
        ahead.step();
        tile.add_pairs((const Factor*)x + 2 * w, stride * (4 / sizeof(Factor)), own, own + kLanes);
      }
      tile.write(out + s * Rows * kPanel, kPanel);
    }
  }
}

// Only a level that multiplies bfloat16 has panels of float12, and defines these two.
constexpr bool kHasFloat12 = std::is_same_v<Factor, bf16>;
constexpr int kUnitLines = 6;

// The panel as one of bfloat16. Valid until the next call.
template <class = void>
const int32_t* widen_float12(const int32_t* panel, const Weights& weights);

// The very sums of `multiply_floats`. For each unit it fetches so many lines from `ahead` on. With
// only one, many tiles follow, and it leaves them the panel in `wide`.
template <int Rows, int Lines>
void multiply_float12(const int32_t* x, long stride, const int32_t* panel, const Weights& weights,
                      const char* ahead, int32_t* wide, float* out);

// Levels are summed as integers within a span. A group's zero is taken off afterwards.
template <int Rows, Format format>
void multiply_levels(const int32_t* x, long stride, const int32_t* panel, const Weights& weights,
                     Prefetcher ahead, float* out, Streams streams) {
  const long span_words = weights.span / levels_per_word(format);
  const long row_words = weights.span * sizeof(Level<format>) / 4;
  const long per_group = weights.group / weights.span;
  long left = weights.spans;
  const int32_t* spans = x + left * row_words;
  float partial[kMostStreams * Rows * kPanel];
  std::fill_n(out, (1 + streams.last<Rows>()) * Rows * kPanel, 0.f);
  while (left) {
    const int32_t* heads = panel;
    panel += kPanel;
    const long count = std::min(per_group, left);
    for (long span = 0; span < count; ++span) {
      const Prefetcher from = ahead;
      for (long s = streams.last<Rows>(); s >= 0; --s) {
        ahead = streams.of(s, from);
        if (span == 0) ahead.step();
        Tile<Words, Rows, 2> tile{};
        UNROLLED for (int r = 0; r < (kDroppedBits<format> ? Rows : 0); ++r)
          tile.sums[r][0] = tile.sums[r][1] = splat(scale_at(spans + r * stride).start);
        add_levels<format>(tile, x, stride, panel + s * streams.gap, span_words, ahead);
        auto each = [&](auto&& use) {
          UNROLLED for (int r = 0; r < Rows; ++r)
            UNROLLED for (int v = 0; v < 2; ++v)
              use((s * Rows + r) * kPanel + v * kLanes, v, as_floats(tile.sums[r][v]),
                  scale_at(spans + r * stride));
        };
        auto close = [&](auto&& scaled) {
          asm volatile("" : "+r"(out));  // or g++ keeps a copy of the totals on the stack
          const int32_t* head = heads + s * streams.gap;
          const Floats scales[] = {scale_of(load(head)), scale_of(load(head + kLanes))};
          const float taken = kDroppedBits<format> ? 128 : 0;  // by the sums' start
          const Floats zeros[] = {taken - zero_of(load(head)),
                                  taken - zero_of(load(head + kLanes))};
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
      panel += span_words * kPanel, spans += kSpanWords, x += row_words;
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
