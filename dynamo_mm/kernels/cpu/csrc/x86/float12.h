// bfloat16 weights in 12 bits, with no loss. Decoding waits for memory, and exponents hardly differ.
//
// A unit is three words for eight inputs. Two have the low bytes, and the third a nibble for each
// high byte: the sign, and how far the rest lies above the output's base. A panel has patches for
// the few high bytes that lie below their base, then a word of bases, and then its units.
// Each 16 bytes have one pair of inputs for four outputs, and then the next pair.
#pragma once

#include "products.h"

// In the order of their units, and ended by one that has none.
struct Patch {
  uint8_t high_byte, place;
  uint16_t unit;
};

// Calls `use(column)` for each unit, where `column(pair, vector)` gives words of bfloat16.
template <class Use>
INLINE void each_unit(const int32_t* panel, const Weights& weights, Use use) {
  constexpr long kUnit = 3 * kPanel;
  const Words signs = Words(_mm512_set4_epi32(0x87868584, 0x83828180, 0x07060504, 0x03020100));
  const Patch* patch = (const Patch*)panel;
  const int32_t* const end = panel + weights.words * kPanel;
  const int32_t* const first = end - weights.inputs / 8 * kUnit;
  const Words bases[] = {load(first - kPanel), load(first - kLanes)};
  const int32_t* patched = first + patch->unit * kUnit;
  ROLLED for (const int32_t* unit = first; unit < end; unit += kUnit) {
    Words highs[4];
    UNROLLED for (int v = 0; v < 2; ++v) {
      Words nibbles = load(unit + 2 * kPanel + v * kLanes);
      asm("" : "+v"(nibbles));  // or g++ keeps it on the stack
      highs[v] = bases[v] + look_up(signs, nibbles & kNibbles);
      highs[2 + v] = bases[v] + look_up(signs, nibbles >> 4 & kNibbles);
    }
    if (unit == patched) [[unlikely]] {
      alignas(64) uint8_t bytes[sizeof highs];
      UNROLLED for (int i = 0; i < 4; ++i) ((Words*)bytes)[i] = highs[i];
      for (; unit == patched; patched = first + (++patch)->unit * kUnit)
        bytes[patch->place] = patch->high_byte;
      UNROLLED for (int i = 0; i < 4; ++i) highs[i] = ((Words*)bytes)[i];
    }
    use([&](int pair, int v) INLINED {
      const int i = pair / 2 * 2 + v;
      const __m512i low = __m512i(load(unit + i * kLanes)), high = __m512i(highs[i]);
      return Words(pair % 2 ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high));
    });
  }
}

template <class>
const int32_t* widen_float12(const int32_t* panel, const Weights& weights) {
  int32_t *const wide = widened_panel(weights.inputs / 2), *out = wide;
  each_unit(panel, weights, [&](auto column) INLINED {
    UNROLLED for (int i = 0; i < 8; ++i, out += kLanes) *(Words*)out = column(i / 2, i % 2);
  });
  return wide;
}

template <int Rows, int Lines>
__attribute__((noinline))
void multiply_float12(const int32_t* x, long stride, const int32_t* panel, const Weights& weights,
                      const char* ahead, int32_t* wide, float* out) {
  Tile<Floats, Rows, 2> tile{};
  if (Lines == kUnitLines)  // for the words before its units
    for (long i = weights.inputs / 8 * 6; i < 2 * weights.words; ++i, ahead += 64)
      __builtin_prefetch(ahead, 0, 2);
  each_unit(panel, weights, [&](auto column) INLINED {
    asm("" : "+r"(x));  // or g++ advances a pointer for each row
    UNROLLED for (int line = 0; line < Lines; ++line, ahead += 64) __builtin_prefetch(ahead, 0, 2);
    UNROLLED for (int pair = 0; pair < 4; ++pair) {
      const Words columns[] = {column(pair, 0), column(pair, 1)};
      if (Lines == 1) store((float*)wide, Floats(columns[0]), Floats(columns[1])), wide += kPanel;
      tile.add(x++, stride, columns, [](Floats sum, Words inputs, Words weights) {
        asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
        return sum;
      });
    }
  });
  tile.write(out, kPanel);
}
