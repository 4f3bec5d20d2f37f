// The ops of the optimizers: a fused rule, and the copies for a rule that is written in Python.
#include <cmath>
#include <string>

#include "bindings/reduce_call.h"

namespace shardemb {
namespace {

Epilogue epilogue_of(const std::string& rule) {
  if (rule == "sgd") return Epilogue::Sgd;
  if (rule == "adagrad") return Epilogue::Adagrad;
  if (rule == "rowwise_adagrad") return Epilogue::RowwiseAdagrad;
  if (rule == "adam") return Epilogue::Adam;
  if (rule == "rowwise_adam") return Epilogue::RowwiseAdam;
  if (rule == "ftrl") return Epilogue::Ftrl;
  refuse("there is no rule ", rule);
}

// Where a table's state of some kind starts. The kinds count from 1, as an offloaded shard's do.
void* state_of(ReduceCall& reduce, const ReduceTable& table, const TableInfo& info,
               const Tensor& state, size_t kind, bool by_row) {
  const OffloadedShard* const first = reduce.offloaded.of_table(&table - reduce.tables.data());
  if (first) return first->arrays[kind].host;
  return reduce.output(state, "an optimizer's state")
      .range(0, by_row ? info.rows : info.elements, sum_dtype(info.type));
}

void check_offloaded_state(const ReduceCall& reduce, size_t kind, bool by_row) {
  for (const OffloadedShard& own : reduce.offloaded.shards()) {
    const ShardInfo& shard = shard_at(reduce.shards, own.shard);
    const int64_t row_bytes = (by_row ? 1 : shard.width) * size_of(sum_dtype(shard.type));
    require(kind < kMostArrays && own.arrays[kind].row_bytes == row_bytes,
            "an offloaded table lacks its state");
  }
}

// What the rounding of 16-bit tables is drawn from. `keys` has those of each keyed table's rows.
void use_noise(ReduceCall& reduce, size_t count, const Tensors& keys, const Tensor& noise) {
  size_t keyed = 0;
  reduce.for_each_chosen(count, [&](size_t, ReduceTable& table, const TableInfo& info) {
    if (!info.keyed) return;
    require(keyed < keys.size(), "each keyed table needs its keys");
    reduce.keys.resize(reduce.tables.size());
    reduce.keys[&table - reduce.tables.data()] =
        reduce.input(keys[keyed++], "keys").array<int64_t>(info.rows);
  });
  reduce.call.noise = reinterpret_cast<Noise*>(
      reduce.output(noise, "noise").array<int64_t>(2 * int64_t{reduce.call.table_count}));
}

// `state` has each table's step count, then each one's first state, and then each one's second.
// `options` are the gradient's scale, the weight decay, lr, eps, the two betas, Adagrad's initial
// sum, l1 and l2.
void update(const Handle& sum, const MaybeTensor& out_order, const Ints& chosen,
            const Tensors& tables, const MaybeTensor& squares, const Ints& room,
            const MaybeTensor& received, const Tensors& state, const Tensors& keys,
            const Tensor& noise, const std::string& rule, const std::vector<double>& options,
            const MaybeTensor& lr_tensor, const MaybeTensor& skip, const MaybeTensors& offloaded,
            const std::optional<Handle>& stamps) {
  require(options.size() == 9, "there are nine options");
  if (squares) sum_columns(sum, *squares, room, received, false);
  ReduceCall reduce(sum, out_order, chosen);
  const Epilogue epilogue = epilogue_of(rule);
  const size_t count = tables.size();
  const size_t kinds = 1 + (epilogue != Epilogue::Sgd) + has_second_state(epilogue);
  require(state.size() == kinds * count, "each table needs ", kinds, " tensors of state");
  reduce.use_tables(tables, true, offloaded);
  reduce.use_stamps(stamps);
  const auto by_row = [&](size_t kind) { return kind == 1 && is_rowwise(epilogue); };
  for (size_t kind = 1; kind < kinds; ++kind) check_offloaded_state(reduce, kind, by_row(kind));
  reduce.for_each_chosen(count, [&](size_t at, ReduceTable& table, const TableInfo& info) {
    const auto values = [&](size_t kind) {
      return state_of(reduce, table, info, state[kind * count + at], kind, by_row(kind));
    };
    table.step = reduce.output(state[at], "a step count").array<int64_t>(1);
    if (kinds > 1) table.first_state = values(1);
    if (kinds > 2) table.second_state = values(2);
  });
  use_noise(reduce, count, keys, noise);
  if (squares) {
    const Buffer given = reduce.input(*squares, "squares");
    reduce.use_room(given.reals(0, 0, reduce.shards.host.wide), given.size, room);
  }
  if (skip) reduce.call.skip = reduce.input(*skip, "skip").array<int64_t>(1);
  ReduceOptions& own = reduce.call.options;
  if (lr_tensor) own.lr_on_device = reduce.input(*lr_tensor, "lr_tensor").reals(0, 1);
  const double* given = options.data() + 1;
  for (double* option : {&own.weight_decay, &own.lr, &own.eps, &own.beta1, &own.beta2,
                         &own.initial_sum, &own.l1, &own.l2}) {
    *option = *given++;
  }
  own.log_beta1 = std::log(own.beta1);
  own.log_beta2 = std::log(own.beta2);
  reduce.run(epilogue, options[0]);
}

// Copies touched rows out, or with `noise` back. `pieces` has three numbers for each shard that
// takes part: the shard, the first ordinal, and the number of rows. `ids` has those rows' ids, one
// piece after another, and each of `copies` as many rows: the values, and then each kind of
// `state`. A copy with one dimension is of state with one value per row. `steps` are counted first.
void copy_rows(const Handle& sum, const MaybeTensor& out_order, const Ints& chosen,
               const Tensors& tables, const Tensors& state, const Ints& pieces, const Tensor& ids,
               const Tensors& copies, const Tensors& steps, const Tensors& keys,
               const MaybeTensor& noise, const MaybeTensors& offloaded,
               const std::optional<Handle>& stamps) {
  ReduceCall reduce(sum, out_order, chosen);
  const size_t count = tables.size(), kinds = copies.size();
  require(reduce.call.is_sorted && !reduce.call.ahead, "the touched rows have not been listed");
  require(kinds > 0 && state.size() == (kinds - 1) * count, "each table needs all its state");
  require(steps.empty() || steps.size() == count, "each table needs its step count, or none");
  require(pieces.size() % 3 == 0, "each piece needs three numbers");
  reduce.use_tables(tables, noise.has_value(), offloaded);
  reduce.use_stamps(stamps);
  if (noise) use_noise(reduce, count, keys, *noise);
  const auto by_row = [&](size_t kind) { return kind > 0 && copies[kind].dim() == 1; };
  std::vector<Buffer> buffers;
  for (size_t kind = 0; kind < kinds; ++kind) {
    buffers.push_back(reduce.output(copies[kind], "copies"));
    if (kind > 0) check_offloaded_state(reduce, kind, by_row(kind));
  }
  std::vector<void*> starts(reduce.tables.size() * kinds);
  reduce.for_each_chosen(count, [&](size_t at, ReduceTable& table, const TableInfo& info) {
    if (!steps.empty()) table.step = reduce.output(steps[at], "a step count").array<int64_t>(1);
    void** const own = &starts[(&table - reduce.tables.data()) * kinds];
    own[0] = table.values;
    for (size_t kind = 1; kind < kinds; ++kind) {
      own[kind] = state_of(reduce, table, info, state[(kind - 1) * count + at], kind, by_row(kind));
    }
  });
  const Buffer all_ids = reduce.input(ids, "ids");
  reduce.copied.resize(reduce.call.shard_count);
  int64_t before = 0;
  for (size_t at = 0; at < pieces.size(); at += 3) {
    const ShardInfo& shard = shard_at(reduce.shards, pieces[at]);
    const int32_t first = small(pieces[at + 1], "an ordinal"), rows = small(pieces[at + 2], "rows");
    require(reduce.tables[shard.table].values, "a piece is of a table that was not chosen");
    reduce.copied[pieces[at]] = {
        static_cast<const int64_t*>(all_ids.range(before, rows, DType::I64)), first, rows,
        static_cast<int32_t>(reduce.copied_arrays.size()), static_cast<int32_t>(kinds)};
    for (size_t kind = 0; kind < kinds; ++kind) {
      const int32_t width = by_row(kind) ? 1 : shard.width;
      const DType type = kind ? sum_dtype(shard.type) : shard.type;
      char* const start = static_cast<char*>(starts[shard.table * kinds + kind]);
      reduce.copied_arrays.push_back(
          {start + (by_row(kind) ? shard.state_at : shard.at) * size_of(type),
           buffers[kind].range(before * width, int64_t{rows} * width, sum_dtype(type)), width,
           type});
    }
    before += rows;
  }
  reduce.run(noise ? Epilogue::CopyBack : Epilogue::CopyOut, 1);
}

[[maybe_unused]] const bool defined[] = {
    define_op("update" SUM "Tensor(a!)[] tables, Tensor(b!)? norms, int[] room, Tensor? received, "
              "Tensor(c!)[] state, Tensor[] keys, Tensor(d!) noise, str rule, float[] options, "
              "Tensor? lr_tensor, Tensor? skip" CHANGED,
              TORCH_BOX(&update)),
    define_op("copy_rows" SUM "Tensor(a!)[] tables, Tensor(b!)[] state, int[] pieces, Tensor ids, "
              "Tensor(c!)[] copies, Tensor(d!)[] steps, Tensor[] keys, Tensor(e!)? noise" CHANGED,
              TORCH_BOX(&copy_rows))};

}  // namespace
}  // namespace shardemb
