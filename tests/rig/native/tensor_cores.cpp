// A product of float16 values as Hopper's tensor cores round it. In each run of 16 terms, the terms
// and the accumulator are aligned to the largest of them with 26 bits and truncated towards zero.
// Their exact sum is then truncated to float32.
#pragma GCC optimize("O3")
#include <cstdint>

namespace {
constexpr int RUN_TERMS = 16, LANES = 8;
using Floats = float __attribute__((vector_size(4 * LANES), aligned(4)));
using Integers = int32_t __attribute__((vector_size(4 * LANES), aligned(4)));
constexpr int32_t EXPONENT_MASK = 0x7f800000, EXPONENT_ONE = 1 << 23;

#define EXPONENT_BITS(values) ((Integers)(values) & EXPONENT_MASK)
}  // namespace

// `left` is (row_count, depth), and `right` is in panels: (column_count / LANES, depth, LANES).
// `depth` is a multiple of RUN_TERMS, and all values are finite.
extern "C" void rig_multiply_truncating(const float* left, const float* right, float* products,
                                        long row_count, long column_count, long depth) {
  for (long column = 0; column < column_count; column += LANES)
    for (long row = 0; row < row_count; row++) {
      Floats sums = {};
      for (long first = 0; first < depth; first += RUN_TERMS) {
        Floats terms[RUN_TERMS];
        Integers exponent = EXPONENT_BITS(sums);
        exponent = exponent > 60 * EXPONENT_ONE ? exponent : 60 * EXPONENT_ONE;  // all may be zero
        for (int k = 0; k < RUN_TERMS; k++) {
          terms[k] = left[row * depth + first + k] *
                     *reinterpret_cast<const Floats*>(right + column * depth + (first + k) * LANES);
          exponent = EXPONENT_BITS(terms[k]) > exponent ? EXPONENT_BITS(terms[k]) : exponent;
        }
        const Floats unit = (Floats)(exponent - 25 * EXPONENT_ONE), inverse_unit = 1 / unit;
        Integers total = __builtin_convertvector(sums * inverse_unit, Integers);
        for (const Floats& term : terms)
          total += __builtin_convertvector(term * inverse_unit, Integers);
        // Where the conversion rounds away from zero, the previous float is the truncated one.
        const Floats rounded = __builtin_convertvector(total, Floats);
        const Integers restored = __builtin_convertvector(rounded, Integers);
        const Integers is_beyond = total > 0 ? restored > total : restored < total;
        sums = (Floats)((Integers)rounded + is_beyond) * unit;
      }
      *reinterpret_cast<Floats*>(products + row * column_count + column) = sums;
    }
}
