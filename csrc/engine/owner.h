// The phases of the rank that holds the shards: look ids up, and turn gradients into jobs.
//
// Each phase has a job for every strip that this rank looks up for itself, and then one for every
// segment that it was sent, by rank. So replicas add their gradients in the same order.
#pragma once

#include "engine/batch.h"
#include "engine/keyed.h"

namespace shardemb {

// For each rank, the sizes of its headers before it. Only `segments` counts this rank's own, whose
// messages lie elsewhere.
struct SumHeaders {
  const Header* headers;
  Sizes* before;
  int32_t rank;

  SHARDEMB_INLINE Sizes operator()(int64_t peer) const {
    return peer == rank ? Sizes{headers[peer].sizes.segments, 0, 0, 0, 0} : headers[peer].sizes;
  }
  SHARDEMB_INLINE void operator()(int64_t peer, const Sizes& sum, const Sizes&) const {
    before[peer] = sum;
  }
};

template <class Device>
Scan<Sizes, SumHeaders> sum_headers(const Device& device, const Route& route,
                                    const Header* headers) {
  const int32_t count = headers ? route.ranks : 0;
  return {count, {headers, device.template allocate<Sizes>(count), route.rank}};
}

// Bags of ids for one of this rank's shards: its own, or those of a segment.
struct Request {
  int32_t feature, shard;  // the shard is -1 if there is nothing to do
  int32_t room;
  Bags bags;

  // Only for a segment.
  Sizes at, size;  // of its sender's messages
  const Segment* segment;
  const int32_t* first_uses;  // of its distinct keys, and the end of the last
  int32_t peer;
  bool own, answered;

  SHARDEMB_INLINE explicit operator bool() const { return shard >= 0; }

  // Its row for each bag, in the message of rows or of gradients.
  SHARDEMB_INLINE BagRows rows_in(const Route& route, Bytes message, int64_t offset,
                                  DType type) const {
    const int64_t width = route.shard(shard).width;
    const Bytes rows = message.part(offset, bags.size * width * size_of(type));
    return {offset % kSector ? nullptr : rows.data, width, type};
  }

  // Its gradient has null data if the feature didn't reach its sender's loss.
  SHARDEMB_INLINE GradientJob gradient(const Route& route, const Exchange& gradients) const {
    const Bytes message = gradients.incoming(peer, at.gradients, size.gradients, own);
    const Feature& sent = route.feature(feature);
    const DType type = segment->distinct ? sent.sum_type : sent.wire_type;
    GradientJob job{shard, bags, rows_in(route, message, segment->gradients_at, type), {}};
    if (!job.gradient.data) return {};
    if (segment->counted) {
      const int64_t end = segment->gradients_at + rows_bytes(bags.size, job.gradient.stride, type);
      job.touched = {message.array<float>(end, bags.id_count), false};
      if (type == DType::F16) job.bags.weights = job.touched;
      return job.touched && !bags.offsets ? job : GradientJob{};
    }
    const auto* used = message.array<uint32_t>(0, feature / 32 + 1);
    return used && used[feature / 32] >> feature % 32 & 1 ? job : GradientJob{};
  }
};

struct Owner {
  Requests batch;
  Incoming incoming;
  const Sizes* before;

  int32_t jobs() const { return batch.route.strips.size + incoming.segments; }

  SHARDEMB_INLINE Request request(int64_t job) const {
    const int32_t strips = batch.route.strips.size;
    Request found = job < strips ? own_strip(static_cast<int32_t>(job)) : segment(job - strips);
    if (!found) return found;
    const FeatureRule& rule = batch.route.rule(found.feature);
    found.bags.padding = rule.padded && !rule.keyed ? rule.padding : -1;
    found.bags.mean = rule.mean && !rule.mean_as_weights();
    return found;
  }

  SHARDEMB_INLINE Shard shard(int32_t number, const Tables& tables) const {
    const ShardInfo& info = batch.route.shard(number);
    return {static_cast<char*>(tables.values[info.table]) + info.at * size_of(info.type),
            info.first_row, is_keyed(info) ? tables.keyed.by_table[info.table].slots : info.rows,
            info.width};
  }

  SHARDEMB_INLINE bool is_keyed(const ShardInfo& info) const {
    return batch.route.keyed && batch.route.tables.in(batch.route.blob)[info.table].keyed;
  }

  SHARDEMB_INLINE KeyList keys_of(const Request& request) const {
    const ShardInfo& info = batch.route.shard(request.shard);
    if (!is_keyed(info)) return {};
    const PaddingKey padding = batch.route.tables.in(batch.route.blob)[info.table].padding;
    return {request.bags.ids, padding, info.table, info.first_column, false, nullptr, {}};
  }

