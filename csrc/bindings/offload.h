// An op's offloaded shards, as shardemb/table/cache.py lists them.
#pragma once

#include <unordered_map>

#include "bindings/blobs.h"

namespace shardemb {

class OffloadedList {
 public:
  // The first tensor has numbers for each shard: its place among the call's `shard_count`, how many
  // arrays it has, and each one's pinned address. Then come each shard's counts and sets, and each
  // of its arrays on the host and in the cache.
  void read(Call& call, const MaybeTensors& listed, int32_t shard_count, const ShardInfo* infos) {
    if (!listed || listed->empty()) return;
    const Tensors& tensors = *listed;
    constexpr int kNumbers = 2 + kMostArrays;
    const Buffer given = on_host(tensors[0], "the offloaded shards");
    const int64_t* numbers = given.array<int64_t>(given.size);
    size_t taken = 1;
    const auto next = [&]() -> const Tensor& {
      require(taken < tensors.size(), "an offloaded shard lacks a tensor");
      return tensors[taken++];
    };
    by_shard_.assign(shard_count, -1);
    for (int64_t left = given.size / kNumbers; left > 0; --left, numbers += kNumbers) {
      require(numbers[0] >= 0 && numbers[0] < shard_count, "there is no shard ", numbers[0]);
      require(numbers[1] >= 1 && numbers[1] <= kMostArrays, "a shard has too many arrays");
      by_shard_[numbers[0]] = static_cast<int32_t>(shards_.size());
      const ShardInfo& info = infos[numbers[0]];
      if (info.at == 0) firsts_.emplace(info.table, shards_.size());
      OffloadedShard& shard = shards_.emplace_back();
      shard.shard = static_cast<int32_t>(numbers[0]);
      shard.array_count = static_cast<int32_t>(numbers[1]);
      shard.counts = reinterpret_cast<CacheCounts*>(
          call.output(next(), "a cache's counts").array<int64_t>(sizeof(CacheCounts) / 8));
      const Buffer sets = call.output(next(), "a cache's sets");
      shard.sets = static_cast<CacheSet*>(sets.range(0, sets.size, DType::I32));
      shard.set_count = small(sets.size / (sizeof(CacheSet) / 4), "the number of sets");
      for (int array = 0; array < shard.array_count; ++array) {
        const Tensor &rows = next(), &cached = next();
        read_array(call, shard, array, rows, cached, numbers[2 + array]);
      }
      require(shard.arrays[0].row_bytes == int64_t{info.width} * size_of(info.type),
              "offloaded rows have another width than their shard");
    }
  }

  // The first shard of a table, whose arrays start where the table's do; or null.
  const OffloadedShard* of_table(int64_t table) const {
    const auto found = firsts_.find(table);
    return found == firsts_.end() ? nullptr : &shards_[found->second];
  }

  const std::vector<OffloadedShard>& shards() const { return shards_; }

  void add_to(Blob& blob) {
    shard_list_ = blob.add(shards_);
    place_list_ = blob.add(by_shard_);
  }

  // Once that blob has been uploaded.
  Offloaded in(const char* uploaded) const {
    if (shards_.empty()) return {};
    return {shard_list_.in(uploaded), shards_.data(), place_list_.in(uploaded), shard_list_.size};
  }

 private:
  static void read_array(Call& call, OffloadedShard& shard, int array, const Tensor& rows,
                         const Tensor& cached, int64_t pinned) {
    require(rows.dim() == 2 && cached.dim() == 2 && rows.size(1) == cached.size(1) &&
                torch_dtype(rows) == torch_dtype(cached),
            "a cache's lines must be like the rows");
    if (array == 0) {
      require(rows.size(0) <= UINT32_MAX, "a shard has too many rows");
      shard.rows = static_cast<uint32_t>(rows.size(0));
      shard.ways = shard.set_count ? small(cached.size(0) / shard.set_count, "ways") : 0;
    }
    require(rows.size(0) >= shard.rows && shard.ways <= kMostWays &&
                cached.size(0) >= int64_t{shard.ways} * shard.set_count,
            "an offloaded array is too short");
    shard.arrays[array] = {on_host(rows, "offloaded rows").data, reinterpret_cast<char*>(pinned),
                           call.output(cached, "a cache's lines").data,
                           rows.size(1) * static_cast<int64_t>(rows.element_size())};
  }

  std::vector<OffloadedShard> shards_;
  std::vector<int32_t> by_shard_;
  std::unordered_map<int64_t, size_t> firsts_;
  Section<OffloadedShard> shard_list_{};
  Section<int32_t> place_list_{};
};

}  // namespace shardemb
