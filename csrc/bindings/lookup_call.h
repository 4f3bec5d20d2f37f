// One call of an op on a lookup that has been staged.
#pragma once

#include "bindings/blobs.h"
#include "bindings/keys.h"
#include "bindings/offload.h"

namespace shardemb {

// This rank's own message lies at the end of its buffer, so the buffer's size decides its
// alignment.
inline Bytes in_units(Bytes buffer, int unit = 8) {
  require(buffer.size % unit == 0, "a message buffer must have a multiple of ", unit, " bytes");
  return buffer;
}

inline Exchange in_units(const Exchange& buffers, int unit = 8) {
  return {buffers.sent, in_units(buffers.received, unit), buffers.starts};
}

// The sums of the headers that this rank sent, and of those that it got.
struct Totals {
  int32_t sent_segments, received_segments;
  bool deduped;
};

struct LookupCall : Call {
  // The places in the handle, as shardemb/lookup/request.py describes them.
  enum { kHostRoute, kRoute, kHostShape, kWorkspace, kHostReport, kHeaders, kIds, kParts };

  const Handle& handle;
  const Described<Route> route;
  const Requests batch;
  Blob lists;

  explicit LookupCall(const Handle& lookup)
      : handle(lookup),
        route(*this, part_of(lookup, kHostRoute), part_of(lookup, kRoute)),
        batch(requests()) {
    require(lookup.size() == kParts, "a lookup's handle has ", int{kParts}, " parts");
  }

  // Each keyed table has a map. `numbers` are needed if any table is keyed or offloaded: the most
  // ids that all jobs have, whether keys that aren't stored read as their initial rows, and each
  // keyed table's seed and the bits of its std. An offloaded table's own tensor is not read, and
  // without `tensors` none is.
  void add_tables(const Tensors& tensors, const Tensors& maps, const Ints& numbers,
                  const MaybeTensors& offloaded) {
    const size_t count = route.host.table_count;
    require(tensors.size() == count || (tensors.empty() && offloaded), "a table is missing");
    const bool has_numbers = route.host.keyed || offloaded || !numbers.empty();
    require(numbers.size() == (has_numbers ? 2 + 2 * maps.size() : 0), "a map is missing");
    offloaded_.read(*this, offloaded, route.host.shard_count,
                    route.host.shards.in(route.host.blob));
    std::vector<void*> tables(count);
    std::vector<KeyedShard> shards(route.host.keyed ? count : 0);
    std::vector<int64_t> sizes(shards.size());
    for (size_t number = 0, at = 0; number < count; ++number) {
      const TableInfo& info = route.table(number);
      int64_t size = 0;
      if (const OffloadedShard* const first = offloaded_.of_table(number)) {
        tables[number] = first->arrays[0].host;
        size = first->rows * first->arrays[0].row_bytes / size_of(info.type);
      } else if (!tensors.empty()) {
        const Buffer values = input(tensors[number], "a table");
        tables[number] = info.keyed ? values.range(0, 0, info.type) : table_data(values, info);
        size = values.size;
      }
      if (!info.keyed) continue;
      require(at < maps.size(), "a map is missing");
      shards[number].map = map_in(input(maps[at++], "a map"));
      shards[number].initial = {static_cast<uint64_t>(numbers[2 * at]),
                                bit_cast<double>(numbers[2 * at + 1])};
      sizes[number] = size;
    }
    for (int32_t number = 0; route.host.keyed && number < route.host.shard_count; ++number) {
      const ShardInfo& shard = route.host.shard(number);
      shards[shard.table].slots = small(sizes[shard.table] / shard.width, "the number of slots");
    }
    for (const OffloadedShard& shard : offloaded_.shards()) {
      const ShardInfo& info = route.host.shard(shard.shard);
      require(route.table(info.table).keyed || shard.rows == info.rows,
              "offloaded rows are missing");
    }
    tables_ = lists.add(tables);
    keyed_ = lists.add(shards);
    offloaded_.add_to(lists);
    if (!has_numbers) return;
    most_ids_ = small(numbers[0], "the number of ids");
    initial_ = numbers[1] != 0;
  }

  // Once the lists have been uploaded.
  Tables tables() const {
    return {
        tables_.in(uploaded), {keyed_.in(uploaded), initial_}, offloaded_.in(uploaded), most_ids_};
  }

