// The route of a lookup: which ids go to which rank, and where the rows that come back belong. It
// follows from the grids and the list of features, so it is built and uploaded once.
//
// A *strip* is one column block of one feature's output. A *segment* is one bucket of ids on its
// way to one cell, which answers with a row per bag.
#pragma once

#include <optional>

#include "common/staging.h"
#include "engine/shards.h"

namespace shardemb {

// One use of a table. A table may be used several times in a route, with different options.
struct FeatureOptions {
  int32_t table;
  bool pooled, mean;
  int64_t padding;
  int32_t output;  // features that share an output lie side by side in it, in their order
  DType type;      // of that output, and so of its gradient
};

struct Feature {
  int32_t table, width;
  int32_t first_strip, strips;
  int32_t first_cell;  // cells are numbered by feature, and then row-major
  int32_t output, output_column, output_width;
  Path path;
  DType type, wire_type;  // the first is that of its output, which may not be its table's
  DType sum_type;         // in which the summed gradients of its distinct ids travel
};

struct Strip {
  int32_t feature, column, width;
  int32_t shard;  // this rank's shard, if that writes straight into the output; otherwise -1
};

// A segment that this rank may send. One with no bucket marks where a peer's segments start.
struct RouteSegment {
  int32_t bucket, strip;
  int32_t place;     // of the peer
  int32_t served;    // its number among what that peer serves
  bool carries_ids;  // otherwise it shares those of the segment before it
  bool answered;     // a replica's rows don't come back, and nor do those written straight out
};

// A segment that this rank may get from each peer.
struct Served {
  int32_t feature, shard;
  bool answered_here;  // whether this rank's own is answered
};

struct Route {
  static constexpr int64_t kMagic = 0x006574756f727365;

  int64_t magic, bytes;
  int32_t rank, ranks;
  int32_t buckets, cells, outputs;
  int32_t most_cells;       // that one bucket goes to
  int32_t most_cut_strips;  // of a feature with several row blocks; 0 if there is none
  int32_t shard_count, table_count;
  int32_t widest_deduped;  // of the features in a DedupSet
  int64_t dedup_keys;
  TypeSet types, output_types, wire_types, sum_types;
  bool sends_counts;  // some segment of distinct ids may be `counted`
  bool dedups_replicas;
  bool wide_ids, wide_weights;
  bool keyed;      // some table is
  bool is_static;  // every segment has the room that all ids of its feature would take
  bool travels;    // there are segments
  Section<TableInfo> tables;
  Section<ShardInfo> shards;
  Section<FeatureRule> rules;
  Section<Feature> features;
  Section<int64_t> cuts;
  Section<Strip> strips;
  Section<RouteSegment> segments;  // by place, with a marker before each place and after the last
  Section<Served> served;
  Section<DedupSet> dedup_sets;
  Section<int32_t> dedup_members;
  const char* blob;  // set by the bindings, to the copy on the device

  SHARDEMB_INLINE const FeatureRule& rule(int32_t number) const { return rules.in(blob)[number]; }
  SHARDEMB_INLINE const Feature& feature(int32_t number) const { return features.in(blob)[number]; }
  SHARDEMB_INLINE const Strip& strip(int32_t number) const { return strips.in(blob)[number]; }
  SHARDEMB_INLINE const ShardInfo& shard(int32_t number) const { return shards.in(blob)[number]; }
  SHARDEMB_INLINE const RouteSegment& segment(int64_t at) const { return segments.in(blob)[at]; }
  SHARDEMB_INLINE int id_size() const { return wide_ids ? 8 : 4; }
  SHARDEMB_INLINE int weight_size() const { return wide_weights ? 8 : 4; }

  DedupSets dedup() const {
    return {dedup_sets.in(blob), dedup_members.in(blob),
            dedup_sets.size,     dedup_members.size,
            dedup_keys,          keyed};
  }

  SHARDEMB_INLINE int32_t cell_of(int32_t bucket, int32_t strip_number) const {
    const int32_t number = strip(strip_number).feature;
    const Feature& own = feature(number);
    return own.first_cell + (bucket - rule(number).first_bucket) * own.strips +
           (strip_number - own.first_strip);
  }
};

// A blob that starts with a Route. Rows and gradients travel in `wire_type`, if there is one.
std::vector<char> build_route(const std::vector<TableGrid>& grids,
                              const std::vector<FeatureOptions>& features, int32_t rank,
                              int32_t ranks, std::optional<DType> wire_type, bool is_static);

}  // namespace shardemb
