// A GPU can't reach a file, so the host carries the rows that its cache lacks. This waits for the
// device, unlike all else here.
#pragma once

#include <vector>

#include "cuda/launch.h"

namespace shardemb::gpu {

// A distinct row that a call needs, and that is not in the cache.
struct Miss {
  static constexpr uint32_t kNoLine = UINT32_MAX;

  int32_t place;  // of its shard
  uint32_t row;
  uint32_t line;      // that it goes to
  uint32_t replaced;  // the tag of the row that goes back in its place, or 0
  char* buffer;       // its room on the GPU for this call, if it has any: one array after another
};

// In a Miss's buffer. Each array is aligned for the widest access.
SHARDEMB_INLINE int64_t buffer_offset(const OffloadedShard& shard, int array) {
  int64_t offset = 0;
  for (int before = 0; before < array; ++before) {
    offset += round_up(shard.arrays[before].row_bytes, 16);
  }
  return offset;
}

inline bool any_on_disk(const Offloaded& shards) {
  for (int32_t place = 0; place < shards.count; ++place) {
    if (!shards.on_host[place].arrays[0].pinned) return true;
  }
  return false;
}

class DiskRows {
 public:
  // Reads the misses from the device, and asks the disk for their pages.
  DiskRows(Context& context, const Offloaded& shards, Miss* misses, const int64_t* count);

  // Gives each miss on a disk a buffer that has its row.
  void upload();

  // Writes each buffer to the row that its miss has `replaced`.
  void write_back();

 private:
  template <class Body>
  void for_each_array(const Body& body) const;

  Context& context_;
  const OffloadedShard* shards_;
  Miss* on_device_;
  std::vector<Miss> misses_;
  std::vector<char> rows_;
  char* buffers_ = nullptr;
};

}  // namespace shardemb::gpu
