#include "cuda/disk.h"

#include "common/pages.h"

namespace shardemb::gpu {
namespace {

void download(Context& context, void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_of(context)));
  check(cudaStreamSynchronize(stream_of(context)));
}

// The driver has copied pageable memory aside by the time that it returns.
void send(Context& context, void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_of(context)));
}

}  // namespace

DiskRows::DiskRows(Context& context, const Offloaded& shards, Miss* misses, const int64_t* count)
    : context_(context), shards_(shards.on_host), on_device_(misses) {
  int64_t size = 0;
  download(context, &size, count, sizeof(size));
  if (size == 0) return;
  misses_.resize(size);
  download(context, misses_.data(), misses, size * sizeof(Miss));

  // A page is read before it is written to, so the rows that go back need theirs too.
  std::vector<std::vector<uint32_t>> wanted(shards.count);
  for (const Miss& miss : misses_) {
    wanted[miss.place].push_back(miss.row);
    if (miss.replaced) wanted[miss.place].push_back(miss.replaced - 1);
  }
  for (int32_t place = 0; place < shards.count; ++place) {
    const OffloadedShard& shard = shards_[place];
    for (int array = 0; array < shard.array_count && !shard.arrays[0].pinned; ++array) {
      MappedRows{shard.arrays[array].host, shard.arrays[array].row_bytes, shard.rows}.ask_for(
          wanted[place].size(), [&](int64_t i) { return wanted[place][i]; });
    }
  }
}

// Calls body(miss, array, the array's place in `rows_`) for the misses on a disk.
template <class Body>
void DiskRows::for_each_array(const Body& body) const {
  for (const Miss& miss : misses_) {
    const OffloadedShard& shard = shards_[miss.place];
    for (int array = 0; array < shard.array_count && !shard.arrays[0].pinned; ++array) {
      body(miss, shard.arrays[array], miss.buffer - buffers_ + buffer_offset(shard, array));
    }
  }
}

void DiskRows::upload() {
  const auto bytes_of = [&](const Miss& miss) {
    const OffloadedShard& shard = shards_[miss.place];
    return shard.arrays[0].pinned ? 0 : buffer_offset(shard, shard.array_count);
  };
  int64_t bytes = 0;
  for (const Miss& miss : misses_) bytes += bytes_of(miss);
  if (bytes == 0) return;
  rows_.resize(bytes);
  char* next = buffers_ = allocate<char>(context_, bytes);
  for (Miss& miss : misses_) {
    if (bytes_of(miss)) miss.buffer = next;
    next += bytes_of(miss);
  }
  for_each_array([&](const Miss& miss, const OffloadedArray& array, int64_t at) {
    memcpy(&rows_[at], array.host + miss.row * array.row_bytes, array.row_bytes);
  });
  send(context_, buffers_, rows_.data(), rows_.size());
  send(context_, on_device_, misses_.data(), misses_.size() * sizeof(Miss));
}

void DiskRows::write_back() {
  const auto replaces = [](const Miss& miss) { return miss.replaced != 0; };
  if (rows_.empty() || std::none_of(misses_.begin(), misses_.end(), replaces)) return;
  download(context_, rows_.data(), buffers_, rows_.size());
  for_each_array([&](const Miss& miss, const OffloadedArray& array, int64_t at) {
    if (!replaces(miss)) return;
    memcpy(array.host + (miss.replaced - 1) * array.row_bytes, &rows_[at], array.row_bytes);
  });
}

}  // namespace shardemb::gpu
