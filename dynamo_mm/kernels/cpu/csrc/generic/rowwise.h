// Conversions, norms and activations. Like the other kernel headers, this is compiled once for
// each instruction set, on top of that file's vector primitives.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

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
  return count >= kLanes ? x : lane_indices() < int32_t(count) ? x : splat(fill);
}

template <class T>
INLINE Floats load(const T* p, long count) {
  if (count >= kLanes) return load(p);
  T part[kLanes] = {};
  std::memcpy(part, p, count * sizeof(T));
  return load(part);
}

template <class T>
INLINE void store(T* p, Floats x, long count) {
  if (count >= kLanes) return store(p, x);
  T part[kLanes];
  store(part, x);
  std::memcpy(p, part, count * sizeof(T));
}

// Calls `body(start, count)`, in such a way that whole vectors need no test of their count.
template <class Body>
INLINE void each_vector(long width, Body body) {
  long i = 0;
  for (; i + kLanes <= width; i += kLanes) body(i, kLanes);
  if (i < width) body(i, width - i);
}

template <class From, class To>
inline void convert(const From* from, long width, To* to) {
  if constexpr (std::is_same_v<From, To>) std::copy_n(from, width, to);
  else each_vector(width, [&](long i, long n) INLINED { store(to + i, load(from + i, n), n); });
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

// The logarithm of the normal distribution's tail is fitted, which leaves an error of 1e-6.
inline Floats gelu(Floats x) {
  const Floats a = absolute(x), higher = -0.051925545f + a * (0.007096994f - a * 0.0004724951f);
  const Floats tail = exp2(-1.f + a * (-1.1509553f + a * (-0.45977868f + a * higher)));
  return maximum(x, Floats{}) - a * tail;
}

inline Floats gelu_tanh(Floats x) {
  return x / (1.f + exp2(x * (-1.59576912f * kLog2E - 0.07135482f * kLog2E * x * x)));
}

// The sum of `term(start, count)` over a row, in two chains so that neither waits.
template <class Term>
INLINE float sum_row(long width, Term term) {
  Floats sum{}, other{};
  each_vector(width, [&](long i, long n) INLINED { std::swap(sum += term(i, n), other); });
  return sum_lanes(sum + other);
}

template <class To>
void normalize(const Norm norm, const bf16* x, long width, To* out) {
  if (!norm.weight) return convert(x, width, out);
  auto value = [&](long i, long n) INLINED { return load(x + i, n); };
  const float mean = norm.centered ? sum_row(width, value) / width : 0;
  const float squares = sum_row(width, [&](long i, long n) INLINED {
    const Floats deviation = keep_first(n, value(i, n) - mean, 0.f);
    return deviation * deviation;
  });
  const float scale = 1.f / std::sqrt(squares / width + norm.eps);
  each_vector(width, [&](long i, long n) INLINED {
    const Floats y = (value(i, n) - mean) * scale * load(norm.weight + i, n);
    store(out + i, norm.bias ? y + load(norm.bias + i, n) : y, n);
  });
}

[[maybe_unused]] void norm_rows(const NormJob& job) {
  constexpr long kTaskRows = 32;
  parallel_for(ceil_div(job.rows, kTaskRows), job.threads, [&](long task) {
    static thread_local Scratch<bf16> scratch;
    const long width = job.width;
    for (long row = task * kTaskRows; row < std::min(job.rows, (task + 1) * kTaskRows); ++row) {
      bf16 *out = job.out + row * width, *own = job.accumulate ? scratch.get(width) : out;
      for (long i = 0; i < width; i += 32)
        __builtin_prefetch(job.x + (row + 2) * width + i), __builtin_prefetch(out + 2 * width + i);
      normalize(job.norm, job.x + row * width, width, own);
      for (long i = 0; job.accumulate && i < width; i += kLanes)
        store(out + i, load(out + i, width - i) + load(own + i, width - i), width - i);
    }
  });
}
