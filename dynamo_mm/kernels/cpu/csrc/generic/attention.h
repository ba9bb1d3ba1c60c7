// Paged and dense attention: head preparation, the KV pool's layout, and the division of work.
//
// Where block size and head_dim are whole groups, a pool cell holds flash.h's groups and is read
// in place. Other cells are token-major, and like dense inputs are regrouped into scratch.
// A narrow pool's groups are widened a chunk at a time.
#pragma once

#include "narrow.h"

// Queries that share one pass over the keys. A row is one token of one head.
constexpr long kTaskRows = 96;
constexpr long kWriteTokens = 4 * kGroup;

struct Sequence {
  int32_t first_token, query_len, context_len, blocks[];

  long past() const { return context_len - query_len; }
};

struct Span {
  const Sequence* sequence;
  long kv_head, begin, end;
};

class AttentionWorker {
 public:
  explicit AttentionWorker(const AttentionJob& job)
      : job_(job),
        width_(round_up(job.head_dim, kGroup)),
        sharing_(job.heads / job.kv_heads),
        query_slots_(job.reads * (1 + job.gated) * job.heads),
        row_bytes_(job.narrow ? job.head_dim + kScaleBytes : job.head_dim * sizeof(bf16)),
        in_place_(job.pool && job.block_size % kGroup == 0 && width_ == job.head_dim) {}

  // Stores the keys and values of a span of positions.
  void write(const Span& span) {
    for (long position = span.begin; position < span.end; ++position) {
      const long token = span.sequence->first_token + position - span.sequence->past();
      put(span, false, position, key(token, span.kv_head));
      put(span, true, position, value(token, span.kv_head));
    }
  }

  // Computes a span of rows. `next` is the one that this thread will probably take after it.
  void read(const Span& span, const Span* next) {
    static thread_local Scratch<Factor> factors;
    static thread_local Scratch<float> state;
    const Sequence& sequence = *span.sequence;
    const long rows = span.end - span.begin, floats = rows * (width_ + kLanes);
    Factor* queries = factors.get(rows * width_);
    float *sums = state.get(floats + rows), *totals = sums + rows * width_, *peaks = sums + floats;
    std::fill_n(sums, floats, 0.f);
    std::fill_n(peaks, rows, -INFINITY);

    long tokens[kTaskRows], heads[kTaskRows], firsts[kTaskRows], limits[kTaskRows];
    for (long r = 0; r < rows; ++r) {
      const long offset = (span.begin + r) / sharing_;
      tokens[r] = sequence.first_token + offset;
      heads[r] = span.kv_head * sharing_ + (span.begin + r) % sharing_;
      firsts[r] = job_.reach.first_key(sequence.past() + offset);
      limits[r] = limit(sequence, offset);
      const bf16* query = prepare(tokens[r], heads[r] * (1 + job_.gated), job_.q_norm, true);
      convert(query, width_, queries + r * width_);
    }
    if (!in_place_) regroup(span);
    else if (next && job_.writes) {  // where it will put its last value
      const int8_t* pair = slot(*next, 1, (next->sequence->context_len - 1) & ~1);
      for (long at = 0; at < 2 * row_bytes_; at += 64) __builtin_prefetch(pair + at);
    }

    // Skipping whole panels of unseen keys leaves every sum as it was.
    const long last = limits[rows - 1], unit = std::max(kPanel, kGroup);
    for (long start = firsts[0] / unit * unit, end; start < last; start = end) {
      end = std::min(last, round_up(start + 1, kChunk));
      const Chunk chunk = locate(span, start, end - start);
      const int32_t* next_groups[2][kChunk / kGroup];
      auto following = [&](long is_value) {
        const int32_t** groups = next_groups[is_value];
        Upcoming upcoming{groups, 0, kGroup * row_bytes_ / 4};
        if (!in_place_) return upcoming;
        if (end < last) upcoming.count = find_groups(span, is_value, end, groups);
        else if (next) upcoming.count = find_groups(*next, is_value, first_group(*next), groups);
        return upcoming;
      };
      Upcoming values{chunk.values, in_place_ * ceil_div(end - start, kGroup), group_words()};
      Upcoming next_keys = following(0);
      if (job_.narrow) values = following(1);  // widening has read this chunk's
      Visible visible[kTaskRows];
      for (long r = 0; r < rows; ++r)
        visible[r] = {std::clamp(firsts[r], start, end) - start,
                      std::clamp(limits[r], start, end) - start};
      for (long r = 0; r < rows; r += kTileRows, values.count = next_keys.count = 0)
        attend(chunk, {queries + r * width_, sums + r * width_, totals + r * kLanes, peaks + r},
               std::min(kTileRows, rows - r), visible + r, values, next_keys);
    }

    for (long r = 0; r < rows; ++r) {
      const float inverse = 1 / sum_lanes(load(totals + r * kLanes));
      bf16* out = job_.out + (tokens[r] * job_.heads + heads[r]) * job_.head_dim;
      for (long d = 0; d < job_.head_dim; d += kLanes) {
        const long count = job_.head_dim - d;
        Floats y = load(sums + r * width_ + d) * inverse;
        if (job_.gated) y = times_sigmoid(y, load(head(tokens[r], 2 * heads[r] + 1) + d, count));
        store(out + d, y, count);
      }
    }
  }

