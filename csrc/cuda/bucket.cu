// Bucketing. The host knows how many ids a source has but not how its features divide them, so a
// feature gets threads by its share of the bags, and they stride over its bounds and its ids.
//
// A feature with one row block is checked and staged by the first kernel. The others get a key for
// each id, unique to its feature and row block, and a second kernel stages them from sorted keys.
#include "cuda/find_bag.h"
#include "cuda/job_list.h"
#include "cuda/ops.h"
#include "cuda/sort.h"

namespace shardemb::gpu {
namespace {

struct PlannedFeature : BucketJob {
  uint32_t first_key;
  int32_t thread_blocks;
};

// Source positions.
struct Range {
  int32_t begin, end;

  SHARDEMB_DEVICE explicit Range(const BucketJob& job)
      : begin(job.bound(0)), end(larger(begin, job.bound(job.bags))) {}
};

template <class Body>
SHARDEMB_DEVICE void stride_over(const Share<PlannedFeature>& share, int64_t count, Body body) {
  const int64_t threads = int64_t{share.job.thread_blocks} * kThreads;
#pragma unroll 1
  for (int64_t i = thread_index(share.block); i < count; i += threads) body(i);
}

SHARDEMB_DEVICE void stage(const BucketJob& job, const Staging& staging, int32_t position,
                           int64_t id, int32_t slot) {
  staging.ids.set(slot, id);
  if (job.mean_as_weights) {
    const Bag bag = find_bag(job, job.bags, position);
    staging.weights.set(slot, job.mean_weight(bag.begin, bag.end));
  } else if (job.weights) {
    staging.weights.set(slot, job.weight(position));
  }
}

// The least i in [begin, end) that is faulty, or -1. The whole block calls this.
template <class IsFaulty>
SHARDEMB_DEVICE int64_t first_faulty(int64_t begin, int64_t end, IsFaulty is_faulty) {
  __shared__ unsigned long long least;
  if (threadIdx.x == 0) least = ~0ull;
  int64_t i = begin + threadIdx.x;
  while (i < end && !is_faulty(static_cast<int32_t>(i))) i += kThreads;
  if (!__syncthreads_or(i < end)) return -1;
  if (i < end) atomicMin(&least, static_cast<unsigned long long>(i));
  __syncthreads();
  return static_cast<int64_t>(least);
}

// The one block that claims the status looks through the whole call again, so that the fault it
// names doesn't depend on timing. Offsets come first: bad ones put good ids in the wrong table.
template <class List>
SHARDEMB_DEVICE void report_first_fault(const List& jobs, Status* status) {
  auto* fault = reinterpret_cast<unsigned long long*>(&status->fault);
  constexpr auto kNone = static_cast<unsigned long long>(Fault::None);
  constexpr auto kClaimed = static_cast<unsigned long long>(Fault::Id);
  if (!__syncthreads_or(threadIdx.x == 0 && atomicCAS(fault, kNone, kClaimed) == kNone)) return;

  for (int32_t j = 0; j < jobs.size; ++j) {
    const BucketJob job = jobs[j];
    const int64_t bag =
        first_faulty(0, int64_t{job.bags} + 1, [&](int32_t at) { return !job.bound_is_valid(at); });
    if (bag < 0) continue;
    if (threadIdx.x == 0) *status = job.offset_fault(j, static_cast<int32_t>(bag));
    return;
  }
  for (int32_t j = 0; j < jobs.size; ++j) {
    const BucketJob job = jobs[j];
    const Range range(job);
    const int64_t position = first_faulty(
        range.begin, range.end, [&](int32_t at) { return !job.id_is_valid(job.ids[at]); });
    if (position < 0) continue;
    if (threadIdx.x == 0) *status = {Fault::Id, j, job.ids[position], 0};
    return;
  }
}

// Slots that no feature gives a key sort to the end.
__global__ void __launch_bounds__(kThreads)
    blank_keys_kernel(Pairs pairs, int32_t slots, uint32_t last_key) {
  const int64_t slot = thread_index(blockIdx.x);
  if (slot >= slots) return;
  pairs.keys[slot] = last_key;
  pairs.values[slot] = static_cast<uint32_t>(slot);
}

template <class List>
__global__ void __launch_bounds__(kThreads)
    bucket_kernel(const List __grid_constant__ jobs, Staging staging, uint32_t* keys) {
  const auto& share = jobs.share();
  const PlannedFeature& job = share.job;
  const Range range(job);
  const int32_t count = range.end - range.begin;
  const bool in_order = job.blocks == 1;
  bool faulty = false;

  if (in_order && thread_index(share.block) == 0) job.out_counts[0] = count;
  stride_over(share, int64_t{job.bags} + 1, [&](int64_t i) {
    const auto bag = static_cast<int32_t>(i);
    faulty |= !job.bound_is_valid(bag);
    if (in_order && job.out_offsets) {
      job.out_offsets[bag] = clamped(job.bound(bag) - range.begin, 0, count);
    }
  });
  stride_over(share, count, [&](int64_t i) {
    const auto position = static_cast<int32_t>(range.begin + i);
    const int64_t id = job.ids[position];
    faulty |= !job.id_is_valid(id);
    if (in_order) return stage(job, staging, position, id, job.first_slot + position);
    keys[job.first_slot + position] = job.first_key + job.block_of(id);
  });
  if (__syncthreads_or(faulty)) report_first_fault(jobs, staging.status);
}

// How many of the sorted pairs come before (key, slot).
SHARDEMB_DEVICE int32_t rank_of(Pairs sorted, int32_t count, uint32_t key, uint32_t slot) {
  int32_t low = 0, high = count;
  while (low < high) {
    const int32_t middle = low + (high - low) / 2;
    const uint64_t pair = uint64_t{sorted.keys[middle]} << 32 | sorted.values[middle];
    if (pair < (uint64_t{key} << 32 | slot)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class List>
__global__ void __launch_bounds__(kThreads)
    stage_sorted_kernel(const List __grid_constant__ jobs, Staging staging, Pairs sorted) {
  const auto& share = jobs.share();
  const PlannedFeature& job = share.job;
  const Range range(job);
  const auto rank = [&](int64_t block, uint32_t slot) {
    return rank_of(sorted, staging.slots, job.first_key + static_cast<uint32_t>(block), slot);
  };

  // Only slots in its range have a feature's keys, so it never stages more ids than the range has.
  const int32_t first = rank(0, 0);
  stride_over(share, rank(job.blocks, 0) - first, [&](int64_t i) {
    const auto position = static_cast<int32_t>(sorted.values[first + i]) - job.first_slot;
    const auto slot = static_cast<int32_t>(job.first_slot + range.begin + i);
    stage(job, staging, position, job.ids[position], slot);
    staging.positions[slot] = position - range.begin;
  });
  stride_over(share, job.blocks,
              [&](int64_t block) { job.out_counts[block] = rank(block + 1, 0) - rank(block, 0); });
  if (!job.out_offsets) return;
  const int64_t bounds = int64_t{job.bags} + 1;
  stride_over(share, job.blocks * bounds, [&](int64_t i) {
    const int64_t block = i / bounds;
    const int32_t position = job.bound(static_cast<int32_t>(i - block * bounds));
    job.out_offsets[i] = rank(block, job.first_slot + position) - rank(block, 0);
  });
}

void add_feature(Schedule<PlannedFeature>& schedule, const BucketJob& job, uint32_t first_key,
                 int64_t bounds) {
  const int64_t likely_ids = int64_t{job.source_ids} * job.bags / larger(job.source_bags, 1);
  const auto blocks = static_cast<int32_t>(blocks_for(larger(likely_ids, bounds)));
  schedule.add({job, first_key, blocks}, blocks);
}

}  // namespace

void bucket(Context& context, const std::vector<BucketJob>& jobs, const Staging& staging) {
  Schedule<PlannedFeature> all, to_sort;
  uint32_t keys = 0;
  for (const BucketJob& job : jobs) {
    const int64_t bounds = int64_t{job.bags} + 1;
    add_feature(all, job, keys, bounds);
    if (job.blocks == 1) continue;
    add_feature(to_sort, job, keys, job.blocks * (job.out_offsets ? bounds : 1));
    keys += job.blocks;
  }

  const bool sorts = keys > 0 && staging.slots > 0;
  Pairs unsorted{}, sorted{};
  if (sorts) {
    unsorted = allocate_pairs(context, staging.slots);
    sorted = allocate_pairs(context, staging.slots);
    launch(context, blank_keys_kernel, blocks_for(staging.slots), unsorted, staging.slots, keys);
  }
  all.launch(context, SHARDEMB_KERNEL(bucket_kernel), staging, unsorted.keys);
  if (sorts) sort_pairs(context, unsorted, sorted, staging.slots, bits_for(keys));
  to_sort.launch(context, SHARDEMB_KERNEL(stage_sorted_kernel), staging, sorted);
}

}  // namespace shardemb::gpu
