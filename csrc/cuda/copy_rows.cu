// Touched rows and their state, to and from the copies that a rule written in Python updates.
//
// As in reduce.cu, each touched row has a group of lanes, and an offloaded one its addresses.
#include "cuda/plan_runs.h"

namespace shardemb::gpu {
namespace {

template <class S, int N, class T>
SHARDEMB_DEVICE void copy_row(const PlannedShard& job, const Group& group, uint32_t row, T* own,
                              S* copy, bool back) {
#pragma unroll 1
  for (uint32_t pass = 0; pass < Slice<S, N>::passes(job.shard.width); ++pass) {
    const Slice<S, N> slice(group, job.shard.width, pass);
    if (!back) {
      slice.store(copy, slice.load(own));
      continue;
    }
    auto values = slice.load(copy);
    round_updated<T>(job, row, slice, values);
    slice.store(own, values);
  }
}

template <class S>
__global__ void __launch_bounds__(kThreads, sizeof(S) == 4 ? kBlocksAtOnce : 2)
    copy_rows_kernel(DeviceJobs<PlannedShard> jobs, const CopiedArray* arrays,
                     const uint32_t* run_keys, bool back) {
  jobs.for_each_block([&](const PlannedShard& job, int64_t block) {
    const Group group(job.runs.shape, block);
    if (!is_summed_in<S>(job.type) || group.index >= job.run_count) return;
    const CopiedRows rows = *job.copied;
    const int64_t place = group.index - rows.first;
    if (place < 0 || place >= rows.count) return;
    const uint32_t row = run_keys[job.first_run + group.index] - job.first_key;
    if (back && job.stamps && group.lane == 0) job.stamps[row] = job.period;
#pragma unroll 1
    for (int32_t at = 0; at < rows.arrays; ++at) {
      const CopiedArray array = arrays[rows.first_array + at];
      char* const own = job.addresses ? job.addresses[group.index].of[at]
                                      : static_cast<char*>(array.rows) +
                                            uint64_t{row} * array.width * size_of(array.type);
      S* const copy = static_cast<S*>(array.copies) + place * array.width;
      if (array.width < job.shard.width) {  // state with one value per row
        S* const state = reinterpret_cast<S*>(own);
        if (group.lane == 0) *(back ? state : copy) = *(back ? copy : state);
        continue;
      }
      with_row<S>(own, array.type, [&](auto* values) {
        if (job.runs.shape.packed) {
          return copy_row<S, kSumPack<S>>(job, group, row, values, copy, back);
        }
        copy_row<S, 1>(job, group, row, values, copy, back);
      });
    }
  });
}

}  // namespace

void copy_rows(Context& context, const ReduceRuns& step, int64_t blocks) {
  for_each_sum_type(step.most.types, [&](auto sum) {
    launch(context, copy_rows_kernel<decltype(sum)>, blocks, step.planned.jobs(0),
           step.call->copied_arrays, step.entries.run_keys,
           step.options.epilogue == Epilogue::CopyBack);
  });
}

}  // namespace shardemb::gpu
