// Shares out the blocks and the memory of a reduction among its jobs, on the device.
#pragma once

#include "cuda/runs.h"

namespace shardemb::gpu {

// What the host knows of a reduction. No entry is summed over more than `width` columns.
struct RunLimits {
  int32_t entries;
  int64_t runs;
  int32_t width;
  TypeSet types;
};

struct PlannedRuns {
  PlannedShard* planned;
  int64_t* first_blocks;  // for each level: each job's, and the end of the last
  int32_t count;

  SHARDEMB_INLINE int64_t* blocks(int level) const {
    return first_blocks + level * (int64_t{count} + 1);
  }
  DeviceJobs<PlannedShard> jobs(int level) const { return {planned, blocks(level), count}; }
};

// A job's blocks in the reduce kernel, then in each level of sum_chunks, and its bytes of partials.
struct Needs {
  int64_t blocks[kMostLevels + 1];
  int64_t partials;

  friend SHARDEMB_DEVICE Needs operator+(Needs a, const Needs& b) {
#pragma unroll
    for (int level = 0; level <= kMostLevels; ++level) a.blocks[level] += b.blocks[level];
    a.partials += b.partials;
    return a;
  }
};

template <class Plan>
struct RunPlanner {
  Plan plan;
  PlannedRuns to;
  char* partials;

  SHARDEMB_DEVICE Needs operator()(int64_t number) const {
    const PlannedShard job = plan(static_cast<int32_t>(number));
    const Runs& runs = job.runs;
    Needs needs{};
    needs.blocks[0] = runs.shape.blocks(job.run_count);
#pragma unroll
    for (int level = 1; level <= kMostLevels; ++level) {
      needs.blocks[level] = level <= runs.levels ? runs.shape.blocks(runs.items(level)) : 0;
    }
    const int64_t row_bytes = int64_t{job.shard.width} * (job.type == DType::F64 ? 8 : 4);
    needs.partials = round_up(runs.first_partial(runs.levels + 1) * row_bytes, 128);
    return needs;
  }

  SHARDEMB_DEVICE void operator()(int64_t number, const Needs& before, const Needs& own) const {
    to.planned[number] = plan(static_cast<int32_t>(number));
    to.planned[number].runs.partials = partials + before.partials;
#pragma unroll
    for (int level = 0; level <= kMostLevels; ++level) {
      int64_t* const first = to.blocks(level) + number;
      first[0] = before.blocks[level];
      if (number + 1 == to.count) first[1] = before.blocks[level] + own.blocks[level];
    }
  }
};

// Sums each run, and applies the epilogue.
struct ReduceRuns : OwnLaunch {
  PlannedRuns planned;
  RunLimits most;
  Entries entries;
  ReduceOptions options;
  // If it reads offloaded rows: room for each run's addresses, and the call, on the host.
  RowAddresses* addresses;
  const Reduction* call;
};

void launch_alone(Context& context, const ReduceRuns& step);

// In the place of the reduce kernel, for CopyOut and CopyBack.
void copy_rows(Context& context, const ReduceRuns& step, int64_t blocks);

// Stochastically, if the table has 16 bits.
template <class T, class S, int N>
SHARDEMB_DEVICE void round_updated(const ReduceShard& job, uint32_t row, const Slice<S, N>& slice,
                                   typename Slice<S, N>::Values& values) {
  if constexpr (is_16_bit_float<T>) {
    const uint64_t key = job.noise_key(row);
    slice.each([&](int k, int i) {
      const auto column = static_cast<uint32_t>(job.first_column + slice.column(k) + i);
      values[k][i] = round_stochastically<T>(values[k][i], random_bits(key, column));
    });
  }
}

// plan(number) gives each of `count` jobs, but for its partials.
template <class Plan>
auto plan_and_reduce(Context& context, int32_t count, const Plan& plan, const RunLimits& most,
                     const Entries& entries, const ReduceOptions& options,
                     RowAddresses* addresses = nullptr, const Reduction* call = nullptr) {
  const int64_t row_bytes = int64_t{most.width} * (most.types.has(DType::F64) ? 8 : 4);
  // Each level has a 32nd of the rows of the one below, so all have fewer than a 31st of the
  // entries.
  const int64_t partial_bytes =
      count && count_levels(most.entries)
          ? ceil_div(most.entries, kChunk - 1) * row_bytes + 128 * int64_t{count}
          : 0;
  const int64_t bounds = count ? (kMostLevels + 1) * (int64_t{count} + 1) : 0;
  const PlannedRuns to{allocate<PlannedShard>(context, count), allocate<int64_t>(context, bounds),
                       count};
  const RunPlanner<Plan> planner{plan, to, allocate<char>(context, partial_bytes)};
  return in_order(scan<Needs>(count, planner),
                  ReduceRuns{{count}, to, most, entries, options, addresses, call});
}

}  // namespace shardemb::gpu
