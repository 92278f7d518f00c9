// SMO on each problem's working set, with second-order pair selection (Fan, Chen and Lin 2005).
// solver_state.cu has the notation. The array-API reference implementation is `solve_subproblem` in
// gpusmo/solver/array_operations.py.
//
// One iteration, or pair step, within one group of variables:
//
//     i = argmax of -G_i over the upper set
//     j = argmax of slope^2 / curvature over the lower set, for slope > 0, where
//         slope = G_j - G_i and curvature = K_ii + K_jj - 2 K_ij
//     step = slope / curvature, over-relaxed and then clipped to the bounds of i and j
//     coef_i += step,  coef_j -= step,  G += step (K_i - K_j)

// A block-wide arg-max. Ties go to the lower index, as in NumPy.
template <typename T> struct __align__(8) ArgMax {
  T value;
  int index;

  // A thread must pass its indices in ascending order.
  __device__ __forceinline__ void update(bool is_eligible, T other_value, int other_index) {
    if (is_eligible && other_value > value) {
      value = other_value;
      index = other_index;
    }
  }

  __device__ __forceinline__ void reduce_warp() {
    const T maximum = reduce_warp_max(value);
    index = -reduce_warp_max(value == maximum ? -index : -MAX_INT);
    value = maximum;
  }

  // Reduces within the warp; lane 0 writes to `warp_results`. Call before __syncthreads().
  __device__ __forceinline__ void store_warp_result(ArgMax* warp_results) {
    reduce_warp();
    if (threadIdx.x % WARP_SIZE == 0) warp_results[threadIdx.x / WARP_SIZE] = *this;
  }

  // Call after that barrier. Every warp repeats the reduction, which saves a second barrier.
  __device__ __forceinline__ void reduce_block(const ArgMax* warp_results) {
    *this = warp_results[min(threadIdx.x % WARP_SIZE, blockDim.x / WARP_SIZE - 1)];
    reduce_warp();
  }
};

// The float version is accurate to 2 units in the last place.
__device__ __forceinline__ float divide_fast(float a, float b) { return __fdividef(a, b); }
__device__ __forceinline__ double divide_fast(double a, double b) { return a / b; }

// Returns an integer that orders like the gain slope^2 / curvature, to at least 19 bits. It is
// negative for a negative slope.
__device__ __forceinline__ int compute_gain_key(float slope, float curvature) {
  return __float_as_int(divide_fast(slope * fabsf(slope), curvature));
}
__device__ __forceinline__ int compute_gain_key(double slope, double curvature) {
#ifdef __GNUC__  // the CUDA emulator, which cannot run PTX
  const double reciprocal = 1 / curvature;
#else
  double reciprocal;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(reciprocal) : "d"(curvature));
#endif
  return __double2hiint(slope * fabs(slope) * reciprocal);
}

// Each thread owns ITEMS_PER_THREAD slots of the working set, at most 8, and `item` is an index
// among them. The thread's bound flags (LIBSVM's alpha_status) have a byte for each direction, with
// a bit for each item. Byte 2 g marks the upper set of group g, and byte 2 g + 1 its lower set.
constexpr int LOWER_SET_SHIFT = 8, GROUP_SHIFT = 16;

struct BoundedCoef {
  double value, lower, upper;

  __device__ __forceinline__ unsigned get_bound_flags(int group, int item) const {
    return unsigned((value < upper) | (value > lower) << LOWER_SET_SHIFT)
           << (GROUP_SHIFT * group + item);
  }
};

// An unrolled loop over the calling thread's items. It defines `item`, and that item's `slot`.
#define FOR_EACH_THREAD_ITEM                                                          \
  _Pragma("unroll") for (int item = 0, slot = first_slot; item < ITEMS_PER_THREAD; \
                         item++, slot += WARP_SIZE)

