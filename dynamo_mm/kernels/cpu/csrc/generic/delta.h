// The gated delta rule, as in delta.py. A task is one key head of one sequence. It takes the tokens
// one by one, so no sum depends on the batch, the chunk or the threads.
#pragma once

#include "rowwise.h"

// A matrix is stored in strips of so many columns, which are independent and fit the first cache.
constexpr long kStrip = 32;

// One token's step on a strip [key_dim][width]. `from` and `to` may be the same. Only a matrix's
// last strip can be narrower than kStrip.
template <bool kIsWhole>
inline void advance_strip(const float* from, float* to, long key_dim, long width, const float* q,
                          const float* k, const float* v, float overlap, float decay,
                          float strength, float* y) {
  if (kIsWhole) width = kStrip;
  const long vectors = ceil_div(width, kLanes);
  Floats recalled[kStrip / kLanes] = {}, read[kStrip / kLanes] = {}, written[kStrip / kLanes];
  for (long row = 0; row < key_dim; ++row) {
    const Floats key = splat(k[row]), query = splat(q[row]);
    for (long i = 0; i < vectors; ++i) {
      const Floats held = load(from + row * width + i * kLanes, width - i * kLanes);
      recalled[i] = dot(recalled[i], key, held), read[i] = dot(read[i], query, held);
    }
  }
  for (long i = 0; i < vectors; ++i) {
    const long left = width - i * kLanes;
    written[i] = strength * dot(load(v + i * kLanes, left), splat(-decay), recalled[i]);
    store(y + i * kLanes, dot(decay * read[i], splat(overlap), written[i]), left);
  }
  for (long row = 0; row < key_dim; ++row) {
    const Floats key = splat(k[row]);
    for (long i = 0; i < vectors; ++i) {
      const long at = row * width + i * kLanes, left = width - i * kLanes;
      store(to + at, dot(decay * load(from + at, left), key, written[i]), left);
    }
  }
}

inline float inner_product(const float* a, const float* b, long width) {
  Floats sum{};
  for (long i = 0; i < width; i += kLanes)
    sum = dot(sum, load(a + i, width - i), load(b + i, width - i));
  return sum_lanes(sum);
}

inline void set_length(float* x, long width, float length) {
  const float scale = length / std::sqrt(inner_product(x, x, width) + 1e-6f);
  for (long i = 0; i < width; i += kLanes) store(x + i, load(x + i, width - i) * scale, width - i);
}

class DeltaHead {
 public:
  static constexpr long kRun = 32;  // tokens that a strip takes while it is in the cache

  DeltaHead(const DeltaJob& job, long head)
      : job_(job),
        head_(head),
        keys_(job.key_heads * job.key_dim),
        own_values_(job.sharing * job.value_dim),
        values_(job.key_heads * own_values_),
        channels_(2 * job.key_dim + own_values_),
        history_((job.conv_kernel - 1) * channels_) {
    static thread_local Scratch<float> scratch;
    window_ = scratch.get(history_ + kRun * (2 * channels_ + job.value_dim));
    mixed_ = window_ + history_ + kRun * channels_;
    y_ = mixed_ + kRun * channels_;
  }

  void advance(const int32_t* row) {
    const long first = row[0], end = first + row[1], matrix = job_.key_dim * job_.value_dim;
    for (long token = first; !row[2] && token < end; ++token)
      std::fill_n(job_.out + token * values_ + head_ * own_values_, own_values_, 0);
    if (!row[2]) return;
    const long size = history_ + job_.sharing * matrix;
    const auto state = [&](long slot) {
      return job_.states + ((slot * job_.layers + job_.layer) * job_.key_heads + head_) * size;
    };
    float* to = state(row[4]);
    const float* from = row[3] < 0 ? to : state(row[3]);
    if (row[3] < 0) std::fill_n(to, size, 0.f);
    std::copy_n(from, history_, window_);
    for (long start = first; start < end; start += kRun, from = to) {
      const long count = std::min(kRun, end - start);
      convolve(start, count);
      for (long own = 0; own < job_.sharing; ++own) {
        const long at = history_ + own * matrix;
        scan(start, count, own, from + at, to + at);
        gate(start, count, own);
      }
    }
    std::copy_n(window_, history_, to);
  }

