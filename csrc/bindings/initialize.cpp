#include "bindings/plans.h"

namespace shardemb {
namespace {

void initialize(const Tensors& table_list, const Tensor& shard_plan, double std) {
  Call call;
  const Buffers tables = call.outputs(table_list, "tables");
  ByDType<std::vector<InitializeJob>> work;
  for (const ShardRow& row : call.plan<ShardRow>(shard_plan, "shards")) {
    if (row.table < 0) continue;
    const InitializeJob job{resolve_shard(row, tables), row.first_column,
                            static_cast<uint64_t>(row.seed), std};
    work[tables[row.table].dtype].push_back(job);
  }
  for (const auto& [dtype, jobs] : work) call.kernels().initialize(call, dtype, jobs);
}

[[maybe_unused]] const bool defined = define_op(
    "initialize(Tensor(a!)[] tables, Tensor shards, float std) -> ()", TORCH_BOX(&initialize));

}  // namespace
}  // namespace shardemb
