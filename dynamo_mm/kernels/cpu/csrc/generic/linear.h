// Norm, product, bias, activation and residual in one pass over the weights.
#pragma once

#include "inputs.h"
#include "low_rank.h"

// A block of prepared rows stays in L2 while the panels stream past it.
constexpr long kBlockBytes = 256 << 10;
constexpr long kPrefetchBytes = 3072;

// One thread's share of a LinearJob. A task is one panel for one block of rows.
class LinearWorker {
 public:
  explicit LinearWorker(const LinearJob& job, const Reduced* reduced = nullptr)
      : job_(job), weights_(job.weights), reduced_(reduced) {
    // An odd number of cache lines, so that a tile's rows fall into different cache sets.
    stride_ = (ceil_div(prepared_words(weights_), 16) | 1) * 16;
    panel_outputs_ = job.activation >= kSwiglu ? kLanes : kPanel;
    panels_ = ceil_div(weights_.outputs, panel_outputs_);
    const long blocks = ceil_div(job.rows, std::clamp(kBlockBytes / (4 * stride_), 64l, 256l));
    block_rows_ = round_up(ceil_div(job.rows, blocks), kTileRows);
  }

  long tasks() const { return ceil_div(job_.rows, block_rows_) * panels_; }

  void operator()(long task) {
    const long first = task / panels_ * block_rows_, index = task % panels_;
    const long rows = std::min(block_rows_, job_.rows - first), words = weights_.words;
    if (first != prepared_) prepare(first, rows);
    const int32_t* panel = weights_.panels + index * words * kPanel;
    // One tile runs just behind its own prefetches. Several share out the next panel's.
    const long tiles = ceil_div(rows, kTileRows);
    Prefetcher ahead{(const char*)panel + (tiles == 1 ? kPrefetchBytes : 4 * words * kPanel),
                     ceil_div(2 * kPanel, tiles)};
    const long format = weights_.format, pairs = weights_.spans * weights_.span / 2;
    if (format == kFp8) {
      static thread_local Scratch<int32_t> scratch;
      int32_t* wide = scratch.get(pairs * kPanel);
      widen_fp8(panel, weights_, {(const char*)panel + kPrefetchBytes, 2 * kPanel}, wide);
      panel = wide, ahead.half_step = 0;
    }
    alignas(64) float sums[kTileRows * kPanel];
    for (long row = 0; row < rows; row += kTileRows, ahead.next += 2 * ahead.half_step * words) {
      const long count = std::min(kTileRows, rows - row);
      // Each row of the output is on another line, which would otherwise miss after the product.
      for (long r = first + row; r < first + row + count; ++r)
        __builtin_prefetch((bf16*)job_.out + r * weights_.outputs + index * panel_outputs_);
      with_rows(count, [&](auto constant) {
        const int32_t* x = x_ + row * stride_;
        if (format == kInt8)
          multiply_levels<constant, kInt8>(x, stride_, panel, weights_, ahead, sums);
        else if (format == kInt4)
          multiply_levels<constant, kInt4>(x, stride_, panel, weights_, ahead, sums);
        else if (format == kInt16)
          multiply_levels<constant, kInt16>(x, stride_, panel, weights_, ahead, sums);
        else
          multiply_floats<constant>(x, stride_, panel, pairs, ahead, sums);
      });
      for (long r = 0; reduced_ && r < count; ++r)
        if (const Reduced& own = reduced_[first + row + r]; own.update)
          expand(own, index, sums + r * kPanel);
      finish(sums, first + row, count, index);
    }
  }

 private:
  void prepare(long first, long rows) {
    static thread_local Scratch<int32_t> block;
    x_ = block.get(block_rows_ * stride_);
    for (long r = 0; r < rows; ++r)
      prepare_row(weights_, job_.norm, job_.x + (first + r) * weights_.inputs, x_ + r * stride_);
    prepared_ = first;
  }

  // Not inlined, so that every tile height rounds through the same instructions.
  __attribute__((noinline)) void finish(float* sums, long first, long rows, long panel) const {
    for (long lane = 0; lane < kPanel && job_.bias; lane += kLanes) {
      const Floats bias = load(job_.bias + panel * kPanel + lane);
      for (float* y = sums + lane; y < sums + rows * kPanel; y += kPanel) store(y, load(y) + bias);
    }
    if (job_.activation == kSwiglu)
      for (float* y = sums; y < sums + rows * kPanel; y += kPanel)
        store(y, times_sigmoid(load(y) * load(y + kLanes), load(y)));
    else if (job_.activation == kGeglu)
      for (float* y = sums; y < sums + rows * kPanel; y += kPanel)
        store(y, gelu_tanh(load(y)) * load(y + kLanes));
    else
      activate(job_.activation, sums, rows * kPanel);

    const long outputs = weights_.outputs;
    const bool float_out = job_.float_out, accumulate = job_.accumulate;
    void* const out = job_.out;
    for (long lane = 0; lane < panel_outputs_; lane += kLanes) {
      const long column = panel * panel_outputs_ + lane, count = outputs - column;
      for (long row = 0; row < rows && count > 0; ++row) {
        const long at = (first + row) * outputs + column;
        const Floats y = load(sums + row * kPanel + lane);
        if (float_out) store((float*)out + at, y, count);
        else store((bf16*)out + at, accumulate ? y + load((bf16*)out + at, count) : y, count);
      }
    }
  }

  const LinearJob& job_;
  const Weights weights_;
  const Reduced* reduced_;
  long stride_, panel_outputs_, panels_, block_rows_, prepared_ = -1;
  int32_t* x_ = nullptr;
};

void linear(const LinearJob& job) {
  if (job.rows == 0) return;
  const LinearWorker worker(job, reduce(job));
  parallel_for(worker.tasks(), job.threads, worker);
}
