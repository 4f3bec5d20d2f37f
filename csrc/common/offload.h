// Shards whose rows lie outside the device's memory: in pinned host memory, or in a file.
//
// Before a kernel touches such rows, a step finds where each one is. A CPU asks the disk for the
// pages that are missing. A GPU keeps recent rows in a cache, and gives the kernel each row's
// address. The kernels add in the same order either way, so the results have the same bits.
#pragma once

#include "common/jobs.h"

namespace shardemb {

constexpr int kMostArrays = 3;  // the values, and two kinds of optimizer state
constexpr int kMostWays = 16;

// Something of which each of a shard's rows has so many bytes.
struct OffloadedArray {
  char* host;
  char* pinned;  // the same memory as a GPU reaches it; null for a file
  char* cached;  // a row for each line of the cache
  int64_t row_bytes;
};

// A row can be in any of the lines of one set. shardemb/table/cache.py reads these too.
struct alignas(16) CacheSet {
  static constexpr uint32_t kChanged = 1;

  uint32_t tags[kMostWays];    // the line's row plus 1, or 0 if it is empty
  uint32_t stamps[kMostWays];  // the clock at its last lookup, which is even, plus kChanged
};

struct CacheCounts {
  int64_t misses;
  int64_t crossings;  // rows that have crossed the bus, either way
  int64_t clock;      // on the device, so that a graph's replays advance it
  int64_t watchful;   // on the CPU: for so many more calls, since one has found pages missing
};

struct OffloadedShard {
  OffloadedArray arrays[kMostArrays];
  CacheCounts* counts;
  CacheSet* sets;
  uint32_t rows, set_count;
  int32_t shard, array_count, ways;
};

// Those of one call.
struct Offloaded {
  const OffloadedShard* all;
  const OffloadedShard* on_host;  // the same list
  const int32_t* by_shard;        // a place in the list, or -1
  int32_t count;

  SHARDEMB_INLINE int32_t place_of(int32_t shard) const { return count ? by_shard[shard] : -1; }
};

// The parts of a job that say which rows it reads.
struct FetchJob {
  Shard* shard;  // null if the job has no offloaded rows
  Bags* bags;
  int32_t place;
};

// Makes some jobs' rows ready. On a GPU, their ids then are addresses.
struct Fetch {
  Offloaded shards;
  FetchJob* jobs;
  int32_t count, most_ids;
  bool ahead;  // no kernel follows: the rows and their state only start on their way

  SHARDEMB_INLINE void clear(int64_t number) const {
    if (count) jobs[number] = FetchJob{};
  }

  template <class Job>
  SHARDEMB_INLINE void note(int64_t number, Job& job, int32_t shard) const {
    const int32_t place = shards.place_of(shard);
    if (place >= 0) jobs[number] = {&job.shard, &job.bags, place};
  }
};

// Where a touched row's values and state are, for one call.
struct RowAddresses {
  char* of[kMostArrays];
};

}  // namespace shardemb
