// A lookup's forward, once it has been staged: one op between each two of its collectives.
// engine/phases.h describes the phases.
#include "bindings/lookup_call.h"

namespace shardemb {
namespace {

void pack_ids(const Handle& lookup, int64_t tag, const Tensor& sent, const Tensor& received) {
  LookupCall call(lookup);
  call.kernels().pack_ids(call, call.batch, call.totals().sent_segments, tag,
                          in_units(call.exchange(sent, received)));
}

// What an owner does first with the ids that it got. With static shapes no headers came before
// them, so their messages tell of the other ranks' faults. Returns the report's `skip` flag.
const int64_t* receive(LookupCall& call, const Incoming& incoming, int64_t tag,
                       const MaybeTensor& report, const MaybeTensor& entries) {
  int64_t* const skip = report ? call.output(*report, "report").array<int64_t>(1) : nullptr;
  if (skip && incoming.headers && call.route.host.is_static) {
    call.kernels().check_peers(call, call.route.device,
                               {incoming.headers, false, {{}, incoming.ids}, tag, skip});
  }
  if (entries) {
    const Buffer counts = call.output(*entries, "entries");
    call.kernels().count_entries(call, call.batch, incoming,
                                 counts.array<int64_t>(call.route.host.shard_count));
  }
  return skip;
}

// Returns the slots of the keys, if any table is keyed.
MaybeTensor serve(const Handle& lookup, int64_t tag, const MaybeTensor& report,
                  const MaybeTensor& entries, const Tensors& table_list, const Tensors& maps,
                  const Ints& keyed, const Tensors& output_list, const Tensor& ids_served,
                  const MaybeTensor& sent, const MaybeTensor& received,
                  const MaybeTensors& offloaded) {
  LookupCall call(lookup);
  const Incoming incoming = call.incoming();
  require(incoming.headers || !received, "rows can't be sent without headers");
  call.add_tables(table_list, maps, keyed, offloaded);
  const auto outputs = call.add_outputs(output_list, true);
  call.uploaded = call.upload(std::move(call.lists));
  MaybeTensor slots;
  if (call.route.host.keyed) {
    const int64_t jobs = int64_t{call.route.host.strips.size} + incoming.segments;
    slots = call.empty(4 * (jobs + 1 + call.tables().most_ids), aoti_torch_dtype_uint8());
  }
  // If a table is keyed, the counts of unknown keys follow those of all ids.
  const int64_t shards = call.route.host.shard_count;
  const Buffer counts = call.output(ids_served, "ids_served");
  int64_t* const served = counts.array<int64_t>(shards);
  const ServeArguments arguments{
      call.tables(),
      outputs.in(call.uploaded),
      call.bytes,
      served,
      counts.size >= 2 * shards ? served + shards : nullptr,
      tag,
      in_units(call.exchange(sent, received)),
      receive(call, incoming, tag, report, entries),
      slots ? static_cast<int32_t*>(slots->mutable_data_ptr()) : nullptr};
  call.kernels().serve(call, call.batch, incoming, arguments);
  return slots;
}

void fetch_ahead(const Handle& lookup, const Tensors& maps, const Ints& keyed,
                 const MaybeTensors& offloaded) {
  LookupCall call(lookup);
  call.add_tables({}, maps, keyed, offloaded);
  call.uploaded = call.upload(std::move(call.lists));
  call.kernels().fetch_ahead(call, call.batch, call.incoming(), call.tables());
}

// For max_norm, which changes the rows before they are served.
Tensor list_looked_up(const Handle& lookup, int64_t tag, const MaybeTensor& report,
                      const MaybeTensor& entries, const Tensor& zeros) {
  LookupCall call(lookup);
  int32_t widest = 0;
  for (int32_t number = 0; number < call.route.host.shard_count; ++number) {
    widest = larger(widest, call.route.host.shard(number).width);
  }
  void* const row = call.input(zeros, "zeros").range(0, widest, DType::F32);
  const Incoming incoming = call.incoming();
  return call.list(incoming, {}, Listing::LookedUp, row,
                   receive(call, incoming, tag, report, entries));
}

// With a `report`, it sets the skip flag there if the rows belong to another call.
void assemble(const Handle& lookup, int64_t tag, const MaybeTensor& report, const Tensor& received,
              const Tensors& output_list, const Ints& starts) {
  LookupCall call(lookup);
  const Exchange messages = call.arrived(received, starts);
  const Bytes rows = messages.received;
  // A row is found by a 32-bit number of units.
  for (int32_t number = 0; rows.size > UINT32_MAX && number < call.route.host.strips.size;
       ++number) {
    const Strip& strip = call.route.host.strip(number);
    const int64_t size = size_of(call.route.host.feature(strip.feature).wire_type);
    const int64_t unit = smaller((strip.width & -strip.width) * size, kSector);
    require(call.route.host.rule(strip.feature).blocks == 1 || rows.size / unit < UINT32_MAX,
            "the batch's rows take ", rows.size, " bytes, which is too many for width ",
            strip.width);
  }
  if (!output_list.empty()) {
    const auto outputs = call.add_outputs(output_list, true);
    call.kernels().assemble(call, call.batch, outputs.in(call.upload(std::move(call.lists))),
                            call.bytes, messages);
  }
  if (!report) return;
  int64_t* const words =
      call.output(*report, "report").array<int64_t>(call.report_words() + call.header_words());
  const auto* const sent = reinterpret_cast<const Header*>(words + call.report_words());
  call.kernels().check_peers(call, call.route.device, {sent, true, in_units(messages), tag, words});
}

#define RECEIVED "(Tensor?[] lookup, int tag, Tensor(r!)? report, Tensor(e!)? entries, "

[[maybe_unused]] const bool defined[] = {
    define_op("pack_ids(Tensor?[] lookup, int tag, Tensor(a!) sent, Tensor(b!) received) -> ()",
              TORCH_BOX(&pack_ids)),
    define_op("serve" RECEIVED "Tensor[] tables, Tensor[] maps, int[] keyed, Tensor(a!)[] outputs, "
              "Tensor(b!) ids_served, Tensor(c!)? sent, Tensor(d!)? received, "
              "Tensor(f!)[]? offloaded=None) -> Tensor?",
              TORCH_BOX(&serve)),
    define_op(
        "fetch_ahead(Tensor?[] lookup, Tensor[] maps, int[] keyed, Tensor(f!)[]? offloaded) -> ()",
        TORCH_BOX(&fetch_ahead)),
    define_op("list_looked_up" RECEIVED "Tensor zeros) -> Tensor", TORCH_BOX(&list_looked_up)),
    define_op("assemble(Tensor?[] lookup, int tag, Tensor(r!)? report, Tensor received, "
              "Tensor(a!)[] outputs, int[] starts=[]) -> ()",
              TORCH_BOX(&assemble))};

}  // namespace
}  // namespace shardemb
