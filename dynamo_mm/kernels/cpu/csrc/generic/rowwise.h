// Conversions, norms and activations. Like the other kernel headers, this is compiled once for
// each instruction set, on top of that file's vector primitives.
#pragma once

constexpr float kLog2E = 1.44269504f;

using UnalignedFloats = float __attribute__((vector_size(4 * kLanes), aligned(4)));

inline Floats load(const float* p) { return *(const UnalignedFloats*)p; }
inline Words load(const int32_t* p) { return Words(load((const float*)p)); }
inline void store(float* p, Floats x) { *(UnalignedFloats*)p = x; }
inline void store(float* p, Floats low, Floats high) { store(p, low), store(p + kLanes, high); }
inline Floats absolute(Floats x) { return Floats(Words(x) & 0x7fffffff); }

inline Words lane_indices() {
  static constexpr int32_t kIndex[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Words indices;
  std::memcpy(&indices, kIndex, sizeof indices);
  return indices;
}

// `x` in the first `count` lanes, `fill` in the rest.
inline Floats keep_first(long count, Floats x, float fill) {
  return lane_indices() < int32_t(count) ? x : splat(fill);
}

template <class T>
inline Floats load(const T* p, long count) {
  if (count >= kLanes) return load(p);
  T part[kLanes] = {};
  std::memcpy(part, p, count * sizeof(T));
  return load(part);
}

template <class T>
inline void store(T* p, Floats x, long count) {
  if (count >= kLanes) return store(p, x);
  T part[kLanes];
  store(part, x);
  std::memcpy(p, part, count * sizeof(T));
}

template <class From, class To>
inline void convert(const From* from, long width, To* to) {
  for (long i = 0; i < width; i += kLanes) store(to + i, load(from + i, width - i), width - i);
}

// Exact at 0 and at minus infinity, and within 1e-4 elsewhere: enough for a bfloat16 result.
inline Floats rough_exp2(Floats x) {
  const Floats f = fraction(x);
  return scale_by_floor(1.f + f * (0.6951168f + f * (0.2276449f + f * 0.0770671f)), x);
}

// Relative error under 1e-5.
inline Floats exp2(Floats x) {
  const Floats f = fraction(x);
  return scale_by_floor(
      1.f + f * (0.6930448f + f * (0.2412802f + f * (0.0522424f + f * 0.0134266f))), x);
}

inline Floats times_sigmoid(Floats x, Floats of) { return x / (1.f + exp2(of * -kLog2E)); }

inline float softplus(float x) { return x > 20.f ? x : std::log1p(std::exp(x)); }

// It ends at zero, because subnormal products are slow.
inline float decay_by(float fading) { return fading > 40.f ? 0.f : std::exp(-fading); }

// Abramowitz and Stegun, 7.1.26.
inline Floats gelu(Floats x) {
  const Floats t = 1.f / (1.f + 0.23164189f * absolute(x));
  const Floats series =
      t * (0.254829592f +
           t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const Floats tail = 0.5f * series * exp2(x * x * (-0.5f * kLog2E));
  return x * (x > 0.f ? 1.f - tail : tail);
}

inline Floats gelu_tanh(Floats x) {
  return times_sigmoid(x, x * (1.59576912f + 0.07135482f * x * x));
}

inline void activate(long activation, float* values, long count) {
  auto apply = [&](auto function) {
    for (long i = 0; i < count; i += kLanes) store(values + i, function(load(values + i)));
  };
  switch (activation) {
    case kGelu: return apply([](Floats x) { return gelu(x); });
    case kGeluTanh: return apply([](Floats x) { return gelu_tanh(x); });
    case kQuickGelu: return apply([](Floats x) { return times_sigmoid(x, 1.702f * x); });
    case kSilu: return apply([](Floats x) { return times_sigmoid(x, x); });
    case kRelu2: return apply([](Floats x) { return x < 0.f ? Floats{} : x * x; });
  }
}

template <class To>
void normalize(const Norm& norm, const bf16* x, long width, To* out) {
  if (!norm.weight) return convert(x, width, out);
  Floats sum{}, squares{};
  if (norm.centered)
    for (long i = 0; i < width; i += kLanes) sum += load(x + i, width - i);
  const float mean = sum_lanes(sum) / width;
  for (long i = 0; i < width; i += kLanes) {
    const Floats deviation = keep_first(width - i, load(x + i, width - i) - mean, 0.f);
    squares += deviation * deviation;
  }
  const float scale = 1.f / std::sqrt(sum_lanes(squares) / width + norm.eps);
  for (long i = 0; i < width; i += kLanes) {
    Floats y = (load(x + i, width - i) - mean) * scale * load(norm.weight + i, width - i);
    if (norm.bias) y += load(norm.bias + i, width - i);
    store(out + i, y, width - i);
  }
}

[[maybe_unused]] void norm_rows(const NormJob& job) {
  constexpr long kTaskRows = 32;
  parallel_for(ceil_div(job.rows, kTaskRows), job.threads, [&](long task) {
    static thread_local Scratch<bf16> scratch;
    const long width = job.width;
    for (long row = task * kTaskRows; row < std::min(job.rows, (task + 1) * kTaskRows); ++row) {
      bf16 *out = job.out + row * width, *own = job.accumulate ? scratch.get(width) : out;
      normalize(job.norm, job.x + row * width, width, own);
      for (long i = 0; job.accumulate && i < width; i += kLanes)
        store(out + i, load(out + i, width - i) + load(own + i, width - i), width - i);
    }
  });
}
