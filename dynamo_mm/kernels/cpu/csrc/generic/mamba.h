// The state space of Mamba-2, as in mamba.py. It takes the tokens one by one, and a task owns whole
// channels, so no sum depends on the batch, the chunk or the threads.
#pragma once

#include "rowwise.h"

// A few tokens of one sequence. They take its state `from` one place `to` another, or the same.
class MambaRun {
 public:
  static constexpr long kTokens = 64;

  MambaRun(const MambaJob& job, long first, long count, const float* from, float* to)
      : job_(job),
        count_(count),
        inner_(job.heads * job.head_dim),
        channels_(inner_ + 2 * job.groups * job.state_size),
        width_(inner_ + channels_ + job.heads),
        // Rows that were a multiple of 4 kB apart would compete for the same lines of the cache.
        stride_(round_up(channels_, 32) + 16),
        x_(job.x + first * width_),
        out_(job.out + first * inner_),
        from_(from),
        to_(to) {
    static thread_local Scratch<float> scratch;
    mixed_ = scratch.get(count * stride_);
  }

  void advance() const {
    const long threads = job_.threads, groups = job_.groups;
    parallel_for(ceil_div(channels_, kColumns), threads, [&](long task) { convolve(task); });
    parallel_for(job_.heads, threads, [&](long head) { scan(head); });
    parallel_for(count_ * groups, threads, [&](long task) { gate(task / groups, task % groups); });
  }

 private:
  static constexpr long kColumns = 256;  // of one task of the convolution
  static constexpr long kRows = 16;      // of a head's matrix, which stay in the first cache

  void convolve(long task) const {
    const long past = job_.conv_kernel - 1, first = task * kColumns;
    const long end = std::min(channels_, first + kColumns);
    const auto input = [&](long t, long i) {
      return t < 0 ? load(from_ + (past + t) * channels_ + i, end - i)
                   : load(x_ + t * width_ + inner_ + i, end - i);
    };
    for (long t = 0; t < count_; ++t)
      for (long i = first; i < end; i += kLanes) {
        Floats sum = load(job_.conv_bias + i, end - i);
        for (long tap = 0; tap <= past; ++tap)
          sum = dot(sum, input(t - past + tap, i), load(job_.taps + tap * channels_ + i, end - i));
        store(mixed_ + t * stride_ + i, times_sigmoid(sum, sum), end - i);
      }
    for (long t = 0; t < past; ++t)
      for (long i = first; i < end; i += kLanes)
        store(to_ + t * channels_ + i, input(count_ - past + t, i), end - i);
  }

  // Replaces the head's inputs in `mixed_` by its outputs.
  void scan(long head) const {
    const long size = job_.state_size, group = head / (job_.heads / job_.groups);
    const long history = (job_.conv_kernel - 1) * channels_, end = (head + 1) * job_.head_dim;
    const float rate = std::exp(job_.log_rate[head]), skip = job_.skip[head];
    float steps[kTokens], decays[kTokens];
    for (long t = 0; t < count_; ++t) {
      const float raw = load(x_ + t * width_ + inner_ + channels_ + head, 1)[0];
      steps[t] = std::clamp(softplus(raw + job_.step_bias[head]), job_.least_step, job_.most_step);
      decays[t] = decay_by(rate * steps[t]);
    }
    for (long first = head * job_.head_dim; first < end; first += kRows)
      for (long t = 0; t < count_; ++t) {
        float* mixed = mixed_ + t * stride_;
        const float *write = mixed + inner_ + group * size, *read = write + job_.groups * size;
        const float* from = (t ? to_ : from_) + history;
        const auto advance = [&](auto rows, long row) {
          advance_rows<rows()>(from + row * size, to_ + history + row * size, size, write, read,
                               steps[t], decays[t], skip, mixed + row);
        };
        long row = first;
        const long last = std::min(end, first + kRows);
        for (; row + 4 <= last; row += 4) advance(std::integral_constant<long, 4>{}, row);
        for (; row < last; ++row) advance(std::integral_constant<long, 1>{}, row);
      }
  }

  // One token's step on some rows of a matrix, which share the loads of `write` and `read`.
  template <long kCount>
  static void advance_rows(const float* from, float* to, long size, const float* write,
                           const float* read, float step, float decay, float skip, float* x) {
    Floats values[kCount], sums[kCount] = {};
    for (long row = 0; row < kCount; ++row) values[row] = splat(step * x[row]);
    const auto advance = [&](long i, long lanes) __attribute__((always_inline)) {
      const Floats writes = load(write + i, lanes), reads = load(read + i, lanes);
      for (long row = 0; row < kCount; ++row) {
        const Floats held = dot(decay * load(from + row * size + i, lanes), values[row], writes);
        store(to + row * size + i, held, lanes);
        sums[row] = dot(sums[row], held, reads);
      }
    };
    long i = 0;
    for (; i + kLanes <= size; i += kLanes) advance(i, kLanes);
    if (i < size) advance(i, size - i);
    for (long row = 0; row < kCount; ++row) x[row] = std::fma(skip, x[row], sum_lanes(sums[row]));
  }

  void gate(long t, long group) const {
    const long width = inner_ / job_.groups, end = (group + 1) * width;
    float* y = mixed_ + t * stride_;
    Floats squares{};
    for (long i = group * width; i < end; i += kLanes) {
      const Floats z = load(x_ + t * width_ + i, end - i);
      const Floats gated = load(y + i, end - i) * times_sigmoid(z, z);
      store(y + i, gated, end - i);
      squares = dot(squares, gated, gated);
    }
    const float scale = 1.f / std::sqrt(sum_lanes(squares) / width + job_.eps);
    for (long i = group * width; i < end; i += kLanes)
      store(out_ + t * inner_ + i, load(y + i, end - i) * scale * load(job_.gain + i, end - i),
            end - i);
  }

  const MambaJob& job_;
  const long count_, inner_, channels_, width_, stride_;
  const bf16* x_;
  bf16* out_;
  const float* from_;
  float *to_, *mixed_;
};

void mamba(const MambaJob& job) {
  const long inner = job.heads * job.head_dim, size = job.state_size;
  const long values = (job.conv_kernel - 1) * (inner + 2 * job.groups * size) + inner * size;
  const auto state = [&](long slot) { return job.states + (slot * job.layers + job.layer) * values; };
  for (long sequence = 0; sequence < job.sequences; ++sequence) {
    const int32_t* row = job.table + sequence * kStateColumns;
    if (!row[2]) {
      std::fill_n(job.out + row[0] * inner, row[1] * inner, 0);
      continue;
    }
    float* to = state(row[4]);
    const float* from = row[3] < 0 ? to : state(row[3]);
    if (row[3] < 0) std::fill_n(to, values, 0.f);
    for (long done = 0; done < row[1]; done += MambaRun::kTokens, from = to)
      MambaRun(job, row[0] + done, std::min(MambaRun::kTokens, row[1] - done), from, to).advance();
  }
}
