// A staged batch as the phases read it: its buckets, its messages and its outputs.
#pragma once

#include "common/kernels.h"

namespace shardemb {

// A bucket's ids as they travel. After a fault every bucket is empty.
struct Bucket {
  int32_t first_id = 0, ids = 0;  // among the distinct ids, if it is `distinct`
  int32_t first_part = 0, bags = 0;
  bool bounded = false, distinct = false, counted = false;

  SHARDEMB_INLINE Bucket(const Requests& batch, int32_t feature, int32_t number) {
    const Staged& staged = batch.staged;
    if (!staged.ok()) return;
    first_id = staged.bucket_starts[number];
    ids = staged.bucket_starts[number + 1] - first_id;
    if (ids == 0) return;
    if (staged.features[feature].deduped()) {
      bags = ids;
      distinct = true;
      counted = staged.features[feature].shared || batch.route.rule(feature).keyed ||
                batch.route.feature(feature).sum_type == DType::F16;
    } else if (batch.route.rule(feature).blocks == 1) {
      bounded = staged.features[feature].bounded;
      bags = bounded ? staged.features[feature].bags : ids;
    } else {
      first_part = staged.part_of_spot[first_id];
      bags = staged.part_of_spot[first_id + ids - 1] + 1 - first_part;
      bounded = bags < ids;
    }
  }
};

// The counts by which a segment is laid out: its own, or with static shapes the most that it could
// have, so that no size depends on the ids.
SHARDEMB_INLINE Segment room_for(const Requests& batch, const RouteSegment& segment) {
  const int32_t number = batch.route.strip(segment.strip).feature;
  const StagedFeature& feature = batch.staged.features[number];
  Segment room{};
  room.weighted = feature.weighted && !feature.deduped();
  if (batch.route.is_static) {
    const FeatureRule& rule = batch.route.rule(number);
    room.ids = batch.room[number];
    room.bounded = rule.pooled;
    room.bags = rule.pooled ? feature.bags : room.ids;
    if (rule.blocks > 1) room.bags = smaller(room.bags, room.ids);
  } else {
    const Bucket bucket(batch, number, segment.bucket);
    room.ids = bucket.ids;
    room.bags = bucket.bags;
    room.bounded = bucket.bounded;
    room.distinct =
        bucket.distinct && batch.route.rule(number).keyed ? Segment::kKeys : bucket.distinct;
    room.counted = bucket.counted;
  }
  return room;
}

SHARDEMB_INLINE Sizes sizes_of(const Requests& batch, const RouteSegment& segment) {
  const Route& route = batch.route;
  if (segment.bucket < 0) {
    if (segment.place == route.ranks) return {};
    return {0, 0, sizeof(Preamble), sizeof(Preamble), used_bits_bytes(route.features.size)};
  }
  // In a large job most buckets are empty, and this test reads little memory.
  const int32_t* const starts = batch.staged.bucket_starts + segment.bucket;
  if (!route.is_static && (!batch.staged.ok() || starts[0] == starts[1])) return {};
  const Segment room = room_for(batch, segment);
  const Strip& strip = route.strip(segment.strip);
  const Feature& feature = route.feature(strip.feature);
  const auto rows = [&](DType type) { return rows_bytes(room.bags, strip.width, type); };
  return {1, room.ids,
          segment.carries_ids ? room.id_bytes(route.id_size(), route.weight_size()) : 0,
          segment.answered ? rows(feature.wire_type) : 0,
          rows(room.distinct ? feature.sum_type : feature.wire_type) +
              (room.counted ? rows_bytes(room.ids, 1, DType::F32) : 0)};
}

// Where this rank's messages to the peer at `place` start, and their sizes.
struct Messages {
  Sizes at, size;
  bool own;

  SHARDEMB_INLINE Messages(const Requests& batch, int32_t place)
      : at(batch.before[place]),
        size(batch.before[place + 1] - at),
        own(place + 1 == batch.route.ranks) {
    at.ids += at.segments * sizeof(Segment);
    size.ids += size.segments * sizeof(Segment);
  }
};

// The rows that a feature has in an output or its gradient, from `column` on.
SHARDEMB_INLINE BagRows rows_of(const Requests& batch, const Output* outputs, int32_t number,
                                int32_t column) {
  const Feature& feature = batch.route.feature(number);
  const bool separate = batch.shape.separate;
  char* const data = static_cast<char*>(outputs[separate ? number : feature.output].data);
  const int64_t first = column + (separate ? 0 : feature.output_column);
  return {data ? data + first * size_of(feature.type) : nullptr,
          separate ? feature.width : feature.output_width, feature.type};
}

SHARDEMB_INLINE int32_t row_count(const Requests& batch, const Output* outputs, int32_t number) {
  const int32_t output = batch.shape.separate ? number : batch.route.feature(number).output;
  return static_cast<int32_t>(outputs[output].rows);
}

// `count` bags that each take the next row.
SHARDEMB_INLINE Bags rows_in_order(int32_t count) { return {{}, {}, {}, -1, count, count, false}; }

// A feature's bags as the caller gave them, with `ids` in the place of its ids.
SHARDEMB_INLINE Bags staged_bags(const Requests& batch, int32_t number, Integers ids) {
  const StagedFeature& feature = batch.staged.features[number];
  Bags bags = rows_in_order(feature.ids);
  bags.ids = ids.from(feature.first_id);
  if (feature.bounded) {
    bags.offsets = {batch.staged.bounds + feature.first_bound, false};
    bags.size = feature.bags;
  }
  return bags;
}

// The bags of a feature that is deduplicated or cut by row, with `links` in the place of its ids.
SHARDEMB_INLINE Bags linked_bags(const Requests& batch, int32_t number, Integers links) {
  const StagedFeature& feature = batch.staged.features[number];
  Bags bags = staged_bags(batch, number, links);
  if (feature.deduped() && feature.weighted) {
    bags.weights = batch.staged.weights.from(feature.first_id);
  }
  return bags;
}

// Fills a strip of the output with zeros.
SHARDEMB_INLINE LookupJob zeros_job(const Requests& batch, const Output* outputs,
                                    const Strip& strip, DType type) {
  return {{nullptr, 0, 0, strip.width},
          strip.width,
          type,
          rows_in_order(row_count(batch, outputs, strip.feature)),
          rows_of(batch, outputs, strip.feature, strip.column)};
}

}  // namespace shardemb
