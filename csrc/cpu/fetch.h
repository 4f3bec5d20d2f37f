// The CPU reads offloaded rows where they are mapped, so it only asks the disk for them early.
#pragma once

#include "common/offload.h"
#include "common/pages.h"

namespace shardemb::SHARDEMB_ISA {

// For the first so many of the shard's arrays. Returns how many rows' values were missing.
//
// A sample costs as much as ten rows do, so a shard whose pages have long been there gets few.
template <class RowAt>
int64_t ask_for_rows(const OffloadedShard& shard, int arrays, int64_t count, const RowAt& row_at) {
  int64_t* const watchful = &shard.counts->watchful;
  const int64_t left = __atomic_load_n(watchful, __ATOMIC_RELAXED);
  int64_t missing[kMostArrays] = {};
  for (int at = 0; at < arrays; ++at) {
    const OffloadedArray& array = shard.arrays[at];
    missing[at] =
        MappedRows{array.host, array.row_bytes, shard.rows, left ? 64 : 4}.ask_for(count, row_at);
  }
  const bool is_cold = *std::max_element(missing, missing + kMostArrays) > 0;
  __atomic_store_n(watchful, is_cold ? 64 : larger<int64_t>(left - 1, 0), __ATOMIC_RELAXED);
  return missing[0];
}

}  // namespace shardemb::SHARDEMB_ISA
