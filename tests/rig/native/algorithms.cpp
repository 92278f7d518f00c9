// Thrust's sorts and CUB's device-wide reductions, which CuPy ships as GPU code. The dynamic
// linker finds these functions before CuPy's own, so names and parameters must match exactly.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <numeric>
#include <vector>

#include "events.h"

struct CUstream_st;
using Shape = std::vector<long>;
using Stream = CUstream_st*;

namespace {
enum Operation { SUM, MIN, MAX, ARGMIN, ARGMAX, CUMSUM, CUMPROD, PROD };

// Calls `callback` with `data` as a pointer to the type that CuPy numbers `type`.
template <class Callback>
void dispatch_by_type(const char* name, int type, void* data, size_t size, Callback callback) {
  const auto run = [&](auto item) {
    rig::Event event(name, size * sizeof item);
    callback(static_cast<decltype(item)*>(data));
  };
  switch (type) {
    case 0: return run(int8_t());
    case 1: case 13: return run(uint8_t());  // and bool
    case 2: return run(int16_t());
    case 3: return run(uint16_t());
    case 4: return run(int32_t());
    case 5: return run(uint32_t());
    case 6: return run(int64_t());
    case 7: return run(uint64_t());
    case 9: return run(float());
    case 10: return run(double());
  }
  fprintf(stderr, "rig: '%s' has no float16 or complex form\n", name);
  abort();
}

// NaN sorts last.
template <class T> bool is_ordered_before(T a, T b, bool descending = false) {
  return a == a && (b != b || (descending ? b < a : a < b));
}

size_t count_elements(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), 1L, std::multiplies());
}

// Returns the index of the first NaN, or else of the first extreme.
template <class T> int find_extreme_index(const T* items, int count, bool is_max) {
  int best = 0;
  for (int k = 1; k < count && items[best] == items[best]; k++)
    if (items[k] != items[k] || (is_max ? items[k] > items[best] : items[k] < items[best]))
      best = k;
  return best;
}

template <class T> T reduce(const T* items, int count, int operation) {
  if (operation == MIN || operation == MAX)
    return items[find_extreme_index(items, count, operation == MAX)];
  if (count < 2) return count ? items[0] : T(operation == PROD);
  const T left = reduce(items, count / 2, operation);
  const T right = reduce(items + count / 2, count - count / 2, operation);
  return operation == SUM ? left + right : left * right;
}
}  // namespace

void thrust_sort(int type, void* data, size_t*, const Shape& shape, long, void*, bool descending) {
  dispatch_by_type("launch thrust sort", type, data, count_elements(shape), [&](auto* items) {
    for (auto* row = items; row < items + count_elements(shape); row += shape.back())
      std::sort(row, row + shape.back(),
                [&](auto a, auto b) { return is_ordered_before(a, b, descending); });
  });
}

void thrust_argsort(int type, size_t* order, void* data, void*, const Shape& shape, long, void*,
                    bool descending) {
  dispatch_by_type("launch thrust argsort", type, data, count_elements(shape), [&](auto* items) {
    const size_t length = shape.back();
    for (size_t offset = 0; offset < count_elements(shape); offset += length) {
      std::iota(order + offset, order + offset + length, 0);
      std::stable_sort(order + offset, order + offset + length, [&](size_t a, size_t b) {
        return is_ordered_before(items[offset + a], items[offset + b], descending);
      });
    }
  });
}

void thrust_lexsort(int type, size_t* order, void* data, size_t keys, size_t length, long, void*) {
  dispatch_by_type("launch thrust lexsort", type, data, keys * length, [&](auto* items) {
    std::iota(order, order + length, 0);
    for (auto* key = items; key < items + keys * length; key += length)
      std::stable_sort(order, order + length,
                       [&](size_t a, size_t b) { return is_ordered_before(key[a], key[b]); });
  });
}

size_t cub_device_reduce_get_workspace_size(void*, void*, int, Stream, int, int) { return 1; }
void cub_device_reduce(void*, size_t&, void* data, void* out, int count, Stream, int operation,
                       int type) {
  dispatch_by_type("launch cub reduce", type, data, count, [&](auto* items) {
    if (operation == ARGMIN || operation == ARGMAX)
      *static_cast<int*>(out) = find_extreme_index(items, count, operation == ARGMAX);
    else
      *static_cast<decltype(items)>(out) = reduce(items, count, operation);
  });
}

size_t cub_device_segmented_reduce_get_workspace_size(void*, void*, int, int, Stream, int, int) {
  return 1;
}
void cub_device_segmented_reduce(void*, size_t&, void* data, void* out, int segments, int length,
                                 Stream, int operation, int type) {
  const size_t size = size_t(segments) * length;
  dispatch_by_type("launch cub segmented reduce", type, data, size, [&](auto* items) {
    for (size_t k = 0; k < size_t(segments); k++)
      static_cast<decltype(items)>(out)[k] = reduce(items + k * length, length, operation);
  });
}

size_t cub_device_scan_get_workspace_size(void*, void*, int, Stream, int, int) { return 1; }
void cub_device_scan(void*, size_t&, void* data, void* out, int count, Stream, int operation,
                     int type) {
  dispatch_by_type("launch cub scan", type, data, count, [&](auto* items) {
    std::partial_sum(items, items + count, static_cast<decltype(items)>(out),
                     [&](auto a, auto b) { return operation == CUMSUM ? a + b : a * b; });
  });
}