  // Outputs if they are `written`, and otherwise their gradients. Adds their sizes to `bytes`.
  Section<Output> add_outputs(const Tensors& tensors, bool written) {
    const bool separate = batch.shape.separate;
    const int32_t features = route.host.features.size;
    require(static_cast<int64_t>(tensors.size()) == (separate ? features : route.host.outputs),
            "an output is missing");
    std::vector<Output> outputs(tensors.size());
    for (int32_t number = 0; number < features; ++number) {
      const Feature& feature = route.host.feature(number);
      const int64_t width = separate ? feature.width : feature.output_width;
      if (width == 0 || (!separate && feature.output_column > 0)) continue;
      const int32_t at = separate ? number : feature.output;
      const Buffer buffer =
          written ? output(tensors[at], "an output") : input(tensors[at], "a gradient");
      if (buffer.size == 0) continue;
      outputs[at] = {buffer.range(0, buffer.size, feature.type),
                     small(buffer.size / width, "rows")};
      bytes += buffer.size * size_of(feature.type);
    }
    return lists.add(outputs);
  }

  // The words of a report before its headers, and those of a header for each rank.
  int64_t report_words() const { return sizeof(Report) / 8 + route.host.features.size; }
  int64_t header_words() const { return route.host.ranks * sizeof(Header) / 8; }

  Totals totals() const {
    const int64_t* const words = on_host(part_of(handle, kHostReport), "the host's report")
                                     .array<int64_t>(report_words() + 2 * header_words());
    const auto* const sent = reinterpret_cast<const Header*>(words + report_words());
    const auto segments = [&](const Header* headers) {
      int64_t sum = 0;
      for (int32_t rank = 0; rank < route.host.ranks; ++rank) {
        sum += small(headers[rank].sizes.segments, "a message's segments");
      }
      // Kernels count each segment up to three times, and the strips beside them.
      small(3 * sum + route.host.strips.size, "the number of segments");
      return static_cast<int32_t>(sum);
    };
    return {segments(sent), segments(sent + route.host.ranks), (sent->flags & kDeduped) != 0};
  }

  const Header* received_headers() {
    const Buffer headers = input(part_of(handle, kHeaders), "headers");
    return reinterpret_cast<const Header*>(headers.array<int64_t>(header_words()));
  }

  Incoming incoming() {
    if (!handle[kIds]) return {};
    return {received_headers(), in_units(read(handle[kIds])), totals().received_segments};
  }

  // A job for each strip, and then one for each incoming segment.
  Tensor list(const Incoming& incoming, const Backward& backward, Listing listing, void* zeros,
              const int64_t* skip) {
    const int64_t count = route.host.strips.size + incoming.segments;
    const Tensor jobs = empty(count * sizeof(GradientJob), aoti_torch_dtype_uint8());
    const ListArguments arguments{listing, zeros, skip,
                                  static_cast<GradientJob*>(jobs.mutable_data_ptr())};
    kernels().list_gradients(*this, batch, incoming, backward, arguments);
    return jobs;
  }

  // Messages that have arrived. Without `starts` they lie end to end.
  Exchange arrived(const MaybeTensor& received, const Ints& starts) {
    const Bytes bytes = read(received);
    if (starts.empty()) return {{}, bytes};
    require(
        received && received->is_cpu() && static_cast<int32_t>(starts.size()) == route.host.ranks,
        "starts are for messages on the CPU, and each rank needs one");
    for (const int64_t start : starts) {
      require(start >= 0 && start <= bytes.size && start % kSector == 0, "a start is misplaced");
    }
    return {{}, bytes, starts.data()};
  }

  // Uploads the lists, so it comes after all that is added to them.
  Backward backward(const Tensors& gradients, const Ints& used, const Exchange& exchange) {
    const auto outputs = add_outputs(gradients, false);
    require(used.empty() || static_cast<int64_t>(used.size()) == route.host.features.size,
            "each feature needs a flag");
    const auto flags = lists.add(std::vector<uint8_t>(used.begin(), used.end()));
    uploaded = upload(std::move(lists));
    return {outputs.in(uploaded), used.empty() ? nullptr : flags.in(uploaded), in_units(exchange)};
  }

  Reals weight_gradients(const Tensor& tensor) {
    return output(tensor, "out").reals(0, batch.shape.most_ids, route.host.wide_weights);
  }

  int64_t bytes = 0;
  const char* uploaded = nullptr;

 private:
  Section<void*> tables_{};
  Section<KeyedShard> keyed_{};
  OffloadedList offloaded_;
  int32_t most_ids_ = 0;
  bool initial_ = false;

  Requests requests() {
    const int64_t* const sizes =
        on_host(part_of(handle, kHostShape), "the batch's shape").array<int64_t>(5);
    const BatchShape shape{small(sizes[0], "ids"), small(sizes[1], "bounds"), sizes[2] != 0,
                           sizes[3] != 0, small(sizes[4], "singles")};
    const Buffer workspace = input(part_of(handle, kWorkspace), "the workspace");
    const Requests found(route.device, shape, workspace.data);
    workspace.bytes(found.bytes);
    return found;
  }
};

}  // namespace shardemb
