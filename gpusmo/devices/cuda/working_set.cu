// Working-set selection: evict the variables of lowest priority, then fill their slots with KKT
// violators. solver_state.cu has the notation, and gpusmo/solver/ the array-API reference
// implementation.
//
// `working_set`, `priorities`, `slot_samples` and `entering_indices` have the shape
// (problems, working_set_size). `entering_slots` and `entering_samples` have the shape
// (problems, entering_count).

// Evicts the `entering_count` slots of lowest priority from each working set. A slot's position in
// the stable sort by priority is the number of slots that precede it, which is counted directly.
//
// For an evicted slot, it appends the slot to `entering_slots` and writes that entry's flat index
// to `entering_indices`. For any other, it writes -1 there and sets `slot_samples` and
// `in_working_set`, which must be zero on entry.
//
// Grid: `blocks_per_problem` blocks for each problem, with THREADS_PER_SLOT threads for each slot.
// Shared memory: none.
constexpr int THREADS_PER_SLOT = 8;
__global__ void evict_from_working_set(SOLVER_STATE, index_t* working_set,
                                       const index_t* priorities, index_t working_set_size,
                                       index_t entering_count, int blocks_per_problem,
                                       signed char* in_working_set, index_t* entering_slots,
                                       index_t* slot_samples, index_t* entering_indices) {
  const index_t problem = blockIdx.x / blocks_per_problem;
  const int slot = (blockIdx.x % blocks_per_problem * blockDim.x + threadIdx.x) / THREADS_PER_SLOT;
  // Threads past the last slot must still take part in the shuffles.
  const index_t slot_offset = problem * working_set_size + min(index_t(slot), working_set_size - 1);
  const index_t priority = priorities[slot_offset];
  int position = 0;
#pragma unroll 8
  for (int other = threadIdx.x % THREADS_PER_SLOT; other < working_set_size;
       other += THREADS_PER_SLOT) {
    // An earlier slot also precedes this one if their priorities are equal.
    position += priorities[problem * working_set_size + other] < priority + (other < slot);
  }
  for (int distance = THREADS_PER_SLOT / 2; distance; distance >>= 1)
    position += __shfl_xor_sync(FULL_WARP_MASK, position, distance);
  if (slot >= working_set_size || threadIdx.x % THREADS_PER_SLOT != 0) return;

  entering_indices[slot_offset] =
      position < entering_count ? problem * entering_count + position : -1;
  if (position < entering_count) {
    entering_slots[problem * entering_count + position] = slot;
    return;
  }
  // A variable that is leaving is replaced by padding if its slot is not needed.
  const index_t variable = priority < 0 ? variable_count - 1 : working_set[slot_offset];
  working_set[slot_offset] = variable;
  in_working_set[problem * variable_count + variable] = 1;
  slot_samples[slot_offset] = samples[SAMPLE_OFFSET(variable)];
}

