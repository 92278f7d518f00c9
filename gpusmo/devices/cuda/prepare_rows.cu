// Conversion of raw samples into the operands of the matrix product that computes kernel values.
// tensor_cores.py explains the two float16 layouts.
//
// Each kernel reads `raw`, of shape (rows, feature_count), and writes `values`, of shape
// (rows, row_stride), and `squared_norms`. If `adds_to_norms` is set, `squared_norms` initially
// holds the contribution of the features that are not in `raw`.

// Writes (raw - centre) * scale as float or double, with each value rounded once. For a radial
// kernel, where `row_stride` exceeds `feature_count`, it appends 1 and -|x|^2 / 2.
//
// Grid: one block of at most 128 threads for each row.
// Shared memory: each thread's partial squared norm.
template <typename Raw, typename T> __global__ void
prepare_rows(const Raw* raw, const double* centre, double scale, index_t feature_count,
             index_t row_stride, int adds_to_norms, T* values, T* squared_norms) {
  __shared__ double partial_sums[128];
  raw += blockIdx.x * feature_count;
  values += blockIdx.x * row_stride;
  double squared_norm = 0;
#pragma unroll 1
  for (index_t c = threadIdx.x; c < feature_count; c += blockDim.x) {
    const T rounded = T((raw[c] - centre[c]) * scale);
    values[c] = rounded;
    squared_norm += double(rounded) * double(rounded);
  }
  partial_sums[threadIdx.x] = squared_norm;
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll 1
  for (int other = 1; other < blockDim.x; other++) squared_norm += partial_sums[other];
  squared_norm += adds_to_norms ? squared_norms[blockIdx.x] : 0;
  squared_norms[blockIdx.x] = squared_norm;
  if (row_stride > feature_count) {
    values[feature_count] = 1;
    values[feature_count + 1] = -T(squared_norm) / 2;
  }
}

using half_bits = unsigned short;  // a float16; NVRTC has no header for it

// The last bytes of a float16 row.
struct RowMetadata {
  float scale, squared_norm;
};
constexpr int METADATA_HALVES = sizeof(RowMetadata) / sizeof(half_bits);
constexpr double MAX_EXACT_INTEGER = 2048;  // float16 holds every integer up to this
constexpr double MAX_EXACT_NORM = 4096;     // float32 holds every integer up to its square

// Rounds the magnitude down after adding `dither`, in units of 2^-13 of float16's spacing.
__device__ __forceinline__ float round_to_half(float value, unsigned dither) {
  return __int_as_float((__float_as_int(value) + dither) & ~0x1fff);
}

// `value` must come from round_to_half, and be within the range of float16.
__device__ __forceinline__ half_bits encode_half(float value) {
  const unsigned bits = __float_as_int(value);
  const unsigned magnitude = bits & 0x7fffffff;
  const bool is_subnormal = magnitude < 113u << 23;
  return (bits >> 16 & 0x8000) |
         (is_subnormal ? unsigned(fabsf(value) * 0x1p24f + 0.5f) : (magnitude >> 13) - (112 << 10));
}

