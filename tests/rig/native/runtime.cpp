// The CUDA runtime: device memory is host memory, and all work is done when its call returns.
// `rig_NAME` replaces NAME. Trailing parameters that do not matter are left out.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "events.h"

namespace {
enum Status { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101 };
constexpr size_t PAGE = 4096, POISON_BYTES = 16 << 20;
struct Allocation { size_t size; int device; };
auto& allocations = *new std::map<const char*, Allocation>;
auto& pinned = *new std::map<void*, size_t>;
size_t capacity, used[16], peak[16];
int devices;
thread_local int current;

// From NVIDIA's data sheets for the H100 SXM and the GeForce RTX 4060. Clocks are in kHz.
struct Gpu {
  const char* name;
  int multiprocessors, clock, float64_ratio, watchdog, major, minor, memory_clock, bus_bits;
  int threads_per_multiprocessor, l2_bytes;
};
constexpr Gpu GPUS[] = {
    {"Emulated H100", 132, 1980000, 2, 0, 9, 0, 2619000, 5120, 2048, 50 << 20},
    {"Emulated GeForce RTX 4060", 24, 2460000, 64, 1, 8, 9, 8501000, 128, 1536, 24 << 20},
};
const Gpu* gpu = GPUS;

size_t round_up_to_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

// Maps private views of one file of 0xff bytes (NaN, or -1), which cost nothing until written to.
// The page after them faults.
char* map_poisoned_memory(size_t size) {
  static const int file = [] {
    const int descriptor = memfd_create("poison", MFD_CLOEXEC);
    if (write(descriptor, std::vector<char>(POISON_BYTES, -1).data(), POISON_BYTES) < 0) abort();
    return descriptor;
  }();
  const int flags = MAP_PRIVATE | MAP_NORESERVE;
  auto* start = static_cast<char*>(mmap(0, size + PAGE, PROT_NONE, flags | MAP_ANONYMOUS, -1, 0));
  if (start == MAP_FAILED) return nullptr;
  for (size_t offset = 0; offset < size; offset += POISON_BYTES)
    mmap(start + offset, std::min(POISON_BYTES, size - offset), PROT_READ | PROT_WRITE,
         flags | MAP_FIXED, file, 0);
  return start;
}

// Returns the device that holds all of these bytes, or -1.
int find_owning_device(const void* pointer, size_t size = 1) {
  std::lock_guard guard(rig::device_lock);
  auto* start = static_cast<const char*>(pointer);
  auto entry = allocations.upper_bound(start);
  if (entry == allocations.begin()) return -1;
  --entry;
  return start + size <= entry->first + entry->second.size ? entry->second.device : -1;
}

bool is_pinned(const void* pointer) {
  std::lock_guard guard(rig::device_lock);
  auto next = pinned.upper_bound(const_cast<void*>(pointer));
  if (next == pinned.begin()) return false;
  const auto& [start, size] = *--next;
  return static_cast<const char*>(pointer) < static_cast<const char*>(start) + size;
}

template <class T> int write_result(T* out, T value) { *out = value; return OK; }
int create_handle(long* out) { static long last = 16; return write_result(out, ++last); }
int record_wait(const char* event_name) { rig::Event event(event_name); return OK; }
}  // namespace

