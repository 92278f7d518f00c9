// The CUDA driver: a module is a shared library, and a thread that can wait is a fibre.
// So that a result which depends on the order of threads shows it, gpusmo's kernels run in a
// seeded, shuffled order, and every other launch of CuPy's kernels runs backward.
#include <dlfcn.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "device.h"
#include "events.h"

// Saves the System V callee-saved registers on this stack, and restores them from another.
extern "C" [[gnu::visibility("hidden")]] void rig_switch(void** from, void* to);
asm(R"(.text
rig_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");

namespace {
enum Status { OK = 0, INVALID_VALUE = 1, INVALID_IMAGE = 200, NOT_FOUND = 500, FAILED = 719 };
enum WaitReason { DONE = -1, AT_SHUFFLE = -2 };  // or else the site of a barrier
constexpr unsigned MAX_THREADS = 1024, MAX_SHARED_BYTES = 48 << 10, FLUSH_DENORMALS = 0x8040;

struct Fibre {
  void* stack_top;
  dim3 index;
  int wait, source, sequence;
  unsigned long long values[2];  // two, since a lane may publish again before the others read
  int sequences[2];              // the sequence number of each value
};
Fibre fibres[MAX_THREADS], *running;
alignas(16) char stacks[MAX_THREADS][(32 << 10) + 64];  // the 64 spreads them over cache sets
void* scheduler;
Fibre **next_lane, **last_lane;
const rig::Kernel* kernel;
void** arguments;
std::minstd_rand generator;
bool backward;
int votes_cast, votes_counted;  // for the next barrier, and at the last

// Writes the indices below `count` in this launch's order of execution.
void order_indices(unsigned* order, unsigned count) {
  std::iota(order, order + count, 0u);
  if (kernel->is_shuffled) std::shuffle(order, order + count, generator);
  else if (backward) std::reverse(order, order + count);
}

dim3 unravel_index(size_t index, dim3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y),
          unsigned(index / size.x / size.y)};
}

// Switches to the next lane of the warp, or after the last one to the scheduler.
void yield_to_next_lane(void** from) {
  if (next_lane == last_lane) return rig_switch(from, scheduler);
  running = *next_lane++;
  rig::context.thread = running->index;
  rig_switch(from, running->stack_top);
}

void suspend_fibre(int reason) {
  running->wait = reason;
  yield_to_next_lane(&running->stack_top);
}

void run_fibre() {
  kernel->run_thread(arguments);
  suspend_fibre(DONE);
}

// Runs until no lane is at a shuffle. Fails if only some of the live lanes reach it.
bool run_warp(Fibre* first, unsigned count) {
  Fibre* lanes[32];
  unsigned order[32];
  order_indices(order, count);
  for (unsigned k = 0; k < count; k++) lanes[k] = first + order[k];
  for (last_lane = lanes + count;;) {
    last_lane = std::remove_if(lanes, last_lane, [](Fibre* f) { return f->wait == DONE; });
    if (last_lane == lanes) return true;
    next_lane = lanes;
    yield_to_next_lane(&scheduler);
    int shuffling = 0, at_barrier = 0;
    for (Fibre** f = lanes; f != last_lane; f++)
      shuffling += (*f)->wait == AT_SHUFFLE, at_barrier += (*f)->wait >= 0;
    if (!shuffling || at_barrier) return !shuffling;
  }
}

// Fails if threads wait at different barriers.
bool run_fibres(unsigned count) {
  votes_cast = 0;
  for (unsigned t = 0; t < count; t++) {
    void** stack_top = reinterpret_cast<void**>(stacks[t] + sizeof stacks[t]) - 8;
    stack_top[6] = reinterpret_cast<void*>(run_fibre);  // above six registers
    fibres[t] = {stack_top, unravel_index(t, rig::context.block_size)};
  }
  for (const unsigned warps = (count + 31) / 32;;) {
    unsigned order[MAX_THREADS / 32];
    order_indices(order, warps);
    for (unsigned k = 0; k < warps; k++) {
      const unsigned first = 32 * order[k];
      if (!run_warp(fibres + first, std::min(32u, count - first))) return false;
    }
    int site = DONE;
    for (unsigned t = 0; t < count; t++) {
      if (fibres[t].wait == DONE) continue;
      if (site != DONE && site != fibres[t].wait) return false;
      site = fibres[t].wait;
    }
    if (site == DONE) return true;
    votes_counted = votes_cast, votes_cast = 0;
  }
}