// Fills the evicted slots with approximately the largest violators of each direction, with no sort.
// Variable v belongs to partition v % partition_count, and each partition contributes the arg-max
// of its signed gradient in each direction. Only every `stride`-th variable of a partition is
// examined, at an offset that rotates with `outer_iteration`. The entries of `required_variables`,
// which are the maximal violators, are selected in any case.
//
// Grid: `blocks_per_group` blocks for each group of each problem. A block serves
// PARTITIONS_PER_BLOCK adjacent partitions, so that it reads whole 32-byte sectors. Thread t serves
// the block's partition t % PARTITIONS_PER_BLOCK.
// Shared memory: each thread's maximum and arg-max in the upper set and in the lower set.
constexpr int PARTITIONS_PER_BLOCK = 4;
constexpr int MAX_SELECTION_THREADS = 256;
__global__ void select_violators(SOLVER_STATE, index_t* working_set, index_t* priorities,
                                 index_t working_set_size, int partition_count, index_t stride,
                                 index_t outer_iteration, const index_t* required_variables,
                                 int blocks_per_group, const signed char* in_working_set,
                                 const index_t* entering_slots, index_t* entering_samples,
                                 index_t* slot_samples) {
  constexpr int UPPER_SET = 0, LOWER_SET = 1;
  __shared__ double thread_max[2][MAX_SELECTION_THREADS];
  __shared__ index_t thread_argmax[2][MAX_SELECTION_THREADS];
  const index_t problem = blockIdx.x / blocks_per_group / group_count;
  const index_t padding_variable = variable_count - 1;
  const int g = blockIdx.x / blocks_per_group % group_count;
  const int threads_per_partition = blockDim.x / PARTITIONS_PER_BLOCK;
  const int partition =
      blockIdx.x % blocks_per_group * PARTITIONS_PER_BLOCK + threadIdx.x % PARTITIONS_PER_BLOCK;

  double maximum[2] = {-POSITIVE_INFINITY, -POSITIVE_INFINITY};
  index_t argmax[2] = {padding_variable, padding_variable};
  index_t variable =
      (outer_iteration % stride + threadIdx.x / PARTITIONS_PER_BLOCK * stride) * partition_count +
      partition;
#pragma unroll 1
  for (; partition < partition_count && variable < variable_count;
       variable += threads_per_partition * stride * partition_count) {
    const index_t offset = problem * variable_count + variable;
    if (group[offset] != g || in_working_set[offset]) continue;
    const double gradient = GRADIENT(variable);
    if (coef[offset] < upper[offset] && -gradient > maximum[UPPER_SET]) {
      maximum[UPPER_SET] = -gradient;
      argmax[UPPER_SET] = variable;
    }
    if (coef[offset] > lower[offset] && gradient > maximum[LOWER_SET]) {
      maximum[LOWER_SET] = gradient;
      argmax[LOWER_SET] = variable;
    }
  }
  for (int set = 0; set < 2; set++) {
    thread_max[set][threadIdx.x] = maximum[set];
    thread_argmax[set][threadIdx.x] = argmax[set];
  }
  __syncthreads();

  // The first thread of each partition finishes its reduction. Ties go to the lower index.
  if (threadIdx.x >= PARTITIONS_PER_BLOCK || partition >= partition_count) return;
  for (int set = 0; set < 2; set++) {
#pragma unroll 1
    for (int k = threadIdx.x; k < blockDim.x; k += PARTITIONS_PER_BLOCK) {
      if (thread_max[set][k] > maximum[set] ||
          (thread_max[set][k] == maximum[set] && thread_argmax[set][k] < argmax[set])) {
        maximum[set] = thread_max[set][k];
        argmax[set] = thread_argmax[set][k];
      }
    }
    const index_t direction_offset = (problem * group_count + g) * 2 + set;
    const index_t required = required_variables[direction_offset];
    if (required != padding_variable && required % partition_count == partition &&
        !in_working_set[problem * variable_count + required])
      argmax[set] = required;
    // A free variable is in both sets, and must not enter twice.
    variable = set == LOWER_SET && argmax[LOWER_SET] == argmax[UPPER_SET] ? padding_variable
                                                                          : argmax[set];
    const index_t slot_offset =
        problem * working_set_size + entering_slots[direction_offset * partition_count + partition];
    working_set[slot_offset] = variable;
    priorities[slot_offset] = -1;
    const index_t sample = samples[SAMPLE_OFFSET(variable)];
    entering_samples[direction_offset * partition_count + partition] = sample;
    slot_samples[slot_offset] = sample;
  }
}

// Copies the kernel values of the entering variables into each problem's `kernel_tile`, the
// (tile_size, tile_size) matrix of kernel values among its working set.
//
// The value for a slot and the entering variable e is source[rows[slot], columns[e]], and a slot
// whose row is -1 is skipped. `columns` has `column_list_count` rows: one for each problem, or one
// that all problems share.
//
// Grid: one block for each slot of each problem, whose threads stride over the entering variables.
// Shared memory: none.
template <typename T> __global__ void
fill_kernel_tile(T* kernel_tile, index_t tile_size, const index_t* entering_slots,
                 const index_t* entering_indices, const T* source, index_t source_stride,
                 const index_t* rows, const index_t* columns, int column_list_count,
                 int working_set_size, int entering_count) {
  const index_t problem = blockIdx.x / working_set_size;
  const index_t slot = blockIdx.x % working_set_size;
  const index_t row = rows[blockIdx.x];
  if (row < 0) return;
  kernel_tile += problem * tile_size * tile_size;
  columns += problem % column_list_count * entering_count;
#pragma unroll 1
  for (int e = threadIdx.x; e < entering_count; e += blockDim.x) {
    const index_t entering_slot = entering_slots[problem * entering_count + e];
    const T value = source[row * source_stride + max(columns[e], 0LL)];
    kernel_tile[slot * tile_size + entering_slot] = value;
    // If both slots are entering, the other slot's block writes the transposed entry.
    if (entering_indices[blockIdx.x] < 0) kernel_tile[entering_slot * tile_size + slot] = value;
  }
}
