// Streaming-softmax attention of a tile of queries over one chunk of keys.
//
// Keys and values come in groups of 16 tokens, laid out as the products read them:
//   keys    [width / 2][16 tokens]   words of two neighbouring dimensions
//   values  [8 token pairs][width]   words of two neighbouring tokens
// Chunks start at fixed positions, so a query sums in the same order in prefill and in decode.
#pragma once

#include "tile.h"

constexpr long kGroup = 16;
constexpr long kChunk = 256;

inline void put_key(int32_t* group, long token, const bf16* key, long width) {
  for (long w = 0; w < width / 2; ++w) group[w * kGroup + token] = ((const int32_t*)key)[w];
}

inline void put_value(int32_t* group, long token, const bf16* value, long width) {
  uint32_t* __restrict pair = (uint32_t*)group + token / 2 * width;
  const int shift = token % 2 * 16;
  for (long d = 0; d < width; ++d)
    pair[d] = (pair[d] & (0xffff0000u >> shift)) | uint32_t(value[d]) << shift;
}

struct Chunk {
  const int32_t* keys[kChunk / kGroup];
  const int32_t* values[kChunk / kGroup];
  long head_dim, width;  // width is head_dim in whole groups
  float scale;           // includes log2(e)
  float soft_cap;        // of unscaled scores, or 0
};

// Groups that are about to be needed. Blocks are too scattered for the hardware to guess them, and a
// burst of requests would stall. So a product fetches a line of these for each line that it reads.
struct Upcoming {
  const int32_t* const* groups;
  long count, words;

  // From the group that is being read to the one to fetch. Zero if there is none.
  INLINE long lead(long index, const int32_t* const* reading) const {
    return index < count ? (intptr_t(groups[index]) - intptr_t(reading[index])) / 4 : 0;
  }

  void fetch_from(long index) const {
    for (; index < count; ++index)
      for (long w = 0; w < words; w += 16) __builtin_prefetch(groups[index] + w, 0, 2);
  }
};

// The running state of a tile's rows.
struct Queries {
  const Factor* values;  // [rows][width]
  float* sums;           // [rows][width]
  float* totals;         // [rows][kLanes]
  float* peaks;          // [rows]
};

// Neither product is inlined, since g++ would then move sums out of the registers.
template <int Rows>
__attribute__((noinline))
void score(const Chunk& chunk, const Factor* queries, long count, Upcoming upcoming,
           float* scores) {
  const long words = ceil_div(chunk.head_dim, 2), width = chunk.width;
  for (long start = 0; start < count; start += kPanel) {
    auto column = [&](long token) { return chunk.keys[token / kGroup] + token % kGroup; };
    const int32_t* low = column(start);
    const int32_t* high = start + kLanes < count ? column(start + kLanes) : low;
    const long lead = upcoming.lead(start / kGroup, chunk.keys);
    const long next = start + kGroup < count ? upcoming.lead(start / kGroup + 1, chunk.keys) : 0;
    Tile<Floats, Rows, 2> tile{};
    for (long w = 0; w < words; ++w) {
      if (lead) __builtin_prefetch(low + w * kGroup + lead, 0, 2);
      if (lead && kLanes == 16) __builtin_prefetch(high + w * kGroup + next, 0, 2);
      tile.add_pairs(queries + 2 * w, width, low + w * kGroup, high + w * kGroup);
    }
    tile.write(scores + start, kChunk);
  }
}

template <int Rows, int Vectors>
__attribute__((noinline))
void mix(const Chunk& chunk, const Factor* weights, long count, long dim, Upcoming upcoming,
         float* sums) {
  const long width = chunk.width, pairs = ceil_div(count, 2);
  Tile<Floats, Rows, Vectors> tile;
  tile.read(sums + dim, width);
  for (long group = 0, pair = 0; pair < pairs; ++group) {
    const int32_t* values = chunk.values[group] + dim;
    const long lead = upcoming.lead(group, chunk.values), end = std::min(pairs, pair + kGroup / 2);
    ROLLED for (; pair < end; ++pair, values += width) {
      if (lead) __builtin_prefetch(values + lead, 0, 2);
      if (lead && kLanes * Vectors > 16) __builtin_prefetch(values + lead + kLanes, 0, 2);
      tile.add_pairs(weights + 2 * pair, kChunk, values, values + kLanes);
    }
  }
  tile.write(sums + dim, width);
}

// A row's keys within a chunk.
struct Visible {
  long begin, end;
};

// Turns the visible scores into weights, and the rest up to `count` into zeros.
// Not inlined, so that every tile height rounds through the same instructions.
__attribute__((noinline)) void soften(const Chunk& chunk, const Queries queries, long rows,
                                      const Visible* visible, long count, float* scores,
                                      Factor* weights) {
  const long width = chunk.width;
  const float scale = chunk.scale;
  float peaks[kTileRows];
  for (long r = 0; r < rows; ++r) {
    float* row = scores + r * kChunk;
    const auto [begin, end] = visible[r];
    if (const float cap = chunk.soft_cap)
      for (long i = 0; i < count; i += kLanes)
        store(row + i, times_sigmoid(splat(2 * cap), load(row + i) * (2 / cap)) - cap);
    std::fill_n(row, begin, -INFINITY);
    for (long i = end / kLanes * kLanes; i < round_up(count, kPanel); i += kLanes)
      store(row + i, keep_first(end - i, load(row + i), -INFINITY));
    Floats low = splat(queries.peaks[r]), high = low;
    for (long i = 0; i < count; i += kPanel) {
      low = maximum(low, load(row + i));
      high = maximum(high, load(row + i + kLanes));
    }
    peaks[r] = max_lane(maximum(low, high));
  }
  for (long r = 0; r < rows; ++r) {
    // A row's window may begin in a later chunk.
    const Floats peak = splat(peaks[r] == -INFINITY ? 0.f : peaks[r]);
    const Floats decay = exp2((queries.peaks[r] - peak) * scale);
    float* sums = queries.sums + r * width;
    for (long d = 0; d < width; d += kLanes) store(sums + d, load(sums + d) * decay);
    Floats total = load(queries.totals + r * kLanes) * decay;
    queries.peaks[r] = peaks[r];
    for (long i = r * kChunk; i < r * kChunk + count; i += kPanel) {
      const Floats low = rough_exp2((load(scores + i) - peak) * scale);
      const Floats high = rough_exp2((load(scores + i + kLanes) - peak) * scale);
      total += low + high;
      store(weights + i, low, high);
    }
    store(queries.totals + r * kLanes, total);
  }
}

// `visible` rises from row to row. Each product fetches what the next one will read.
void attend(const Chunk& chunk, const Queries& queries, long rows, const Visible* visible,
            Upcoming values, Upcoming next_keys) {
  const long count = visible[rows - 1].end;
  if (count <= visible[0].begin) return;
  alignas(64) float scores[kTileRows * kChunk];
  alignas(64) Factor weights[kTileRows * kChunk];
  with_rows(rows, [&](auto constant) {
    score<constant>(chunk, queries.values, count, values, scores);
    soften(chunk, queries, rows, visible, count, scores, weights);
    long dim = 0;
    for (; dim + kPanel <= chunk.width; dim += kPanel)
      mix<constant, 2>(chunk, weights, count, dim, next_keys, queries.sums);
    if (dim < chunk.width) mix<constant, 1>(chunk, weights, count, dim, next_keys, queries.sums);
  });
  values.fetch_from(ceil_div(count, kGroup)), next_keys.fetch_from(count / kGroup);
}
