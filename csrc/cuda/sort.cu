// torch links its own CUB, perhaps of another version; this keeps their symbols apart.
#define THRUST_CUB_WRAPPED_NAMESPACE shardemb_cub

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/launch.h"
#include "cuda/sort.h"

namespace shardemb::gpu {
namespace {

namespace cub = shardemb_cub::cub;

// Given no storage, a CUB algorithm only says how much it needs.
template <class Algorithm>
void run_with_storage(Context& context, Algorithm algorithm) {
  size_t bytes = 0;
  check(algorithm(nullptr, bytes));
  check(algorithm(context.allocate(larger<size_t>(bytes, 1)), bytes));
}

}  // namespace

void sort_pairs(Context& context, Pairs from, Pairs to, int32_t count, int bits) {
  run_with_storage(context, [&](void* storage, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(storage, bytes, from.keys, to.keys, from.values,
                                           to.values, count, 0, bits, stream_of(context));
  });
}

void running_sum(Context& context, int32_t* values, int32_t count) {
  run_with_storage(context, [&](void* storage, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(storage, bytes, values, values, count, stream_of(context));
  });
}

}  // namespace shardemb::gpu
