// Checks and stages ids, a feature at a time. Row blocks are grouped by a counting sort.
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace shardemb::SHARDEMB_ISA {
namespace {

// The loops over bags and ids only note that something is wrong, so that they vectorise.
template <class Offset>
bool rebase_offsets(const Offset* __restrict given, int32_t count, int64_t origin,
                    int32_t* __restrict out) {
  int falls = 0;
  for (int32_t i = 1; i < count; ++i) falls |= given[i] < given[i - 1];
  if (out) {
    for (int32_t i = 0; i < count; ++i) {
      out[i] = static_cast<int32_t>(static_cast<uint64_t>(given[i]) - origin);
    }
  }
  return !falls;
}

// Writes the feature's bounds, counted from its first id, unless `out` is null.
bool stage_offsets(const BucketJob& job, int32_t* out) {
  const int32_t origin = job.bound(0), inner = job.bags - 1;
  bool valid = job.bound_is_valid(0) && job.bound_is_valid(job.bags);
  if (out) {
    out[0] = 0;
    out[job.bags] = job.bound(job.bags) - origin;
  }
  if (inner <= 0) return valid;
  if (job.form == OffsetForm::Fixed) {
    const int32_t length = job.source_ids / job.source_bags;
    if (out) {
      for (int32_t bag = 1; bag <= inner; ++bag) out[bag] = bag * length;
    }
    return valid;
  }
  valid &= job.bound_is_valid(1);
  const int64_t first = job.first_bag + (job.form != OffsetForm::Ends);
  return valid && job.offsets.with_pointer(first, [&](const auto* given) {
    return rebase_offsets(given, inner, origin, out ? out + 1 : nullptr);
  });
}

template <class Id, class Staged>
bool copy_ids(const Id* __restrict ids, int32_t count, int64_t rows, Staged* __restrict out) {
  using Unsigned = std::make_unsigned_t<Id>;
  Unsigned highest = 0;
  for (int32_t i = 0; i < count; ++i) {
    highest = larger(highest, static_cast<Unsigned>(ids[i]));
    out[i] = static_cast<Staged>(ids[i]);
  }
  return count == 0 || (static_cast<Id>(highest) >= 0 && static_cast<int64_t>(highest) < rows);
}

bool stage_whole(const BucketJob& job, const Staging& staging) {
  const int32_t begin = job.bound(0), end = job.bound(job.bags);
  job.out_counts[0] = end - begin;
  if (job.weights) {
    for (int32_t i = begin; i < end; ++i) staging.weights.set(job.first_slot + i, job.weight(i));
  }
  return job.ids.with_pointer(begin, [&](const auto* ids) {
    return staging.ids.with_pointer(job.first_slot + begin, [&](auto* out) {
      return copy_ids(ids, end - begin, job.rows, out);
    });
  });
}

bool stage_blocks(const BucketJob job, const Staging staging) {
  const int32_t begin = job.bound(0), end = job.bound(job.bags);
  int32_t* const block_at = scratch<int32_t, BucketJob>(end - begin + 2 * int64_t{job.blocks});
  int32_t* const starts = block_at + (end - begin);
  int32_t* const filled = starts + job.blocks;
  std::fill_n(filled, job.blocks, 0);
  bool valid = true;
  for (int32_t i = begin; i < end; ++i) {
    valid &= job.id_is_valid(job.ids[i]);
    ++filled[block_at[i - begin] = job.block_of(job.ids[i])];
  }
  for (int32_t block = 0, slot = job.first_slot + begin; block < job.blocks; ++block) {
    starts[block] = slot;
    slot += filled[block];
    job.out_counts[block] = filled[block];
    filled[block] = 0;
  }
  for (int32_t bag = 0, i = begin;; ++bag) {
    for (int64_t block = 0; job.out_offsets && block < job.blocks; ++block) {
      job.out_offsets[block * (job.bags + 1) + bag] = filled[block];
    }
    if (bag == job.bags) return valid;
    const int32_t bag_end = job.bound(bag + 1);
    const double mean_weight = job.mean_as_weights ? job.mean_weight(i, bag_end) : 0;
    for (; i < bag_end; ++i) {
      const int32_t block = block_at[i - begin], slot = starts[block] + filled[block]++;
      staging.ids.set(slot, job.ids[i]);
      staging.positions[slot] = i - begin;
      if (job.weights) staging.weights.set(slot, job.weight(i));
      if (job.mean_as_weights) staging.weights.set(slot, mean_weight);
    }
  }
}

Status first_fault(const BucketJob& job, int64_t index) {
  for (int32_t bag = 0; bag <= job.bags; ++bag) {
    if (!job.bound_is_valid(bag)) return job.offset_fault(index, bag);
  }
  for (int32_t i = job.bound(0); i < job.bound(job.bags); ++i) {
    if (!job.id_is_valid(job.ids[i])) return {Fault::Id, index, job.ids[i], 0};
  }
  return {};
}

}  // namespace

void bucket(Context&, const std::vector<BucketJob>& jobs, const Staging& staging) {
  std::atomic<bool> faulty{false};
  const int threads = threads_for(int64_t{staging.slots} * 12);
  run_tasks(static_cast<int64_t>(jobs.size()), threads, [&](int64_t index) {
    const BucketJob& job = jobs[index];
    std::fill_n(job.out_counts, job.blocks, 0);
    const bool whole = job.blocks == 1;
    if (!stage_offsets(job, whole ? job.out_offsets : nullptr) ||
        !(whole ? stage_whole(job, staging) : stage_blocks(job, staging))) {
      faulty = true;
    }
  });
  if (!faulty || staging.status->fault != Fault::None) return;
  // Bad offsets may put good ids in the wrong feature, so they are reported first.
  for (size_t index = 0; index < jobs.size() && staging.status->fault != Fault::Offset; ++index) {
    const Status status = first_fault(jobs[index], static_cast<int64_t>(index));
    if (status.fault > staging.status->fault) *staging.status = status;
  }
}

}  // namespace shardemb::SHARDEMB_ISA
