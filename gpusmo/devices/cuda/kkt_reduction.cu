// The statistics that decide convergence, as a two-pass reduction over each problem's variables.
// solver_state.cu has the notation, and gpusmo/solver/ the array-API reference implementation.
//
// A problem's row of `stats` has the SUM_COLUMN_COUNT sums below, then the maximum signed gradient
// of each direction, and then the index of the first variable that attains each maximum.

enum SumColumn {
  LINEAR_DOT_COEF,
  GRADIENT_DOT_COEF,
  COEF_L1_NORM,
  SUPPORT_COUNT,
  ITERATION_COUNT,
  VIOLATOR_COUNT,  // stored as an integer, since Maxwell GPUs have no atomic addition of doubles
  RETAINED_COUNT,  // of variables that stay in the working set
  UPDATED_COUNT,   // of variables that entered in the last outer iteration and changed
  SUM_COLUMN_COUNT,
};
constexpr int MAX_REDUCTION_THREADS = 128;

// The result of the reduction over a subset of a problem's variables.
struct KktStats {
  double sums[SUM_COLUMN_COUNT];
  double gradient_max[MAX_DIRECTIONS];
  double gradient_argmax[MAX_DIRECTIONS];

  __device__ void set_to_identity() {
    for (int k = 0; k < SUM_COLUMN_COUNT; k++) sums[k] = 0;
    for (int direction = 0; direction < MAX_DIRECTIONS; direction++) {
      gradient_max[direction] = -POSITIVE_INFINITY;
      gradient_argmax[direction] = 0;
    }
  }

  // Ties go to the lower index, so the result does not depend on the order of the calls.
  __device__ __forceinline__ void update_argmax(int direction, double signed_gradient,
                                                double variable) {
    if (signed_gradient > gradient_max[direction] ||
        (signed_gradient == gradient_max[direction] && variable < gradient_argmax[direction])) {
      gradient_max[direction] = signed_gradient;
      gradient_argmax[direction] = variable;
    }
  }

  __device__ void merge_stats(const KktStats& other) {
    for (int k = 0; k < SUM_COLUMN_COUNT; k++) sums[k] += other.sums[k];
    for (int direction = 0; direction < MAX_DIRECTIONS; direction++)
      update_argmax(direction, other.gradient_max[direction], other.gradient_argmax[direction]);
  }

  // Gives every thread the result of the whole block. The tree's order of additions is fixed, so
  // the sums are reproducible. The block size must be a power of two.
  __device__ void all_reduce() {
    __shared__ KktStats thread_results[MAX_REDUCTION_THREADS];
    thread_results[threadIdx.x] = *this;
    __syncthreads();
#pragma unroll 1
    for (int half = blockDim.x / 2; half; half /= 2) {
      if (threadIdx.x < half)
        thread_results[threadIdx.x].merge_stats(thread_results[threadIdx.x + half]);
      __syncthreads();
    }
    *this = thread_results[0];
  }
};

