// Initial values: a group of lanes for each row. Arithmetic, not memory, sets the pace.
#include "common/random.h"
#include "cuda/job_list.h"
#include "cuda/ops.h"
#include "cuda/row_group.h"

namespace shardemb::gpu {
namespace {

struct PlannedRows : InitializeJob {
  GroupShape shape;
};

template <class S, int N>
SHARDEMB_DEVICE void initialize_row(const InitializeJob& job, DType type, const Group& group) {
  const auto row = static_cast<uint32_t>(group.index);
  const uint64_t key = row_key(job.seed, 0, job.shard.first_row + row);
  for (uint32_t pass = 0; pass < Slice<S, N>::passes(job.shard.width); ++pass) {
    const Slice<S, N> slice(group, job.shard.width, pass);
    typename Slice<S, N>::Values values;
    slice.each([&](int k, int i) {
      const auto column = static_cast<uint32_t>(job.first_column + slice.column(k) + i);
      values[k][i] = static_cast<S>(job.std) * static_cast<S>(normal(key, column));
    });
    with_row<S>(job.shard, type, row, [&](auto* to) { slice.store(to, values); });
  }
}

template <class List, class S>
__global__ void __launch_bounds__(kThreads)
    initialize_kernel(const List __grid_constant__ jobs, DType type) {
  const auto& share = jobs.share();
  const Group group(share.job.shape, share.block);
  if (group.index >= share.job.shard.rows) return;
  if (share.job.shape.packed) return initialize_row<S, kSumPack<S>>(share.job, type, group);
  initialize_row<S, 1>(share.job, type, group);
}

}  // namespace

void initialize(Context& context, DType type, const std::vector<InitializeJob>& jobs) {
  const int pack = sum_pack(type);
  Schedule<PlannedRows> schedule;
  for (const InitializeJob& job : jobs) {
    const bool aligned = holds_packs(job.shard.values, 0, type, pack);
    const auto shape = GroupShape::for_rows(job.shard.width, pack, aligned);
    schedule.add({job, shape}, shape.blocks(job.shard.rows));
  }
  with_sum_type(type, [&](auto sum) {
    using S = decltype(sum);
    schedule.launch(context, SHARDEMB_KERNEL(initialize_kernel, S), type);
  });
}

}  // namespace shardemb::gpu
