#include "bindings/call.h"

namespace shardemb {
namespace {

// Neighbours that name the same ids are features of one source.
struct FeatureRow {
  int64_t ids, offsets, weights, form, bags, pooled, rows, padding, mean, cuts_at, blocks;
};

constexpr int64_t kStatusFields = sizeof(Status) / sizeof(int64_t);

// The fields that the features [first, last) of one source share.
BucketJob resolve_source(const FeatureRow* first, const FeatureRow* last, const Buffers& inputs) {
  BucketJob job{};
  const Buffer& ids = inputs[first->ids];
  job.source_ids = small(ids.size, "the number of ids");
  job.ids = ids.integers(0, ids.size);
  for (const FeatureRow* row = first; row != last; ++row) {
    job.source_bags =
        small(int64_t{job.source_bags} + small(row->bags, "bags"), "the number of bags");
  }
  require(first->form >= 0 && first->form <= static_cast<int64_t>(OffsetForm::Prefix),
          "there is no offset form ", first->form);
  job.form = static_cast<OffsetForm>(first->form);
  if (job.form == OffsetForm::Fixed) {
    require(job.source_bags ? job.source_ids % job.source_bags == 0 : job.source_ids == 0,
            job.source_ids, " ids can't make ", job.source_bags, " equal bags");
  } else {
    const int64_t bounds = job.source_bags + (job.form >= OffsetForm::Both);
    job.offsets = inputs[first->offsets].integers(0, bounds);
  }
  if (first->weights >= 0) {
    const Buffer& weights = inputs[first->weights];
    require(is_float(weights.dtype), "weights must be floating point");
    job.weights = weights.range(0, ids.size);
    job.weight_type = weights.dtype;
  }
  return job;
}

void bucket(const Tensors& input_list, const Tensor& feature_plan, const Tensor& cut_tensor,
            const Tensor& id_tensor, const Tensor& offset_tensor, const Tensor& weight_tensor,
            const Tensor& position_tensor, const Tensor& report_tensor) {
  Call call;
  const Buffers inputs = call.inputs(input_list, "inputs");
  const Buffer cuts = call.input(cut_tensor, "cuts");
  const Buffer ids = call.output(id_tensor, "out_ids");
  const Buffer offsets = call.output(offset_tensor, "out_offsets");
  const Buffer weights = call.output(weight_tensor, "out_weights");
  const Buffer positions = call.output(position_tensor, "out_positions");
  const Buffer report = call.output(report_tensor, "out_report");
  const auto features = call.plan<FeatureRow>(feature_plan, "features");
  const Buffer* const outputs[] = {&ids, &offsets, &weights, &positions, &report};
  for (const Buffer* out : outputs) {
    bool overlaps = out->overlaps(cuts);
    for (int64_t i = 0; i < inputs.size(); ++i) overlaps |= out->overlaps(inputs[i]);
    for (const Buffer* other : outputs) overlaps |= other != out && out->overlaps(*other);
    require(!overlaps, out->name, " overlaps another argument");
  }

  std::vector<BucketJob> jobs;
  int64_t slots = 0, offsets_at = 0, counts_at = kStatusFields;
  bool any_weights = false, any_cuts = false;
  for (const FeatureRow *row = features.begin(), *last = row; row != features.end();) {
    while (last != features.end() && last->ids == row->ids) ++last;
    BucketJob job = resolve_source(row, last, inputs);
    job.first_slot = static_cast<int32_t>(slots);
    slots = small(slots + job.source_ids, "the number of ids in a call");
    for (; row != last; ++row, job.first_bag += job.bags) {
      job.bags = static_cast<int32_t>(row->bags);
      job.rows = row->rows;
      job.padding = larger<int64_t>(row->padding, -1);
      job.blocks = small(row->blocks, "the number of blocks");
      require(job.rows >= 0 && job.blocks > 0, "a feature needs rows >= 0 and blocks >= 1");
      require(ids.dtype != DType::I32 || job.rows - 1 <= INT32_MAX, "ids need 64 bits");
      job.cuts = static_cast<const int64_t*>(cuts.range(row->cuts_at, job.blocks - 1, DType::I64));
      job.mean_as_weights = row->mean && job.blocks > 1;
      require(!(row->mean && job.weights), "weights need sum pooling");
      const int64_t bounds = row->pooled ? job.blocks * (int64_t{job.bags} + 1) : 0;
      void* out_offsets = offsets.range(offsets_at, bounds, DType::I32);
      job.out_offsets = row->pooled ? static_cast<int32_t*>(out_offsets) : nullptr;
      job.out_counts = static_cast<int64_t*>(report.range(counts_at, job.blocks, DType::I64));
      offsets_at += bounds;
      counts_at += job.blocks;
      any_weights |= job.weights || job.mean_as_weights;
      any_cuts |= job.blocks > 1;
      jobs.push_back(job);
    }
  }
  const Staging staging{
      ids.integers(0, slots), any_weights ? weights.reals(0, slots) : Reals{},
      any_cuts ? static_cast<int32_t*>(positions.range(0, slots, DType::I32)) : nullptr,
      static_cast<int32_t>(slots),
      static_cast<Status*>(report.range(0, kStatusFields, DType::I64))};
  if (!jobs.empty()) call.kernels().bucket(call, jobs, staging);
}

[[maybe_unused]] const bool defined = define_op(
    "bucket(Tensor[] inputs, Tensor features, Tensor cuts, Tensor(a!) out_ids, "
    "Tensor(b!) out_offsets, Tensor(c!) out_weights, Tensor(d!) out_positions, "
    "Tensor(e!) out_report) -> ()",
    TORCH_BOX(&bucket));

}  // namespace
}  // namespace shardemb