extern "C" {
void rig_configure(int count, size_t bytes, int kind) {
  devices = count, capacity = bytes, gpu = GPUS + kind;
}
size_t rig_pop_peak_bytes(int device) { return std::exchange(peak[device], used[device]); }
size_t rig_pinned_bytes() {
  std::lock_guard guard(rig::device_lock);
  size_t total = 0;
  for (const auto& [start, size] : pinned) total += size;
  return total;
}
size_t rig_used_bytes(int device) { return used[device]; }

int rig_cudaDriverGetVersion(int* out) { return write_result(out, 13020); }
int rig_cudaRuntimeGetVersion(int* out) { return write_result(out, 13020); }
int rig_cudaGetLastError() { return OK; }
int rig_cudaGetDeviceCount(int* out) { return devices ? write_result(out, devices) : NO_DEVICE; }
int rig_cudaGetDevice(int* out) { return write_result(out, current); }
int rig_cudaSetDevice(int device) {
  // Arrays may be freed after their device has been removed.
  if (!devices) return write_result(&current, 0);
  return device < 0 || device >= devices ? INVALID_DEVICE : write_result(&current, device);
}
int rig_cudaDeviceCanAccessPeer(int* out) { return write_result(out, 0); }

int rig_cudaDeviceGetAttribute(int* out, int attribute) {
  switch (attribute) {  // a cudaDeviceAttr
    case 1: case 2: case 3: return write_result(out, 1024);  // threads in a block, along x, along y
    case 5: return write_result(out, 0x7fffffff);            // blocks along x
    case 6: case 7: return write_result(out, 0xffff);        // and along y and z
    case 8: return write_result(out, 48 << 10);              // shared memory
    case 10: return write_result(out, 32);                   // warp size
    case 13: return write_result(out, gpu->clock);
    case 16: return write_result(out, gpu->multiprocessors);
    case 17: return write_result(out, gpu->watchdog);
    case 36: return write_result(out, gpu->memory_clock);
    case 37: return write_result(out, gpu->bus_bits);
    case 38: return write_result(out, gpu->l2_bytes);
    case 39: return write_result(out, gpu->threads_per_multiprocessor);
    case 75: return write_result(out, gpu->major);
    case 76: return write_result(out, gpu->minor);
    case 87: return write_result(out, gpu->float64_ratio);
    default: return write_result(out, 0);
  }
}

int rig_cudaGetDeviceProperties(void* out) {
  struct Properties {  // the start of CUDA 13's cudaDeviceProp
    char name[288];
    size_t memory, shared_memory;
    int registers, warp_size;
    size_t pitch;
    int threads, limits[9], major, minor;
    char rest[640];
  };
  static_assert(sizeof(Properties) == 1008);
  Properties properties{"", capacity, 48 << 10, 1 << 16, 32, 0, 1024, {}, gpu->major, gpu->minor};
  strcpy(properties.name, gpu->name);
  return write_result(static_cast<Properties*>(out), properties);
}

int rig_cudaMemGetInfo(size_t* free, size_t* total) {
  if (!devices) return NO_DEVICE;
  rig::Event event("driver memory info");
  *total = capacity;
  return write_result(free, capacity - std::min(capacity, used[current]));
}

int rig_cudaMalloc(char** out, size_t size) {
  if (!devices) return NO_DEVICE;
  rig::Event event("driver malloc", size);
  if (used[current] + size > capacity || !(*out = map_poisoned_memory(round_up_to_pages(size))))
    return OUT_OF_MEMORY;
  allocations[*out] = {size, current};
  used[current] += size;
  peak[current] = std::max(peak[current], used[current]);
  return OK;
}

int rig_cudaFree(char* start) {
  if (!start) return OK;
  rig::Event event("driver free");
  const auto entry = allocations.extract(start);
  if (!entry) return INVALID_VALUE;
  used[entry.mapped().device] -= entry.mapped().size;
  munmap(start, round_up_to_pages(entry.mapped().size) + PAGE);
  return OK;
}

int rig_cudaHostAlloc(void** out, size_t size) {
  rig::Event event("driver pinned malloc", size);
  if (!(*out = aligned_alloc(PAGE, round_up_to_pages(size)))) return OUT_OF_MEMORY;
  pinned[*out] = size;
  return OK;
}
int rig_cudaFreeHost(void* start) {
  rig::Event event("driver pinned free");
  if (start && !pinned.erase(start)) return INVALID_VALUE;
  free(start);
  return OK;
}

int rig_cudaPointerGetAttributes(void* out, void* pointer) {
  struct Attributes { int type, device; void *on_device, *on_host; };
  const int device = find_owning_device(pointer);
  const Attributes on_host{0, -2, nullptr, pointer}, on_device{2, device, pointer, nullptr};
  return write_result(static_cast<Attributes*>(out), device < 0 ? on_host : on_device);
}

int rig_cudaMemcpyAsync(void* to, const void* from, size_t size, int kind) {
  static const char* names[] = {"copy on host", "copy to device from pageable", "copy to host",
                                "copy on device"};
  constexpr int INFERRED_KIND = 4;  // cudaMemcpyDefault
  const bool is_to_device = find_owning_device(to, size) >= 0;
  const bool is_from_device = find_owning_device(from, size) >= 0;
  const int actual = is_from_device << 1 | is_to_device;  // a cudaMemcpyKind
  if (size && kind != INFERRED_KIND && kind != actual) return INVALID_VALUE;
  rig::Event event(actual == 1 && is_pinned(from) ? "copy to device from pinned" : names[actual],
                   size);
  memmove(to, from, size);
  return OK;
}
int rig_cudaMemcpy(void* to, const void* from, size_t size, int kind) {
  record_wait("wait in copy");
  return rig_cudaMemcpyAsync(to, from, size, kind);
}
int rig_cudaMemcpyPeer(void* to, int, const void* from, int, size_t size) {
  return rig_cudaMemcpyAsync(to, from, size, 3);
}
int rig_cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size) {
  return rig_cudaMemcpyAsync(to, from, size, 3);
}

