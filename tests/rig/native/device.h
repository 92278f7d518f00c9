// What compiled kernels and the emulated device share.
#pragma once

struct dim3 { unsigned x, y, z; };

namespace rig {
struct ThreadContext { dim3 thread, block, block_size, grid_size; };
extern ThreadContext context;
extern unsigned char dynamic_shared[];

// These wait for other threads. `site` identifies the call in the source.
int barrier(int site, bool vote = false);  // returns the number of votes in the block
unsigned long long shuffle(unsigned long long value, int source_lane);
unsigned ballot(bool vote);
int get_lane();

// `kind` is NumPy's letter for the type, or for the type that is pointed to.
struct Parameter { bool is_pointer; char kind; unsigned size; };

struct Kernel {
  void (*run_thread)(void** arguments);  // runs the thread at `context`
  void (*run_block)(void** arguments, bool backward);  // null if threads must synchronise
  double (*count_bytes)(void** arguments, double max_items);  // of the array arguments
  const char* name;
  bool is_shuffled;  // runs blocks and threads in a seeded order
  const Parameter* parameters;  // ends with a kind of 0
};
}  // namespace rig