// First pass: writes one KktStats for each block to `partial_stats`, and zeroes VIOLATOR_COUNT.
//
// Grid: `blocks_per_problem` blocks for each problem, in a grid-stride loop over its variables.
// Shared memory: one KktStats for each thread.
__global__ void reduce_kkt_partial(SOLVER_STATE, const index_t* priorities,
                                   index_t working_set_size, index_t outer_iteration,
                                   int blocks_per_problem, double* partial_stats, double* stats) {
  const index_t problem = blockIdx.x / blocks_per_problem;
  const index_t threads_per_problem = blocks_per_problem * blockDim.x;
  const index_t thread_index = blockIdx.x % blocks_per_problem * blockDim.x + threadIdx.x;
  KktStats result;
  result.set_to_identity();
#pragma unroll 1
  for (index_t variable = thread_index; variable < variable_count;
       variable += threads_per_problem) {
    const index_t offset = problem * variable_count + variable;
    const double value = coef[offset];
    const double gradient = GRADIENT(variable);
    result.sums[LINEAR_DOT_COEF] += value * linear[offset];
    result.sums[GRADIENT_DOT_COEF] += value * gradient;
    result.sums[COEF_L1_NORM] += fabs(value);
    result.sums[SUPPORT_COUNT] += value != 0;
    for (int g = 0; g < MAX_GROUPS; g++) {
      if (group[offset] == g && value < upper[offset])
        result.update_argmax(2 * g, -gradient, variable);
      if (group[offset] == g && value > lower[offset])
        result.update_argmax(2 * g + 1, gradient, variable);
    }
  }
#pragma unroll 1
  for (index_t slot = thread_index; slot < working_set_size; slot += threads_per_problem) {
    const index_t priority = priorities[problem * working_set_size + slot];
    result.sums[RETAINED_COUNT] += priority >= 0;
    result.sums[UPDATED_COUNT] += priority >= 0 && priority % FREE_PRIORITY == outer_iteration;
  }
  result.all_reduce();
  if (threadIdx.x == 0) reinterpret_cast<KktStats*>(partial_stats)[blockIdx.x] = result;
  if (thread_index == 0) stats[problem * (SUM_COLUMN_COUNT + 4 * group_count) + VIOLATOR_COUNT] = 0;
}

// Second pass: merges `partial_stats` into `stats`, and then counts the violators, for which the
// thresholds must be known. Every block repeats the merge, so no grid-wide barrier is needed.
//
// Grid and shared memory: as in the first pass.
__global__ void reduce_kkt_final(SOLVER_STATE, const index_t* iteration_counts,
                                 int blocks_per_problem, const double* partial_stats,
                                 double* stats) {
  const index_t problem = blockIdx.x / blocks_per_problem;
  const index_t threads_per_problem = blocks_per_problem * blockDim.x;
  const index_t thread_index = blockIdx.x % blocks_per_problem * blockDim.x + threadIdx.x;
  KktStats result;
  result.set_to_identity();
#pragma unroll 1
  for (int k = threadIdx.x; k < blocks_per_problem; k += blockDim.x)
    result.merge_stats(
        reinterpret_cast<const KktStats*>(partial_stats)[problem * blocks_per_problem + k]);
  result.all_reduce();

  stats += problem * (SUM_COLUMN_COUNT + 4 * group_count);
  if (thread_index == 0) {
    result.sums[ITERATION_COUNT] = iteration_counts[problem];
    for (int k = 0; k < SUM_COLUMN_COUNT; k++)
      if (k != VIOLATOR_COUNT) stats[k] = result.sums[k];
    for (int direction = 0; direction < MAX_DIRECTIONS; direction++) {
      if (direction < 2 * group_count) {
        stats[SUM_COLUMN_COUNT + direction] = result.gradient_max[direction];
        stats[SUM_COLUMN_COUNT + 2 * group_count + direction] = result.gradient_argmax[direction];
      }
    }
  }

  int violator_count = 0;
#pragma unroll 1
  for (index_t variable = thread_index; variable < variable_count;
       variable += threads_per_problem) {
    const index_t offset = problem * variable_count + variable;
    const double gradient = GRADIENT(variable);
    const double threshold = (group[offset] ? result.gradient_max[3] - result.gradient_max[2]
                                            : result.gradient_max[1] - result.gradient_max[0]) / 2;
    if (fabs(threshold) < POSITIVE_INFINITY)  // else one of the group's two sets is empty
      violator_count += gradient < threshold ? coef[offset] < upper[offset]
                                             : gradient > threshold && coef[offset] > lower[offset];
  }
  violator_count = reduce_warp_sum(violator_count);
  if (threadIdx.x % WARP_SIZE == 0 && violator_count)
    atomicAdd(reinterpret_cast<unsigned long long*>(stats + VIOLATOR_COUNT),
              (unsigned long long)violator_count);
}
