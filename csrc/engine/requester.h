// The forward phases of the rank that brings a batch: send its ids, and assemble its output.
#pragma once

#include "engine/batch.h"

namespace shardemb {

template <class Device>
void pack_ids(Context& context, const Requests& batch, int32_t segments, int64_t tag,
              const Exchange& exchange) {
  const Device device{context};
  CopyJob* const jobs = device.template allocate<CopyJob>(3 * int64_t{segments});
  const auto list = each(
      segments + batch.route.ranks, SHARDEMB_LAMBDA(int64_t index) {
        const Route& route = batch.route;
        if (index >= segments) {
          const Messages to(batch, static_cast<int32_t>(index - segments));
          const Bytes message = exchange.outgoing(to.at.ids, to.size.ids, to.own);
          if (auto* preamble = message.array<Preamble>(0, 1))
            *preamble = {tag, !batch.staged.ok(), {}};
          return;
        }
        CopyJob* const copies = jobs + 3 * index;
        copies[0] = copies[1] = copies[2] = CopyJob{};
        if (index >= batch.before[route.ranks].segments) return;

        const Staged& staged = batch.staged;
        const RouteSegment& planned = route.segment(batch.sent[index].number);
        const int32_t number = route.strip(planned.strip).feature;
        const Messages to(batch, planned.place);
        const Sizes at = batch.sent[index].before - batch.before[planned.place];
        const Segment room = room_for(batch, planned);
        const Bucket bucket(batch, number, planned.bucket);
        const int id_size = route.id_size(), weight_size = route.weight_size();
        const int64_t shared = planned.carries_ids ? 0 : room.id_bytes(id_size, weight_size);
        const Segment segment{
            at.ids + to.size.segments * int64_t{sizeof(Segment)} - shared,
            at.rows,
            at.gradients,
            static_cast<int32_t>(at.entries),
            planned.served,
            bucket.ids,
            bucket.bags,
            room.ids,
            bucket.distinct ? staged.distinct.count_uses(bucket.first_id, bucket.ids) : bucket.ids,
            bucket.bounded,
            room.weighted,
            room.distinct,
            bucket.counted};
        const Bytes message = exchange.outgoing(to.at.ids, to.size.ids, to.own);
        auto* const list = message.array<Segment>(sizeof(Preamble), to.size.segments);
        const Bytes body = message.part(segment.ids_at, segment.id_bytes(id_size, weight_size));
        if (!list || !body) return;
        list[at.segments] = segment;
        if (!planned.carries_ids || bucket.ids == 0) return;

        const Integers ids = bucket.distinct ? staged.distinct.ids : staged.ids;
        const auto words = [](const void* array) { return static_cast<const int32_t*>(array); };
        copies[0] = {body.array<int32_t>(0, 0), words(ids.from(bucket.first_id).data),
                     int64_t{bucket.ids} * id_size / 4, 0};
        if (segment.bounded) {
          int32_t* const bounds = body.array<int32_t>(segment.bounds_at(id_size), 0);
          bounds[bucket.bags] = bucket.ids;
          copies[1] = route.rule(number).blocks == 1
                          ? CopyJob{bounds, staged.bounds + staged.features[number].first_bound,
                                    bucket.bags, 0}
                          : CopyJob{bounds, staged.part_starts + bucket.first_part, bucket.bags,
                                    bucket.first_id};
        }
        if (segment.has_uses()) {
          copies[1] = {body.array<int32_t>(segment.bounds_at(id_size), 0),
                       staged.distinct.first_uses + bucket.first_id, bucket.ids + 1, 0};
        }
        if (segment.weighted) {
          copies[2] = {body.array<int32_t>(segment.weights_at(id_size), 0),
                       words(staged.weights.from(bucket.first_id).data),
                       int64_t{bucket.ids} * weight_size / 4, 0};
        }
      });
  device.run(list, Jobs<CopyJob>{jobs, 3 * segments, exchange.sent.size + exchange.received.size});
}

// Where the rows of a segment that this rank sent have arrived, in bytes.
SHARDEMB_INLINE int64_t rows_at(const Requests& batch, const int64_t* starts, int32_t bucket,
                                int32_t strip) {
  const Route& route = batch.route;
  const SentSegment& sent = batch.sent[batch.sent_of_cell[route.cell_of(bucket, strip)]];
  if (!starts) return sent.before.rows;
  const int32_t place = route.segment(sent.number).place;
  const int32_t peer = place + 1 == route.ranks ? route.rank : place + (place >= route.rank);
  return starts[peer] + sent.before.rows - batch.before[place].rows;
}

// The received rows of a strip start at multiples of this many elements.
SHARDEMB_INLINE int64_t row_unit(int32_t width, DType type) {
  return smaller<int64_t>(width & -width, kSector / size_of(type));
}

// Assembling is a lookup into the received rows. A feature with one row block takes them in order.
// One with several keeps its own bags, and each part's first id is replaced by where the part's row
// lies, so the parts are added up in an order that depends on the ids alone. In a deduplicated
// feature, every id is replaced by where its distinct id's row lies.
template <class Device>
void assemble(Context& context, const Requests& batch, const Output* outputs, int64_t output_bytes,
              const Exchange& messages) {
  const Device device{context};
  const Bytes rows = messages.received;
  const int64_t* const starts = messages.starts;
  const Route& route = batch.route;
  const int64_t most_ids = batch.shape.most_ids;
  int64_t* const links = device.template allocate<int64_t>(route.most_cut_strips * most_ids);
  const auto link_parts = each_item(
      route.features.size, route.most_cut_strips ? most_ids : 0,
      FeatureStarts{batch.staged.features, batch.route.features.size},
      SHARDEMB_LAMBDA(int32_t number, int64_t position) {
        const Staged& staged = batch.staged;
        if (batch.route.rule(number).blocks == 1 || !staged.ok()) return;
        const bool deduped = staged.features[number].deduped();
        const Feature& feature =
            batch.route.feature(deduped ? staged.features[number].carrier : number);
        const int32_t part =
            (deduped ? staged.distinct.of_position : staged.part_of_position)[position];
        for (int32_t column = 0; column < feature.strips; ++column) {
          int64_t& link = links[column * most_ids + position];
          link = -1;
          if (part < 0) continue;
          const int32_t bucket = (deduped ? staged.distinct.buckets : staged.part_buckets)[part];
          const int32_t strip = feature.first_strip + column, start = staged.bucket_starts[bucket];
          const int32_t width = batch.route.strip(strip).width, size = size_of(feature.wire_type);
          const int64_t row = part - (deduped ? start : staged.part_of_spot[start]);
          link = (rows_at(batch, starts, bucket, strip) + row * width * size) >>
                 trailing_zeros(row_unit(width, feature.wire_type) * size);
        }
      });

  LookupJob* const jobs = device.template allocate<LookupJob>(route.strips.size);
  const auto list = each(
      route.strips.size, SHARDEMB_LAMBDA(int64_t index) {
        const auto number = static_cast<int32_t>(index);
        const Strip& strip = batch.route.strip(number);
        const Feature& feature = batch.route.feature(strip.feature);
        const FeatureRule& rule = batch.route.rule(strip.feature);
        LookupJob& job = jobs[number] = LookupJob{};
        if (strip.shard >= 0 || feature.path != Path::Routed) return;
        job = zeros_job(batch, outputs, strip, feature.wire_type);
        const StagedFeature& own = batch.staged.features[strip.feature];
        if (!batch.staged.ok() || own.ids == 0) return;
        const int64_t size = size_of(feature.wire_type), row_bytes = strip.width * size;
        const int32_t column = number - feature.first_strip;
        if (rule.blocks == 1) {
          const int32_t sender = own.deduped() ? own.carrier : strip.feature;
          const int32_t first_bucket = batch.route.rule(sender).first_bucket;
          const Bucket bucket(batch, sender, first_bucket);
          const int64_t at = rows_at(batch, starts, first_bucket,
                                     batch.route.feature(sender).first_strip + column);
          const Bytes answer = rows.part(at, bucket.bags * row_bytes);
          if (!answer) return;
          if (own.deduped()) {
            const Bags bags =
                linked_bags(batch, strip.feature, {batch.staged.distinct.of_position, false});
            if (bags.size != job.bags.size) return;
            job.bags = bags;
            job.shard.first_row = bucket.first_id;
          }
          job.shard.values = answer.data;
          job.shard.rows = bucket.bags;
          return;
        }
        const Bags bags = linked_bags(batch, strip.feature, {links + column * most_ids, true});
        if (bags.size != job.bags.size || rows.size < row_bytes) return;
        job.bags = bags;
        job.stride = row_unit(strip.width, feature.wire_type);
        job.shard.values = rows.data;
        job.shard.rows = static_cast<uint32_t>((rows.size - row_bytes) / (job.stride * size) + 1);
      });
  device.run(link_parts, list, Lookups{{jobs, route.strips.size, output_bytes}, route.wire_types});
}

}  // namespace shardemb
