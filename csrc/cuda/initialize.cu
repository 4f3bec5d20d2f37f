// Initial values: a group of lanes for each row. Arithmetic, not memory, sets the pace.
#include "common/random.h"
#include "cuda/device.h"
#include "cuda/row_group.h"

namespace shardemb::gpu {
namespace {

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
    char* const values_row =
        static_cast<char*>(job.shard.values) + int64_t{row} * job.shard.width * size_of(type);
    with_row<S>(values_row, type, [&](auto* to) { slice.store(to, values); });
  }
}

template <class S>
__global__ void __launch_bounds__(kThreads)
    initialize_kernel(InitializeJob job, GroupShape shape, DType type) {
  const Group group(shape, blockIdx.x);
  if (group.index >= job.shard.rows) return;
  if (shape.packed) return initialize_row<S, kSumPack<S>>(job, type, group);
  initialize_row<S, 1>(job, type, group);
}

}  // namespace

void Gpu::initialize(Context& context, DType type, const InitializeJob& job) {
  const int pack = sum_pack(type);
  const bool aligned = holds_packs(job.shard.values, 0, type, pack);
  const auto shape = GroupShape::for_rows(job.shard.width, pack, aligned);
  const auto kernel = type == DType::F64 ? initialize_kernel<double> : initialize_kernel<float>;
  launch(context, kernel, shape.blocks(job.shard.rows), job, shape, type);
}

}  // namespace shardemb::gpu
