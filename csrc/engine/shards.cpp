#include "engine/shards.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

namespace shardemb {
namespace {

void add_links(const std::vector<TableGrid>& grids, int32_t shard_count, Shards& head, Blob& blob) {
  // Sorted by this, both ends list the links between them alike, but for swapping the two columns.
  using Key = std::tuple<int32_t, size_t, size_t, size_t, size_t>;
  std::vector<std::pair<Key, ColumnLink>> found;
  std::vector<int32_t> first_links;
  for (size_t table = 0; table < grids.size(); ++table) {
    const TableGrid& grid = grids[table];
    const size_t columns = grid.columns.size();
    for (size_t cell = 0; cell < grid.rows.size() * columns; ++cell) {
      if (!grid.owners.empty() && grid.owners[cell] != head.rank) continue;
      const auto shard = static_cast<int32_t>(first_links.size());
      first_links.push_back(static_cast<int32_t>(found.size()));
      for (size_t other = 0; columns > 1 && other < columns; ++other) {
        const int32_t rank = grid.owners[cell - cell % columns + other];
        const int32_t place = place_of(rank, head.rank, head.ranks);
        found.push_back({{place, table, cell / columns, cell % columns, other}, {shard, rank, 0}});
      }
    }
  }
  first_links.resize(shard_count + 1, static_cast<int32_t>(found.size()));

  // A message from a peer lists its cells first, and this rank's second.
  const auto places = [&](bool swapped) {
    std::vector<std::pair<Key, int32_t>> order;
    for (auto [key, link] : found) {
      if (swapped) std::swap(std::get<3>(key), std::get<4>(key));
      order.push_back({key, static_cast<int32_t>(order.size())});
    }
    std::sort(order.begin(), order.end());
    std::vector<int32_t> place(found.size());
    for (size_t at = 0; at < order.size(); ++at) place[order[at].second] = static_cast<int32_t>(at);
    return place;
  };
  const std::vector<int32_t> sent = places(false), received = places(true);
  std::vector<ColumnLink> links(found.size());
  for (size_t i = 0; i < found.size(); ++i) {
    links[sent[i]] = {found[i].second.shard, found[i].second.rank, received[i]};
  }
  head.links = blob.add(links);
  head.links_by_shard = blob.add(sent);
  head.first_links = blob.add(first_links);
}

}  // namespace

std::vector<ShardInfo> list_shards(const std::vector<TableGrid>& grids, int32_t rank) {
  std::vector<ShardInfo> shards;
  int64_t first_key = 0;
  for (size_t table = 0; table < grids.size(); ++table) {
    const TableGrid& grid = grids[table];
    ShardInfo shard{};
    shard.table = static_cast<int32_t>(table);
    shard.type = grid.type;
    shard.table_width = std::accumulate(grid.columns.begin(), grid.columns.end(), 0);
    size_t cell = 0;
    for (const int64_t height : grid.rows) {
      const int64_t rows = grid.keyed ? grid.slots : height;
      shard.rows = static_cast<uint32_t>(rows);
      shard.first_column = 0;
      for (const int64_t width : grid.columns) {
        shard.width = static_cast<int32_t>(width);
        if (grid.owners.empty() || grid.owners[cell++] == rank) {
          shard.first_key = first_key;
          shards.push_back(shard);
          shard.at += rows * width;
          shard.state_at += rows;
          first_key += rows;
        }
        shard.first_column += shard.width;
      }
      shard.first_row += grid.keyed ? 0 : rows;
    }
  }
  return shards;
}

std::vector<char> build_shards(const std::vector<TableGrid>& grids, int32_t rank, int32_t ranks) {
  Shards head{};
  head.magic = Shards::kMagic;
  head.rank = rank;
  head.ranks = ranks;
  std::vector<TableInfo> tables;
  for (const TableGrid& grid : grids) {
    tables.push_back({0, 0, 0, grid.type, grid.path, grid.keyed, grid.padding});
    head.types.add(grid.type);
  }
  head.wide = head.types.has(DType::F64);
  const std::vector<ShardInfo> shards = list_shards(grids, rank);
  for (const ShardInfo& shard : shards) {
    TableInfo& table = tables[shard.table];
    table.elements += int64_t{shard.rows} * shard.width;
    table.rows += shard.rows;
    head.total_rows += shard.rows;
    head.widest = larger(head.widest, shard.width);
    if (table.path != Path::Summed) continue;
    // The table's gradient, and then for each row whether it was touched.
    table.sums_at = head.summed_values;
    head.summed_values += round_up(table.elements + table.rows, 8);
  }
  Blob blob(sizeof(Shards));
  head.tables = blob.add(tables);
  head.shards = blob.add(shards);
  add_links(grids, head.shards.size, head, blob);
  return std::move(blob).finish(head);
}

}  // namespace shardemb
