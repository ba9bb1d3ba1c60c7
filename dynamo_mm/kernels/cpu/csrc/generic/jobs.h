// What Python asks for, and what each instruction set offers. Field order is argument order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

using bf16 = uint16_t;

struct Norm {
  const float* weight;  // null for no norm
  const float* bias;
  float eps;
  bool centered;
};

// In the order of ACTIVATIONS in reference.py, with the gated ones last.
enum Activation { kNone, kGelu, kGeluTanh, kQuickGelu, kSilu, kRelu2, kSwiglu, kGeglu };

// In the order of FORMATS in panels.py. The types of ggml.h are numbered from kBlocks.
enum Format { kFloat, kInt8, kInt4, kFp8, kInt16, kMixedInt8, kFloat12, kBlocks };

constexpr long kMixed = 64;  // MIXED in weight.py

// Panels of [words][2 * lanes], where a word holds neighbouring inputs of one output: two bfloat16
// or int16, four bytes, or eight nibbles of which the low ones come first. In a packed format, each
// group's words follow a head: its float scale, with its zero in place of the lowest byte.
// x86/float12.h and ggml.h describe their own words.
// A gated panel has gates in its first half and ups in its second.
struct Weights {
  const int32_t* panels;
  long format, words, inputs, outputs;
  long group, span, spans;  // inputs are padded to whole spans, and a group is whole spans
  const float* mixing;      // or null
  const int64_t* order;     // or null
  long skipped;             // columns before the first input
};

// What an adapter adds to one layer. Both matrices are panels of bfloat16.
struct LowRank {
  const int32_t *down, *up;  // null where it leaves the layer alone
  const int32_t* starts;     // for each vector of outputs, the first of down's that it reads
  long rank, width;          // how many a vector reads, and how many there are
};

// As in low_rank.py.
struct Selection {
  struct Run {
    long first, end;
    const LowRank* layers;
  };
  long count;
  const Run* runs;
};

struct LinearJob {
  Weights weights;
  const float* bias;
  long activation;
  Norm norm;
  const Selection* selection;  // or null
  long layer;
  const bf16* x;
  long rows;
  void* out;
  bool accumulate, float_out;
  long threads;
  long before, after;  // columns of `out` that belong to other layers

  long panel_outputs(long lanes) const { return activation >= kSwiglu ? lanes : 2 * lanes; }
  long panels(long lanes) const {
    return (weights.outputs + panel_outputs(lanes) - 1) / panel_outputs(lanes);
  }
};

struct RowsJob {
  Weights weights;
  const int64_t* slots;
  long count;
  bf16* out;
};

struct NormJob {
  Norm norm;
  const bf16* x;
  long rows, width;
  bf16* out;
  bool accumulate;
  long threads;
};

// As in batch.py.
struct Reach {
  long window, chunk, start, stop;
  bool two_way;

  long first_key(long position) const {
    const long in_window = window ? position - window + 1 : 0;
    return std::max({start, in_window, chunk ? position - position % chunk : 0});
  }
};

struct AttentionJob {
  long heads, kv_heads, head_dim;
  float scale, soft_cap;
  Norm q_norm, k_norm, v_norm;
  Reach reach;
  bool gated, reads, writes;
  const bf16* qkv;
  const float* rotary;
  long rotary_width;
  bf16* out;
  const int32_t* table;  // AttentionBatch's rows
  long sequences, table_width;
  const int32_t* visible_ends;  // or null
  int8_t* pool;                 // null for dense attention, which is not causal
  bool narrow;                  // the pool has 8 bits, as narrow.h says, and not bfloat16
  long blocks, layers, block_size, layer;
  long threads;
};

// As in experts.py.
struct Routing {
  long experts, chosen;
  bool softmax, normalized, scales_inputs;
  float scale;
  const float *favour, *factors;  // or null
};

struct ExpertsJob {
  Routing routing;
  const Weights *ups, *downs;
  long first, count, activation;
  const bf16* x;
  const float* logits;
  long tokens;
  bf16* out;
  bool accumulate;
  long threads;
};

constexpr long kStateColumns = 5;  // of AttentionBatch's rows, for a pool of states

// As in delta.py.
struct DeltaJob {
  long key_heads, sharing, key_dim, value_dim, conv_kernel;
  const float *taps, *log_rate, *step_bias, *gain;  // taps are [conv_kernel][channels]
  float eps;
  const bf16* x;
  const float* rates;
  bf16* out;
  const int32_t* table;
  long sequences;
  float* states;
  long slots, layers, layer;
  long threads;
};

// As in mamba.py.
struct MambaJob {
  long heads, head_dim, groups, state_size, conv_kernel;
  const float *taps, *conv_bias, *log_rate, *step_bias, *skip, *gain;
  float least_step, most_step, eps;
  const bf16* x;
  bf16* out;
  const int32_t* table;
  long sequences;
  float* states;
  long slots, layers, layer;
  long threads;
};

struct InstructionSet {
  long lanes, longest_span;
  void (*linear)(const LinearJob&);
  void (*rows)(const RowsJob&);
  void (*norm)(const NormJob&);
  void (*attention)(const AttentionJob&);
  void (*experts)(const ExpertsJob&);
  void (*delta)(const DeltaJob&);
  void (*mamba)(const MambaJob&);

  // For a level that adds nothing but integer instructions.
  InstructionSet with_products(long span, decltype(linear) product, decltype(experts) mix) const {
    InstructionSet set = *this;
    set.longest_span = span, set.linear = product, set.experts = mix;
    return set;
  }
};

extern const InstructionSet kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kAvx512Bf16;
extern const InstructionSet kNeon, kNeonDotprod, kNeonI8mm;

struct Offer {
  const char* name;
  const InstructionSet* set;
};

// Those that this processor runs, fastest first. Each architecture's folder defines it.
std::vector<Offer> runnable_sets();