// Publishes `value` to the warp, waits for all its lanes, and returns the sequence number.
int publish_value(unsigned long long value) {
  const int sequence = ++running->sequence;
  running->values[sequence % 2] = value, running->sequences[sequence % 2] = sequence;
  suspend_fibre(AT_SHUFFLE);
  return sequence;
}
}  // namespace

namespace rig {
ThreadContext context;
alignas(16) unsigned char dynamic_shared[MAX_SHARED_BYTES];

int get_lane() { return (running - fibres) % 32; }

int barrier(int site, bool vote) {
  votes_cast += vote;
  suspend_fibre(site);
  return votes_counted;
}

unsigned ballot(bool vote) {
  const unsigned first = running - fibres - get_lane(), sequence = publish_value(vote);
  const unsigned threads = context.block_size.x * context.block_size.y * context.block_size.z;
  unsigned votes = 0;
  for (unsigned k = 0; k < 32 && first + k < threads; k++) {
    const Fibre& voter = fibres[first + k];
    if (voter.sequences[sequence % 2] == sequence && voter.values[sequence % 2]) votes |= 1u << k;
  }
  return votes;
}

unsigned long long shuffle(unsigned long long value, int source_lane) {
  Fibre* const self = running;
  const Fibre* source = unsigned(source_lane) < 32 ? self - get_lane() + source_lane : self;
  return source->values[publish_value(value) % 2];
}
}  // namespace rig

extern "C" {
void rig_reset_order() { generator.seed(), backward = false; }

// Returns the types of a kernel's parameters, such as "*f4 i8 ".
const char* rig_signature(const rig::Kernel* function) {
  thread_local std::string text;
  text.clear();
  for (const rig::Parameter* p = function->parameters; p->kind; p++)
    text += std::string(p->is_pointer, '*') + p->kind + std::to_string(p->size) + " ";
  return text.c_str();
}

int rig_cuCtxGetCurrent(long* out) { *out = 1; return OK; }
int rig_cuGetErrorName(int, const char** out) { *out = "CUDA_ERROR"; return OK; }
int rig_cuGetErrorString(int status, const char** out) {
  *out = status == INVALID_VALUE ? "bad grid, block or shared memory size"
         : status == FAILED      ? "threads diverge at a barrier or a shuffle"
                                 : "no such module or kernel";
  return OK;
}

int rig_cuModuleLoadData(void** out, const char* path) {
  rig::Event event("driver load module");
  return (*out = dlopen(path, RTLD_NOW)) ? OK : INVALID_IMAGE;
}
int rig_cuModuleUnload() { return OK; }
int rig_cuModuleGetFunction(void** out, void* module, const char* name) {
  return (*out = dlsym(module, (std::string("rig_kernel_") + name).c_str())) ? OK : NOT_FOUND;
}
int rig_cuFuncGetAttribute(int* out, int attribute) {
  *out = attribute == 0 ? MAX_THREADS : 0;
  return OK;
}

int rig_cuLaunchKernel(const rig::Kernel* launched, unsigned gx, unsigned gy, unsigned gz,
                       unsigned bx, unsigned by, unsigned bz, unsigned shared, void*,
                       void** values) {
  const size_t blocks = size_t(gx) * gy * gz, threads = size_t(bx) * by * bz;
  if (!blocks || gx >> 31 || gy >> 16 || gz >> 16 || !threads || threads > MAX_THREADS ||
      shared > MAX_SHARED_BYTES)
    return INVALID_VALUE;
  rig::Event event(std::string("launch ") + launched->name,
                   launched->count_bytes(values, launched->run_block ? blocks * threads : 1e18));
  backward = !backward, kernel = launched, arguments = values;
  rig::context.grid_size = {gx, gy, gz}, rig::context.block_size = {bx, by, bz};
  const unsigned control = _mm_getcsr();
  _mm_setcsr(control | FLUSH_DENORMALS);  // CuPy compiles with -ftz=true
  bool succeeded = true;
  std::vector<unsigned> block_order(blocks), thread_order(threads);
  order_indices(block_order.data(), blocks);
  order_indices(thread_order.data(), threads);
  for (size_t k = 0; k < blocks && succeeded; k++) {
    rig::context.block = unravel_index(block_order[k], rig::context.grid_size);
    memset(rig::dynamic_shared, 0xff, shared);
    if (!kernel->run_block) succeeded = run_fibres(threads);
    else if (!kernel->is_shuffled) kernel->run_block(values, backward);
    else
      for (const unsigned t : thread_order) {
        rig::context.thread = unravel_index(t, rig::context.block_size);
        kernel->run_thread(values);
      }
  }
  _mm_setcsr(control);
  return succeeded ? OK : FAILED;
}
}
