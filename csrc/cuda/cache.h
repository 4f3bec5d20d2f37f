// The GPU's cache of offloaded rows. cache.cu describes it.
#pragma once

#include <memory>

#include "cuda/disk.h"
#include "cuda/runs.h"

namespace shardemb::gpu {

struct FetchRows : OwnLaunch {
  Fetch fetch;
};

void launch_alone(Context& context, const FetchRows& step);

inline FetchRows loops_of(Context&, const Fetch& fetch) {
  return {{fetch.most_ids ? fetch.count : 0}, fetch};
}

// Fills in `addresses`, by run, for the rows that a reduction touches. Rows that came from a disk
// are in the result, which must be told once the kernel has been launched.
std::unique_ptr<DiskRows> find_touched_rows(Context& context, const Reduction& call,
                                            const Entries& entries, RowAddresses* addresses);

}  // namespace shardemb::gpu
