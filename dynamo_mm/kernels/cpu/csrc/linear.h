// Norm, product, bias, activation and residual in one pass over the weights.
#pragma once

#include "tile.h"

constexpr long kGroupWords = kQuantGroup / 4;
constexpr long kFactorsPerWord = 4 / sizeof(Factor);
// A block of prepared rows stays in L2 while the panels stream past it.
constexpr long kBlockBytes = 256 << 10;
constexpr long kPrefetchBytes = 3072;

// Follows a row's int8 values, one for each group.
struct GroupScale {
  float scale;
  int32_t offset;  // cancels kInt8Offset
};

// Weights that will be needed soon, requested a little at each step so that memory stays busy.
struct Prefetcher {
  const char* next;
  long half_step;

  INLINE void step() {
    __builtin_prefetch(next, 0, 2);
    if (kLanes == 16) __builtin_prefetch(next + half_step, 0, 2);
    next += 2 * half_step;
  }
};

template <int Rows>
void multiply_bf16(const int32_t* x, long stride, const int32_t* panel, long words,
                   Prefetcher ahead, float* out) {
  Tile<Floats, Rows, 2> tile{};
  for (long w = 0; w < words; ++w, panel += kPanel) {
    ahead.step();
    tile.add_pairs((const Factor*)x + 2 * w, stride * kFactorsPerWord,
                   {load(panel), load(panel + kLanes)});
  }
  tile.write(out, kPanel);
}

template <int Rows>
void multiply_int8(const int32_t* x, long stride, const int32_t* panel, long words,
                   Prefetcher ahead, float* out) {
  Tile<Floats, Rows, 2> total{};
  for (long group = 0; group < words / kGroupWords; ++group) {
    auto of_row = [&](int r) { return (const GroupScale*)(x + r * stride + words) + group; };
    Tile<Words, Rows, 2> tile;
    UNROLLED for (int r = 0; r < Rows; ++r)
      tile.sums[r][0] = tile.sums[r][1] = splat(of_row(r)->offset);
    _Pragma("GCC unroll 1") for (long w = 0; w < kGroupWords; ++w, panel += kPanel) {
      ahead.step();
      tile.add(x + group * kGroupWords + w, stride, {load(panel), load(panel + kLanes)});
    }
    UNROLLED for (int r = 0; r < Rows; ++r)
      UNROLLED for (int v = 0; v < 2; ++v)
        total.sums[r][v] += __builtin_convertvector(tile.sums[r][v], Floats) * of_row(r)->scale;
  }
  total.write(out, kPanel);
}

void quantize(const float* x, long words, int32_t* out) {
  auto* bytes = (int8_t*)out;
  auto* group = (GroupScale*)(out + words);
  for (long start = 0; start < 4 * words; start += kQuantGroup) {
    Floats largest{}, sum{}, poison{};
    for (long i = start; i < start + kQuantGroup; i += kLanes) {
      largest = maximum(largest, absolute(load(x + i)));
      poison += load(x + i) * 0.f;  // keeps a NaN from turning into an ordinary integer
    }
    const float scale = std::max(max_lane(largest), 1e-30f) / 127, inverse = 1 / scale;
    for (long i = start; i < start + kQuantGroup; i += kLanes) {
      const Words level = nearest(load(x + i) * inverse);
      store(bytes + i, level);
      sum += __builtin_convertvector(level, Floats);
    }
    *group++ = {scale + sum_lanes(poison), _mm_cvtt_ss2si(_mm_set_ss(sum_lanes(sum) * -kInt8Offset))};
  }
}

