// The dot product of four signed bytes by four.
#pragma once

#include "levels.h"

// In assembly, because older compilers hide the intrinsic unless a whole file may use it.
#define SDOT(sum, levels, inputs, word) \
  asm("sdot %0.4s, %1.16b, %2.4b[" #word "]" : "+w"(sum) : "w"(levels), "w"(inputs))

INLINE void add_row(Words (&sums)[2], Words inputs, const Columns& columns) {
  UNROLLED for (int v = 0; v < 2; ++v) {
    Words sum = sums[v];
    SDOT(sum, columns[0][v], inputs, 0);
    SDOT(sum, columns[1][v], inputs, 1);
    SDOT(sum, columns[2][v], inputs, 2);
    SDOT(sum, columns[3][v], inputs, 3);
    sums[v] = sum;
  }
}
