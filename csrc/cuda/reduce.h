// The loops of a reduction, which end in the kernel of reduce.cu.
#pragma once

#include "cuda/plan_runs.h"
#include "cuda/sort_entries.h"

namespace shardemb::gpu {

struct PlanShard {
  Reduction call;
  Entries entries;
  const RowAddresses* addresses;

  SHARDEMB_DEVICE PlannedShard operator()(int32_t number) const {
    const ShardEntries& own = entries.shards[number];
    PlannedShard job{};
    if (own.runs == 0 || !call.reduces(number)) return job;
    static_cast<ReduceShard&>(job) = call.resolve(number, own.first_entry);
    const int pack = sum_pack(job.type);
    const auto holds_sums = [](const void* array) {
      return reinterpret_cast<uintptr_t>(array) % kWidestAccess == 0;
    };
    bool aligned = !own.unaligned && holds_packs(job.shard.values, 0, job.type, pack) &&
                   holds_sums(job.out_values) && holds_sums(job.second_state) &&
                   (!is_elementwise(call.options.epilogue) || holds_sums(job.first_state));
    for (int at = 0; job.copied && at < job.copied->arrays; ++at) {
      const CopiedArray& array = call.copied_arrays[job.copied->first_array + at];
      aligned &= array.width == 1 ||
                 (holds_packs(array.rows, 0, array.type, pack) && holds_sums(array.copies));
    }
    job.runs = {nullptr,
                own.first_entry,
                own.entries,
                0,
                count_levels(own.entries),
                own.gradient_type(),
                own.mixed(),
                GroupShape::for_rows(job.shard.width, pack, aligned)};
    if (addresses && call.offloaded.place_of(number) >= 0)
      job.addresses = addresses + own.first_run;
    job.first_run = own.first_run;
    job.run_count = own.runs;
    job.first_key = static_cast<uint32_t>(call.shards[number].first_key);
    return job;
  }
};

struct CountRuns {
  const ShardEntries* shards;
  int64_t* counts;

  SHARDEMB_DEVICE void operator()(int64_t number) const { counts[number] = shards[number].runs; }
};

inline auto loops_of(Context& context, const Reduction& call) {
  const int32_t shards = call.is_empty() ? 0 : call.shard_count;
  const int64_t bytes = shards ? Entries(nullptr, call).bytes : 0;
  const Entries entries(call.sorted ? call.sorted : allocate<char>(context, bytes), call);
  TypeSet types = call.types;
  if (call.into_sums) (types = {}).add(call.norms.wide ? DType::F64 : DType::F32);
  const RunLimits most{call.most_entries, smaller<int64_t>(call.most_entries, call.total_rows),
                       call.widest, types};
  RowAddresses* const addresses =
      allocate<RowAddresses>(context, shards && call.reads_offloaded_rows() ? most.runs : 0);
  return in_order(sort_entries(context, call, entries),
                  each(call.out_counts ? shards : 0, CountRuns{entries.shards, call.out_counts}),
                  plan_and_reduce(context, call.options.epilogue == Epilogue::None ? 0 : shards,
                                  PlanShard{call, entries, addresses}, most, entries, call.options,
                                  addresses, &call));
}

}  // namespace shardemb::gpu
