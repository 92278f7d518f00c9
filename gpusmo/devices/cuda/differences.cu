// Pairwise distances that are not a matrix product, in float64:
//
//     output[i, j] = factor * sum over k of term(left[i, k], right[j, k])
//
// gpusmo/backend/base.py has the reference implementations.

// The values of `DifferenceTerm`. The third is the chi-squared term.
constexpr int SQUARED_TERM = 0, ABSOLUTE_TERM = 1;
constexpr double MIN_NORMAL_DOUBLE = 2.2250738585072014e-308;  // turns 0 / 0 into 0

__device__ __forceinline__ double compute_term(int term_type, double x, double y) {
  if (term_type == ABSOLUTE_TERM) return fabs(x - y);
  return term_type == SQUARED_TERM ? (x - y) * (x - y)
                                   : (x - y) * (x - y) / (x + MIN_NORMAL_DOUBLE + y);
}

// For stacks of dense matrices, tiled like a matrix product.
//
// Grid: one block of 16 x 16 threads for each 64 x 16 tile of each problem's output. A thread
// computes 4 entries of one column.
// Shared memory: 16 features of the tile's rows of `left` and `right`, padded against bank
// conflicts.
__global__ void sum_differences(int term_type, const double* left, const double* right,
                                double factor, index_t left_count, index_t right_count,
                                index_t feature_count, double* output) {
  __shared__ double left_tile[64][17], right_tile[16][17];
  const int y = threadIdx.x / 16, x = threadIdx.x % 16;
  const index_t tile_columns = (right_count + 15) / 16, tile_rows = (left_count + 63) / 64;
  const index_t problem = blockIdx.x / (tile_columns * tile_rows);
  const index_t i = blockIdx.x / tile_columns % tile_rows * 64 + y;  // the thread's first row
  const index_t j = blockIdx.x % tile_columns * 16;                  // the block's first column
  left += problem * left_count * feature_count;
  right += problem * right_count * feature_count;
  double sums[4] = {};
  for (index_t k = x; k - x < feature_count; k += 16) {
#pragma unroll 1
    for (int r = 0; r < 64; r += 16)
      left_tile[y + r][x] =
          i + r < left_count && k < feature_count ? left[(i + r) * feature_count + k] : 0;
    right_tile[y][x] =
        j + y < right_count && k < feature_count ? right[(j + y) * feature_count + k] : 0;
    __syncthreads();
#pragma unroll 1
    for (int c = 0; c < min(16LL, feature_count - k + x); c++)
      for (int r = 0; r < 4; r++)
        sums[r] += compute_term(term_type, left_tile[y + 16 * r][c], right_tile[x][c]);
    __syncthreads();
  }
  for (int r = 0; r < 4; r++)
    if (i + 16 * r < left_count && j + x < right_count)
      output[(problem * left_count + i + 16 * r) * right_count + j + x] = factor * sums[r];
}

// For two CSR matrices with sorted indices.
//
// Grid: one thread for each entry of the output, which merges the indices of its two rows.
// Shared memory: none.
__global__ void sum_sparse_differences(int term_type, const index_t* left_indptr,
                                       const index_t* left_indices, const double* left_data,
                                       const index_t* right_indptr, const index_t* right_indices,
                                       const double* right_data, double factor, index_t left_count,
                                       index_t right_count, double* output) {
  constexpr index_t END_OF_ROW = 1LL << 62;  // sorts after every column
  const index_t entry = index_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (entry >= left_count * right_count) return;
  index_t left_offset = left_indptr[entry / right_count];
  index_t right_offset = right_indptr[entry % right_count];
  const index_t left_stop = left_indptr[entry / right_count + 1];
  const index_t right_stop = right_indptr[entry % right_count + 1];
  double sum = 0;
  while (left_offset < left_stop || right_offset < right_stop) {
    const index_t left_column = left_offset < left_stop ? left_indices[left_offset] : END_OF_ROW;
    const index_t right_column =
        right_offset < right_stop ? right_indices[right_offset] : END_OF_ROW;
    const double x = left_column <= right_column ? left_data[left_offset++] : 0;
    const double y = right_column <= left_column ? right_data[right_offset++] : 0;
    sum += compute_term(term_type, x, y);
  }
  output[entry] = factor * sum;
}