 private:
  const bf16* inputs(long token) const { return job_.x + token * 2 * (keys_ + values_); }

  // Fills `mixed_`, and leaves the last inputs at the start of `window_`.
  void convolve(long start, long count) {
    const long dim = job_.key_dim;
    const long columns[] = {head_ * dim, keys_ + head_ * dim, 2 * keys_ + head_ * own_values_};
    for (long t = 0; t < count; ++t) {
      float *window = window_ + t * channels_, *mixed = mixed_ + t * channels_;
      for (long part = 0; part < 3; ++part)
        for (long i = 0, left = part < 2 ? dim : own_values_; left > 0; i += kLanes, left -= kLanes) {
          const long column = columns[part] + i, channel = part * dim + i;
          store(window + history_ + channel, load(inputs(start + t) + column, left), left);
          Floats sum{};
          for (long tap = 0; tap < job_.conv_kernel; ++tap)
            sum = dot(sum, load(window + tap * channels_ + channel, left),
                      load(job_.taps + tap * (2 * keys_ + values_) + column, left));
          store(mixed + channel, times_sigmoid(sum, sum), left);
        }
      set_length(mixed, dim, 1.f / std::sqrt(float(dim)));
      set_length(mixed + dim, dim, 1.f);
      overlaps_[t] = inner_product(mixed, mixed + dim, dim);
    }
    std::memmove(window_, window_ + count * channels_, history_ * sizeof(float));
  }

  void scan(long start, long count, long own, const float* from, float* to) {
    const long dim = job_.key_dim, heads = job_.key_heads * job_.sharing;
    const long head = head_ * job_.sharing + own;
    const float rate = std::exp(job_.log_rate[head]);
    float decays[kRun], strengths[kRun];
    for (long t = 0; t < count; ++t) {
      const float* rates = job_.rates + (start + t) * 2 * heads + head;
      decays[t] = decay_by(rate * softplus(rates[heads] + job_.step_bias[head]));
      strengths[t] = 1.f / (1.f + std::exp(-rates[0]));
    }
    for (long column = 0; column < job_.value_dim; column += kStrip) {
      const long width = job_.value_dim - column;
      const auto advance = width >= kStrip ? advance_strip<true> : advance_strip<false>;
      for (long t = 0; t < count; ++t) {
        const float* q = mixed_ + t * channels_;
        advance((t ? to : from) + column * dim, to + column * dim, dim, width, q, q + dim,
                q + 2 * dim + own * job_.value_dim + column, overlaps_[t], decays[t], strengths[t],
                y_ + t * job_.value_dim + column);
      }
    }
  }

  void gate(long start, long count, long own) {
    const long dim = job_.value_dim, column = head_ * own_values_ + own * dim;
    for (long t = 0; t < count; ++t) {
      const float* y = y_ + t * dim;
      const float scale = 1.f / std::sqrt(inner_product(y, y, dim) / dim + job_.eps);
      for (long i = 0; i < dim; i += kLanes) {
        const long left = dim - i;
        const Floats z = load(inputs(start + t) + 2 * keys_ + values_ + column + i, left);
        store(job_.out + (start + t) * values_ + column + i,
              load(y + i, left) * scale * load(job_.gain + i, left) * times_sigmoid(z, z), left);
      }
    }
  }

  const DeltaJob& job_;
  const long head_, keys_, own_values_, values_, channels_, history_;
  float *window_, *mixed_, *y_;
  float overlaps_[kRun];
};

void delta(const DeltaJob& job) {
  // Heads change slowest, so that every thread gets its part of a long sequence.
  parallel_for(job.sequences * job.key_heads, job.threads, [&](long task) {
    DeltaHead(job, task / job.sequences).advance(job.table + task % job.sequences * kStateColumns);
  });
}
