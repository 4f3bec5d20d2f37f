#include "bindings/call.h"

namespace shardemb {
namespace {

struct TileRow {
  int64_t target, target_at, target_stride, source, source_at, source_stride, rows, columns, index,
      index_at, index_limit, scatter, adds;
};

Tile resolve_tile(const TileRow& row, const Buffers& sources, const Buffers& targets) {
  const Buffer& target = targets[row.target];
  Tile tile{};
  tile.rows = row.rows;
  tile.columns = row.columns;
  tile.to_column_stride = tile.from_column_stride = 1;
  tile.to_type = tile.from_type = target.dtype;
  tile.terms = 1;
  int64_t target_rows = row.rows, source_rows = row.rows;
  if (row.index >= 0) {
    tile.index =
        static_cast<const int32_t*>(sources[row.index].range(row.index_at, row.rows, DType::I32));
    tile.index_limit = small(row.index_limit, "index_limit");
    require(tile.index_limit > 0 || row.rows == 0, "an indexed tile needs an index_limit above 0");
    tile.scatter = row.scatter != 0;
    (tile.scatter ? target_rows : source_rows) = row.index_limit;
  }
  require(row.rows <= 1 || row.target_stride >= row.columns, "a tile's target rows overlap");
  tile.to = target.matrix(row.target_at, target_rows, row.columns, row.target_stride);
  tile.to_row_stride = target_rows > 1 ? row.target_stride : 0;
  if (row.source >= 0) {
    const Buffer& source = sources[row.source];
    require(source.castable == target.castable && (source.castable || source.dtype == target.dtype),
            "a tile can be cast only between real dtypes");
    tile.from = source.matrix(row.source_at, source_rows, row.columns, row.source_stride);
    tile.from_row_stride = source_rows > 1 ? row.source_stride : 0;
    tile.from_type = source.dtype;
  }
  return tile;
}

void tile_copy(const Tensors& source_list, const Tensors& target_list, const Tensor& tile_plan) {
  Call call;
  const Buffers sources = call.inputs(source_list, "sources");
  const Buffers targets = call.outputs(target_list, "targets");
  std::vector<Tile> tiles;
  size_t head = 0;
  for (const TileRow& row : call.plan<TileRow>(tile_plan, "tiles")) {
    Tile tile = resolve_tile(row, sources, targets);
    if (tile.rows == 0 || tile.columns == 0) continue;
    if (row.adds) {
      require(!tiles.empty(), "the first tile has nothing to add to");
      Tile& first = tiles[head];
      require(tile.to == first.to && tile.to_row_stride == first.to_row_stride &&
                  tile.rows == first.rows && tile.columns == first.columns &&
                  tile.index == first.index && tile.index_limit == first.index_limit &&
                  tile.scatter == first.scatter && tile.to_type == first.to_type &&
                  tile.from_type == first.from_type,
              "the terms of a sum may differ only in their sources");
      require(tile.from && first.from && is_float(tile.from_type) && is_float(tile.to_type),
              "the terms of a sum must be floating point");
      ++first.terms;
      tile.terms = 0;
    } else {
      head = tiles.size();
    }
    tiles.push_back(tile);
  }
  // Rows that follow each other in memory are one long row, which the kernels move faster.
  for (Tile& tile : tiles) {
    if (tile.terms == 1 && !tile.index && tile.to_row_stride == tile.columns &&
        (!tile.from || tile.from_row_stride == tile.columns)) {
      tile.columns *= tile.rows;
      tile.rows = 1;
    }
  }
  if (!tiles.empty()) call.kernels().tile_copy(call, tiles);
}

[[maybe_unused]] const bool defined = define_op(
    "tile_copy(Tensor[] sources, Tensor(a!)[] targets, Tensor tiles) -> ()", TORCH_BOX(&tile_copy));

}  // namespace
}  // namespace shardemb
