// Reads the blocks of a GGUF file from a panel, a vector of outputs at a time.
//
// A panel holds the file's own words, in units: one block of 256 weights, or the heads of two
// blocks of 32 and then their bodies. A weight is `(level - kZero) * scale + offset`.
#pragma once

#include "products.h"

// The float16 in each word's low half. No step meets a subnormal, which would be slow.
inline Floats half_value(Words bits) {
  const Floats normal = Floats((bits << 13 & 0x0fffe000) + (112 << 23));
  const Floats subnormal = dot(splat(-0x1p-14f), normal, splat(2.f));
  return Floats(Words(subnormal < normal ? subnormal : normal) | (bits << 16 & INT32_MIN));
}

// In each byte, `count` bits from bit `from` moved to bit `to`, and the rest cleared.
INLINE Words moved(Words bytes, int from, int count, int to = 0) {
  return (from < to ? bytes << (to - from) : bytes >> (from - to)) &
         0x01010101 * (((1 << count) - 1) << to);
}

INLINE Words translated(const int8_t (&values)[16], int zero, Words nibbles) {
  Words table;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
    uint32_t word = 0;
    UNROLLED for (int b = 0; b < 4; ++b) word |= uint32_t(values[lane % 4 * 4 + b] + zero) << 8 * b;
    table[lane] = word;
  }
  return look_up(table, nibbles);
}

// `Steps` words of levels share a scale. Levels are below 64, unless `Zero` is 128.
template <int Steps, int Zero, bool HasOffset, int Groups, int WordCount>
struct Unit {
  static constexpr int kSteps = Steps, kZero = Zero, kGroups = Groups, kWords = WordCount;
  static constexpr bool kHasOffset = HasOffset;
  const int32_t* words;

  INLINE Words word(int index) const { return load(words + index * kPanel); }
  INLINE Words nibbles(int first, int step) const {
    return moved(word(first + step % 4), step / 4 * 4, 4);
  }
};

// Q4_0, Q4_1, Q5_0 and Q5_1. Packing has moved each fifth bit into the byte of its nibble.
template <bool Five, bool Offset>
struct Plain : Unit<8, Five ? 16 : Offset ? 0 : 8, Offset, 2, 9 + 2 * Five + Offset> {
  INLINE Floats scale(int g) const {
    return half_value(Offset ? this->word(g) : this->word(0) >> 16 * g);
  }
  INLINE Floats offset(int g) const {
    const Floats least = half_value(this->word(g) >> 16);
    return Five ? dot(least, scale(g), splat(16.f)) : least;
  }
  INLINE Words levels(int g, int step) const {
    const int body = 1 + Offset + g * (4 + Five);
    const Words low = this->nibbles(body + Five, step);
    return Five ? low | moved(this->word(body), step, 1, 4) : low;
  }
};

struct Q8 : Unit<8, 128, false, 2, 17> {
  INLINE Floats scale(int g) const { return half_value(word(0) >> 16 * g); }
  INLINE Words levels(int g, int step) const { return word(1 + 8 * g + step) ^ ~0x7f7f7f7f; }
};

// Q4_K and Q5_K.
template <bool Five>
struct K : Unit<8, Five ? 16 : 0, true, 8, Five ? 44 : 36> {
  INLINE Floats factor(int g, int which) const {
    const Words first = this->word(1 + which);
    const Words bytes = g < 4 ? first : moved(this->word(3), 4 * which, 4) | moved(first, 6, 2, 4);
    return as_floats(bytes >> g % 4 * 8 & 63);
  }
  INLINE Floats scale(int g) const { return half_value(this->word(0)) * factor(g, 0); }
  INLINE Floats offset(int g) const {
    const Floats least = -half_value(this->word(0) >> 16) * factor(g, 1);
    return Five ? dot(least, scale(g), splat(16.f)) : least;
  }
  INLINE Words levels(int g, int step) const {
    const Words low = moved(this->word(4 + 8 * Five + g / 2 * 8 + step), g % 2 * 4, 4);
    return Five ? low | moved(this->word(4 + step), g, 1, 4) : low;
  }
};

// Packing has put its words in their order of use: the scales, then each half's top and low bits.
struct Q6K : Unit<4, 32, false, 16, 53> {
  INLINE Floats scale(int g) const {
    return half_value(word(0)) * as_floats(word(1 + g / 4) << (24 - g % 4 * 8) >> 24);
  }
  INLINE Words levels(int g, int step) const {
    const int half = 5 + g / 8 * 24, at = g % 8 * 4 + step;
    return moved(word(half + 8 + at % 16), at / 16 * 4, 4) |
           moved(word(half + at % 8), at / 8 * 2, 2, 4);
  }
};

constexpr int8_t kNonlinear[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
constexpr int8_t kFp4[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

struct Iq4Nl : Unit<8, 128, false, 2, 9> {
  INLINE Floats scale(int g) const { return half_value(word(0) >> 16 * g); }
  INLINE Words levels(int g, int step) const {
    return translated(kNonlinear, kZero, nibbles(1 + 4 * g, step));
  }
};

struct Iq4Xs : Unit<8, 128, false, 8, 34> {
  INLINE Floats scale(int g) const {
    const Words factor = (word(1) >> 4 * g & 15) | (word(0) >> (12 + 2 * g) & 48);
    return half_value(word(0)) * as_floats(factor - 32);
  }
  INLINE Words levels(int g, int step) const {
    return translated(kNonlinear, kZero, nibbles(2 + 4 * g, step));
  }
};

// Its head is padded to two bytes.
struct Mxfp4 : Unit<8, 16, false, 2, 9> {
  INLINE Floats scale(int g) const {
    const Words exponent = word(0) >> 16 * g & 255;
    return Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
  INLINE Words levels(int g, int step) const {
    return translated(kFp4, kZero, nibbles(1 + 4 * g, step));
  }
};

// Calls `body` with a value of the format's reader, in the order of BLOCK_TYPES in ggml.py.
template <class Body>
INLINE void with_reader(long format, Body&& body) {
  switch (format - kBlocks) {
    case 0: return body(Plain<false, false>{});
    case 1: return body(Plain<false, true>{});
    case 2: return body(Plain<true, false>{});
    case 3: return body(Plain<true, true>{});
    case 4: return body(Q8{});
    case 5: return body(K<false>{});
    case 6: return body(K<true>{});
    case 7: return body(Q6K{});
    case 8: return body(Iq4Nl{});
    case 9: return body(Iq4Xs{});
    case 10: return body(Mxfp4{});
  }
}