 private:
  // A token's row has its queries, each perhaps with its gates, then its keys, then its values.
  const bf16* head(long token, long index) const {
    const long slots = query_slots_ + job_.writes * 2 * job_.kv_heads;
    return job_.qkv + (token * slots + index) * job_.head_dim;
  }

  const bf16* key(long token, long kv_head) const {
    return prepare(token, query_slots_ + kv_head, job_.k_norm, true);
  }

  const bf16* value(long token, long kv_head) const {
    return prepare(token, query_slots_ + job_.kv_heads + kv_head, job_.v_norm, false);
  }

  long last_key(const Sequence& sequence) const {
    return job_.reach.stop ? job_.reach.stop : sequence.context_len;
  }

  long limit(const Sequence& sequence, long offset) const {
    if (!job_.pool || job_.reach.stop) return last_key(sequence);
    const long causal = sequence.past() + offset + 1;
    if (!job_.reach.two_way || !job_.visible_ends) return causal;
    const long end = job_.visible_ends[sequence.first_token + offset];
    return std::clamp<long>(end, causal, sequence.context_len);
  }

  // The blocks before the first key that any of a sequence's queries sees may have been freed.
  long first_key(const Span& span) const { return job_.reach.first_key(span.sequence->past()); }
  long first_group(const Span& span) const { return first_key(span) / kGroup * kGroup; }

  int8_t* slot(const Span& span, long is_value, long position) const {
    const long block = span.sequence->blocks[position / job_.block_size];
    const long cell =
        ((block * job_.layers + job_.layer) * 2 + is_value) * job_.kv_heads + span.kv_head;
    return job_.pool + (cell * job_.block_size + position % job_.block_size) * row_bytes_;
  }

  void put(const Span& span, bool is_value, long position, const bf16* row) const {
    const long dim = job_.head_dim, within = in_place_ ? position % kGroup : 0;
    int8_t* place = slot(span, is_value, position - within);
    if (job_.narrow) {
      static thread_local Scratch<int8_t> scratch;
      int8_t* levels = scratch.get(width_);
      const float scale = round_row(row, width_, levels);
      if (in_place_) put_levels(place, is_value, within, levels, dim);
      else std::copy_n(levels, dim, place);
      int8_t* scales = place + (in_place_ ? kGroup : 1) * dim;
      std::memcpy(scales + within * kScaleBytes, &scale, kScaleBytes);
    } else if (in_place_) {
      (is_value ? put_value : put_key)((int32_t*)place, within, row, dim);
    } else {
      std::memcpy(place, row, row_bytes_);
    }
  }

  // A head after its norm and rotary, padded with zeros. Valid until the next call.
  __attribute__((noinline)) const bf16* prepare(long token, long index, const Norm& norm,
                                                bool turns) const {
    const long dim = job_.head_dim, half = turns ? job_.rotary_width / 2 : 0;
    // A head's tokens lie too far apart for the hardware to guess. A short text has only few.
    for (long d = 0; d < dim; d += 32) {
      __builtin_prefetch(head(token + kGroup, index) + d);
      __builtin_prefetch(head(token, index + 1) + d, 0, 2);
    }
    if (!norm.weight && !half && dim == width_) return head(token, index);
    static thread_local Scratch<float> scratch;
    float* wide = scratch.get(2 * width_);
    bf16* out = (bf16*)(wide + width_);
    std::fill(out + dim, out + width_, 0);
    normalize(norm, head(token, index), dim, wide);
    convert(wide + 2 * half, dim - 2 * half, out + 2 * half);
    const float* angles = job_.rotary + token * 2 * half;
    for (long i = 0; i < half; i += kLanes) {
      const long count = half - i;
      const Floats cos = load(angles + i, count), sin = load(angles + half + i, count);
      const Floats low = load(wide + i, count), high = load(wide + half + i, count);
      store(out + i, low * cos - high * sin, count);
      store(out + half + i, high * cos + low * sin, count);
    }
    return out;
  }