__device__ __forceinline__ unsigned hash_bits(unsigned bits, unsigned column) {
  bits += column * 0x9e3779b1u;
  bits = (bits ^ bits >> 15) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

// Writes the integers (raw - centre) / quantization_scale - offsets as float16, zero-padded to
// `segment_width`. A row gets the squared norm NaN if it is not integral within the relative error
// `max_deviation`, or is too large for exact products.
//
// Grid: one warp for each row.
// Shared memory: none.
template <typename Raw> __global__ void
prepare_quantized_rows(const Raw* raw, index_t row_count, index_t feature_count,
                       const double* centre, index_t segment_width, index_t row_stride,
                       int adds_to_norms, half_bits* values, float* squared_norms,
                       const double* offsets, double quantization_scale, double norm_factor,
                       double max_deviation, double max_squared_norm) {
  const index_t row = (index_t(blockIdx.x) * blockDim.x + threadIdx.x) / WARP_SIZE;
  if (row >= row_count) return;
  raw += row * feature_count;
  values += row * row_stride;
  double centred_squares = 0, stored_squares = 0, squared_deviation = 0;
  const double inverse_scale = 1 / quantization_scale;
  for (index_t c = threadIdx.x % WARP_SIZE; c < segment_width; c += WARP_SIZE) {
    const double exact = c < feature_count ? (raw[c] - centre[c]) * inverse_scale : 0;
    const double level = rint(exact);
    const double stored = c < feature_count ? level - offsets[c] : 0;
    centred_squares += level * level;
    squared_deviation += (exact - level) * (exact - level);
    stored_squares += fabs(stored) <= MAX_EXACT_INTEGER ? stored * stored : 1e300;
    values[c] = encode_half(float(stored));
  }
  centred_squares = reduce_warp_sum(centred_squares);
  stored_squares = reduce_warp_sum(stored_squares);
  squared_deviation = reduce_warp_sum(squared_deviation);
  if (threadIdx.x % WARP_SIZE != 0) return;
  const bool is_quantized =
      squared_deviation <= max_deviation * max_deviation * min(centred_squares, max_squared_norm) &&
      stored_squares <= MAX_EXACT_NORM * MAX_EXACT_NORM &&
      !(adds_to_norms && squared_norms[row] != 0);
  squared_norms[row] =
      is_quantized ? float(centred_squares * norm_factor) : __int_as_float(0x7fc00000);
  *reinterpret_cast<RowMetadata*>(values + row_stride - METADATA_HALVES) = {1,
                                                                            float(stored_squares)};
}

// Scales raw - centre to a norm just below MAX_EXACT_NORM, and writes it as three float16 segments
// of `segment_width` values: the integer part `high`, the remainder, and the rounded value itself.
//
// Grid: one warp for each row.
// Shared memory: none.
template <typename Raw> __global__ void
prepare_split_rows(const Raw* raw, index_t row_count, index_t feature_count, const double* centre,
                   index_t segment_width, index_t row_stride, int adds_to_norms, half_bits* values,
                   float* squared_norms, double kernel_scale) {
  const index_t row = (index_t(blockIdx.x) * blockDim.x + threadIdx.x) / WARP_SIZE;
  if (row >= row_count) return;
  raw += row * feature_count;
  values += row * row_stride;
  double squared_norm = 0;
  unsigned row_hash = 0;  // seeds the dither, so that only equal rows round alike
  for (index_t c = threadIdx.x % WARP_SIZE; c < feature_count; c += WARP_SIZE) {
    const double value = (raw[c] - centre[c]) * kernel_scale;
    squared_norm += value * value;
    row_hash += hash_bits(__float_as_int(float(value)), unsigned(c));
  }
  squared_norm = reduce_warp_sum(squared_norm);
  row_hash = reduce_warp_sum(row_hash);
  // Rounding moves each entry by at most 1. The scale is rounded up to 11 bits and has a lower
  // limit, so that the product of two scales is an exact, normal float32.
  const double scaled_norm = MAX_EXACT_NORM - sqrt(double(feature_count)) - 1;
  const float scale = round_to_half(max(float(sqrt(squared_norm) / scaled_norm), 1e-18f), 0x1fff);
  const double factor = kernel_scale / scale;
  for (index_t c = threadIdx.x % WARP_SIZE; c < segment_width; c += WARP_SIZE) {
    const double value = c < feature_count ? (raw[c] - centre[c]) * factor : 0;
    const unsigned dither = hash_bits(row_hash, unsigned(c));
    // Above MAX_EXACT_INTEGER, float16 holds only even integers.
    const bool has_unit_spacing = fabs(value) < MAX_EXACT_INTEGER;
    const float high =
        has_unit_spacing ? floor(value + ((dither >> 26) + 0.5) / 64) : 2 * rint(value / 2);
    values[c] = encode_half(high);
    values[segment_width + c] = encode_half(round_to_half(float(value - high), dither & 0x1fff));
    values[2 * segment_width + c] = encode_half(round_to_half(float(value), dither >> 13 & 0x1fff));
  }
  if (threadIdx.x % WARP_SIZE != 0) return;
  squared_norms[row] = float(squared_norm + (adds_to_norms ? squared_norms[row] : 0));
  *reinterpret_cast<RowMetadata*>(values + row_stride - METADATA_HALVES) = {scale,
                                                                            squared_norms[row]};
}