// One thread's share of a LinearJob. A task is one panel for one block of rows.
class LinearWorker {
 public:
  explicit LinearWorker(const LinearJob& job) : job_(job), weights_(job.weights) {
    const long words = weights_.words;
    const long row_words =
        weights_.scales ? words + 2 * words / kGroupWords : 2 * words / kFactorsPerWord;
    // An odd number of cache lines, so that a tile's rows fall into different cache sets.
    stride_ = (ceil_div(row_words, 16) | 1) * 16;
    panel_outputs_ = job.activation == kSwiglu ? kLanes : kPanel;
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
    alignas(64) float sums[kTileRows * kPanel];
    for (long row = 0; row < rows; row += kTileRows, ahead.next += 2 * ahead.half_step * words) {
      const long count = std::min(kTileRows, rows - row);
      // Each row of the output is on another line, which would otherwise miss after the product.
      for (long r = first + row; r < first + row + count; ++r)
        __builtin_prefetch((bf16*)job_.out + r * weights_.outputs + index * panel_outputs_);
      with_rows(count, [&](auto constant) {
        const auto multiply = weights_.scales ? multiply_int8<constant> : multiply_bf16<constant>;
        multiply(x_ + row * stride_, stride_, panel, words, ahead, sums);
      });
      finish(sums, first + row, count, index);
    }
  }

 private:
  void prepare(long first, long rows) {
    static thread_local Scratch<int32_t> block;
    static thread_local Scratch<float> wide;
    const long inputs = weights_.inputs, words = weights_.words;
    x_ = block.get(block_rows_ * stride_);
    for (long r = 0; r < rows; ++r) {
      const bf16* from = job_.x + (first + r) * inputs;
      int32_t* to = x_ + r * stride_;
      if (weights_.scales) {
        float* row = wide.get(4 * words);
        normalize(job_.norm, from, inputs, row);
        std::fill(row + inputs, row + 4 * words, 0.f);
        quantize(row, words, to);
      } else {
        ((Factor*)to)[2 * words - 1] = 0;
        normalize(job_.norm, from, inputs, (Factor*)to);
      }
    }
    prepared_ = first;
  }

  // Not inlined, so that every tile height rounds through the same instructions.
  __attribute__((noinline)) void finish(float* sums, long first, long rows, long panel) const {
    const Floats one = splat(1.f), zero{};
    for (long lane = 0; lane < kPanel && (weights_.scales || job_.bias); lane += kLanes) {
      const Floats scale = weights_.scales ? load(weights_.scales + panel * kPanel + lane) : one;
      const Floats bias = job_.bias ? load(job_.bias + panel * kPanel + lane) : zero;
      for (float* y = sums + lane; y < sums + rows * kPanel; y += kPanel)
        store(y, load(y) * scale + bias);
    }
    if (job_.activation == kSwiglu)
      for (float* y = sums; y < sums + rows * kPanel; y += kPanel)
        store(y, times_sigmoid(load(y) * load(y + kLanes), load(y)));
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
  long stride_, panel_outputs_, panels_, block_rows_, prepared_ = -1;
  int32_t* x_ = nullptr;
};

void linear(const LinearJob& job) {
  if (job.rows == 0) return;
  const LinearWorker worker(job);
  parallel_for(worker.tasks(), job.threads, worker);
}

void read_rows(const RowsJob& job) {
  const Weights& weights = job.weights;
  std::vector<int32_t> words(weights.words);
  std::vector<float> wide(weights.scales ? weights.inputs : 0);
  for (long n = 0; n < job.count; ++n) {
    const long slot = job.slots[n];
    const int32_t* column = weights.panels + slot / kPanel * weights.words * kPanel + slot % kPanel;
    for (long w = 0; w < weights.words; ++w) words[w] = column[w * kPanel];
    bf16* out = job.out + n * weights.inputs;
    if (weights.scales) {
      for (long i = 0; i < weights.inputs; ++i)
        wide[i] = int8_t(((const uint8_t*)words.data())[i] - kInt8Offset) * weights.scales[slot];
      convert(wide.data(), weights.inputs, out);
    } else {
      std::memcpy(out, words.data(), weights.inputs * sizeof(bf16));
    }
  }
}
