// The ops that sum gradients by row. They differ in their ending alone.
#include <string>

#include "bindings/plans.h"

namespace shardemb {
namespace {

DType sum_dtype(DType table) { return table == DType::F64 ? DType::F64 : DType::F32; }

int64_t slot_count(const ReduceShard& shard) {
  return smaller<int64_t>(shard.entries, shard.shard.rows);
}

// `finish(shard, index, row, dtype)` adds to each shard that has ids what the ending needs.
template <class Finish>
void reduce(Call& call, const Buffers& tables, const Tensor& shard_plan, const Tensors& input_list,
            const Tensor& job_plan, const Tensors& row_list, const ReduceOptions& options,
            const Finish& finish) {
  const Buffers inputs = call.inputs(input_list, "inputs");
  const Buffers rows = call.inputs(row_list, "rows");
  const auto shards = call.plan<ShardRow>(shard_plan, "shards");
  std::vector<std::vector<const JobRow*>> jobs_of(shards.size);
  for (const JobRow& job : call.plan<JobRow>(job_plan, "jobs")) {
    if (shard_of(job, shards).table >= 0 && job.id_count) jobs_of[job.shard].push_back(&job);
  }
  ByDType<std::pair<std::vector<ReduceShard>, std::vector<GradientJob>>> work;
  int64_t ids = 0;
  for (int64_t index = 0; index < shards.size; ++index) {
    if (jobs_of[index].empty()) continue;
    const ShardRow& row = shards.rows[index];
    const DType dtype = tables[row.table].dtype;
    auto& [resolved, jobs] = work[dtype];
    ReduceShard shard{};
    shard.shard = resolve_shard(row, tables);
    shard.first_job = small(jobs.size(), "the number of jobs");
    shard.jobs = small(jobs_of[index].size(), "the number of jobs");
    shard.table_width = small(row.table_width, "a table's width");
    shard.first_column = row.first_column;
    shard.seed = static_cast<uint64_t>(row.seed);
    for (const JobRow* job : jobs_of[index]) {
      jobs.push_back({resolve_bags(*job, inputs), resolve_rows(*job, shard.shard.width, rows),
                      job->factor >= 0 ? inputs[job->factor].reals(0, 1) : Reals{}});
      require(jobs.back().gradient.dtype == jobs[shard.first_job].gradient.dtype,
              "the gradients of shard ", index, " must have one dtype");
      ids = small(ids + job->id_count, "the number of ids in a step");
      shard.entries += jobs.back().bags.id_count;
    }
    finish(shard, index, row, sum_dtype(dtype));
    resolved.push_back(shard);
  }
  for (const auto& [dtype, lists] : work) {
    call.kernels().reduce(call, dtype, lists.first, lists.second, options);
  }
}

void coalesce(const Tensors& tables, const Tensor& shards, const Tensors& inputs,
              const Tensor& jobs, const Tensors& rows, const Tensors& id_list,
              const Tensors& sum_list, const Tensor& count_tensor, double scale) {
  Call call;
  const Buffers ids = call.outputs(id_list, "out_ids");
  const Buffers sums = call.outputs(sum_list, "out_sums");
  const Buffer counts = call.output(count_tensor, "out_counts");
  ReduceOptions options{};
  options.ending = Ending::Coalesce;
  options.scale = scale;
  reduce(call, call.inputs(tables, "tables"), shards, inputs, jobs, rows, options,
         [&](ReduceShard& shard, int64_t index, const ShardRow&, DType sum) {
           const int64_t slots = slot_count(shard);
           shard.out_rows = static_cast<int64_t*>(ids[index].range(0, slots, DType::I64));
           shard.out_values = sums[index].range(0, slots * shard.shard.width, sum);
           shard.out_count = static_cast<int64_t*>(counts.range(index, 1, DType::I64));
         });
}

void row_norms(const Tensors& tables, const Tensor& shards, const Tensors& inputs,
               const Tensor& jobs, const Tensors& rows, const Tensors& out_list, double power,
               double scale, double weight_decay) {
  require(power > 0, "power must be above 0, not ", power);
  Call call;
  const Buffers out = call.outputs(out_list, "out");
  ReduceOptions options{};
  options.ending = Ending::Norms;
  options.power = power;
  options.scale = scale;
  options.weight_decay = weight_decay;
  reduce(call, call.inputs(tables, "tables"), shards, inputs, jobs, rows, options,
         [&](ReduceShard& shard, int64_t index, const ShardRow&, DType sum) {
           shard.out_values = out[index].range(0, slot_count(shard), sum);
         });
}

Ending ending_of(const std::string& rule) {
  if (rule == "add") return Ending::Add;
  if (rule == "sgd") return Ending::Sgd;
  if (rule == "adagrad") return Ending::Adagrad;
  if (rule == "rowwise_adagrad") return Ending::RowwiseAdagrad;
  if (rule == "adam") return Ending::Adam;
  refuse("rule must be add, sgd, adagrad, rowwise_adagrad or adam, not ", rule);
}

void update(const Tensors& tables, const Tensor& shards, const Tensors& inputs, const Tensor& jobs,
            const Tensors& rows, const Tensors& first_list, const Tensors& second_list,
            const Tensors& step_list, const Tensors& square_list, const std::string& rule,
            double scale, double weight_decay, double lr, double eps, double beta1, double beta2,
            const std::optional<Tensor>& lr_tensor, const std::optional<Tensor>& skip) {
  Call call;
  const Buffers first = call.outputs(first_list, "first_state");
  const Buffers second = call.outputs(second_list, "second_state");
  const Buffers steps = call.inputs(step_list, "steps");
  const Buffers squares = call.inputs(square_list, "squares");
  const auto integer = [](const Buffer& buffer) {
    return static_cast<const int64_t*>(buffer.range(0, 1, DType::I64));
  };
  const Ending ending = ending_of(rule);
  const ReduceOptions options{ending,
                              scale,
                              weight_decay,
                              0,
                              lr,
                              lr_tensor ? call.input(*lr_tensor, "lr_tensor").reals(0, 1) : Reals{},
                              eps,
                              beta1,
                              beta2,
                              std::log(beta1),
                              std::log(beta2),
                              skip ? integer(call.input(*skip, "skip")) : nullptr};
  reduce(call, call.outputs(tables, "tables"), shards, inputs, jobs, rows, options,
         [&](ReduceShard& shard, int64_t index, const ShardRow& row, DType sum) {
           const int64_t size = row.rows * row.width;
           if (ending != Ending::Add) shard.step = integer(steps[row.table]);
           if (ending == Ending::Adagrad || ending == Ending::Adam) {
             shard.first_state = first[row.table].range(row.at, size, sum);
           }
           if (ending == Ending::Adam) {
             shard.second_state = second[row.table].range(row.at, size, sum);
           }
           if (ending == Ending::RowwiseAdagrad) {
             shard.first_state = first[row.table].range(row.state_at, row.rows, sum);
             if (row.width != row.table_width) {
               shard.squares = squares[index].range(0, slot_count(shard), sum);
             }
           }
         });
}

[[maybe_unused]] const bool defined =
    define_op(
        "coalesce(Tensor[] tables, Tensor shards, Tensor[] inputs, Tensor jobs, Tensor[] rows, "
        "Tensor(a!)[] out_ids, Tensor(b!)[] out_sums, Tensor(c!) out_counts, float scale) -> ()",
        TORCH_BOX(&coalesce)) &&
    define_op(
        "row_norms(Tensor[] tables, Tensor shards, Tensor[] inputs, Tensor jobs, Tensor[] rows, "
        "Tensor(a!)[] out, float power, float scale, float weight_decay) -> ()",
        TORCH_BOX(&row_norms)) &&
    define_op(
        "update(Tensor(a!)[] tables, Tensor shards, Tensor[] inputs, Tensor jobs, Tensor[] rows, "
        "Tensor(b!)[] first_state, Tensor(c!)[] second_state, Tensor[] steps, Tensor[] squares, "
        "str rule, float scale, float weight_decay=0.0, float lr=0.0, float eps=0.0, "
        "float beta1=0.0, float beta2=0.0, Tensor? lr_tensor=None, Tensor? skip=None) -> ()",
        TORCH_BOX(&update));

}  // namespace
}  // namespace shardemb
