// The second stage of reduce: the partial sums of hot rows, one launch a level. Each chunk has a
// group of lanes, which leaves at once unless the chunk's first and last entries share a row.
#include "cuda/job_list.h"
#include "cuda/runs.h"

namespace shardemb::gpu {
namespace {

struct PlannedChunks : Runs {
  uint32_t skipped_key;
  int32_t width;
  uint32_t first_read, first_written;  // where the level below and this one start
};

template <class S, int N>
SHARDEMB_DEVICE void sum_chunk(const PlannedChunks& job, const Entries& entries, int level,
                               const Group& group) {
  const auto chunk = static_cast<uint32_t>(group.index);
  S* partial = static_cast<S*>(job.partials) + int64_t{job.first_written + chunk} * job.width;
  for (uint32_t pass = 0; pass < Slice<S, N>::passes(job.width); ++pass) {
    const Slice<S, N> slice(group, job.width, pass);
    RunSum<S, N> total{entries, job, slice};
    total.add({level > 1, job.first_read + chunk * kChunk, kChunk, kChunk, 0});
    slice.store(partial, total.sum);
  }
}

template <class List, class S>
__global__ void __launch_bounds__(kThreads, 2)
    sum_chunks_kernel(const List __grid_constant__ jobs, Entries entries, int level) {
  const auto& share = jobs.share();
  const PlannedChunks& job = share.job;
  const Group group(job.shape, share.block);
  if (group.index >= job.items(level)) return;
  const int64_t length = int64_t{1} << kChunkLog2 * level;
  const uint32_t* keys = entries.keys + job.first_entry + group.index * length;
  if (keys[0] != keys[length - 1] || keys[0] == job.skipped_key) return;
  if (job.shape.packed) return sum_chunk<S, kSumPack<S>>(job, entries, level, group);
  sum_chunk<S, 1>(job, entries, level, group);
}

// A level that would have only one chunk isn't worth a launch.
uint8_t count_levels(uint32_t entries) {
  uint8_t levels = 0;
  for (uint32_t chunks = entries / kChunk; chunks > 1; chunks /= kChunk) ++levels;
  return levels;
}

template <class S>
void sum_levels(Context& context, const std::vector<ReduceShard>& shards, const Entries& entries,
                std::vector<Runs>& runs) {
  std::vector<int64_t> starts;
  int64_t size = 0;
  int levels = 0;
  for (size_t s = 0; s < shards.size(); ++s) {
    runs[s].levels = count_levels(runs[s].entries);
    levels = larger<int>(levels, runs[s].levels);
    starts.push_back(size);
    const int64_t elements =
        int64_t{runs[s].first_partial(runs[s].levels + 1)} * shards[s].shard.width;
    size += ceil_div(elements, kWarp) * kWarp;  // the next shard's rows start on a cache line
  }
  if (levels == 0) return;
  S* partials = allocate<S>(context, size);
  for (size_t s = 0; s < shards.size(); ++s) runs[s].partials = partials + starts[s];

  for (int level = 1; level <= levels; ++level) {
    Schedule<PlannedChunks> schedule;
    for (size_t s = 0; s < shards.size(); ++s) {
      if (runs[s].levels < level) continue;
      const Shard& shard = shards[s].shard;
      schedule.add({runs[s], runs[s].first_key + shard.rows, shard.width,
                    runs[s].first_partial(level - 1), runs[s].first_partial(level)},
                   runs[s].shape.blocks(runs[s].items(level)));
    }
    schedule.launch(context, SHARDEMB_KERNEL(sum_chunks_kernel, S), entries, level);
  }
}

}  // namespace

void sum_chunks(Context& context, DType type, const std::vector<ReduceShard>& shards,
                const Entries& entries, std::vector<Runs>& runs) {
  with_sum_type(type, [&](auto sum) { sum_levels<decltype(sum)>(context, shards, entries, runs); });
}

}  // namespace shardemb::gpu
