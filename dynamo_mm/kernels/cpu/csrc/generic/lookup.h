// Reads single outputs' weights back out of the panels, for a tied embedding table.
#pragma once

#include "inputs.h"

inline float packed_value(const Weights& weights, const int32_t* column, long input) {
  const long per_word = levels_per_word(weights.format), within = input % weights.group;
  const int32_t* head = column + input / weights.group * (1 + weights.group / per_word) * kPanel;
  const int32_t word = head[(1 + within / per_word) * kPanel];
  const int byte = word >> within % 4 * 8 & 0xff;
  const float scale = scale_of(splat(*head))[0];
  if (weights.format == kInt16) return int16_t(word >> within % 2 * 16) * scale;
  if (weights.format == kFp8) return fp8_value(splat(byte) << 24)[0] * scale;
  return ((weights.format == kInt4 ? byte >> (within & 4) & 15 : byte) - (*head & 0xff)) * scale;
}

template <class Reader>
float unpacked_value(const int32_t* column, long input) {
  const long word = input / 4;
  const int32_t* head = column + word / Reader::kSteps * UnpackedOf<Reader>::kWords * kPanel;
  const int32_t levels = head[(1 + Reader::kHasOffset + word % Reader::kSteps) * kPanel];
  const float value = ((levels >> input % 4 * 8 & 0xff) - Reader::kZero) * *(const float*)head;
  return Reader::kHasOffset ? value + *(const float*)(head + kPanel) : value;
}

void read_rows(const RowsJob& job) {
  const Weights& weights = job.weights;
  const long inputs = weights.inputs;
  std::vector<float> row(inputs);
  for (long n = 0; n < job.count; ++n) {
    const long slot = job.slots[n];
    const int32_t* column = weights.panels + slot / kPanel * weights.words * kPanel + slot % kPanel;
    bf16* out = job.out + n * inputs;
    if constexpr (kHasFloat12)
      if (weights.format == kFloat12)
        column = widen_float12(column - slot % kPanel, weights) + slot % kPanel;
    if (weights.format == kFloat || weights.format == kFloat12) {
      for (long i = 0; i < inputs; ++i) out[i] = column[i / 2 * kPanel] >> i % 2 * 16;
      continue;
    }
    auto read = [&](auto&& value) {
      for (long i = 0; i < inputs; ++i)
        row[weights.order ? weights.order[i] : i] = value(weights.skipped + i);
    };
    if (weights.format < kBlocks) read([&](long i) { return packed_value(weights, column, i); });
    with_reader(weights.format, [&]<class Reader>(Reader) {
      const int32_t* plain = unpack<Reader>(column - slot % kPanel, weights.spans) + slot % kPanel;
      read([&](long i) { return unpacked_value<Reader>(plain, i); });
    });
    if (weights.mixing) {
      hadamard(row.data(), inputs);
      for (long i = 0; i < inputs; ++i) row[i] *= weights.mixing[i];
    }
    convert(row.data(), inputs, out);
  }
}
