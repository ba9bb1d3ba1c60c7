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
    panel_outputs_ = job.panel_outputs(kLanes), panels_ = job.panels(kLanes);
    long blocks = ceil_div(job.rows, std::clamp(kBlockBytes / (4 * stride_), 64l, 256l));
    // Threads that share a block each prepare all of its rows.
    if (job.threads > 1 && blocks > job.threads) blocks = round_up(blocks, job.threads);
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
    if constexpr (kHasFloat12)
      if (format == kFloat12) return share_float12(panel, ahead.next, tiles, first, index);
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

  template <int Lines = kUnitLines>
  void share_float12(const int32_t* panel, const char* ahead, long tiles, long first,
                     long index) const {
    const long pairs = weights_.inputs / 2, bytes = 4 * kPanel * weights_.words;
    int32_t* const wide = tiles > 2 ? widened_panel(pairs) : nullptr;
    each_tile(first, index, [&](auto count, const int32_t* x, float* sums) {
      if (tiles == 1) {
        multiply_float12<count, Lines>(x, stride_, panel, weights_, ahead, wide, sums);
      } else if (tiles == 2) {
        multiply_float12<count, Lines / 2>(x, stride_, panel, weights_, ahead, wide, sums);
        ahead += bytes / 2;
      } else if (x == x_) {
        multiply_float12<kTileRows, 1>(x, stride_, panel, weights_, ahead, wide, sums);
        ahead += 16 * pairs;
      } else {
        const long half_step = ceil_div(bytes - 16 * pairs, 2 * pairs * (tiles - 1));
        multiply_floats<count>(x, stride_, wide, pairs, {ahead, half_step}, sums);
        ahead += 2 * half_step * pairs;
      }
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
        for (long line = 0; line <= job_.float_out; ++line)
          __builtin_prefetch((char*)job_.out + 64 * line +
                             ((row_start(r) + index * panel_outputs_) << (1 + job_.float_out)));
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
    const long inputs = weights_.inputs;
    for (long r = 0; r < rows; ++r) {
      const bf16* row = job_.x + (first + r) * inputs;
      for (long i = 0; r + 2 < rows && i < inputs; i += 32) __builtin_prefetch(row + 2 * inputs + i);
      prepare_row(weights_, job_.norm, row, x_ + r * stride_);
    }
    prepared_ = first;
  }

  // Not inlined, so that every tile height rounds through the same instructions.
  __attribute__((noinline)) void finish(float* sums, long first, long rows, long panel) const {
    for (long r = 0; reduced_ && r < rows; ++r)
      if (const Reduced& own = reduced_[first + r]; own.update)
        expand(own, panel, sums + r * kPanel);
    const long column = panel * panel_outputs_, left = weights_.outputs - column;
    const long width = job_.before + weights_.outputs + job_.after;
    const bool float_out = job_.float_out, accumulate = job_.accumulate;
    const bool is_plain = !float_out && left >= panel_outputs_;
    void* const out = job_.out;
    auto put = [&](long at, Floats y, long count) INLINED {
      bf16* narrow = (bf16*)out + at;
      if (is_plain) store(narrow, accumulate ? y + load(narrow) : y);
      else if (float_out && count >= kLanes) store((float*)out + at, y);
      else if (count > 0) put_part(at, y, count);
    };
    Floats biases[2] = {};
    if (job_.bias) std::memcpy(biases, job_.bias + panel * kPanel, sizeof biases);
    auto each_row = [&](auto&& use) INLINED {
      for (long r = 0, at = row_start(first) + column; r < rows; ++r, at += width, sums += kPanel)
        use(at, load(sums) + biases[0], load(sums + kLanes) + biases[1]);
    };
    auto gate = [&](auto f) INLINED {
      each_row([&](long at, Floats gate, Floats up) INLINED { put(at, f(gate) * up, left); });
    };
    auto apply = [&](auto f) INLINED {
      each_row([&](long at, Floats low, Floats high) INLINED {
        put(at, f(low), left), put(at + kLanes, f(high), left - kLanes);
      });
    };
    switch (job_.activation) {
      case kNone: return apply([](Floats x) { return x; });
      case kGelu: return apply([](Floats x) { return gelu(x); });
      case kGeluTanh: return apply([](Floats x) { return gelu_tanh(x); });
      case kQuickGelu: return apply([](Floats x) { return times_sigmoid(x, 1.702f * x); });
      case kSilu: return apply([](Floats x) { return times_sigmoid(x, x); });
      case kRelu2: return apply([](Floats x) { return x < 0.f ? Floats{} : x * x; });
      case kSwiglu: return gate([](Floats x) { return times_sigmoid(x, x); });
      case kGeglu: return gate([](Floats x) { return gelu_tanh(x); });
    }
  }

  __attribute__((noinline)) void put_part(long at, Floats y, long count) const {
    bf16* narrow = (bf16*)job_.out + at;
    if (job_.float_out) store((float*)job_.out + at, y, count);
    else store(narrow, job_.accumulate ? y + load(narrow, count) : y, count);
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