  void regroup(const Span& span) {
    if (span.sequence == regrouped_.sequence && span.kv_head == regrouped_.kv_head) return;
    static thread_local Scratch<int32_t> scratch;
    const long base = first_group(span), first = first_key(span), last = last_key(*span.sequence);
    groups_ = scratch.get(round_up(last - base, kGroup) * width_);
    std::vector<bf16> padded(width_);
    auto stored = [&](long is_value, long position) {
      if (position < first) return padded.data();
      if (job_.narrow) widen_row(slot(span, is_value, position), job_.head_dim, padded.data());
      else std::memcpy(padded.data(), slot(span, is_value, position), row_bytes_);
      return padded.data();
    };
    for (long position = base; position < last; ++position) {
      const long token = span.sequence->first_token + position, within = position % kGroup;
      int32_t* keys = groups_ + (position - within - base) * width_;
      put_key(keys, within, job_.pool ? stored(0, position) : key(token, span.kv_head), width_);
      put_value(keys + group_words(), within,
                job_.pool ? stored(1, position) : value(token, span.kv_head), width_);
    }
    regrouped_ = span;
  }

  // The keys or values of the chunk that begins at `start`. Returns the number of groups.
  long find_groups(const Span& span, long is_value, long start, const int32_t** groups) const {
    const long count = ceil_div(std::min(kChunk, last_key(*span.sequence) - start), kGroup);
    const long base = first_group(span);
    static thread_local Scratch<int32_t> zeros;
    for (long g = 0; g < count; ++g) {
      const long position = start + g * kGroup;
      if (position < base) groups[g] = zeros.get(group_words());
      else if (in_place_) groups[g] = (const int32_t*)slot(span, is_value, position);
      else groups[g] = groups_ + (position - base) * width_ + is_value * group_words();
    }
    return count;
  }

  Chunk locate(const Span& span, long start, long count) const {
    Chunk chunk;
    chunk.head_dim = job_.head_dim, chunk.width = width_, chunk.scale = job_.scale * kLog2E;
    chunk.soft_cap = job_.soft_cap / job_.scale;
    const long groups = ceil_div(count, kGroup);
    find_groups(span, 0, start, chunk.keys);
    find_groups(span, 1, start, chunk.values);
    if (job_.narrow && in_place_) {
      static thread_local Scratch<int32_t> scratch;
      int32_t* wide = scratch.get(2 * groups * group_words());
      for (const int32_t** list : {chunk.keys, chunk.values})
        for (long g = 0; g < groups; ++g, wide += group_words())
          widen_group(list[g], list == chunk.values, width_, wide), list[g] = wide;
    }
    // An odd last value shares its words with an unwritten slot, and zero times NaN is NaN.
    if (count % 2) {
      static thread_local Scratch<int32_t> scratch;
      int32_t* tail = scratch.get(group_words());
      const long last = count % kGroup / 2 * width_;
      std::copy_n(chunk.values[groups - 1], last + width_, tail);
      for (long d = 0; d < width_; ++d) tail[last + d] &= 0xffff;
      chunk.values[groups - 1] = tail;
    }
    return chunk;
  }

  long group_words() const { return kGroup * width_ / 2; }

  const AttentionJob& job_;
  const long width_, sharing_, query_slots_, row_bytes_;
  const bool in_place_;
  Span regrouped_{};
  int32_t* groups_ = nullptr;
};

void attention(const AttentionJob& job) {
  const long sharing = job.heads / job.kv_heads;
  // A task that has all of a head's queries writes their keys itself, which spares decode a pass.
  auto writes_its_own = [&](const Sequence* s) {
    return job.reads && s->query_len * sharing <= kTaskRows;
  };
  const bool stores = job.pool && job.writes;
  std::vector<Span> writes, reads;
  for (long i = 0; i < job.sequences; ++i) {
    const auto* s = (const Sequence*)(job.table + i * job.table_width);
    const long rows = s->query_len * sharing, length = s->context_len, dim = job.head_dim;
    if (length == 0) {
      const long width = job.reads * job.heads * dim;
      std::fill_n(job.out + s->first_token * width, s->query_len * width, 0);
      continue;
    }
    for (long head = 0; head < job.kv_heads; ++head)
      for (long row = 0; job.reads && row < rows; row += kTaskRows)
        reads.push_back({s, head, row, std::min(rows, row + kTaskRows)});
    // Cut at fixed positions, so that two threads never share a word of values. In their order, or
    // all threads would wait for the same new page.
    if (stores && !writes_its_own(s))
      for (long at = s->past(); at < length; at = writes.back().end)
        for (long head = 0; head < job.kv_heads; ++head)
          writes.push_back({s, head, at, std::min(length, round_up(at + 1, kWriteTokens))});
  }
  AttentionWorker worker(job);
  parallel_for(writes.size(), job.threads, [&](long task) { worker.write(writes[task]); });
  parallel_for(reads.size(), job.threads, [&, worker](long task) mutable {
    const Span& span = reads[task];
    const Sequence* s = span.sequence;
    if (stores && writes_its_own(s)) worker.write({s, span.kv_head, s->past(), s->context_len});
    worker.read(span, &span == &reads.back() ? nullptr : &span + 1);
  });
}
