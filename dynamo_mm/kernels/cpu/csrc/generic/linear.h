// Norm, product, bias, activation and residual in one pass over the weights.
#pragma once

#include "inputs.h"
#include "low_rank.h"

// A block of prepared rows stays in L2 while the panels stream past it.
constexpr long kBlockBytes = (kLanes == 16 ? 512 : 256) << 10;

// One thread's share of a LinearJob. A task is one panel, or `Streams`, for one block of rows.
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
    const long format = weights_.format;
    const bool has_streams = kMostStreams > 1 && job.rows <= kFewRows &&
                             (format >= kBlocks || (kLanes == 8 && format != kFp8));
    const long spare = panels_ / (8 * std::max(job.threads, 1l));
    columns_ = ceil_div(panels_, has_streams ? std::clamp(spare, 1l, kMostStreams) : 1);
  }

  long tasks() const { return ceil_div(job_.rows, block_rows_) * columns_; }

  void operator()(long task) {
    const long first = task / columns_ * block_rows_, index = task % columns_;
    const long rows = std::min(block_rows_, job_.rows - first), words = weights_.words;
    if (first != prepared_) prepare(first, rows);
    const int32_t* panel = weights_.panels + index * words * kPanel;
    const char* const next = (const char*)(panel + words * kPanel);
    const long format = weights_.format, spans = weights_.spans, pairs = spans * weights_.span / 2;
    const long tiles = ceil_div(rows, kTileRows);
    const Streams streams{ceil_div(panels_ - index, columns_), columns_ * words * kPanel};
    if (format >= kBlocks)
      return with_reader(format, [&]<class Reader>(Reader) {
        if (rows <= kFewRows)
          return each_tile<kFewRows>(first, index, [&](auto count, const int32_t* x, float* sums) {
            multiply_blocks<count, Reader>(x, stride_, panel, spans, streams, sums);
          });
        const long steps = ceil_div(rows, kUnpackedRows) * spans;
        const Prefetcher ahead{next, std::min(ceil_div(words * kPanel, steps), 2 * kPanel)};
        share_unpacked<UnpackedOf<Reader>>(unpack<Reader>(panel, spans), ahead, first, index);
      });
    // One tile runs just behind its own prefetches. Several share out the next panel's.
    const char* soon = (const char*)panel + (streams.count > 2 ? 32 * kPanel : kPrefetchBytes);
    Prefetcher ahead{tiles == 1 ? soon : next, ceil_div(2 * kPanel, tiles)};
    if (format == kFp8) {
      int32_t* wide = widened_panel(pairs);
      widen_fp8(panel, weights_, {soon, 2 * kPanel}, wide);
      panel = wide, ahead.half_step = 0;
    }
    each_tile(first, index, [&](auto count, const int32_t* x, float* sums) {
      if (format == kInt8)
        multiply_levels<count, kInt8>(x, stride_, panel, weights_, ahead, sums, streams);
      else if (format == kMixedInt8)
        multiply_levels<count, kQuickInt8>(x, stride_, panel, weights_, ahead, sums, streams);
      else if (format == kInt4)
        multiply_levels<count, kInt4>(x, stride_, panel, weights_, ahead, sums, streams);
      else if (format == kInt16)
        multiply_levels<count, kInt16>(x, stride_, panel, weights_, ahead, sums, streams);
      else
        multiply_floats<count>(x, stride_, panel, pairs, ahead, sums, streams);
      ahead.next += 2 * ahead.half_step * words;
    });
  }

 private:
  template <class Reader>
  void share_unpacked(const int32_t* panel, Prefetcher ahead, long first, long index) const {
    each_tile<kUnpackedRows>(first, index, [&](auto count, const int32_t* x, float* sums) {
      multiply_unpacked<count, Reader>(x, stride_, panel, weights_.spans, ahead, sums);
      ahead.next += 4 * ahead.half_step * weights_.spans;
    });
  }

  template <int MostRows = kTileRows, class Multiply>
  INLINE void each_tile(long first, long index, Multiply multiply) const {
    alignas(64) float sums[std::max(kTileRows, kFewRows * kMostStreams) * kPanel];
    const long end = std::min(first + block_rows_, job_.rows);
    for (long row = first; row < end; row += MostRows) {
      const long count = std::min<long>(MostRows, end - row);
      // Each row of the output is on another line, which would otherwise miss after the product.
      for (long r = row; r < row + count; ++r)
        __builtin_prefetch((bf16*)job_.out + row_start(r) + index * panel_outputs_);
      const int32_t* x = x_ + (row - first) * stride_;
      with_rows<MostRows>(count, [&](auto rows) { multiply(rows, x, sums); });
      for (long s = 0; index + s * columns_ < panels_; ++s)
        finish(sums + s * count * kPanel, row, count, index + s * columns_);
    }
  }

  long row_start(long row) const {
    return row * (job_.before + weights_.outputs + job_.after) + job_.before;
  }

  void prepare(long first, long rows) {
    static thread_local Scratch<int32_t> block;
    x_ = block.get(block_rows_ * stride_);
    for (long r = 0; r < rows; ++r)
      prepare_row(weights_, job_.norm, job_.x + (first + r) * weights_.inputs, x_ + r * stride_);
    prepared_ = first;
  }

  // Not inlined, so that every tile height rounds through the same instructions.
  __attribute__((noinline)) void finish(float* sums, long first, long rows, long panel) const {
    for (long r = 0; reduced_ && r < rows; ++r)
      if (const Reduced& own = reduced_[first + r]; own.update)
        expand(own, panel, sums + r * kPanel);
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
        const long at = row_start(first + row) + column;
        const Floats y = load(sums + row * kPanel + lane);
        if (float_out) store((float*)out + at, y, count);
        else store((bf16*)out + at, accumulate ? y + load((bf16*)out + at, count) : y, count);
      }
    }
  }

  const LinearJob& job_;
  const Weights weights_;
  const Reduced* reduced_;
  long stride_, panel_outputs_, panels_, columns_, block_rows_, prepared_ = -1;
  int32_t* x_ = nullptr;
};

void linear(const LinearJob& job) {
  if (job.rows == 0) return;
  const LinearWorker worker(job, reduce(job));
  parallel_for(worker.tasks(), job.threads, worker);
}
