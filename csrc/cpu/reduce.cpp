// Sort and reduce, a shard at a time: sort.h sorts its entries, and sum_rows.cpp sums them.
#include <stdexcept>

#include "cpu/device.h"
#include "cpu/fetch.h"
#include "cpu/sort.h"
#include "cpu/vec.h"

namespace shardemb::SHARDEMB_ISA {
namespace {

constexpr int64_t kMostDenseBytes = 16 << 20;

// A shard's gradients are mostly a few columns of a wide matrix. Read in the order of the ids, each
// row of those would cost a page walk, and they would crowd into a part of the cache's sets.
void make_gradients_dense(int64_t width, GradientJob* jobs, int64_t count, int threads) {
  const auto row_bytes = [&](const GradientJob& job) {
    return width * size_of(job.gradient.dtype);
  };
  const auto pays = [&](const GradientJob& job) {
    return job.gradient.stride * size_of(job.gradient.dtype) >= row_bytes(job) + 512 &&
           job.bags.size >= 64 && job.bags.id_count / 2 >= job.bags.size;
  };
  int64_t total = 0;
  for (const GradientJob* job = jobs; job != jobs + count; ++job) {
    total += pays(*job) ? round_up(job->bags.size * row_bytes(*job), 64) : 0;
  }
  if (total == 0 || total > kMostDenseBytes) return;
  char* to = scratch<char, struct DenseGradients>(total);
  for (GradientJob* job = jobs; job != jobs + count; ++job) {
    if (!pays(*job)) continue;
    const char* const from = static_cast<const char*>(job->gradient.data);
    const int64_t bytes = row_bytes(*job), distance = prefetch_distance(bytes);
    const int64_t stride = job->gradient.stride * size_of(job->gradient.dtype);
    const int64_t size = job->bags.size, share = ceil_div(size, threads);
    run_tasks(threads, threads, [=](int64_t part) {
      for (int64_t bag = part * share, end = smaller(bag + share, size); bag < end; ++bag) {
        prefetch(from + smaller(bag + distance, end - 1) * stride, bytes);
        memcpy(to + bag * bytes, from + bag * stride, bytes);
      }
    });
    job->gradient = {to, width, job->gradient.dtype};
    to += round_up(size * bytes, 64);
  }
}

// A shard's part of the call.
struct ShardWork {
  int64_t first_entry, entries;
  int32_t first_job, jobs;
  Sorted sorted;
};

// What `Reduction::sorted` holds.
struct Kept {
  ShardWork* shards;
  uint64_t* keys;
  Term* terms;
  int64_t bytes;

  Kept(void* start, int32_t shard_count, int32_t entries) {
    Carver carver(start);
    shards = carver.take<ShardWork>(shard_count);
    keys = carver.take<uint64_t>(entries);
    terms = carver.take<Term>(entries);
    bytes = carver.bytes();
  }
};

// Copies the jobs into the order of their shards, and otherwise keeps their order.
GradientJob* group_by_shard(const Cpu& cpu, const Reduction& call, ShardWork* work) {
  const auto for_each_job = [&](const auto& body) {
    for (int32_t gradient = 0; gradient < call.gradient_count; ++gradient) {
      for (int32_t number = 0; number < call.gradients[gradient].count; ++number) {
        if (const GradientJob* job = call.job(gradient, number)) body(*job, work[job->shard]);
      }
    }
  };
  std::fill_n(work, call.shard_count, ShardWork{});
  for_each_job([](const GradientJob& job, ShardWork& own) {
    own.entries += job.bags.id_count;
    ++own.jobs;
  });
  int64_t entries = 0;
  int32_t count = 0;
  for (ShardWork* own = work; own != work + call.shard_count; ++own) {
    own->first_entry = std::exchange(entries, entries + own->entries);
    own->first_job = std::exchange(count, count + std::exchange(own->jobs, 0));
  }
  if (entries > call.most_entries)
    throw std::invalid_argument("the gradients have too many entries");
  GradientJob* const jobs = cpu.allocate<GradientJob>(count);
  for_each_job(
      [&](const GradientJob& job, ShardWork& own) { jobs[own.first_job + own.jobs++] = job; });
  return jobs;
}

int64_t count_rows(const Sorted& sorted) {
  int64_t rows = sorted.size > 0;
  for (int64_t i = 1; i < sorted.size; ++i)
    rows += row_in(sorted.keys[i]) != row_in(sorted.keys[i - 1]);
  return rows;
}

void stamp_rows(const ReduceShard& shard, const Sorted& sorted) {
  int32_t* const stamps = shard.stamps;
  const int32_t period = shard.period;
  for (int64_t i = 0; i < sorted.size; ++i) {
    __builtin_prefetch(stamps + row_in(sorted.keys[smaller(i + 32, sorted.size - 1)]), 1);
    stamps[row_in(sorted.keys[i])] = period;
  }
}

}  // namespace

int64_t Cpu::sorted_bytes(const Reduction& call) {
  return Kept(nullptr, call.shard_count, call.most_entries).bytes;
}

void Cpu::run_step(const Reduction& call) const {
  if (call.ahead) throw std::invalid_argument("only a GPU sorts ahead of the gradients");
  if (call.is_empty()) return;
  if (call.copied) return copy_rows(call);
  const Kept kept(call.sorted, call.shard_count, call.most_entries);
  ShardWork* const work = call.sorted ? kept.shards : allocate<ShardWork>(call.shard_count);
  GradientJob* const jobs = call.is_sorted ? nullptr : group_by_shard(*this, call, work);

  const auto run = [&](int32_t number, int threads) {
    const ShardInfo& info = call.shards[number];
    ShardWork& own = work[number];
    if (!call.is_sorted) {
      // What is sorted only for this call stays in the thread's scratch space, and so in its cache.
      const bool keeps = call.sorted;
      if (!keeps) make_gradients_dense(info.width, jobs + own.first_job, own.jobs, threads);
      own.sorted = sort_entries(
          {nullptr, info.first_row, info.rows, info.width}, jobs + own.first_job, own.jobs,
          own.entries,
          keeps ? kept.keys + own.first_entry : scratch<uint64_t, struct Keys>(own.entries),
          keeps ? kept.terms + own.first_entry : scratch<Term, Term>(own.entries), keeps, threads);
    }
    if (call.sorted) {
      own.sorted.keys = kept.keys + own.first_entry;
      own.sorted.terms = kept.terms + own.first_entry;
    }
    if (call.out_counts) call.out_counts[number] = count_rows(own.sorted);
    if (!call.reduces(number)) return;
    const int32_t place = call.reads_offloaded_rows() ? call.offloaded.place_of(number) : -1;
    if (place >= 0) {
      const OffloadedShard& shard = call.offloaded.all[place];
      ask_for_rows(shard, shard.array_count, own.sorted.size,
                   [&](int64_t i) { return row_in(own.sorted.keys[i]); });
    }
    const ReduceShard shard = call.resolve(number, own.first_entry);
    reduce_sorted(shard, own.sorted, call.options, threads);
    if (shard.stamps) stamp_rows(shard, own.sorted);
  };
  const auto bytes = [&](int32_t number) {
    const ShardInfo& info = call.shards[number];
    const bool sorts = call.out_counts || (call.sorted && !call.is_sorted);
    if (work[number].entries == 0 || !(sorts || call.reduces(number))) return int64_t{0};
    return work[number].entries * larger<int64_t>(info.width * size_of(info.type), 128);
  };
  run_balanced(call.shard_count, bytes, run);
}

}  // namespace shardemb::SHARDEMB_ISA
