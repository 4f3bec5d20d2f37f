// The first stage of reduce: one thread for each id writes an entry, and the entries are sorted.
//
// An id that touches nothing gets the key after its shard's last row. Every shard thus keeps as
// many entries as it has ids, and the host knows where they lie without reading anything back.
#include "cuda/find_bag.h"
#include "cuda/job_list.h"
#include "cuda/runs.h"
#include "cuda/sort.h"

namespace shardemb::gpu {
namespace {

struct PlannedEntries : GradientJob {
  Shard shard;
  uint32_t first_entry, first_key;
};

template <class List>
__global__ void __launch_bounds__(kThreads)
    entries_kernel(const List __grid_constant__ jobs, Pairs pairs, Term* terms,
                   const int64_t* skip) {
  const auto& share = jobs.share();
  const PlannedEntries& job = share.job;
  const Bags& bags = job.bags;
  if (thread_index(share.block) >= bags.id_count) return;
  const auto position = static_cast<int32_t>(thread_index(share.block));
  const uint32_t entry = job.first_entry + position;

  const int64_t id = bags.ids[position];
  const Bag bag = find_bag(bags, position);
  const bool counts = bag.holds(position) && !(skip && *skip);
  const uint32_t row = counts ? job.shard.row_of(id, bags.padding) : job.shard.rows;
  pairs.keys[entry] = job.first_key + row;
  pairs.values[entry] = entry;
  if (row == job.shard.rows) return;

  const int64_t offset = bag.index * job.gradient.stride * size_of(job.gradient.dtype);
  const double weight = bags.weights ? bags.weights[position] : 1.0;
  terms[entry] = {static_cast<const char*>(job.gradient.data) + offset,
                  job.bag_factor(bag.begin, bag.end) * weight};
}

__global__ void __launch_bounds__(kThreads)
    run_starts_kernel(const uint32_t* keys, int32_t count, int32_t* starts) {
  const int64_t entry = thread_index(blockIdx.x);
  if (entry < count) starts[entry] = entry > 0 && keys[entry] != keys[entry - 1];
}

// Neighbouring shards that are sorted together. Keys have 32 bits, so beyond 2^32 rows in all there
// is more than one batch.
struct Batch {
  int32_t first_entry, entries;
  int64_t keys;
};

}  // namespace

Entries sort_entries(Context& context, const std::vector<ReduceShard>& shards,
                     const std::vector<GradientJob>& jobs, const ReduceOptions& options,
                     std::vector<Runs>& runs) {
  Schedule<PlannedEntries> schedule;
  std::vector<Batch> batches(1);
  int32_t count = 0;
  bool needs_slots = false;
  for (size_t s = 0; s < shards.size(); ++s) {
    const ReduceShard& shard = shards[s];
    if (batches.back().keys + shard.shard.rows > UINT32_MAX) batches.push_back({count, 0, 0});
    Batch& batch = batches.back();
    runs[s].first_entry = count;
    runs[s].entries = shard.entries;
    runs[s].first_key = static_cast<uint32_t>(batch.keys);
    batch.entries += shard.entries;
    batch.keys += int64_t{shard.shard.rows} + 1;
    for (int32_t j = shard.first_job; j < shard.first_job + shard.jobs; ++j) {
      schedule.add({jobs[j], shard.shard, static_cast<uint32_t>(count), runs[s].first_key},
                   blocks_for(jobs[j].bags.id_count));
      count += jobs[j].bags.id_count;
    }
    needs_slots |= options.needs_slots(shard);
  }

  const Pairs unsorted = allocate_pairs(context, count), sorted = allocate_pairs(context, count);
  Term* terms = allocate<Term>(context, count);
  schedule.launch(context, SHARDEMB_KERNEL(entries_kernel), unsorted, terms, options.skip);
  for (const Batch& batch : batches) {
    sort_pairs(context, unsorted + batch.first_entry, sorted + batch.first_entry, batch.entries,
               bits_for(static_cast<uint32_t>(batch.keys - 1)));
  }

  int32_t* run_numbers = nullptr;
  if (needs_slots) {
    run_numbers = allocate<int32_t>(context, count);
    launch(context, run_starts_kernel, blocks_for(count), sorted.keys, count, run_numbers);
    running_sum(context, run_numbers, count);
  }
  return {sorted.keys, sorted.values, terms, run_numbers};
}

}  // namespace shardemb::gpu
