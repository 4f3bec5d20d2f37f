// Bucketing checks a caller's ids and copies them to one staging area, grouped by row block.
#pragma once

#include "common/jobs.h"

namespace shardemb {

// Which bounds of its bags a caller gives.
enum class OffsetForm : uint8_t {
  Fixed,   // none: all bags have the same length
  Starts,  // all but the last
  Ends,    // all but the first
  Both,    // all
  Prefix,  // all, and ids past the last are ignored
};

enum class Fault : int64_t { None, Id, Offset };

// One fault of a call. Kernels write it only if there is one and `fault` is still None.
struct Status {
  Fault fault;
  int64_t feature;  // the job's index
  int64_t value;    // Id: the id. Offset: the bound that is wrong
  int64_t before;   // Offset: the bound before it, or -1 if it is the first
};

// A feature: a run of bags in a source (ids, offsets, weights), which the next jobs may continue.
// Source position p has staging slot first_slot + p, and a feature keeps its own slots: where it
// has several blocks, its ids are sorted within them by block, stably.
struct BucketJob {
  Integers ids;
  Integers offsets;
  const void* weights;  // of weight_type, one an id, or null
  const int64_t* cuts;  // the first rows of blocks 1 .. blocks - 1
  int64_t rows;         // of the table
  int64_t padding;
  // For each block, bags + 1 bounds that start at 0; null for a feature that is not pooled.
  int32_t* out_offsets;
  int64_t* out_counts;  // ids in each block
  int32_t source_ids, source_bags;
  int32_t first_bag, bags;
  int32_t first_slot;
  int32_t blocks;
  OffsetForm form;
  DType weight_type;
  // The owner of one block can't know a bag's length, so the mean of a feature with several blocks
  // is staged as weights: 1 / divisor. Such a feature has no weights of its own.
  bool mean_as_weights;

  // As the caller gave it, for `bag` in [0, source_bags].
  SHARDEMB_INLINE int64_t given_bound(int32_t bag) const {
    if (form == OffsetForm::Fixed) return bag ? int64_t{bag} * (source_ids / source_bags) : 0;
    if (form == OffsetForm::Starts) return bag < source_bags ? offsets[bag] : source_ids;
    if (form == OffsetForm::Ends) return bag > 0 ? offsets[bag - 1] : 0;
    return offsets[bag];
  }

  // The source position at which the feature's `bag` starts, for `bag` in [0, bags].
  SHARDEMB_INLINE int32_t bound(int32_t bag) const {
    return static_cast<int32_t>(clamped<int64_t>(given_bound(first_bag + bag), 0, source_ids));
  }

  SHARDEMB_INLINE bool bound_is_valid(int32_t bag) const {
    const int32_t at = first_bag + bag;
    const int64_t value = given_bound(at);
    if (at == 0 ? value != 0 : value < given_bound(at - 1)) return false;
    const bool must_close = at == source_bags && form != OffsetForm::Prefix;
    return must_close ? value == source_ids : value <= source_ids;
  }

  SHARDEMB_INLINE Status offset_fault(int64_t job, int32_t bag) const {
    const int32_t at = first_bag + bag;
    return {Fault::Offset, job, given_bound(at), at ? given_bound(at - 1) : -1};
  }

  SHARDEMB_INLINE bool id_is_valid(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(rows);
  }

  SHARDEMB_INLINE int32_t block_of(int64_t id) const {
    int32_t low = 0;
    for (int32_t span = blocks; span > 1; span -= span / 2) {
      low += id >= cuts[low + span / 2 - 1] ? span / 2 : 0;
    }
    return low;
  }

  SHARDEMB_INLINE double mean_weight(int32_t begin, int32_t end) const {
    return 1.0 / Bags{ids, {}, {}, padding, source_ids, 0, true}.divisor(begin, end);
  }

  SHARDEMB_INLINE double weight(int32_t position) const {
    double value;
    with_float_type(weight_type, [&](auto type) {
      value = convert<double>(static_cast<const decltype(type)*>(weights)[position]);
    });
    return value;
  }
};

// After a fault, what is staged is arbitrary.
struct Staging {
  Integers ids;
  Reals weights;       // written for features with weights or mean_as_weights
  int32_t* positions;  // written for features with several blocks: each id's place in its feature
  int32_t slots;
  Status* status;
};

}  // namespace shardemb
