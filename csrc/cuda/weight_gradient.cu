// The gradient of per-sample weights: a group of lanes for each id takes one dot product.
#include "cuda/find_bag.h"
#include "cuda/job_list.h"
#include "cuda/ops.h"
#include "cuda/row_group.h"

namespace shardemb::gpu {
namespace {

struct PlannedDots : WeightGradientJob {
  GroupShape shape;
};

template <class S, int N>
SHARDEMB_DEVICE S dot_of_id(const PlannedDots& job, DType type, const Group& group) {
  const auto position = static_cast<int32_t>(group.index);
  const uint32_t row = job.shard.row_of(job.bags.ids[position], job.bags.padding);
  if (row == job.shard.rows) return 0;
  Slice<S, N>(group, job.shard.width, 0).prefetch(job.shard.values, row, size_of(type));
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
    with_row<S>(job.shard, type, row, [&](const auto* from) { values = slice.load(from); });
    slice.each([&](int k, int i) { dot += values[k][i] * gradient[k][i]; });
  }
  return group.fold(dot, [](S a, S b) { return a + b; });
}

template <class List, class S>
__global__ void __launch_bounds__(kThreads)
    weight_gradient_kernel(const List __grid_constant__ jobs, DType type) {
  const auto& share = jobs.share();
  const PlannedDots& job = share.job;
  const Group group(job.shape, share.block);
  if (group.index >= job.bags.id_count) return;
  const S dot = job.shape.packed ? dot_of_id<S, kSumPack<S>>(job, type, group)
                                 : dot_of_id<S, 1>(job, type, group);
  if (group.lane == 0) job.out.set(group.index, dot);
}

}  // namespace

void weight_gradient(Context& context, DType type, const std::vector<WeightGradientJob>& jobs) {
  const int pack = sum_pack(type);
  Schedule<PlannedDots> schedule;
  for (const WeightGradientJob& job : jobs) {
    const BagRows& gradient = job.gradient;
    const bool aligned = holds_packs(job.shard.values, 0, type, pack) &&
                         holds_packs(gradient.data, gradient.stride, gradient.dtype, pack);
    const auto shape = GroupShape::for_rows(job.shard.width, pack, aligned);
    schedule.add({job, shape}, shape.blocks(job.bags.id_count));
  }
  with_sum_type(type, [&](auto sum) {
    using S = decltype(sum);
    schedule.launch(context, SHARDEMB_KERNEL(weight_gradient_kernel, S), type);
  });
}

}  // namespace shardemb::gpu