int rig_cudaMemsetAsync(void* start, int value, size_t size) {
  if (size && find_owning_device(start, size) < 0) return INVALID_VALUE;
  rig::Event event("launch memset", size);
  memset(start, value, size);
  return OK;
}
int rig_cudaMemset(void* start, int value, size_t size) {
  return rig_cudaMemsetAsync(start, value, size);
}

int rig_cudaDeviceSynchronize() { return record_wait("wait for device"); }
int rig_cudaStreamSynchronize() { return record_wait("wait for stream"); }
int rig_cudaEventSynchronize() { return record_wait("wait for event"); }
int rig_cudaStreamCreate(long* out) { return create_handle(out); }
int rig_cudaStreamCreateWithFlags(long* out) { return create_handle(out); }
int rig_cudaStreamCreateWithPriority(long* out) { return create_handle(out); }
int rig_cudaEventCreate(long* out) { return create_handle(out); }
int rig_cudaEventCreateWithFlags(long* out) { return create_handle(out); }
int rig_cudaStreamIsCapturing(void*, int* out) { return write_result(out, 0); }
int rig_cudaStreamQuery() { return OK; }
int rig_cudaStreamWaitEvent() { return OK; }
int rig_cudaStreamDestroy() { return OK; }
int rig_cudaEventRecord() { return OK; }
int rig_cudaEventQuery() { return OK; }
int rig_cudaEventDestroy() { return OK; }

// Calls to cuBLAS, cuSOLVER and cuSPARSE that do nothing here; libraries.py has the rest.
#define RIG_IGNORE(name) int rig_##name() { return OK; }
RIG_IGNORE(cublasDestroy) RIG_IGNORE(cublasSetStream) RIG_IGNORE(cusparseDestroy)
RIG_IGNORE(cusparseSetStream) RIG_IGNORE(cusparseDestroyMatDescr)
RIG_IGNORE(cusolverDnDestroy) RIG_IGNORE(cusolverDnSetStream)
int rig_cusolverDnCreate(long* out) { return create_handle(out); }
// Reports version 11.7.7.
int rig_cusolverGetProperty(int part, int* out) { return write_result(out, part ? 7 : 11); }
int rig_cublasCreate(long* out) { return create_handle(out); }
int rig_cusparseCreate(long* out) { return create_handle(out); }
int rig_cusparseCreateMatDescr(long* out) { return create_handle(out); }
int rig_cusparseGetVersion(void*, int* out) { return write_result(out, 12510); }
}
