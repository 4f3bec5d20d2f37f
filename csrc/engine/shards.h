// The shards that this rank holds of an engine's tables. They follow from the grids alone.
#pragma once

#include "common/keys.h"
#include "common/reduce.h"
#include "engine/blob.h"

namespace shardemb {

// How a table's lookups travel. shardemb/table/shards.py chooses.
enum class Path : uint8_t {
  Routed,    // ids go to the owners, and rows come back
  Local,     // the only rank holds it in one piece, or it is empty
  Summed,    // a small replica: looked up locally, and its whole gradient is summed over the ranks
  Mirrored,  // a large one: looked up locally, and ids and gradients go to every rank
};

// A table's grid, without its empty blocks.
struct TableGrid {
  std::vector<int64_t> rows, columns;
  std::vector<int32_t> owners;  // row-major. Empty for a replicated table
  DType type;
  Path path;
  // A keyed table's rows are positions. A rank has at most one of its cells, with so many slots.
  bool keyed;
  int64_t slots;
  PaddingKey padding;
};

struct TableInfo {
  int64_t elements, rows;  // that this rank holds
  int64_t sums_at;         // for Path::Summed: in the buffer that the ranks sum
  DType type;
  Path path;
  bool keyed;
  PaddingKey padding;
};

// A local shard and one cell of its row block, itself included. The ranks that hold a row's columns
// add up their parts of its norm: each sends a value per touched row along each of its links.
struct ColumnLink {
  int32_t shard, rank;
  int32_t mirror;  // the link in whose place the other cell's values arrive
};

struct Shards {
  static constexpr int64_t kMagic = 0x7364726168737365;

  int64_t magic, bytes;
  int32_t rank, ranks;
  int32_t widest;
  TypeSet types;
  bool wide;  // some table is float64, and so are weights and norms
  int64_t total_rows;
  int64_t summed_values;
  Section<TableInfo> tables;
  Section<ShardInfo> shards;
  Section<ColumnLink> links;        // in the order of the messages: by rank, with this one last
  Section<int32_t> links_by_shard;  // each shard's, in column order
  Section<int32_t> first_links;     // in `links_by_shard`, for each shard and one more
  const char* blob;                 // set by the bindings, to the copy on the device
};

// Messages lie in a buffer by rank, except that this rank's own comes last: it doesn't travel.
SHARDEMB_INLINE int32_t place_of(int32_t peer, int32_t rank, int32_t ranks) {
  return peer == rank ? ranks - 1 : peer - (peer > rank);
}

SHARDEMB_INLINE int32_t peer_at(int32_t place, int32_t rank, int32_t ranks) {
  return place == ranks - 1 ? rank : place + (place >= rank);
}

// In the order of their tables, and row-major within each, as the Parameters store them.
std::vector<ShardInfo> list_shards(const std::vector<TableGrid>& grids, int32_t rank);

// A blob that starts with a Shards.
std::vector<char> build_shards(const std::vector<TableGrid>& grids, int32_t rank, int32_t ranks);

}  // namespace shardemb
