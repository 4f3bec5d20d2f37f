// The ops that read tables.
#include "bindings/plans.h"

namespace shardemb {
namespace {

void lookup(const Tensors& table_list, const Tensor& shard_plan, const Tensors& input_list,
            const Tensor& job_plan, const Tensors& row_list) {
  Call call;
  const Buffers tables = call.inputs(table_list, "tables");
  const Buffers inputs = call.inputs(input_list, "inputs");
  const Buffers rows = call.outputs(row_list, "rows");
  const auto shards = call.plan<ShardRow>(shard_plan, "shards");
  ByDType<std::vector<LookupJob>> work;
  int64_t ids = 0;
  for (const JobRow& job : call.plan<JobRow>(job_plan, "jobs")) {
    const ShardRow& place = shard_of(job, shards);
    const Shard shard = resolve_shard(place, tables);
    Bags bags = resolve_bags(job, inputs);
    // As in torch, an unpooled lookup returns the padding row.
    if (!bags.offsets) bags.padding = -1;
    const BagRows out = resolve_rows(job, shard.width, rows);
    ids = small(ids + bags.id_count, "the number of ids in a call");
    if (bags.size) work[tables[place.table].dtype].push_back({shard, bags, out});
  }
  for (const auto& [dtype, jobs] : work) call.kernels().lookup(call, dtype, jobs);
}

void weight_gradient(const Tensors& table_list, const Tensor& shard_plan, const Tensors& input_list,
                     const Tensor& job_plan, const Tensors& row_list, const Tensor& result) {
  Call call;
  const Buffers tables = call.inputs(table_list, "tables");
  const Buffers inputs = call.inputs(input_list, "inputs");
  const Buffers rows = call.inputs(row_list, "rows");
  const Buffer out = call.output(result, "out");
  const auto shards = call.plan<ShardRow>(shard_plan, "shards");
  ByDType<std::vector<WeightGradientJob>> work;
  int64_t ids = 0;
  for (const JobRow& job : call.plan<JobRow>(job_plan, "jobs")) {
    if (job.result_at < 0) continue;
    const ShardRow& place = shard_of(job, shards);
    const Shard shard = resolve_shard(place, tables);
    const WeightGradientJob resolved{shard, resolve_bags(job, inputs),
                                     resolve_rows(job, shard.width, rows),
                                     out.reals(job.result_at, job.id_count)};
    ids = small(ids + job.id_count, "the number of ids in a call");
    if (job.id_count) work[tables[place.table].dtype].push_back(resolved);
  }
  for (const auto& [dtype, jobs] : work) call.kernels().weight_gradient(call, dtype, jobs);
}

[[maybe_unused]] const bool defined =
    define_op(
        "lookup(Tensor[] tables, Tensor shards, Tensor[] inputs, Tensor jobs, Tensor(a!)[] rows) "
        "-> ()",
        TORCH_BOX(&lookup)) &&
    define_op(
        "weight_gradient(Tensor[] tables, Tensor shards, Tensor[] inputs, Tensor jobs, "
        "Tensor[] rows, Tensor(a!) out) -> ()",
        TORCH_BOX(&weight_gradient));

}  // namespace
}  // namespace shardemb
