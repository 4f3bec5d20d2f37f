// One call of an op that sums gradients by row.
#pragma once

#include "bindings/offload.h"

// Parts of these ops' schemas.
#define SUM "(Tensor?[] sum, Tensor(o!)? out_order, int[] chosen, "
#define OFFLOADED ", Tensor(f!)[]? offloaded=None) -> ()"
#define CHANGED ", Tensor(f!)[]? offloaded=None, Tensor(s!)?[]? stamps=None) -> ()"

namespace shardemb {

inline DType sum_dtype(DType table) { return table == DType::F64 ? DType::F64 : DType::F32; }

inline const ShardInfo& shard_at(const Described<Shards>& shards, int64_t number) {
  require(number >= 0 && number < shards.host.shards.size, "there is no shard ", number);
  return shards.host.shards.in(shards.host.blob)[number];
}

// Makes each value that of its whole row, from the parts that `row_norms` has sent on each rank.
void sum_columns(const Handle& sum, const Tensor& values, const Ints& room,
                 const MaybeTensor& received, bool largest);

class ReduceCall : public Call {
 public:
  // The places in a sum's handle, as shardemb/gradient/sums.py describes them. Each gradient's jobs
  // follow, and then what those point into. That is only named, so that whoever watches an op's
  // arguments sees all that it reads.
  enum { kHostShards, kShards, kHostSizes, kFactors, kOrder, kFirstJobs };

  ReduceCall(const Tensor& host_shards, const Tensor& device_shards)
      : shards(*this, host_shards, device_shards), tables(shards.host.tables.size) {
    const Shards& head = shards.device;
    call.shards = head.shards.in(head.blob);
    call.shard_count = head.shards.size;
    call.table_count = head.tables.size;
    call.total_rows = head.total_rows;
    call.widest = head.widest;
    call.types = head.types;
    call.norms.wide = head.wide;
  }

  // Unless the handle has the sorted entries, `out_order` gets them, for later calls. `chosen` says
  // which tables the op's lists have; if it is empty, all.
  ReduceCall(const Handle& sum, const MaybeTensor& out_order, const Ints& chosen)
      : ReduceCall(part_of(sum, kHostShards), part_of(sum, kShards)) {
    chosen_ = chosen;
    // The most entries, whether they are padded, whether they are sorted ahead, the number of
    // gradients, whether each is a repeat, and then pairs of a gradient and a table whose jobs in
    // it don't count.
    const Buffer given = on_host(part_of(sum, kHostSizes), "the sum's sizes");
    const int64_t* const sizes = given.array<int64_t>(4);
    const size_t gradients = small(sizes[3], "the number of gradients");
    require(sum.size() >= kFirstJobs + gradients, "the handle lacks some jobs");
    const int64_t first_pair = 4 + gradients;
    given.array<int64_t>(first_pair);
    for (size_t at = 0; at < gradients; ++at)
      add_jobs(part_of(sum, kFirstJobs + at), sizes[4 + at]);
    most_entries = small(sizes[0], "the number of ids in a step");
    call.most_entries = call.job_count ? most_entries : 0;
    call.padded = sizes[1] != 0;
    call.ahead = sizes[2] != 0;
    dropped_.resize(given.size > first_pair ? gradients * tables.size() : 0);
    for (int64_t i = first_pair; i + 1 < given.size; i += 2) {
      shards.table(sizes[i + 1]);
      require(sizes[i] >= 0 && sizes[i] < call.gradient_count, "there is no gradient ", sizes[i]);
      dropped_[sizes[i] * tables.size() + sizes[i + 1]] = 1;
    }
    call.is_sorted = sum[kOrder].has_value();
    if (const MaybeTensor& order = call.is_sorted ? sum[kOrder] : out_order) {
      call.sorted = output(*order, "the order").bytes(kernels().sorted_bytes(call)).data;
    }
    if (sum[kFactors]) {
      call.factors = input(*sum[kFactors], "factors").array<double>(call.table_count);
    }
  }

  void add_jobs(const Tensor& jobs, bool is_repeat = false) {
    const Buffer buffer = input(jobs, "jobs");
    const int32_t count = small(buffer.size / sizeof(GradientJob), "the number of jobs");
    gradients_.push_back({reinterpret_cast<const GradientJob*>(buffer.bytes(buffer.size).data),
                          call.job_count, count, is_repeat});
    call.job_count = small(int64_t{call.job_count} + count, "the number of jobs");
    ++call.gradient_count;
  }

