// Weighted sums of kernel rows, accumulated in float64: the solver's update of K b, and the
// decision values of a prediction. gpusmo/backend/base.py has the reference implementations.
//
// In add_rows and add_radial_rows, `rows` and `weights` have the shape (problems, row_count), and
// `sums` the shape (problems, column_count). `columns` has `column_list_count` rows: one for each
// problem, or one that all problems share. Rows and columns that are -1 are skipped.

// Stream compaction, into shared memory, of the rows with a nonzero weight among up to CHUNK_ROWS
// consecutive ones. Most variables of a working set do not change in an outer iteration, and a loop
// over the others alone can keep many loads in flight.
constexpr int CHUNK_ROWS = 128;
struct WeightedRows {
  index_t offsets[CHUNK_ROWS];  // of each row's first value
  double weights[CHUNK_ROWS];
  int warp_counts[32];

  // Stores the rows from `start` to `stop` in order, and returns their number. All threads of the
  // block must call it.
  __device__ int compact_rows(const index_t* rows, const double* row_weights, int start, int stop,
                              index_t row_stride) {
    const int index = start + threadIdx.x;
    const int warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
    const index_t row = index < stop ? rows[index] : -1;
    const double weight = row >= 0 ? row_weights[index] : 0;
    const unsigned nonzero_mask = __ballot_sync(FULL_WARP_MASK, weight != 0);
    if (lane == 0) warp_counts[warp] = __popc(nonzero_mask);
    __syncthreads();
    int total_count = 0;
    int output_index = __popc(nonzero_mask & ((1u << lane) - 1));  // an exclusive prefix sum
#pragma unroll 1
    for (int other_warp = 0; other_warp < blockDim.x / WARP_SIZE; other_warp++) {
      if (other_warp == warp) output_index += total_count;
      total_count += warp_counts[other_warp];
    }
    if (weight != 0) {
      offsets[output_index] = row * row_stride;
      weights[output_index] = weight;
    }
    __syncthreads();
    return total_count;
  }
};

// For each problem: sums[c] += sum over r of weights[r] * source[rows[r], columns[c]].
//
// Grid: `blocks_per_problem` blocks of at most CHUNK_ROWS threads, with one thread for each column.
// Shared memory: one chunk of compacted rows.
template <typename T> __global__ void __launch_bounds__(CHUNK_ROWS, 8)
add_rows(double* sums, const double* weights, const T* source, index_t source_stride,
         const index_t* rows, const index_t* columns, int column_list_count, int row_count,
         index_t column_count, int blocks_per_problem) {
  constexpr int LOADS_IN_FLIGHT = 64 / sizeof(T);
  __shared__ WeightedRows chunk;
  const index_t problem = blockIdx.x / blocks_per_problem;
  const index_t c = index_t(blockIdx.x % blocks_per_problem) * blockDim.x + threadIdx.x;
  const index_t column =
      c < column_count ? columns[problem % column_list_count * column_count + c] : -1;
  rows += problem * row_count;
  weights += problem * row_count;
  double sum = 0;
  for (int start = 0; start < row_count; start += blockDim.x) {
    const int chunk_size = chunk.compact_rows(rows, weights, start, row_count, source_stride);
#pragma unroll 1
    for (int r = 0; r < chunk_size && column >= 0; r += LOADS_IN_FLIGHT) {
      T values[LOADS_IN_FLIGHT];
#pragma unroll
      for (int k = 0; k < LOADS_IN_FLIGHT; k++)
        values[k] = r + k < chunk_size ? source[chunk.offsets[r + k] + column] : 0;
#pragma unroll
      for (int k = 0; k < LOADS_IN_FLIGHT; k++)
        if (r + k < chunk_size) sum += chunk.weights[r + k] * values[k];
    }
  }
  if (column >= 0) sums[problem * column_count + c] += sum;
}

