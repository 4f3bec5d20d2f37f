// The unit of work of the tile copy.
#pragma once

#include "common/dtype.h"

namespace shardemb {

// A rectangle to fill with zeros, copy, cast or sum. Strides are in elements, and not negative.
// Both sides are aligned to their element size (8 bytes for Bytes16), and no more.
struct Tile {
  void* to;
  const void* from;  // null: zeros
  int64_t rows, columns;
  int64_t to_row_stride, to_column_stride;
  int64_t from_row_stride, from_column_stride;
  // If set, row r of the tile is row index[r] of `to` (scatter) or of the sources (gather).
  // A row whose index is outside [0, index_limit) is skipped.
  const int32_t* index;
  int32_t index_limit;
  // How many tiles from this one on are summed into this one's `to`, in order: 1 for a copy, and 0
  // in the later terms, which differ from the first only in `from` and its strides. Sums have
  // float types on both sides, and are taken in double if either is F64, otherwise in float.
  int32_t terms;
  DType to_type, from_type;  // if equal, a copy keeps every bit
  bool scatter;
};

}  // namespace shardemb
