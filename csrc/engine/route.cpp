#include "engine/route.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <tuple>

namespace shardemb {
namespace {

class RouteBuilder {
 public:
  RouteBuilder(const std::vector<TableGrid>& grids, const Route& head,
               std::optional<DType> wire_type)
      : grids_(grids),
        head_(head),
        wire_type_(wire_type),
        shards_(list_shards(grids, head.rank)),
        by_place_(head.ranks) {
    first_shards_.resize(grids.size());
    for (const TableGrid& grid : grids) {
      tables_.push_back({0, 0, 0, grid.type, grid.path, grid.keyed, grid.padding});
      first_cuts_.push_back(static_cast<int32_t>(cuts_.size()));
      int64_t rows = 0;
      for (const int64_t block : grid.rows) cuts_.push_back(rows += block);
      rows_.push_back(rows);
      head_.keyed |= grid.keyed;
      head_.wide_ids |= grid.keyed || rows > int64_t{1} << 31;
      head_.wide_weights |= grid.type == DType::F64;
      head_.types.add(grid.type);
    }
    for (auto number = static_cast<int32_t>(shards_.size()); number-- > 0;) {
      const ShardInfo& shard = shards_[number];
      first_shards_[shard.table] = number;
      tables_[shard.table].elements += int64_t{shard.rows} * shard.width;
    }
  }

  void add(const FeatureOptions& options) {
    const TableGrid& grid = grids_.at(options.table);
    const auto number = static_cast<int32_t>(features_.size());
    const auto blocks = static_cast<int32_t>(larger<size_t>(grid.rows.size(), 1));
    const PaddingKey padding =
        grid.keyed ? grid.padding : PaddingKey{options.padding, options.padding >= 0};
    rules_.push_back({rows_[options.table], padding.key, first_cuts_[options.table], head_.buckets,
                      blocks, -1, options.pooled, options.mean, grid.keyed, padding.is_set});

    Feature feature{};
    feature.table = options.table;
    feature.first_strip = static_cast<int32_t>(strips_.size());
    feature.strips = static_cast<int32_t>(grid.columns.size());
    feature.first_cell = head_.cells;
    feature.path = grid.path;
    feature.type = options.type;
    head_.output_types.add(feature.type);
    // Partial sums travel unrounded.
    feature.sum_type = wire_type_.value_or(grid.type == DType::F64 ? DType::F64 : DType::F32);
    const bool partial = options.pooled && blocks > 1;
    feature.wire_type = partial ? feature.sum_type : wire_type_.value_or(feature.type);
    head_.wire_types.add(feature.wire_type);
    for (const int64_t width : grid.columns) {
      strips_.push_back({number, feature.width, static_cast<int32_t>(width), -1});
      feature.width += static_cast<int32_t>(width);
    }
    output_widths_.resize(larger<size_t>(output_widths_.size(), options.output + 1));
    feature.output = options.output;
    feature.output_column = output_widths_[options.output];
    output_widths_[options.output] += feature.width;
    features_.push_back(feature);

    if (!grid.rows.empty() && !grid.columns.empty()) add_cells(number, grid);
    if (may_dedup(grid)) alike_[{options.table, options.pooled, options.padding}].push_back(number);
    if (int64_t{head_.cells} + int64_t{blocks} * larger(feature.strips, 1) > INT32_MAX / 2) {
      throw std::invalid_argument("a lookup may reach at most 2^30 cells, over all its features");
    }
    head_.buckets += blocks + 1;
    head_.cells += blocks * feature.strips;
    if (blocks > 1)
      head_.most_cut_strips = larger(head_.most_cut_strips, larger(feature.strips, 1));
  }

  std::vector<char> finish() && {
    for (Feature& feature : features_) feature.output_width = output_widths_[feature.output];
    std::vector<RouteSegment> segments;
    for (int32_t place = 0; place <= head_.ranks; ++place) {
      segments.push_back({-1, 0, place, 0, false, false});
      if (place == head_.ranks) break;
      segments.insert(segments.end(), by_place_[place].begin(), by_place_[place].end());
      head_.travels |= !by_place_[place].empty();
    }
    // With static shapes, news of a fault travels with the ids, even where there are none.
    head_.travels |= head_.is_static && head_.ranks > 1;
    head_.outputs = static_cast<int32_t>(output_widths_.size());
    head_.shard_count = static_cast<int32_t>(shards_.size());
    head_.table_count = static_cast<int32_t>(grids_.size());
    Blob blob(sizeof(Route));
    add_dedup_sets(blob);
    head_.tables = blob.add(tables_);
    head_.shards = blob.add(shards_);
    head_.rules = blob.add(rules_);
    head_.features = blob.add(features_);
    head_.cuts = blob.add(cuts_);
    head_.strips = blob.add(strips_);
    head_.segments = blob.add(segments);
    head_.served = blob.add(served_);
    return std::move(blob).finish(head_);
  }

