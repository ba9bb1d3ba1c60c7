// Brings a row of inputs into the form that a format's product reads.
#pragma once

#include "products.h"

// An unscaled Hadamard transform of each kMixed values.
inline void hadamard(float* x, long width) {
  constexpr int kVectors = kMixed / kLanes;
  for (float* block = x; block < x + width; block += kMixed) {
    Floats parts[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      parts[v] = load(block + v * kLanes);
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
  float *row = scratch.get(2 * padded), *plain = weights.order ? row + padded : row;
  normalize(norm, x, inputs, plain);
  if (weights.order)
    for (long i = 0; i < inputs; ++i) row[i] = plain[weights.order[i]];
  std::fill(row + inputs, row + padded, 0.f);
  if (weights.mixing) {
    for (long i = 0; i < inputs; i += kLanes)
      store(row + i, load(row + i) * load(weights.mixing + i));
    hadamard(row, inputs);
  }
  return row;
}

// Each span has its own scale, so that an outlier coarsens only its neighbours.
template <Format format>
void round_inputs(const Weights& weights, const float* x, Level<format>* out) {
  constexpr bool kBytes = sizeof(*out) == 1;
  constexpr float kLargest = kBytes ? 127 : 2047;
  // Widening multiplies a word's even bytes first, and then its odd ones.
  const Words lane = lane_indices();
  const Words order =
      format == kInt8 && !kBytes ? (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1 : lane;
  const long span = weights.span, per_group = weights.group / span, count = weights.spans;
  auto* scales = (SpanScale*)(out + count * span);
  // Two passes, so that no span waits for the division of the one before.
  for (long s = 0; s < count; ++s) {
    Floats largest{};
    for (long i = s * span; i < (s + 1) * span; i += kLanes)
      largest = maximum(largest, absolute(load(x + i)));
    scales[s].scale = std::max(max_lane(largest), 1e-30f) * (1 / kLargest);
  }
  for (long start = 0; start < count; start += per_group) {
    Floats sum{};
    const long end = std::min(count, start + per_group);
    for (long s = start; s < end; ++s) {
      const float scale = scales[s].scale, inverse = 1 / scale;
      for (long i = s * span; i < (s + 1) * span; i += kLanes) {
        const Words level = nearest(load(x + i) * inverse);
        store(out + i, __builtin_shuffle(level, order));
        // Adding a zero keeps a NaN from turning into an ordinary integer.
        sum += dot(__builtin_convertvector(level, Floats), load(x + i), Floats{}) * scale;
      }
    }
    scales[end - 1].sum = sum_lanes(sum);
  }
}

inline long prepared_words(const Weights& weights) {
  const long padded = weights.spans * weights.span;
  if (weights.format == kInt8) return padded * sizeof(Level<kInt8>) / 4 + 2 * weights.spans;
  if (weights.format == kInt4) return padded * sizeof(Level<kInt4>) / 4 + 2 * weights.spans;
  if (weights.format == kInt16) return padded / 2 + 2 * weights.spans;
  return padded * sizeof(Factor) / 4;
}

inline void prepare_row(const Weights& weights, const Norm& norm, const bf16* x, int32_t* out) {
  if (weights.format == kFloat) {
    ((Factor*)out)[weights.spans * weights.span - 1] = 0;
    return normalize(norm, x, weights.inputs, (Factor*)out);
  }
  const float* row = arrange(weights, norm, x);
  if (weights.format == kInt8) round_inputs<kInt8>(weights, row, (Level<kInt8>*)out);
  else if (weights.format == kInt4) round_inputs<kInt4>(weights, row, (Level<kInt4>*)out);
  else if (weights.format == kInt16) round_inputs<kInt16>(weights, row, (Level<kInt16>*)out);
  else convert(row, weights.spans * weights.span, (Factor*)out);
}