// add_rows for the RBF kernel, with the kernel values computed from `points` and never stored.
// A point is a scaled sample x followed by 1 and -|x|^2 / 2. With those two entries swapped in one
// of two points, their dot product is the exponent -|x - y|^2 / 2.
//
// Grid: `blocks_per_problem` blocks of RADIAL_WARPS warps, each block for BLOCK_COLUMNS columns.
// Every warp holds the points of all those columns in registers, and the warps divide the rows.
// Shared memory: one chunk of compacted rows with their points, and each warp's partial sums.
constexpr int MAX_POINT_WIDTH = 36;
constexpr int RADIAL_WARPS = 8;
template <typename T> __global__ void __launch_bounds__(WARP_SIZE * RADIAL_WARPS, 2)
add_radial_rows(double* sums, const double* weights, const T* points, int point_width,
                const index_t* rows, const index_t* columns, int column_list_count, int row_count,
                index_t column_count, int blocks_per_problem) {
  constexpr int ITEMS_PER_THREAD = 8 / sizeof(T);
  constexpr int BLOCK_COLUMNS = WARP_SIZE * ITEMS_PER_THREAD;
  __shared__ __align__(16) T row_points[CHUNK_ROWS][MAX_POINT_WIDTH];
  __shared__ WeightedRows chunk;
  __shared__ double warp_sums[RADIAL_WARPS][BLOCK_COLUMNS];
  const int warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  const index_t problem = blockIdx.x / blocks_per_problem;
  const index_t first_column = index_t(blockIdx.x % blocks_per_problem) * BLOCK_COLUMNS;
  rows += problem * row_count;
  weights += problem * row_count;
  columns += problem % column_list_count * column_count;

  T column_points[ITEMS_PER_THREAD][MAX_POINT_WIDTH];
  double thread_sums[ITEMS_PER_THREAD] = {};
#pragma unroll
  for (int item = 0; item < ITEMS_PER_THREAD; item++) {
    const index_t c = first_column + WARP_SIZE * item + lane;
    const T* point = points + (c < column_count ? max(columns[c], 0LL) : 0) * point_width;
#pragma unroll
    for (int k = 0; k < MAX_POINT_WIDTH; k++)  // swaps the last two entries
      column_points[item][k] =
          k < point_width ? point[k < point_width - 2 ? k : 2 * point_width - 3 - k] : 0;
  }

  for (int start = 0; start < row_count; start += CHUNK_ROWS) {
    const int chunk_size =
        chunk.compact_rows(rows, weights, start, min(row_count, start + CHUNK_ROWS), point_width);
#pragma unroll 4
    for (int index = threadIdx.x; index < chunk_size * MAX_POINT_WIDTH;
         index += WARP_SIZE * RADIAL_WARPS) {
      const int r = index / MAX_POINT_WIDTH, k = index % MAX_POINT_WIDTH;
      row_points[r][k] = k < point_width ? points[chunk.offsets[r] + k] : 0;
    }
    __syncthreads();
#pragma unroll 1
    for (int r = warp; r < chunk_size; r += RADIAL_WARPS) {
      T exponents[ITEMS_PER_THREAD] = {};
#pragma unroll
      for (int k = 0; k < MAX_POINT_WIDTH && k / 8 * 8 < point_width; k++)  // one test per 8 terms
#pragma unroll
        for (int item = 0; item < ITEMS_PER_THREAD; item++)
          exponents[item] += row_points[r][k] * column_points[item][k];
#pragma unroll
      for (int item = 0; item < ITEMS_PER_THREAD; item++)
        thread_sums[item] += chunk.weights[r] * exp(exponents[item]);
    }
  }

#pragma unroll
  for (int item = 0; item < ITEMS_PER_THREAD; item++)
    warp_sums[warp][WARP_SIZE * item + lane] = thread_sums[item];
  __syncthreads();
  const index_t c = first_column + threadIdx.x;
  if (threadIdx.x >= BLOCK_COLUMNS || c >= column_count || columns[c] < 0) return;
  double total = 0;
  for (int other_warp = 0; other_warp < RADIAL_WARPS; other_warp++)
    total += warp_sums[other_warp][threadIdx.x];
  sums[problem * column_count + c] += total;
}

// A segmented product: sums[s, w, c] += sum over the rows r of span s of weights[w, r] * K[r, c].
// Span s is the rows from edges[s] to edges[s + 1], such as one class's support vectors. `tile`
// holds `row_count` rows of K from `first_row` on, and other rows are left out.
//
// Grid: `blocks_per_output` blocks for each pair (s, w), each block for `block_columns` columns.
// The SPAN_THREADS / block_columns threads of a column divide the span's rows.
// Shared memory: each thread's partial sum.
constexpr int SPAN_THREADS = 256;
template <typename T> __global__ void
add_spans(double* sums, const double* weights, index_t weight_stride, const T* tile,
          index_t first_row, index_t row_count, const index_t* edges, int weight_row_count,
          index_t column_count, int block_columns, int blocks_per_output) {
  constexpr int LOADS_IN_FLIGHT = 8;
  __shared__ double partial_sums[SPAN_THREADS];
  const index_t output_row = blockIdx.x / blocks_per_output;
  const index_t span = output_row / weight_row_count;
  const index_t column =
      index_t(blockIdx.x % blocks_per_output) * block_columns + threadIdx.x % block_columns;
  const index_t start = max(edges[span], first_row);
  const index_t stop = min(edges[span + 1], first_row + row_count);
  weights += output_row % weight_row_count * weight_stride;
  double sum = 0;
  const int row_step = SPAN_THREADS / block_columns;
#pragma unroll 1
  for (index_t row = start + threadIdx.x / block_columns; row < stop && column < column_count;
       row += LOADS_IN_FLIGHT * row_step) {
    double row_weights[LOADS_IN_FLIGHT];
    T values[LOADS_IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < LOADS_IN_FLIGHT; k++)
      row_weights[k] = row + k * row_step < stop ? weights[row + k * row_step] : 0;
#pragma unroll
    for (int k = 0; k < LOADS_IN_FLIGHT; k++)
      values[k] =
          row_weights[k] != 0 ? tile[(row + k * row_step - first_row) * column_count + column] : 0;
#pragma unroll
    for (int k = 0; k < LOADS_IN_FLIGHT; k++) sum += row_weights[k] * values[k];
  }
  partial_sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= block_columns || column >= column_count) return;
  for (int other = threadIdx.x + block_columns; other < SPAN_THREADS; other += block_columns)
    sum += partial_sums[other];
  sums[output_row * column_count + column] += sum;
}