  // Whether the strip's ids stay on this rank, so that no segment carries its gradient.
  SHARDEMB_INLINE bool stays(int32_t feature) const {
    const Path path = batch.route.feature(feature).path;
    return path == Path::Local || path == Path::Summed;
  }

 private:
  SHARDEMB_INLINE Request own_strip(int32_t number) const {
    const Strip& strip = batch.route.strip(number);
    const StagedFeature& feature = batch.staged.features[strip.feature];
    Request found{};
    found.feature = strip.feature;
    found.shard = batch.staged.ok() ? strip.shard : -1;
    found.room = batch.route.is_static ? batch.room[strip.feature] : feature.ids;
    found.bags = staged_bags(batch, strip.feature, batch.staged.ids);
    if (feature.weighted) found.bags.weights = batch.staged.weights.from(feature.first_id);
    return found;
  }

  SHARDEMB_INLINE Request segment(int64_t number) const {
    const Route& route = batch.route;
    const int32_t peer =
        find_range(route.ranks, number, [&](int32_t rank) { return before[rank].segments; });
    Request found{};
    found.shard = -1;
    found.at = before[peer];
    found.size = incoming.headers[peer].sizes;
    found.peer = peer;
    found.own = peer == route.rank;
    const Bytes message =
        Exchange{{}, incoming.ids}.incoming(peer, found.at.ids, found.size.ids, found.own);
    found.segment = message.array<Segment>(
        sizeof(Preamble) + (number - found.at.segments) * sizeof(Segment), 1);
    if (!found.segment) return found;

    const Segment& sent = *found.segment;
    const int id_size = route.id_size();
    if (sent.served < 0 || sent.served >= route.served.size || sent.ids < 0 || sent.bags < 0 ||
        sent.room < sent.ids || sent.ids_at % 8 || (!sent.bounded && sent.bags != sent.ids)) {
      return found;
    }
    char* const body = message.part(sent.ids_at, sent.id_bytes(id_size, route.weight_size())).data;
    if (!body) return found;
    const Served& served = route.served.in(route.blob)[sent.served];
    found.feature = served.feature;
    found.shard = served.shard;
    found.room = sent.room;
    if (sent.has_uses())
      found.first_uses = reinterpret_cast<int32_t*>(body + sent.bounds_at(id_size));
    found.answered =
        found.own ? served.answered_here : route.feature(served.feature).path == Path::Routed;
    found.bags = {{body, route.wide_ids},
                  {sent.bounded ? body + sent.bounds_at(id_size) : nullptr, false},
                  {sent.weighted ? body + sent.weights_at(id_size) : nullptr, route.wide_weights},
                  -1,
                  sent.ids,
                  sent.bags,
                  false};
    return found;
  }
};

template <class Device>
Fetch fetch_for(const Device& device, const Tables& tables, int32_t jobs, bool ahead) {
  const int32_t count = tables.offloaded.count ? jobs : 0;
  return {tables.offloaded, device.template allocate<FetchJob>(count), count, tables.most_ids,
          ahead};
}

// Sets `skip` if any rank's message tells of a fault, or belongs to another call.
template <class Device>
void check_peers(Context& context, const Route& route, const PeerCheck& call) {
  const Device device{context};
  const auto sums = sum_headers(device, route, call.headers);
  const Sizes* const before = sums.body.before;
  const int32_t rank = route.rank;
  const auto check = each(
      route.ranks, SHARDEMB_LAMBDA(int64_t peer) {
        const Sizes &at = before[peer], &size = call.headers[peer].sizes;
        const Bytes message = call.messages.incoming(
            peer, call.rows ? at.rows : at.ids, call.rows ? size.rows : size.ids, peer == rank);
        const Preamble* const preamble = message.array<Preamble>(0, 1);
        if (!preamble || preamble->failed || preamble->tag != call.tag) *call.skip = 1;
      });
  device.run(sums, check);
}

// The most entries that each shard can get. The holders of a row's columns get the same numbers.
template <class Device>
void count_entries(Context& context, const Requests& batch, const Incoming& incoming,
                   int64_t* by_shard) {
  const Device device{context};
  const auto sums = sum_headers(device, batch.route, incoming.headers);
  const Owner owner{batch, incoming, sums.body.before};
  const auto add = each(
      owner.jobs(), SHARDEMB_LAMBDA(int64_t job) {
        const Request request = owner.request(job);
        if (request && (request.segment || owner.stays(request.feature))) {
          add_atomically(by_shard + request.shard, request.room);
        }
      });
  device.run(sums, add);
}

template <class Device>
void serve(Context& context, const Requests& batch, const Incoming& incoming,
           const ServeArguments& call) {
  const Device device{context};
  const auto sums = sum_headers(device, batch.route, incoming.headers);
  const Owner owner{batch, incoming, sums.body.before};
  const int32_t count = owner.jobs();
  LookupJob* const jobs = device.template allocate<LookupJob>(count);
  KeyList* const lists = device.template allocate<KeyList>(batch.route.keyed ? count : 0);
  const Fetch fetch = fetch_for(device, call.tables, count, false);
  const auto list = each(
      count + (call.rows.received ? batch.route.ranks : 0), SHARDEMB_LAMBDA(int64_t index) {
        const Route& route = owner.batch.route;
        if (index >= count) {
          const int64_t peer = index - count;
          const Bytes message = call.rows.outgoing(
              owner.before[peer].rows, owner.incoming.headers[peer].sizes.rows, peer == route.rank);
          if (auto* preamble = message.array<Preamble>(0, 1)) *preamble = {call.tag, 0, {}};
          return;
        }
        LookupJob& job = jobs[index] = LookupJob{};
        if (lists) lists[index] = KeyList{};
        fetch.clear(index);
        Request request = owner.request(index);
        BagRows out{};
        if (index < route.strips.size) {
          const Strip& strip = route.strip(static_cast<int32_t>(index));
          const Feature& feature = route.feature(strip.feature);
          if (strip.shard < 0 && feature.path == Path::Routed) return;
          job = zeros_job(owner.batch, call.outputs, strip,
                          route.tables.in(route.blob)[feature.table].type);
          if (request.bags.size == job.bags.size) out = job.out;
        } else if (request && request.answered) {
          const Bytes message = call.rows.outgoing(request.at.rows, request.size.rows, request.own);
          out = request.rows_in(route, message, request.segment->rows_at,
                                route.feature(request.feature).wire_type);
        }
        if (!request || !out.data) return;
        // As in torch, an unpooled lookup returns the padding row.
        if (!route.rule(request.feature).pooled) request.bags.padding = -1;
        const Shard shard = owner.shard(request.shard, call.tables);
        job = {shard, shard.width, route.shard(request.shard).type, request.bags, out};
        if (lists) lists[index] = owner.keys_of(request);
        fetch.note(index, job, request.shard);
        if (call.skip && *call.skip) return;
        add_atomically(call.ids_served + request.shard,
                       request.segment ? request.segment->uses : request.bags.id_count);
        if (lists && call.unknown)
          lists[index].unknown = {call.unknown + request.shard, request.first_uses};
      });
  const KeyedShards& keyed = call.tables.keyed;
  const Slots slots = allocate_slots(device, lists, count, call.tables.most_ids, call.slots);
  device.run(sums, list, find_keys(jobs, slots, keyed.by_table), fetch,
             Lookups{{jobs, count, call.output_bytes + call.rows.sent.size}, batch.route.types});
  if (lists && keyed.initial) add_initial_rows(device, jobs, slots, keyed.by_table);
}

// For a prefetched batch: the offloaded rows that `serve` will need.
template <class Device>
void fetch_ahead(Context& context, const Requests& batch, const Incoming& incoming,
                 const Tables& tables) {
  const Device device{context};
  const auto sums = sum_headers(device, batch.route, incoming.headers);
  const Owner owner{batch, incoming, sums.body.before};
  const int32_t count = owner.jobs();
  LookupJob* const jobs = device.template allocate<LookupJob>(count);
  KeyList* const lists = device.template allocate<KeyList>(batch.route.keyed ? count : 0);
  const Fetch fetch = fetch_for(device, tables, count, true);
  const auto list = each(
      count, SHARDEMB_LAMBDA(int64_t index) {
        LookupJob& job = jobs[index] = LookupJob{};
        if (lists) lists[index] = KeyList{};
        fetch.clear(index);
        const Request request = owner.request(index);
        if (!request || (request.segment && !request.answered)) return;
        if (fetch.shards.place_of(request.shard) < 0) return;
        job.shard = owner.shard(request.shard, tables);
        job.bags = request.bags;
        if (lists) lists[index] = owner.keys_of(request);
        fetch.note(index, job, request.shard);
      });
  const Slots slots = allocate_slots(device, lists, count, tables.most_ids, nullptr);
  device.run(sums, list, find_keys(jobs, slots, tables.keyed.by_table), fetch);
}

// Marks each feature that reached the loss of any rank.
template <class Device>
void find_used(Context& context, const Route& route, const Incoming& incoming,
               const Exchange& gradients, int64_t* by_feature) {
  const Device device{context};
  const auto sums = sum_headers(device, route, incoming.headers);
  const Sizes* const before = sums.body.before;
  const int64_t features = route.features.size, words = ceil_div(features, 32);
  const int32_t rank = route.rank, ranks = route.ranks;
  const auto mark = each(
      words, SHARDEMB_LAMBDA(int64_t word) {
        uint32_t bits = 0;
        for (int32_t peer = 0; peer < ranks; ++peer) {
          const Bytes message = gradients.incoming(
              peer, before[peer].gradients, incoming.headers[peer].sizes.gradients, peer == rank);
          if (const auto* used = message.array<uint32_t>(0, words)) bits |= used[word];
        }
        for (int64_t bit = 0; bit < 32 && 32 * word + bit < features; ++bit) {
          by_feature[32 * word + bit] = bits >> bit & 1;
        }
      });
  device.run(sums, mark);
}

// The gradient of a request's bags. Its data is null if it has none, or if a segment carries it.
SHARDEMB_INLINE GradientJob gradient_of(const Owner& owner, const Request& request,
                                        const Backward& call) {
  if (request.segment) return request.gradient(owner.batch.route, call.gradients);
  if (!owner.stays(request.feature) || (call.used && !call.used[request.feature])) return {};
  if (request.bags.size != row_count(owner.batch, call.outputs, request.feature)) return {};
  return {request.shard, request.bags, rows_of(owner.batch, call.outputs, request.feature, 0), {}};
}

// For the gradient of the weights, the dot product of each id's row with its bag's gradient. Those
// of ids that stayed on this rank are complete, and go straight to `out`.
template <class Device>
void serve_dots(Context& context, const Requests& batch, const Incoming& incoming,
                const Backward& call, const Tables& tables, const Exchange& dots, Reals out) {
  const Device device{context};
  const auto sums = sum_headers(device, batch.route, incoming.headers);
  const Owner owner{batch, incoming, sums.body.before};
  auto* const jobs = device.template allocate<WeightGradientJob>(owner.jobs());
  KeyList* const lists = device.template allocate<KeyList>(batch.route.keyed ? owner.jobs() : 0);
  const Fetch fetch = fetch_for(device, tables, owner.jobs(), false);
  const auto list = each(
      owner.jobs(), SHARDEMB_LAMBDA(int64_t index) {
        const Route& route = owner.batch.route;
        WeightGradientJob& job = jobs[index] = WeightGradientJob{};
        if (lists) lists[index] = KeyList{};
        fetch.clear(index);
        const Request request = owner.request(index);
        if (!request || !request.bags.weights || route.rule(request.feature).mean) return;
        Reals to = out.from(owner.batch.staged.features[request.feature].origin);
        if (request.segment) {
          if (!request.own && !request.answered) return;
          const int64_t size = out.item_size();
          to.data =
              dots.outgoing(request.at.entries * size, request.size.entries * size, request.own)
                  .part(request.segment->dots_at * size, request.bags.id_count * size)
                  .data;
        }
        const BagRows gradient = gradient_of(owner, request, call).gradient;
        if (!to || !gradient.data) return;
        job = {owner.shard(request.shard, tables), route.shard(request.shard).type, request.bags,
               gradient, to};
        if (lists) lists[index] = owner.keys_of(request);
        fetch.note(index, job, request.shard);
      });
  const KeyedShards& keyed = tables.keyed;
  const Slots slots = allocate_slots(device, lists, owner.jobs(), tables.most_ids, nullptr);
  const int64_t bytes = dots.sent.size + dots.received.size + batch.shape.most_ids * int64_t{4};
  device.run(sums, list, find_keys(jobs, slots, keyed.by_table), fetch,
             WeightGradients{{jobs, owner.jobs(), 16 * bytes}, batch.route.types});
  if (lists && keyed.initial) add_initial_dots(device, jobs, slots, keyed.by_table);
}

template <class Device>
void list_gradients(Context& context, const Requests& batch, const Incoming& incoming,
                    const Backward& call, const ListArguments& list) {
  const Device device{context};
  const auto sums = sum_headers(device, batch.route, incoming.headers);
  const Owner owner{batch, incoming, sums.body.before};
  const auto write = each(
      owner.jobs(), SHARDEMB_LAMBDA(int64_t index) {
        GradientJob& job = list.jobs[index] = GradientJob{};
        const Request request = owner.request(index);
        if (!request || (list.skip && *list.skip)) return;
        if (list.listing == Listing::LookedUp) {
          if (!request.segment && !owner.stays(request.feature)) return;
          job = {
              request.shard, rows_in_order(request.bags.id_count), {list.zeros, 0, DType::F32}, {}};
          job.bags.ids = request.bags.ids;
          return;
        }
        const bool summed = owner.batch.route.feature(request.feature).path == Path::Summed;
        if (list.listing == Listing::Ids) {
          if (!summed && (request.segment || owner.stays(request.feature))) {
            job = {request.shard, request.bags, {}, {}};
          }
          return;
        }
        const GradientJob found = gradient_of(owner, request, call);
        if (found.gradient.data && summed == (list.listing == Listing::Replicas)) job = found;
      });
  device.run(sums, write);
}

}  // namespace shardemb
