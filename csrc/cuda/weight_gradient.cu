// The gradient of per-sample weights: a group of lanes for each id takes one dot product.
#include "cuda/weight_gradient.h"

#include "cuda/find_bag.h"

namespace shardemb::gpu {
namespace {

template <class S, int N>
SHARDEMB_DEVICE S dot_of_id(const PlannedDots& job, const Group& group) {
  const DType type = job.type;
  const auto position = static_cast<int32_t>(group.index);
  const int64_t row_bytes = job.shard.width * size_of(type);
  char* const row = job.shard.address_of(job.bags.ids[position], job.bags.padding, row_bytes);
  if (!row) return 0;
  Slice<S, N>(group, job.shard.width, 0).prefetch(row, size_of(type));
  const Bag bag = find_bag(job.bags, position);
  if (!bag.holds(position)) return 0;

  S dot = 0;
  for (uint32_t pass = 0; pass < Slice<S, N>::passes(job.shard.width); ++pass) {
    const Slice<S, N> slice(group, job.shard.width, pass);
    typename Slice<S, N>::Values gradient, values;
    with_float_type(job.gradient.dtype, [&](auto element) {
      const auto* rows = static_cast<const decltype(element)*>(job.gradient.data);
      gradient = slice.load(rows + bag.index * job.gradient.stride);
    });
    with_row<S>(row, type, [&](const auto* from) { values = slice.load(from); });
    slice.each([&](int k, int i) { dot += values[k][i] * gradient[k][i]; });
  }
  return group.fold(dot, [](S a, S b) { return a + b; });
}

template <class S>
__global__ void __launch_bounds__(kThreads) weight_gradient_kernel(DeviceJobs<PlannedDots> jobs) {
  jobs.for_each_block([](const PlannedDots& job, int64_t block) {
    const Group group(job.shape, block);
    if (!is_summed_in<S>(job.type) || group.index >= job.bags.id_count) return;
    const S dot =
        job.shape.packed ? dot_of_id<S, kSumPack<S>>(job, group) : dot_of_id<S, 1>(job, group);
    if (group.lane == 0) job.out.set(group.index, dot);
  });
}

}  // namespace

void launch_alone(Context& context, const JobLaunch<PlannedDots>& step) {
  for_each_sum_type(step.types, [&](auto sum) {
    launch(context, weight_gradient_kernel<decltype(sum)>, step.grid, step.jobs);
  });
}

}  // namespace shardemb::gpu
