// A lookup's backward: one op between each two of its collectives.
#include "bindings/lookup_call.h"
#include "bindings/reduce_call.h"

namespace shardemb {
namespace {

void pack_gradients(const Handle& lookup, const Tensors& gradients, const Ints& used,
                    const Tensor& sent, const Tensor& received) {
  LookupCall call(lookup);
  const Totals totals = call.totals();
  call.kernels().pack_gradients(call, call.batch, totals.sent_segments, totals.deduped,
                                call.backward(gradients, used, call.exchange(sent, received)));
}

void serve_dots(const Handle& lookup, const Tensors& gradients, const Ints& used,
                const MaybeTensor& received_gradients, const Tensors& table_list,
                const Tensors& maps, const Ints& keyed, const MaybeTensor& sent,
                const MaybeTensor& received, const Tensor& out, const Ints& starts,
                const MaybeTensors& offloaded) {
  LookupCall call(lookup);
  call.add_tables(table_list, maps, keyed, offloaded);
  const Backward backward =
      call.backward(gradients, used, call.arrived(received_gradients, starts));
  call.kernels().serve_dots(call, call.batch, call.incoming(), backward, call.tables(),
                            in_units(call.exchange(sent, received), call.route.host.weight_size()),
                            call.weight_gradients(out));
}

void assemble_dots(const Handle& lookup, const Tensor& received, const Tensor& out) {
  LookupCall call(lookup);
  call.kernels().assemble_dots(call, call.batch, call.read(received), call.weight_gradients(out));
}

Tensor list(LookupCall& call, const Backward& backward, Listing listing, const MaybeTensor& skip) {
  require(!call.made_copies(), "gradients must be contiguous and aligned");
  return call.list(listing == Listing::Owned ? call.incoming() : Incoming{}, backward, listing,
                   nullptr, skip ? call.input(*skip, "skip").array<int64_t>(1) : nullptr);
}

// The jobs point into the arguments, which must therefore outlive them. `used_anywhere` gets a flag
// for each feature: whether it reached the loss of any rank.
Tensor list_gradients(const Handle& lookup, const Tensors& gradients, const Ints& used,
                      const MaybeTensor& skip, const MaybeTensor& received,
                      const MaybeTensor& used_anywhere, const Ints& starts) {
  LookupCall call(lookup);
  const Backward backward = call.backward(gradients, used, call.arrived(received, starts));
  if (used_anywhere) {
    const Buffer flags = call.output(*used_anywhere, "used_anywhere");
    call.kernels().find_used(call, call.route.device, {call.received_headers(), {}, 0},
                             backward.gradients,
                             flags.array<int64_t>(call.route.host.features.size));
  }
  return list(call, backward, Listing::Owned, skip);
}

// The jobs that `list_gradients` will give if all features reach the loss, without their gradients.
Tensor list_ids(const Handle& lookup) {
  LookupCall call(lookup);
  return call.list(call.incoming(), {}, Listing::Ids, nullptr, nullptr);
}

Tensor list_replicas(ReduceCall& call, Reals sums) {
  const Tensor jobs =
      call.empty(call.call.shard_count * sizeof(GradientJob), aoti_torch_dtype_uint8());
  call.kernels().list_replica_sums(call, call.shards.device, sums,
                                   static_cast<GradientJob*>(jobs.mutable_data_ptr()));
  return jobs;
}

// The jobs that `sum_replicas` will give, likewise.
Tensor list_replica_rows(const Tensor& host_shards, const Tensor& shards) {
  ReduceCall call(host_shards, shards);
  return list_replicas(call, {});
}

// Adds this rank's gradients of the small replicated tables to `sums`, and marks the rows that they
// touch. Returns the jobs that will read `sums` once the ranks have added theirs up. `ids` is how
// many the batch has for those tables.
Tensor sum_replicas(const Handle& lookup, const Tensors& gradients, const Ints& used,
                    const MaybeTensor& skip, const Tensor& host_shards, const Tensor& shards,
                    const Tensor& sums, int64_t ids) {
  LookupCall own(lookup);
  const Tensor own_jobs = list(own, own.backward(gradients, used, {}), Listing::Replicas, skip);
  ReduceCall reduce(host_shards, shards);
  reduce.add_jobs(own_jobs);
  require(ids <= own.batch.shape.most_ids, "the batch has fewer ids than ", ids);
  reduce.call.most_entries = reduce.call.job_count ? small(ids, "the number of ids") : 0;
  const Shards& head = reduce.shards.host;
  const Reals values = reduce.output(sums, "sums").reals(0, head.summed_values, head.wide);
  for (int32_t number = 0; number < head.tables.size; ++number) {
    const TableInfo& info = reduce.shards.table(number);
    if (info.path != Path::Summed) continue;
    reduce.tables[number] = {values.from(info.sums_at).data,
                             values.from(info.sums_at + info.elements).data, nullptr, nullptr};
  }
  reduce.call.into_sums = true;
  reduce.run(Epilogue::Add, 1);
  return list_replicas(reduce, values);
}

#define GRADIENTS "(Tensor?[] lookup, Tensor[] gradients, int[] used, "

[[maybe_unused]] const bool defined[] = {
    define_op("pack_gradients" GRADIENTS "Tensor(a!) sent, Tensor(b!) received) -> ()",
              TORCH_BOX(&pack_gradients)),
    define_op("serve_dots" GRADIENTS "Tensor? received_gradients, Tensor[] tables, Tensor[] maps, "
              "int[] keyed, Tensor(a!)? sent, Tensor(b!)? received, Tensor(c!) out, "
              "int[] starts=[], Tensor(f!)[]? offloaded=None) -> ()",
              TORCH_BOX(&serve_dots)),
    define_op("assemble_dots(Tensor?[] lookup, Tensor received, Tensor(a!) out) -> ()",
              TORCH_BOX(&assemble_dots)),
    define_op("list_gradients" GRADIENTS
              "Tensor? skip, Tensor? received, Tensor(a!)? used_anywhere, "
              "int[] starts=[]) -> Tensor",
              TORCH_BOX(&list_gradients)),
    define_op("list_ids(Tensor?[] lookup) -> Tensor", TORCH_BOX(&list_ids)),
    define_op("list_replica_rows(Tensor host_shards, Tensor shards) -> Tensor",
              TORCH_BOX(&list_replica_rows)),
    define_op(
        "sum_replicas" GRADIENTS
        "Tensor? skip, Tensor host_shards, Tensor shards, Tensor(a!) sums, int ids) -> Tensor",
        TORCH_BOX(&sum_replicas))};

}  // namespace
}  // namespace shardemb
