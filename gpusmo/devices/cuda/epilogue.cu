// The epilogue of the matrix product: one pass that turns products into stored kernel values.
// prepare_rows.cu defines RowMetadata.

// Reads a stack of (row_count, column_count) matrices of products, and writes them to `output`:
//
// 1. If `left` and `right`, the float16 operands of a tensor-core product, are not null, it applies
//    their scales and `factor`. With `is_radial`, it forms the negative squared distance first.
// 2. If `applies_exp` is set, it takes the exponential.
// 3. Row r goes to row `output_rows[r]`, or to `first_row + r` if `output_rows` is null. Columns
//    start at `first_column`, and those from `first_mirrored_column` on are also transposed.
//
// `output` may be `products` itself.
//
// Grid: one block of EPILOGUE_THREADS threads for each TILE_SIZE x TILE_SIZE tile of each matrix.
// Shared memory: the metadata of the tile's rows and columns, and the tile itself, so that the
// transposed writes are coalesced. Its rows are padded against bank conflicts.
constexpr int TILE_SIZE = 64;
constexpr int EPILOGUE_THREADS = 256;
template <typename T> __global__ void __launch_bounds__(EPILOGUE_THREADS, 3)
apply_epilogue(const T* products, index_t product_stride, index_t row_count, index_t column_count,
               const half_bits* left, const half_bits* right, index_t operand_stride, T factor,
               int is_radial, int applies_exp, T* output, index_t output_stride,
               const index_t* output_rows, index_t first_row, index_t first_column,
               index_t first_mirrored_column) {
  constexpr int ROW_STEP = EPILOGUE_THREADS / TILE_SIZE;
  constexpr int LOADS_IN_FLIGHT = 32 / sizeof(T);
  __shared__ T tile[TILE_SIZE][TILE_SIZE + 1];
  __shared__ RowMetadata metadata[2][TILE_SIZE];  // of `left` and of `right`
  const unsigned grid_columns = (column_count + TILE_SIZE - 1) / TILE_SIZE;
  const unsigned grid_rows = (row_count + TILE_SIZE - 1) / TILE_SIZE;
  const index_t problem = blockIdx.x / grid_columns / grid_rows;
  const index_t row_offset = index_t(blockIdx.x / grid_columns % grid_rows) * TILE_SIZE;
  const index_t column_offset = index_t(blockIdx.x % grid_columns) * TILE_SIZE;
  const int x = threadIdx.x % TILE_SIZE, y = threadIdx.x / TILE_SIZE;
  const int tile_height = min(row_count - row_offset, index_t(TILE_SIZE));
  const int tile_width = min(column_count - column_offset, index_t(TILE_SIZE));

  if (left) {
    if (y < 2 && x < (y ? tile_width : tile_height)) {
      const half_bits* operand_row =
          y ? right + (problem * column_count + column_offset + x) * operand_stride
            : left + (problem * row_count + row_offset + x) * operand_stride;
      metadata[y][x] =
          *reinterpret_cast<const RowMetadata*>(operand_row + operand_stride - METADATA_HALVES);
    }
    __syncthreads();
  }
  const bool is_mirrored = first_column + column_offset + tile_width > first_mirrored_column;
  products += (problem * row_count + row_offset) * product_stride + column_offset + x;
#pragma unroll 1
  for (int start = y; start < tile_height && x < tile_width; start += LOADS_IN_FLIGHT * ROW_STEP) {
    T values[LOADS_IN_FLIGHT];
#pragma unroll
    for (int k = 0, r = start; k < LOADS_IN_FLIGHT; k++, r += ROW_STEP)
      values[k] = r < tile_height ? products[r * product_stride] : 0;
#pragma unroll
    for (int k = 0, r = start; k < LOADS_IN_FLIGHT; k++, r += ROW_STEP) {
      if (r >= tile_height) break;
      T value = values[k];
      if (left) {
        const RowMetadata row = metadata[0][r], column = metadata[1][x];
        const T scale = row.scale * column.scale;
        value = factor * (is_radial ? (value * scale - row.squared_norm) +
                                          (value * scale - column.squared_norm)
                                    : value * scale);
      }
      if (applies_exp) value = exp(value);
      const index_t output_row = output_rows ? output_rows[row_offset + r]
                                             : first_row + problem * row_count + row_offset + r;
      output[output_row * output_stride + first_column + column_offset + x] = value;
      if (is_mirrored) tile[r][x] = value;
    }
  }
  if (!is_mirrored) return;
  __syncthreads();
#pragma unroll 4
  for (int c = y; c < tile_width; c += ROW_STEP) {
    const index_t column = first_column + column_offset + c;
    if (x < tile_height && column >= first_mirrored_column)
      output[column * output_stride + first_row + row_offset + x] = tile[x][c];
  }
}
