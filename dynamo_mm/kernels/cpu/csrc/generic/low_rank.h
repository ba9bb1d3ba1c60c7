// Adapters' updates to a linear layer. A row's inputs are first reduced to a few values, which
// each panel then expands. Like the layer's own, these sums do not depend on the other rows.
#pragma once

#include "products.h"

struct Reduced {
  const LowRank* update;  // or null
  float* values;
};

// One for each row, valid until the next call. Null if no row has an update.
inline const Reduced* reduce(const LinearJob& job) {
  if (!job.selection || !job.selection->count) return nullptr;
  struct Task {
    long first, count;
    const LowRank* update;
  };
  std::vector<Task> tasks;
  long width = 0;
  for (long i = 0; i < job.selection->count; ++i) {
    const Selection::Run& run = job.selection->runs[i];
    const LowRank* update = run.layers + job.layer;
    const long end = update->down ? std::min(run.end, job.rows) : 0;
    for (long row = run.first; row < end; row += kTileRows)
      tasks.push_back({row, std::min(kTileRows, end - row), update});
    width = std::max(width, update->width);
  }
  if (tasks.empty()) return nullptr;
  static thread_local Scratch<Reduced> row_scratch;
  static thread_local Scratch<float> value_scratch;
  Reduced* reduced = row_scratch.get(job.rows);
  float* values = value_scratch.get(job.rows * width);
  std::fill_n(reduced, job.rows, Reduced{});
  parallel_for(tasks.size(), job.threads, [&](long index) {
    const Task& task = tasks[index];
    const long inputs = job.weights.inputs, pairs = ceil_div(inputs, 2);
    const long stride = round_up(pairs * sizeof(Factor) / 2, 16);
    static thread_local Scratch<int32_t> scratch;
    int32_t* x = scratch.get(kTileRows * stride);
    for (long r = 0; r < task.count; ++r) {
      Factor* row = (Factor*)(x + r * stride);
      row[2 * pairs - 1] = 0;
      normalize(job.norm, job.x + (task.first + r) * inputs, inputs, row);
      reduced[task.first + r] = {task.update, values + (task.first + r) * width};
    }
    alignas(64) float sums[kTileRows * kPanel];
    for (long column = 0; column < task.update->width; column += kPanel) {
      const int32_t* panel = task.update->down + column * pairs;
      with_rows(task.count, [&](auto rows) {
        multiply_floats<rows>(x, stride, panel, pairs, {(const char*)panel + 2048, 2 * kPanel}, sums);
      });
      for (long r = 0; r < task.count; ++r)
        std::copy_n(sums + r * kPanel, kPanel, reduced[task.first + r].values + column);
    }
  });
  return reduced;
}

// Adds one row's update to its sums for a panel.
__attribute__((noinline)) void expand(const Reduced& row, long panel, float* sums) {
  const long pairs = row.update->rank / 2;
  const int32_t* words = row.update->up + panel * pairs * kPanel;
  const float* values[] = {row.values + row.update->starts[2 * panel],
                           row.values + row.update->starts[2 * panel + 1]};
  Floats even[2] = {}, odd[2] = {};
  for (long pair = 0; pair < pairs; ++pair, words += kPanel)
    UNROLLED for (int v = 0; v < 2; ++v) {
      if (v == 0 || kLanes == 16) __builtin_prefetch(words + v * kLanes + pairs * kPanel, 0, 2);
      const Words both = load(words + v * kLanes);
      even[v] = dot(even[v], splat(values[v][2 * pair]), Floats(both << 16));
      odd[v] = dot(odd[v], splat(values[v][2 * pair + 1]), Floats(both & ~0xffff));
    }
  UNROLLED for (int v = 0; v < 2; ++v)
    store(sums + v * kLanes, load(sums + v * kLanes) + (even[v] + odd[v]));
}
