// Sorted entries, and the sums of their runs. An entry is one id's contribution to a row; a run is
// all the entries of a row, in their first order.
//
// A hot row's run is too long for one group of lanes. So, counting from the shard's first entry,
// every chunk of 32 entries that lies within one run is summed ahead of time, in parallel; then
// every chunk of 32 such sums, and so on. Level 0 is the entries. A run of any length is then at
// most 63 items of each level, which are added in a fixed order.
#pragma once

#include <vector>

#include "cuda/row_group.h"

namespace shardemb::gpu {

constexpr int kChunkLog2 = 5;
constexpr uint32_t kChunk = 1 << kChunkLog2;

struct alignas(16) Term {
  const void* row;
  double factor;
};

// The entries of all shards. Each shard's lie together, by row, and those that touch no row last.
struct Entries {
  const uint32_t* keys;   // the shard's first_key + what Shard::row_of gave
  const uint32_t* order;  // where in `terms` each entry is
  const Term* terms;
  const int32_t* run_numbers;  // grows by 1 with each run; only where a shard needs slots
};

// One shard's part of the Entries.
struct Runs {
  void* partials;  // the rows of sums of level 1, then those of level 2, and so on
  uint32_t first_entry, entries;
  uint32_t first_key;
  uint8_t levels;  // of partials
  DType gradient_type;
  GroupShape shape;

  SHARDEMB_INLINE uint32_t items(int level) const { return entries >> kChunkLog2 * level; }

  // The row of `partials` at which a level starts.
  uint32_t first_partial(int level) const {
    uint32_t rows = 0;
    for (int below = 1; below < level; ++below) rows += items(below);
    return rows;
  }
};

// Fills in each shard's first_entry, entries and first_key.
Entries sort_entries(Context& context, const std::vector<ReduceShard>& shards,
                     const std::vector<GradientJob>& jobs, const ReduceOptions& options,
                     std::vector<Runs>& runs);

// Fills in each shard's partials and levels.
void sum_chunks(Context& context, DType type, const std::vector<ReduceShard>& shards,
                const Entries& entries, std::vector<Runs>& runs);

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

  SHARDEMB_DEVICE void add(const Items& items) {
    with_float_type(items.partials ? kTypeOf<S> : runs.gradient_type, [&](auto type) {
      using G = decltype(type);
      constexpr int kAtOnce = sizeof(G) > sizeof(S) ? 2 : 4;
      uint32_t done = 0;
#pragma unroll 1
      for (; done + kAtOnce <= items.count; done += kAtOnce) add_at_once<G, kAtOnce>(items, done);
#pragma unroll 1
      for (; done < items.count; ++done) add_at_once<G, 1>(items, done);
    });
  }

  template <class G, int kCount>
  SHARDEMB_DEVICE void add_at_once(const Items& items, uint32_t first) {
    Array<Term, kCount> terms;
    if (!std::is_same_v<G, S> || !items.partials) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        terms[j] = entries.terms[entries.order[runs.first_entry + items[first + j]]];
      }
    } else {
      const S* rows = static_cast<const S*>(runs.partials);
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        terms[j] = {rows + int64_t{items[first + j]} * slice.width, 1};
      }
    }
    Array<typename Slice<S, N>::template Packs<G>, kCount> packs;
#pragma unroll
    for (int j = 0; j < kCount; ++j) packs[j] = slice.fetch(static_cast<const G*>(terms[j].row));
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const auto values = slice.template unpack<G>(packs[j]);
      const auto factor = static_cast<S>(terms[j].factor);
      slice.each([&](int k, int i) { sum[k][i] += values[k][i] * factor; });
    }
  }
};

}  // namespace shardemb::gpu
