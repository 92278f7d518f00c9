// Types, constants and warp reductions for all kernels.
//
// launch.py concatenates the files of this directory into one translation unit, with this file
// first. NVRTC has no standard headers, so nothing is included.
//
// All grids and thread blocks are one-dimensional, and all arrays are contiguous and row-major.
// A batch holds several independent SVM problems; `problem` is an index into it.

using index_t = long long;  // every offset is 64-bit, since a row cache can exceed 2^31 values

constexpr int WARP_SIZE = 32;
constexpr unsigned FULL_WARP_MASK = ~0u;
constexpr int MAX_INT = 0x7fffffff;
#define POSITIVE_INFINITY __longlong_as_double(0x7ffLL << 52)

// Each of these reductions returns its result in all lanes of the warp.

template <typename T> __device__ __forceinline__ T reduce_warp_sum(T value) {
  for (int distance = WARP_SIZE / 2; distance; distance >>= 1)
    value += __shfl_xor_sync(FULL_WARP_MASK, value, distance);
  return value;
}

__device__ __forceinline__ int reduce_warp_max(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(FULL_WARP_MASK, value);
#else
  for (int distance = WARP_SIZE / 2; distance; distance >>= 1)
    value = max(value, __shfl_xor_sync(FULL_WARP_MASK, value, distance));
  return value;
#endif
}

// Floats order like their bits as integers, once the magnitudes of negative ones are inverted.
__device__ __forceinline__ float reduce_warp_max(float value) {
  const int bits = __float_as_int(value);
  const int key = reduce_warp_max(bits ^ (bits >> 31 & MAX_INT));
  return __int_as_float(key ^ (key >> 31 & MAX_INT));
}

// Doubles use the same ordering, first by the high word and then by the low word.
__device__ __forceinline__ double reduce_warp_max(double value) {
  const int high = __double2hiint(value);
  const int sign = high >> 31;
  const int high_key = high ^ (sign & MAX_INT);
  const int low_key = __double2loint(value) ^ sign ^ ~MAX_INT;
  const int max_high = reduce_warp_max(high_key);
  const int max_sign = max_high >> 31;
  const int max_low = reduce_warp_max(high_key == max_high ? low_key : ~MAX_INT);
  return __hiloint2double(max_high ^ (max_sign & MAX_INT), max_low ^ ~MAX_INT ^ max_sign);
}
