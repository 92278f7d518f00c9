// The solver's state, as kkt_reduction.cu, working_set.cu and subproblem.cu see it.
//
// Each problem of the batch is the dual quadratic program
//
//     minimise    1/2 coef . K coef + linear . coef
//     subject to  lower <= coef <= upper, and a fixed sum of coef in each group of variables
//
// with signed coefficients (y * alpha). There is one group, or two for the nu formulations.
// The gradient is G = linear + Kb, where Kb is the product K coef.
//
// Each group g has two directions, which are LIBSVM's index sets I_up and I_low:
//
//     direction   set         condition      signed gradient
//     2 g         upper set   coef < upper   -G
//     2 g + 1     lower set   coef > lower   +G
//
// The maximum signed gradients of the two add up to the group's KKT gap. The group's threshold is
// the value of G in the middle of that gap. A variable is a violator if it is in the upper set with
// G below the threshold, or in the lower set with G above it.
//
// The working set is an array of slots, each with a variable's index and its retention priority:
// the outer iteration in which it entered, plus FREE_PRIORITY if it is free (lower < coef < upper).
// The priority -1 marks a variable that is leaving or has just entered. An empty slot holds the
// problem's last variable, which is padding with the bounds [0, 0].

constexpr int MAX_GROUPS = 2;
constexpr int MAX_DIRECTIONS = 2 * MAX_GROUPS;
constexpr index_t FREE_PRIORITY = 1LL << 32;

// The leading parameters of these kernels: the arrays of `SolverState`. `Kb` and `samples`, which
// holds indices of training rows, have the shape (problems, sample_count). The other arrays have
// the shape (problems, variable_count).
#define SOLVER_STATE                                                                        \
  const double *linear, const double *Kb, double *coef, const double *lower,                \
      const double *upper, const signed char *group, const index_t *samples, int group_count, \
      index_t variable_count, index_t sample_count

// These macros read the parameters above and the local variable `problem`. A regression has two
// variables for each sample, v and v + sample_count.
#define SAMPLE_OFFSET(variable) \
  (problem * sample_count + ((variable) < sample_count ? (variable) : (variable) - sample_count))
#define GRADIENT(variable) \
  (linear[problem * variable_count + (variable)] + Kb[SAMPLE_OFFSET(variable)])