 private:
  // With static shapes no size may depend on the ids, and ids that stay here cost no bytes.
  bool may_dedup(const TableGrid& grid) const {
    if (head_.is_static || grid.rows.empty() || grid.columns.empty()) return false;
    if (grid.path != Path::Routed) return grid.path == Path::Mirrored && head_.ranks > 1;
    return std::any_of(grid.owners.begin(), grid.owners.end(),
                       [&](int32_t owner) { return owner != head_.rank; });
  }

  void add_dedup_sets(Blob& blob) {
    std::vector<DedupSet> sets;
    std::vector<int32_t> members;
    for (const auto& [options, numbers] : alike_) {
      const Feature& feature = features_[numbers[0]];
      const int32_t row = feature.width * size_of(feature.wire_type);
      const bool counted =
          numbers.size() > 1 || grids_[feature.table].keyed || feature.sum_type == DType::F16;
      for (const int32_t number : numbers)
        rules_[number].dedup_set = static_cast<int32_t>(sets.size());
      sets.push_back({head_.dedup_keys, static_cast<int32_t>(members.size()),
                      static_cast<int32_t>(numbers.size()), 2 * row,
                      (counted ? 8 : 4) + row + feature.width * size_of(feature.sum_type)});
      members.insert(members.end(), numbers.begin(), numbers.end());
      head_.dedup_keys += rows_[feature.table];
      head_.widest_deduped = larger(head_.widest_deduped, feature.width);
      head_.sum_types.add(feature.sum_type);
      head_.sends_counts |= counted;
      head_.dedups_replicas |= feature.path == Path::Mirrored;
    }
    head_.dedup_sets = blob.add(sets);
    head_.dedup_members = blob.add(members);
  }

  void add_cells(int32_t number, const TableGrid& grid) {
    const Feature& feature = features_[number];
    const FeatureRule& rule = rules_[number];
    int32_t shard = first_shards_[feature.table];
    if (grid.path != Path::Routed) {
      strips_[feature.first_strip].shard = shard;
      if (grid.path != Path::Mirrored) return;
      head_.most_cells = larger(head_.most_cells, head_.ranks);
      served_.push_back({number, shard, false});
      for (int32_t peer = 0; peer < head_.ranks; ++peer) {
        add_segment(peer, rule.first_bucket, feature.first_strip, false);
      }
      return;
    }
    head_.most_cells = larger(head_.most_cells, feature.strips);
    // Rows that are rounded for the wire are rounded for their owner too, whoever that is.
    const bool straight = rule.blocks == 1 && feature.wire_type == feature.type;
    for (size_t cell = 0; cell < grid.owners.size(); ++cell) {
      const auto strip = static_cast<int32_t>(feature.first_strip + cell % feature.strips);
      const auto bucket = static_cast<int32_t>(rule.first_bucket + cell / feature.strips);
      const bool own = grid.owners[cell] == head_.rank;
      add_segment(grid.owners[cell], bucket, strip, !(own && straight));
      if (own && straight) strips_[strip].shard = shard;
      if (own) served_.push_back({number, shard++, !straight});
    }
  }

  void add_segment(int32_t peer, int32_t bucket, int32_t strip, bool answered) {
    const int32_t place = place_of(peer, head_.rank, head_.ranks);
    std::vector<RouteSegment>& list = by_place_.at(place);
    const bool carries_ids = list.empty() || list.back().bucket != bucket;
    list.push_back(
        {bucket, strip, place, static_cast<int32_t>(list.size()), carries_ids, answered});
  }

  const std::vector<TableGrid>& grids_;
  Route head_;
  const std::optional<DType> wire_type_;
  const std::vector<ShardInfo> shards_;
  std::vector<std::vector<RouteSegment>> by_place_;
  std::vector<TableInfo> tables_;
  std::vector<int32_t> first_shards_, first_cuts_, output_widths_;
  std::vector<int64_t> rows_, cuts_;
  std::vector<FeatureRule> rules_;
  std::vector<Feature> features_;
  std::vector<Strip> strips_;
  std::vector<Served> served_;
  // The features of each table, pooling and padding.
  std::map<std::tuple<int32_t, bool, int64_t>, std::vector<int32_t>> alike_;
};

}  // namespace

std::vector<char> build_route(const std::vector<TableGrid>& grids,
                              const std::vector<FeatureOptions>& features, int32_t rank,
                              int32_t ranks, std::optional<DType> wire_type, bool is_static) {
  Route head{};
  head.magic = Route::kMagic;
  head.rank = rank;
  head.ranks = ranks;
  head.is_static = is_static;
  RouteBuilder builder(grids, head, wire_type);
  for (const FeatureOptions& feature : features) builder.add(feature);
  return std::move(builder).finish();
}

}  // namespace shardemb
