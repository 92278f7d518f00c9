// CUDA's built-ins for g++. As under NVRTC, there is no standard library.
#pragma once
#include <initializer_list>

#include "device.h"

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __CUDACC_VER_MAJOR__ 12
#define __CUDA_ARCH__ 900
#define __global__ static
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ __align__(16) static  // blocks run one at a time
#define threadIdx rig::context.thread
#define blockIdx rig::context.block
#define blockDim rig::context.block_size
#define gridDim rig::context.grid_size
#define assert(condition) ((condition) ? (void)0 : __builtin_trap())
#define memcpy __builtin_memcpy
#define memset __builtin_memset
#define printf __builtin_printf
#define NULL __null

using size_t = unsigned long;
using ptrdiff_t = long;
constexpr int warpSize = 32;
struct alignas(8) float2 { float x, y; };
struct alignas(16) double2 { double x, y; };

// Mathematics

#define RIG_UNARY(name)                                            \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline float name(float x) { return __builtin_##name##f(x); }    \
  inline double name(double x) { return __builtin_##name(x); }
#define RIG_BINARY(name)                                                       \
  inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }    \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
#define RIG_TEST(name)                                      \
  inline bool name(float x) { return __builtin_##name(x); } \
  inline bool name(double x) { return __builtin_##name(x); }
#define RIG_ORDER(T)                                \
  inline T min(T a, T b) { return b < a ? b : a; } \
  inline T max(T a, T b) { return a < b ? b : a; }

// A namespace keeps these from overriding the C library's symbols, which they call.
inline namespace rig_math {
RIG_UNARY(acos) RIG_UNARY(acosh) RIG_UNARY(asin) RIG_UNARY(asinh) RIG_UNARY(atan) RIG_UNARY(atanh)
RIG_UNARY(cbrt) RIG_UNARY(ceil) RIG_UNARY(cos) RIG_UNARY(cosh) RIG_UNARY(erf) RIG_UNARY(exp)
RIG_UNARY(exp2) RIG_UNARY(expm1) RIG_UNARY(fabs) RIG_UNARY(floor) RIG_UNARY(log) RIG_UNARY(log10)
RIG_UNARY(log1p) RIG_UNARY(log2) RIG_UNARY(rint) RIG_UNARY(round) RIG_UNARY(sin) RIG_UNARY(sinh)
RIG_UNARY(sqrt) RIG_UNARY(tan) RIG_UNARY(tanh) RIG_UNARY(trunc)
RIG_BINARY(atan2) RIG_BINARY(copysign) RIG_BINARY(fmax) RIG_BINARY(fmin) RIG_BINARY(fmod)
RIG_BINARY(hypot) RIG_BINARY(nextafter) RIG_BINARY(pow)
RIG_TEST(isfinite) RIG_TEST(isinf) RIG_TEST(isnan) RIG_TEST(signbit)
RIG_ORDER(int) RIG_ORDER(unsigned) RIG_ORDER(long) RIG_ORDER(unsigned long) RIG_ORDER(long long)
RIG_ORDER(unsigned long long)
inline float min(float a, float b) { return fmin(a, b); }
inline float max(float a, float b) { return fmax(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
inline int abs(int x) { return __builtin_abs(x); }
inline long abs(long x) { return __builtin_labs(x); }
inline long long abs(long long x) { return __builtin_llabs(x); }
inline float abs(float x) { return fabs(x); }
inline double abs(double x) { return fabs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline int __double2hiint(double x) { return int(__double_as_longlong(x) >> 32); }
inline int __double2loint(double x) { return int(__double_as_longlong(x)); }
inline double __hiloint2double(int high, int low) {
  return __builtin_bit_cast(double, (unsigned long long)high << 32 | unsigned(low));
}
}  // namespace rig_math

// Threads. Only one runs at a time, so atomics are plain code.

#define RIG_ATOMIC(name, T, result) \
  inline T name(T* address, T value) { const T old = *address; *address = result; return old; }
#define RIG_INTEGER_ATOMICS(T)                                                         \
  RIG_ATOMIC(atomicAdd, T, old + value) RIG_ATOMIC(atomicExch, T, value)               \
  RIG_ATOMIC(atomicMax, T, max(old, value)) RIG_ATOMIC(atomicMin, T, min(old, value)) \
  inline T atomicCAS(T* address, T expected, T value) {                                \
    return atomicExch(address, *address == expected ? value : *address);               \
  }
RIG_INTEGER_ATOMICS(int) RIG_INTEGER_ATOMICS(unsigned) RIG_INTEGER_ATOMICS(unsigned long long)
RIG_ATOMIC(atomicAdd, float, old + value) RIG_ATOMIC(atomicAdd, double, old + value)

namespace rig {
template <class T> T exchange(T value, int source_lane) {
  unsigned long long bits = 0;
  static_assert(sizeof value <= sizeof bits);
  memcpy(&bits, &value, sizeof value);
  bits = shuffle(bits, source_lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}
}  // namespace rig

// Masks and widths are ignored: every live lane of the warp takes part.
#define __syncthreads() (void)rig::barrier(__COUNTER__)
#define __syncthreads_count(vote) rig::barrier(__COUNTER__, vote)
#define __syncthreads_or(vote) int(rig::barrier(__COUNTER__, vote) != 0)
#define __syncthreads_and(vote) int(rig::barrier(__COUNTER__, !(vote)) == 0)
#define __ballot_sync(mask, vote) rig::ballot(vote)
#define __any_sync(mask, vote) int(rig::ballot(vote) != 0)
#define __all_sync(mask, vote) int(rig::ballot(!(vote)) == 0)
#define __threadfence() asm volatile("" ::: "memory")
#define __threadfence_block() __threadfence()
#define __syncwarp(...) (void)rig::shuffle(0, 0)
#define __shfl_sync(mask, value, source, ...) rig::exchange(value, (source) & 31)
#define __shfl_xor_sync(mask, value, bits, ...) rig::exchange(value, rig::get_lane() ^ (bits))
#define __shfl_up_sync(mask, value, by, ...) rig::exchange(value, rig::get_lane() - int(by))
#define __shfl_down_sync(mask, value, by, ...) rig::exchange(value, rig::get_lane() + int(by))
inline int __reduce_max_sync(unsigned, int value) {
  for (int bits = 16; bits; bits >>= 1) value = max(value, __shfl_xor_sync(~0u, value, bits));
  return value;
}

#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/atomics.cuh>
#include <cupy/math_constants.h>

// Conversion of a launch's `void**` into a typed call.

namespace rig {
template <class T> double count_argument_bytes(const T&, double) { return 0; }
template <class T, int N, bool Contiguous, bool Narrow>
double count_argument_bytes(const CArray<T, N, Contiguous, Narrow>& array, double max_items) {
  double items = 1;
  if constexpr (N > 0)
    for (int axis = 0; axis < N; axis++) items *= array.strides()[axis] ? array.shape()[axis] : 1;
  return min(items, max_items) * sizeof(T);
}

template <class T> constexpr Parameter parameter_type{false, 'V', sizeof(T)};
template <> constexpr Parameter parameter_type<void>{false, 'V', 0};
template <class T> constexpr Parameter parameter_type<const T> = parameter_type<T>;
template <class T>
constexpr Parameter parameter_type<T*>{true, parameter_type<T>.kind, parameter_type<T>.size};
#define RIG_KIND(T, kind) template <> constexpr Parameter parameter_type<T>{false, kind, sizeof(T)};
#define RIG_INTEGER_KINDS(T) RIG_KIND(signed T, 'i') RIG_KIND(unsigned T, 'u')
RIG_KIND(bool, 'b') RIG_KIND(float, 'f') RIG_KIND(double, 'f') RIG_KIND(char, 'i')
RIG_INTEGER_KINDS(char) RIG_INTEGER_KINDS(short) RIG_INTEGER_KINDS(int) RIG_INTEGER_KINDS(long)
RIG_INTEGER_KINDS(long long)

template <auto Function, class = decltype(Function)> struct Entry;
template <auto Function, class... Type> struct Entry<Function, void (*)(Type...)> {
  static constexpr Parameter parameters[] = {parameter_type<Type>..., {}};
  template <int... I> struct Call {
    static void run_thread(void** arguments) { Function(*static_cast<Type*>(arguments[I])...); }
    static void run_block(void** arguments, bool backward) {
      const dim3 size = context.block_size;
      for (unsigned z = 0; z < size.z; z++)
        for (unsigned y = 0; y < size.y; y++)
          for (unsigned x = 0; x < size.x; x++) {
            context.thread = {backward ? size.x - 1 - x : x, y, z};
            run_thread(arguments);
          }
    }
    static double count_bytes(void** arguments, double max_items) {
      return (count_argument_bytes(*static_cast<Type*>(arguments[I]), max_items) + ... + 0);
    }
  };
  static constexpr Kernel make_kernel(const char* name, bool synchronises, bool is_shuffled) {
    using Typed = Call<__integer_pack(int(sizeof...(Type)))...>;
    return {Typed::run_thread, synchronises ? nullptr : Typed::run_block, Typed::count_bytes,
            name, is_shuffled, parameters};
  }
};
}  // namespace rig
