// The ops that sum gradients by row, which differ in their epilogue, and those that serve them.
#include <cmath>

#include "bindings/keys.h"
#include "bindings/reduce_call.h"

namespace shardemb {
namespace {

ColumnSums column_sums(Call& call, const Described<Shards>& shards, const Buffer& values,
                       const Ints& room, const Exchange& exchange) {
  require(static_cast<int64_t>(room.size()) == shards.host.shards.size,
          "each shard needs its room");
  std::vector<int64_t> firsts{0};
  for (const int64_t count : room) firsts.push_back(firsts.back() + small(count, "room"));
  const Reals all = values.reals(0, firsts.back(), shards.host.wide);
  int64_t bytes = 0;
  for (int32_t link = 0; link < shards.host.links.size; ++link) {
    bytes += room[shards.host.links.in(shards.host.blob)[link].shard] * all.item_size();
  }
  require(exchange.received.size == bytes, "the links' values take ", bytes, " bytes");
  Blob blob;
  const auto list = blob.add(firsts);
  return {shards.device, list.in(call.upload(std::move(blob))), firsts.back(), all, false,
          exchange};
}

// All jobs as one gradient's, with slots for the keys of the chosen tables, and without the jobs of
// other keyed tables. `out` is int32, and has the slots, tables and uses of a FoundKeys.
// `looked_up` has what `serve` returned for each gradient, unless the slots may have changed since.
Tensor find_slots(const Handle& sum, const Ints& chosen, const Tensors& maps,
                  const Handle& looked_up, const Tensor& out, const Tensor& out_keys) {
  ReduceCall reduce(sum, {}, chosen);
  std::vector<KeyedShard> keyed(reduce.tables.size());
  reduce.for_each_chosen(maps.size(), [&](size_t at, ReduceTable& table, const TableInfo&) {
    keyed[&table - reduce.tables.data()] = {map_in(reduce.input(maps[at], "a map")), {}, 0, true};
  });
  const int64_t most = reduce.call.most_entries = reduce.most_entries;
  auto* const words =
      static_cast<int32_t*>(reduce.output(out, "out").range(0, 3 * most, DType::I32));
  const FoundKeys found{words, words + most, words + 2 * most,
                        reduce.output(out_keys, "out_keys").array<int64_t>(most)};
  const Tensor all =
      reduce.empty(reduce.call.job_count * sizeof(GradientJob), aoti_torch_dtype_uint8());
  Blob blob;
  const auto list = blob.add(keyed);
  require(static_cast<int64_t>(looked_up.size()) == reduce.call.gradient_count,
          "each gradient needs its slots, or None");
  std::vector<Bytes> known;
  for (const MaybeTensor& slots : looked_up) known.push_back(reduce.read(slots));
  const auto known_list = blob.add(known);
  const char* const uploaded = reduce.upload_lists(std::move(blob));
  const Shards& head = reduce.shards.device;
  reduce.kernels().find_slots(reduce, reduce.call, head.tables.in(head.blob), list.in(uploaded),
                              known_list.in(uploaded),
                              static_cast<GradientJob*>(all.mutable_data_ptr()), found);
  return all;
}

// The handle's jobs have no gradients. Returns the order, for a handle whose jobs do.
Tensor sort_ahead(const Handle& sum) {
  ReduceCall reduce(sum, {}, {});
  require(reduce.call.ahead && !reduce.call.is_sorted, "this sum is not to be sorted ahead");
  const Tensor order =
      reduce.empty(reduce.kernels().sorted_bytes(reduce.call), aoti_torch_dtype_uint8());
  reduce.call.sorted = order.mutable_data_ptr();
  reduce.run(Epilogue::None, 1);
  return order;
}

void count_rows(const Handle& sum, const MaybeTensor& out_order, const Ints& chosen,
                const Tensor& out) {
  ReduceCall reduce(sum, out_order, chosen);
  require(!reduce.call.ahead, "a sort ahead may list rows that are not touched");
  reduce.call.out_counts = reduce.output(out, "out").array<int64_t>(reduce.call.shard_count);
  reduce.run(Epilogue::None, 1);
}

// Each shard has a tensor of ids and one of sums, with room for all its touched rows or for none.
void coalesce(const Handle& sum, const MaybeTensor& out_order, const Ints& chosen,
              const Tensors& tables, const Tensors& ids, const Tensors& sums, double scale,
              const MaybeTensors& offloaded) {
  ReduceCall reduce(sum, out_order, chosen);
  reduce.use_tables(tables, false, offloaded);
  require(static_cast<int64_t>(ids.size()) == reduce.call.shard_count && sums.size() == ids.size(),
          "each shard needs ids and sums");
  for (size_t number = 0; number < ids.size(); ++number) {
    const ShardInfo& shard = shard_at(reduce.shards, number);
    const Buffer rows = reduce.output(ids[number], "out_ids");
    reduce.by_ordinal.push_back({reduce.output(sums[number], "out_sums")
                                     .range(0, rows.size * shard.width, sum_dtype(shard.type)),
                                 rows.array<int64_t>(rows.size), rows.size});
  }
  reduce.run(Epilogue::Coalesce, scale);
}

// Without `room`, `out` has a value for each entry, and those that aren't a touched row's stay.
// With buffers, it also writes the messages for the ranks that hold the rows' other columns.
void row_norms(const Handle& sum, const MaybeTensor& out_order, const Ints& chosen,
               const Tensors& tables, const Tensor& out, const Ints& room, double power,
               double scale, double weight_decay, const MaybeTensor& sent,
               const MaybeTensor& received, const MaybeTensors& offloaded) {
  require(power > 0, "power must be above 0, not ", power);
  ReduceCall reduce(sum, out_order, chosen);
  reduce.use_tables(tables, false, offloaded);
  const Buffer norms = reduce.output(out, "out");
  const bool by_entry = room.empty() && reduce.call.shard_count > 0;
  reduce.call.norms =
      norms.reals(0, by_entry ? reduce.call.most_entries : 0, reduce.shards.host.wide);
  if (!by_entry) reduce.use_room(reduce.call.norms, norms.size, room);
  reduce.call.options.power = power;
  reduce.call.options.weight_decay = weight_decay;
  reduce.run(Epilogue::Norms, scale);
  if (!received) return;
  Call call;
  const Described<Shards> shards(call, part_of(sum, ReduceCall::kHostShards),
                                 part_of(sum, ReduceCall::kShards));
  const ColumnSums sums = column_sums(call, shards, norms, room, call.exchange(sent, received));
  if (sums.exchange.received) call.kernels().pack_columns(call, sums);
}

void renorm(const Handle& sum, const MaybeTensor& out_order, const Ints& chosen,
            const Tensors& tables, const Tensor& norms, const Ints& room,
            const MaybeTensor& received, double power, double limit, const MaybeTensors& offloaded,
            const std::optional<Handle>& stamps) {
  sum_columns(sum, norms, room, received, std::isinf(power));
  ReduceCall reduce(sum, out_order, chosen);
  reduce.use_tables(tables, true, offloaded);
  reduce.use_stamps(stamps);
  const Buffer given = reduce.input(norms, "norms");
  reduce.use_room(given.reals(0, 0, reduce.shards.host.wide), given.size, room);
  reduce.call.options.power = power;
  reduce.call.options.limit = limit;
  reduce.run(Epilogue::Renorm, 0);
}

void add_rows(const Handle& sum, const MaybeTensor& out_order, const Ints& chosen,
              const Tensors& targets, double scale) {
  ReduceCall reduce(sum, out_order, chosen);
  reduce.use_tables(targets, true);
  reduce.run(Epilogue::Add, scale);
}

// A job for each of `numbers`, which are shards, from a matrix of gradients. It has a row for each
// of the shard's `ids`, of which -1 is none; or, if there are no such lists, for each of its rows.
// A keyed shard's ids are keys, and `uses` has how often each has occurred.
Tensor list_rows(const Tensor& host_shards, const Tensor& device_shards, const Ints& numbers,
                 const Tensors& ids, const Tensors& rows, const Tensors& uses) {
  Call call;
  const Described<Shards> shards(call, host_shards, device_shards);
  require(rows.size() == numbers.size() && (ids.empty() || ids.size() == rows.size()),
          "each shard needs its rows");
  std::vector<GradientJob> listed;
  size_t keyed = 0;
  for (size_t at = 0; at < numbers.size(); ++at) {
    const ShardInfo& shard = shard_at(shards, numbers[at]);
    const Buffer own_ids = ids.empty() ? Buffer{} : call.input(ids[at], "ids");
    const int32_t count = small(ids.empty() ? shard.rows : own_ids.size, "a gradient's rows");
    const Buffer values = call.input(rows[at], "rows");
    require(is_float(values.dtype), "gradients must be floating point");
    listed.push_back(
        {static_cast<int32_t>(numbers[at]),
         {ids.empty() ? Integers{} : own_ids.integers(0, count), {}, {}, -1, count, count, false},
         {values.range(0, int64_t{count} * shard.width), shard.width, values.dtype},
         {}});
    if (!shards.table(shard.table).keyed) continue;
    require(!ids.empty() && keyed < uses.size(), "each keyed shard needs its keys and uses");
    listed.back().touched = call.input(uses[keyed++], "uses").reals(0, count);
  }
  require(!call.made_copies(), "ids and rows must be contiguous and aligned");
  Blob blob;
  const auto list = blob.add(listed);
  const Tensor jobs = call.empty(listed.size() * sizeof(GradientJob), aoti_torch_dtype_uint8());
  call.kernels().copy_jobs(call, list.in(call.upload(std::move(blob))), list.size,
                           static_cast<GradientJob*>(jobs.mutable_data_ptr()));
  return jobs;
}

[[maybe_unused]] const bool defined[] = {
    define_op("find_slots(Tensor?[] sum, int[] chosen, Tensor[] maps, Tensor?[] looked_up, "
              "Tensor(a!) out, "
              "Tensor(b!) out_keys) -> Tensor",
              TORCH_BOX(&find_slots)),
    define_op("sort_ahead(Tensor?[] sum) -> Tensor", TORCH_BOX(&sort_ahead)),
    define_op("count_rows" SUM "Tensor(a!) out) -> ()", TORCH_BOX(&count_rows)),
    define_op("coalesce" SUM "Tensor[] tables, Tensor(a!)[] out_ids, Tensor(b!)[] out_sums, "
              "float scale" OFFLOADED,
              TORCH_BOX(&coalesce)),
    define_op("row_norms" SUM "Tensor[] tables, Tensor(a!) out, int[] room, float power, "
              "float scale, float weight_decay, Tensor(b!)? sent, Tensor(c!)? received" OFFLOADED,
              TORCH_BOX(&row_norms)),
    define_op("renorm" SUM "Tensor(a!)[] tables, Tensor(b!) norms, int[] room, Tensor? received, "
              "float power, float limit" CHANGED,
              TORCH_BOX(&renorm)),
    define_op("add_rows" SUM "Tensor(a!)[] targets, float scale) -> ()", TORCH_BOX(&add_rows)),
    define_op("list_rows(Tensor host_shards, Tensor shards, int[] numbers, Tensor[] ids, "
              "Tensor[] rows, Tensor[] uses) -> Tensor",
              TORCH_BOX(&list_rows))};

}  // namespace

void sum_columns(const Handle& sum, const Tensor& values, const Ints& room,
                 const MaybeTensor& received, bool largest) {
  if (!received) return;
  Call call;
  const Described<Shards> shards(call, part_of(sum, ReduceCall::kHostShards),
                                 part_of(sum, ReduceCall::kShards));
  ColumnSums sums =
      column_sums(call, shards, call.output(values, "norms"), room, {{}, call.read(received)});
  sums.largest = largest;
  if (sums.exchange.received) call.kernels().sum_columns(call, sums);
}

}  // namespace shardemb