// Iterates until no slope exceeds the tolerance, or up to the iteration limit. It updates `coef`,
// `squared_update_sum`, `iteration_counts` and `priorities`. For the later update of `Kb`, it
// writes each slot's change to `delta_coef`, and its sample (-1 if unchanged) to `updated_samples`.
//
// `kernel_tile`, which is `WorkingSet.block` in Python, holds the kernel values between slots. It
// has the shape (tile_count, tile_size, tile_size), with tile_size >= working_set_size: one tile
// for each problem, or one that all share. A row of `criteria` has each group's threshold, the
// tolerance and the iteration limit. `coef_scratch` has space for one BoundedCoef for each slot.
//
// Grid: one block for each problem. A warp owns WARP_SIZE * ITEMS_PER_THREAD consecutive slots in
// a warp-striped arrangement, and each thread keeps its slots' gradients in registers. An iteration
// has three barriers and two dependent loads from `kernel_tile`, of rows i and j. The update of the
// pair's coefficients overlaps the second load.
// Shared memory: each warp's two arg-max results. The dynamic part holds the diagonal of
// `kernel_tile`, and then each thread's bound flags.
template <typename T, int ITEMS_PER_THREAD> __global__ void __launch_bounds__(4096 / sizeof(T))
solve_subproblem(SOLVER_STATE, double* squared_update_sum, index_t* iteration_counts,
                 const index_t* working_set, index_t* priorities, int working_set_size,
                 index_t outer_iteration, const T* kernel_tile, int tile_count, index_t tile_size,
                 const double* criteria, T min_curvature, T over_relaxation, double* coef_scratch,
                 index_t* updated_samples, double* delta_coef) {
  extern __shared__ unsigned char dynamic_shared_memory[];
  __shared__ ArgMax<T> violation_results[32];
  __shared__ ArgMax<int> gain_results[32];
  __shared__ T step_length, max_curvature;
  T* diagonal = reinterpret_cast<T*>(dynamic_shared_memory);
  unsigned* bound_flags = reinterpret_cast<unsigned*>(diagonal + ITEMS_PER_THREAD * blockDim.x);
  const int first_slot =
      threadIdx.x / WARP_SIZE * WARP_SIZE * ITEMS_PER_THREAD + threadIdx.x % WARP_SIZE;
  const index_t problem = blockIdx.x;
  const index_t working_set_offset = problem * working_set_size;
  BoundedCoef* slot_coef = reinterpret_cast<BoundedCoef*>(coef_scratch) + working_set_offset;
  kernel_tile += problem % tile_count * tile_size * tile_size;
  criteria += problem * (group_count + 2);

  // Gather the working set. This loop is not unrolled, so it cannot index the register array
  // `gradient`. It writes the gradients to `diagonal`, from which the next loop moves them.
  unsigned flags = 0;
#pragma unroll 1
  for (int item = 0, slot = first_slot; item < ITEMS_PER_THREAD; item++, slot += WARP_SIZE) {
    diagonal[slot] = 0;
    if (slot >= working_set_size) continue;
    const index_t variable = working_set[working_set_offset + slot];
    const index_t offset = problem * variable_count + variable;
    // Relative to its group's threshold, the gradient keeps its small differences in float32.
    diagonal[slot] = T(GRADIENT(variable) - criteria[group[offset]]);
    slot_coef[slot] = {coef[offset], lower[offset], upper[offset]};
    flags |= slot_coef[slot].get_bound_flags(group[offset], item);
  }
  bound_flags[threadIdx.x] = flags;
  if (threadIdx.x == 0) max_curvature = 0;
  T gradient[ITEMS_PER_THREAD];
  FOR_EACH_THREAD_ITEM {
    gradient[item] = diagonal[slot];
    diagonal[slot] = slot < working_set_size ? kernel_tile[slot * tile_size + slot] : 0;
  }

  const T tolerance = T(criteria[group_count]);
  const T* thread_columns = kernel_tile + first_slot;
  const int max_iterations = int(criteria[group_count + 1]);
  int iteration_count = 0;
  // With two groups, g alternates between them, until both have converged with no step in between.
  for (int g = 0, converged_group_count = 0;
       converged_group_count < group_count && iteration_count < max_iterations;
       g = group_count - 1 - g) {
    // Select i.
    flags = bound_flags[threadIdx.x] >> GROUP_SHIFT * g;
    ArgMax<T> violation{-T(POSITIVE_INFINITY), 0};
    FOR_EACH_THREAD_ITEM violation.update(flags >> item & 1, -gradient[item], WARP_SIZE * item);
    violation.index += first_slot;
    violation.store_warp_result(violation_results);
    __syncthreads();
    violation.reduce_block(violation_results);
    const unsigned i = violation.index;

    // Select j, and test for convergence. `violation.value` is now -G_i.
    const T* row = thread_columns + i * int(tile_size);
    T row_i[ITEMS_PER_THREAD], row_j[ITEMS_PER_THREAD];
    FOR_EACH_THREAD_ITEM row_i[item] = slot < working_set_size ? row[WARP_SIZE * item] : 0;
    __syncwarp();  // keeps the compiler from delaying some loads until others have arrived
    const T k_ii = diagonal[i];
    ArgMax<int> gain{-1, 0};
    bool is_violated = false;
    FOR_EACH_THREAD_ITEM {
      const bool in_lower_set = flags >> (LOWER_SET_SHIFT + item) & 1;
      const T slope = in_lower_set ? gradient[item] + violation.value : T(-1);
      const T curvature = max(k_ii + diagonal[slot] - 2 * row_i[item], min_curvature);
      gain.update(true, compute_gain_key(slope, curvature), WARP_SIZE * item);
      is_violated |= slope > tolerance;
    }
    gain.index += first_slot;
    gain.store_warp_result(gain_results);
    if (!__syncthreads_or(is_violated)) {
      converged_group_count++;
      continue;
    }
    gain.reduce_block(gain_results);
    const unsigned j = gain.index;

    // The thread that owns j has G_j and K_ij in registers, so it updates the pair.
    const unsigned j_thread = j / (WARP_SIZE * ITEMS_PER_THREAD) * WARP_SIZE + j % WARP_SIZE;
    row = thread_columns + j * int(tile_size);
    FOR_EACH_THREAD_ITEM row_j[item] = slot < working_set_size ? row[WARP_SIZE * item] : 0;
    if (threadIdx.x == j_thread) {
      const double coef_i = slot_coef[i].value, upper_i = slot_coef[i].upper;
      const double coef_j = slot_coef[j].value, lower_j = slot_coef[j].lower;
      const int i_item = i / WARP_SIZE % ITEMS_PER_THREAD;
      const int j_item = j / WARP_SIZE % ITEMS_PER_THREAD;
      T slope = 0, k_ij = 0;
      FOR_EACH_THREAD_ITEM {
        if (item == j_item) {
          slope = gradient[item] + violation.value;
          k_ij = row_i[item];
        }
      }
      const T diagonal_sum = k_ii + diagonal[j];
      const T curvature = max(diagonal_sum - 2 * k_ij, min_curvature);
      // The step is scaled by a factor from 1 + over_relaxation, at zero curvature, down to 1 at
      // `reference_curvature`: that of orthogonal samples, or the largest so far if it is less.
      max_curvature = max(max_curvature, curvature);
      const T reference_curvature = max(curvature, min(max_curvature, diagonal_sum));
      slope *= 1 + over_relaxation * (1 - divide_fast(curvature, reference_curvature));
      const double distance_i = upper_i - coef_i, distance_j = coef_j - lower_j;
      const double step = min(double(divide_fast(slope, curvature)), min(distance_i, distance_j));
      step_length = T(step);
      // A variable that reaches its bound is set to it exactly.
      const double new_coef_i = step < distance_i ? coef_i + step : upper_i;
      slot_coef[i].value = new_coef_i;
      const double new_coef_j = step < distance_j ? coef_j - step : lower_j;
      slot_coef[j].value = new_coef_j;

      // A variable that has increased joins the lower set, and one that has decreased the upper.
      const int i_thread = i / (WARP_SIZE * ITEMS_PER_THREAD) * WARP_SIZE + i % WARP_SIZE;
      const unsigned i_bit = 1u << (GROUP_SHIFT * g + i_item);
      const unsigned j_bit = 1u << (GROUP_SHIFT * g + j_item);
      if (new_coef_i > coef_i) bound_flags[i_thread] |= i_bit << LOWER_SET_SHIFT;
      if (new_coef_i >= upper_i) bound_flags[i_thread] &= ~i_bit;
      if (new_coef_j < coef_j) bound_flags[j_thread] |= j_bit;
      if (new_coef_j <= lower_j) bound_flags[j_thread] &= ~(j_bit << LOWER_SET_SHIFT);
    }
    __syncthreads();
    FOR_EACH_THREAD_ITEM gradient[item] += step_length * (row_i[item] - row_j[item]);
    converged_group_count = 0;
    iteration_count++;
  }

  // Scatter the results.
  if (threadIdx.x == 0) iteration_counts[problem] += iteration_count;
#pragma unroll 1
  for (int slot = first_slot;
       slot < min(working_set_size, first_slot + WARP_SIZE * ITEMS_PER_THREAD); slot += WARP_SIZE) {
    const index_t slot_offset = working_set_offset + slot;
    const index_t variable = working_set[slot_offset];
    const index_t offset = problem * variable_count + variable;
    const BoundedCoef& result = slot_coef[slot];
    const double delta = result.value - coef[offset];
    delta_coef[slot_offset] = delta;
    const bool is_free = result.lower < result.value && result.value < result.upper;
    if (delta != 0) {
      coef[offset] = result.value;
      squared_update_sum[offset] += delta * delta;
    }
    updated_samples[slot_offset] = delta != 0 ? samples[SAMPLE_OFFSET(variable)] : -1;
    // A variable is retained in the working set if it has just changed, and then while it is free.
    const index_t priority = priorities[slot_offset];
    const index_t entry_iteration = priority < 0 ? outer_iteration : priority % FREE_PRIORITY;
    const bool is_retained = delta != 0 || (is_free && priority >= 0);
    priorities[slot_offset] = is_retained ? entry_iteration + is_free * FREE_PRIORITY : -1;
  }
}
