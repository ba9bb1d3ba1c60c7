// Brings a row of inputs into the form that a format's product reads.
#pragma once

#include "blocks.h"

// An unscaled Hadamard transform of each kMixed values, times their `factors` if there are any.
INLINE void hadamard(float* x, long width, const float* factors = nullptr) {
  constexpr int kVectors = kMixed / kLanes;
  for (float* block = x; block < x + width; block += kMixed) {
    Floats parts[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      parts[v] = load(block + v * kLanes);
      if (factors) parts[v] *= load(factors + (block - x) + v * kLanes);
      UNROLLED for (int bit = 1; bit < kLanes; bit *= 2)
        parts[v] = dot(__builtin_shuffle(parts[v], lane_indices() ^ bit), parts[v],
                       (lane_indices() & bit) == 0 ? splat(1.f) : splat(-1.f));
    }
    UNROLLED for (int bit = 1; bit < kVectors; bit *= 2)
      UNROLLED for (int v = 0; v < kVectors; ++v)
        if (v & bit) {
          const Floats low = parts[v - bit];
          parts[v - bit] = low + parts[v], parts[v] = low - parts[v];
        }
    UNROLLED for (int v = 0; v < kVectors; ++v) store(block + v * kLanes, parts[v]);
  }
}

// The normalized row as the columns see it, padded to whole spans. Valid until the next call.
inline const float* arrange(const Weights& weights, const Norm& norm, const bf16* x) {
  static thread_local Scratch<float> scratch;
  const long inputs = weights.inputs, padded = weights.spans * weights.span;
  float *first = scratch.get(2 * padded), *row = std::fill_n(first, weights.skipped, 0.f);
  float* plain = weights.order ? first + padded : row;
  normalize(norm, x, inputs, plain);
  if (weights.order)
    for (long i = 0; i < inputs; ++i) row[i] = plain[weights.order[i]];
  std::fill(row + inputs, first + padded, 0.f);
  if (weights.mixing) hadamard(row, inputs, weights.mixing);
  return first;
}

// Lane 0 gets the sum of the lanes that meet the low half of a word, and lane 2 that of the rest.
INLINE Words sum_halves(Words x) {
  UNROLLED for (int bit = 1; bit < kLanes; bit *= 2)
    if (bit != 2) x += __builtin_shuffle(x, lane_indices() ^ bit);
  return x;
}

// Each span has its own scale, so that an outlier coarsens only its neighbours. Its integer sums
// start at minus `zero` times its inputs, plus the mean of what their dropped bits will lose.
template <Format format>
void round_inputs(const Weights& weights, const float* x, int zero, int32_t* row) {
  constexpr int kDropped = kDroppedBits<format>, kUnit = 1 << kDropped;
  constexpr bool kBytes = sizeof(Level<format>) == 1;
  constexpr float kLargest = kBytes ? 128 - kUnit : 2047;
  // Widening multiplies a word's even bytes first, and then its odd ones.
  const Words lane = lane_indices();
  const Words order =
      format == kInt8 && !kBytes ? (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1 : lane;
  auto neighbours = [](auto of) { return __builtin_shuffle(of, lane_indices() ^ 1); };
  const long span = weights.span, per_group = weights.group / span, count = weights.spans;
  auto* out = (Level<format>*)row;
  auto* scales = (SpanScale*)(out + count * span);
  Floats zero_or_nan{};
  // Two passes, so that no span waits for the division of the one before.
  for (long s = 0; s < count; ++s) {
    Floats largest = splat(1e-30f), sum{};
    for (long i = s * span; i < (s + 1) * span; i += kLanes) {
      const Floats part = load(x + i);
      largest = maximum(largest, absolute(part)), sum += absolute(part);
      // Two neighbours that add up to at most 128 cannot overflow 16 bits with any two bytes.
      if (kDropped)
        largest = maximum(largest, absolute(part + neighbours(part)) * (kLargest / 127));
    }
    // Nor can 32 of them with a mean size below 64, once their bits are dropped.
    if (kDropped && span > 32) largest = maximum(largest, sum * (kLargest / 63 * kLanes / span));
    zero_or_nan = dot(zero_or_nan, sum, Floats{});
    scales[s].scale = max_lane(largest) * (1 / kLargest);
  }
  float sum = 0;
  for (long s = 0, within = 0; s < count; ++s) {
    const float scale = scales[s].scale, inverse = 1 / scale;
    Words sums{}, lost{};
    for (long i = s * span; i < (s + 1) * span; i += kLanes) {
      const Words level = nearest(load(x + i) * inverse), bits = level | neighbours(level) | kUnit;
      store(out + i, __builtin_shuffle(level, order));
      sums += level, lost += kUnit - (bits & -bits);  // four times the pair's mean, over its lanes
    }
    sums = sum_halves(sums);
    const Words regained = kDropped ? (sum_halves(lost) + 2 * kUnit) >> (2 + kDropped) : Words{};
    const Words starts = regained - sums * (zero / kUnit);
    scales[s].start = kSumsInHalves ? uint16_t(starts[0]) | uint32_t(starts[2]) << 16
                                    : starts[0] + starts[2];
    scales[s].sum = sum += (sums[0] + sums[2]) * scale;
    if (++within == per_group) within = 0, sum = 0;
  }
  scales[0].scale += sum_lanes(zero_or_nan);  // or a NaN would turn into an ordinary integer
}

inline long prepared_words(const Weights& weights) {
  const long padded = weights.spans * weights.span;
  if (weights.format == kFloat || weights.format == kFloat12 || weights.format == kFp8)
    return padded * sizeof(Factor) / 4;
  const bool wide = weights.format == kInt16 || (weights.format == kInt8 && kSumsInHalves);
  return padded / (wide ? 2 : 4) + kSpanWords * weights.spans;
}

inline void prepare_row(const Weights& weights, const Norm& norm, const bf16* x, int32_t* out) {
  if (weights.format == kFloat || weights.format == kFloat12) {
    ((Factor*)out)[weights.spans * weights.span - 1] = 0;
    return normalize(norm, x, weights.inputs, (Factor*)out);
  }
  const float* row = arrange(weights, norm, x);
  int zero = 0;
  with_reader(weights.format, [&](auto reader) { zero = reader.kZero; });
  if (weights.format == kFp8) convert(row, weights.spans * weights.span, (Factor*)out);
  else if (weights.format == kInt16) round_inputs<kInt16>(weights, row, 0, out);
  else if (weights.format == kInt8) round_inputs<kInt8>(weights, row, 0, out);
  else if (weights.format == kMixedInt8 || zero == 128)
    round_inputs<kQuickInt8>(weights, row, 128, out);
  else round_inputs<kInt4>(weights, row, zero, out);
}
