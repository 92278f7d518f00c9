// As much of CUDA's half precision as CuPy's float16 needs. It takes g++ 12 or newer.
#pragma once

struct __half_raw { unsigned short x; };

struct half {
  _Float16 value;
  half() = default;
  template <class T> half(T number) : value(number) {}
  half(__half_raw raw) : value(__builtin_bit_cast(_Float16, raw.x)) {}
  operator __half_raw() const { return {__builtin_bit_cast(unsigned short, value)}; }
  operator float() const { return value; }
};

inline unsigned short __half_as_ushort(half h) { return __half_raw(h).x; }
inline half __ushort_as_half(unsigned short bits) { return __half_raw{bits}; }

#define RIG_HALF_COMPARISON(name, sign) \
  inline bool name(half a, half b) { return a.value sign b.value; }
RIG_HALF_COMPARISON(__heq, ==) RIG_HALF_COMPARISON(__hneu, !=) RIG_HALF_COMPARISON(__hlt, <)
RIG_HALF_COMPARISON(__hle, <=) RIG_HALF_COMPARISON(__hgt, >) RIG_HALF_COMPARISON(__hge, >=)