  // Calls body(place in the op's lists, the table's record, what is known of the table).
  template <class Body>
  void for_each_chosen(size_t given, const Body& body) {
    require(given == (chosen_.empty() ? tables.size() : chosen_.size()), "a table is missing");
    for (size_t at = 0; at < given; ++at) {
      const int64_t number = chosen_.empty() ? static_cast<int64_t>(at) : chosen_[at];
      const TableInfo& info = shards.table(number);
      body(at, tables[number], info);
    }
  }

  // An offloaded table's own tensor is not read.
  void use_tables(const Tensors& tensors, bool written, const MaybeTensors& listed = {}) {
    const ShardInfo* const infos = shards.host.shards.in(shards.host.blob);
    offloaded.read(*this, listed, call.shard_count, infos);
    for (const OffloadedShard& shard : offloaded.shards()) {
      require(shard.rows == infos[shard.shard].rows, "offloaded rows are missing");
    }
    for_each_chosen(tensors.size(), [&](size_t at, ReduceTable& table, const TableInfo& info) {
      if (const OffloadedShard* const first = offloaded.of_table(&table - tables.data())) {
        table.values = first->arrays[0].host;
        return;
      }
      table.values = table_data(
          written ? output(tensors[at], "a table") : input(tensors[at], "a table"), info);
    });
  }

  // For each of the op's tables: if it is tracked, its rows' stamps and then the present period.
  void use_stamps(const std::optional<Handle>& stamps) {
    if (!stamps) return;
    for_each_chosen(stamps->size(), [&](size_t at, ReduceTable& table, const TableInfo& info) {
      if (!(*stamps)[at]) return;
      const Buffer given = output(*(*stamps)[at], "stamps");
      auto* const by_row = static_cast<int32_t*>(given.range(0, info.rows + 1, DType::I32));
      stamps_.resize(tables.size());
      stamps_[&table - tables.data()] = {by_row, by_row + info.rows};
    });
  }

  // Values by ordinal, each shard's after those of the one before it.
  void use_room(const Reals& values, int64_t size, const Ints& room) {
    require(static_cast<int64_t>(room.size()) == call.shard_count, "each shard needs its room");
    int64_t at = 0;
    for (const int64_t count : room) {
      require(count >= 0 && count <= size - at, "there are too few values for that room");
      by_ordinal.push_back({count ? values.from(at).data : nullptr, nullptr, count});
      at += count;
    }
  }

  void run(Epilogue epilogue, double scale) {
    require(!call.ahead || call.is_sorted || epilogue == Epilogue::None, "the order is missing");
    call.options.epilogue = epilogue;
    call.options.scale = scale;
    upload_lists(Blob());
    kernels().reduce(*this, call);
  }

  // Adds the call's lists to `blob`, and returns where that then lies on the device.
  const char* upload_lists(Blob blob) {
    const auto gradient_list = blob.add(gradients_);
    const auto dropped_list = blob.add(dropped_);
    const auto table_list = blob.add(tables);
    const auto key_list = blob.add(keys);
    const auto stamp_list = blob.add(stamps_);
    const auto ordinal_list = blob.add(by_ordinal);
    const auto copied_list = blob.add(copied);
    const auto array_list = blob.add(copied_arrays);
    offloaded.add_to(blob);
    const char* const uploaded = upload(std::move(blob));
    call.offloaded = offloaded.in(uploaded);
    call.gradients = gradient_list.in(uploaded);
    call.dropped = dropped_.empty() ? nullptr : dropped_list.in(uploaded);
    call.tables = table_list.in(uploaded);
    call.keys = keys.empty() ? nullptr : key_list.in(uploaded);
    call.stamps = stamps_.empty() ? nullptr : stamp_list.in(uploaded);
    call.by_ordinal = by_ordinal.empty() ? nullptr : ordinal_list.in(uploaded);
    call.copied = copied.empty() ? nullptr : copied_list.in(uploaded);
    call.copied_arrays = array_list.in(uploaded);
    return uploaded;
  }

  const Described<Shards> shards;
  Reduction call{};
  int32_t most_entries = 0;  // as it was given, even if there are no jobs
  std::vector<ReduceTable> tables;
  std::vector<const int64_t*> keys;
  std::vector<TouchedArrays> by_ordinal;
  std::vector<CopiedRows> copied;
  std::vector<CopiedArray> copied_arrays;
  OffloadedList offloaded;

 private:
  Ints chosen_;
  std::vector<Gradient> gradients_;
  std::vector<uint8_t> dropped_;
  std::vector<Stamps> stamps_;
};

}  // namespace shardemb
