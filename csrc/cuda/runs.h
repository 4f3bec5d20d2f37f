// Sorted entries, and the sums of their runs. An entry is one id's contribution to a row; a run is
// all the entries of a row, in their first order.
//
// A hot row's run is too long for one group of lanes. So, counting from the shard's first entry,
// every chunk of 32 entries that lies within one run is summed ahead of time, in parallel; then
// every chunk of 32 such sums, and so on. Level 0 is the entries. A run of any length is then at
// most 63 items of each level, which are added in a fixed order.
#pragma once

#include "cuda/device_jobs.h"
#include "cuda/row_group.h"

namespace shardemb::gpu {

constexpr int kChunkLog2 = 5;
constexpr uint32_t kChunk = 1 << kChunkLog2;

constexpr int kMostLevels = 6;  // for 2^31 entries

// One shard's part of the Entries.
struct ShardEntries {
  uint32_t first_entry, entries;
  uint32_t first_run, runs;
  // Set by whichever jobs they are true of.
  bool has_type[4];
  bool unaligned;

  SHARDEMB_DEVICE bool mixed() const {
    return has_type[0] + has_type[1] + has_type[2] + has_type[3] > 1;
  }
  SHARDEMB_DEVICE DType gradient_type() const {
    return static_cast<DType>(has_type[0] ? 0 : has_type[1] ? 1 : has_type[2] ? 2 : 3);
  }
};

// The entries of all shards, by shard and row, and after them those that touch no row. This is
// what `Reduction::sorted` holds.
struct Entries {
  ShardEntries* shards;
  Term* terms;
  uint32_t* order;       // where in `terms` each entry is
  uint32_t* run_of;      // each entry
  uint32_t* run_starts;  // and the end of the last
  uint32_t* run_keys;    // the low 32 bits of the shard's first_key + the row

  // Only if they are sorted ahead of their gradients.
  int64_t* first_entries;  // of each job, and the end of the last
  uint32_t* run_of_term;
  bool* touched;  // for each run: whether any of its entries got a gradient
  double* zeros;  // the gradient of those that got none

  int64_t bytes;

  Entries() = default;
  Entries(void* start, const Reduction& call) : Entries{} {
    Carver carver(start);
    const int64_t count = call.most_entries;
    shards = carver.take<ShardEntries>(call.shard_count);
    terms = carver.take<Term>(count);
    for (uint32_t** array : {&order, &run_of, &run_starts, &run_keys}) {
      *array = carver.take<uint32_t>(count + 1);
    }
    if (call.ahead) {
      first_entries = carver.take<int64_t>(call.job_count + 1);
      run_of_term = carver.take<uint32_t>(count);
      touched = carver.take<bool>(count);
      zeros = carver.take<double>(call.widest);
    }
    bytes = carver.bytes();
  }
};

// How one shard's runs are summed in one call.
struct Runs {
  void* partials;  // the rows of sums of level 1, then those of level 2, and so on
  uint32_t first_entry, entries;
  uint32_t offset;  // of the shard's columns in each term's row, in bytes
  uint8_t levels;   // of partials
  DType gradient_type;
  bool mixed;
  GroupShape shape;

  SHARDEMB_INLINE uint32_t items(int level) const { return entries >> kChunkLog2 * level; }

  // The row of `partials` at which a level starts.
  SHARDEMB_INLINE uint32_t first_partial(int level) const {
    uint32_t rows = 0;
    for (int below = 1; below < level; ++below) rows += items(below);
    return rows;
  }
};

// A level that would have only one chunk isn't worth a launch.
SHARDEMB_INLINE uint8_t count_levels(uint32_t entries) {
  uint8_t levels = 0;
  for (uint32_t chunks = entries / kChunk; chunks > 1; chunks /= kChunk) ++levels;
  return levels;
}

struct PlannedShard : ReduceShard {
  Runs runs;
  const RowAddresses* addresses;  // by ordinal, if the shard is offloaded
  uint32_t first_run, run_count, first_key;
};

// Fills in the partials of one level.
void sum_chunks(Context& context, const DeviceJobs<PlannedShard>& jobs, int64_t grid,
                const Entries& entries, TypeSet types, int level);

// `count` entries, or rows of partials, from `begin` on, leaving out `gap` after the first `head`.
struct Items {
  bool partials;
  uint32_t begin, count, head, gap;

  SHARDEMB_DEVICE uint32_t operator[](uint32_t i) const { return begin + i + (i < head ? 0 : gap); }
};

// Adds up one slice of some rows of one shard.
template <class S, int N>
struct RunSum {
  const Entries& entries;
  const Runs& runs;
  const Slice<S, N>& slice;
  typename Slice<S, N>::Values sum{};

  SHARDEMB_DEVICE void add_run(uint32_t begin, uint32_t end) {
    uint32_t level_start = 0;
#pragma unroll 1
    for (int level = 0; begin < end; ++level) {
      const uint32_t first_chunk = (begin + kChunk - 1) / kChunk, end_chunk = end / kChunk;
      const uint32_t chunks =
          level < runs.levels && first_chunk < end_chunk ? end_chunk - first_chunk : 0;
      const uint32_t gap = chunks * kChunk;
      add({level > 0, level_start + begin, end - begin - gap, first_chunk * kChunk - begin, gap});
      if (level > 0) level_start += runs.items(level);
      begin = first_chunk;
      end = first_chunk + chunks;
    }
  }

  // Several rows are loaded before any is added, unless each has its own type.
  SHARDEMB_DEVICE void add(const Items& items) {
    const bool mixed = runs.mixed && !items.partials;
    const DType common = items.partials ? kTypeOf<S> : runs.gradient_type;
    uint32_t done = 0;
    with_float_type(common, [&](auto type) {
      using G = decltype(type);
      constexpr int kAtOnce = sizeof(G) > sizeof(S) ? 2 : 4;
#pragma unroll 1
      for (; !mixed && done + 1 < items.count; done += kAtOnce)
        add_at_once<G, kAtOnce>(items, done);
    });
#pragma unroll 1
    for (; done < items.count; ++done) {
      with_float_type(mixed ? term(items, done).mixed_type() : common,
                      [&](auto type) { add_at_once<decltype(type), 1>(items, done); });
    }
  }

  SHARDEMB_DEVICE Term term(const Items& items, uint32_t number) const {
    return entries.terms[entries.order[runs.first_entry + items[number]]];
  }

  // Where fewer than kCount items are left, the last is loaded again, and not added again.
  template <class G, int kCount>
  SHARDEMB_DEVICE void add_at_once(const Items& items, uint32_t first) {
    const auto number = [&](int j) { return smaller(first + j, items.count - 1); };
    Array<typename Slice<S, N>::template Packs<G>, kCount> packs;
    Array<S, kCount> factors;
    Array<const G*, kCount> rows;
    if (!std::is_same_v<G, S> || !items.partials) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const Term own = term(items, number(j));
        rows[j] = reinterpret_cast<const G*>(own.mixed_address() + runs.offset);
        factors[j] = static_cast<S>(own.factor);
      }
    } else {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        rows[j] = static_cast<const G*>(runs.partials) + int64_t{items[number(j)]} * slice.width;
        factors[j] = 1;
      }
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) packs[j] = slice.fetch(rows[j]);
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      if (first + j >= items.count) break;
      const auto values = slice.template unpack<G>(packs[j]);
      slice.each([&](int k, int i) { sum[k][i] += values[k][i] * factors[j]; });
    }
  }
};

}  // namespace shardemb::gpu
