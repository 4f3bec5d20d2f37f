// Sort and segment-reduce: sum the gradients of each touched row, then end in one of several ways.
#pragma once

#include "common/jobs.h"

namespace shardemb {

// With g = scale * (the row's sum) + weight_decay * (the row's values):
enum class Ending : uint8_t {
  Coalesce,  // out_rows[slot] = the global row, out_values[slot] = g
  Norms,     // out_values[slot] = the sum of |g|^power; for an infinite power, the largest |g|
  Add,       // values += g, rounded to the nearest
  Sgd,       // the rules of rules.h; 16-bit values are rounded stochastically
  Adagrad,
  RowwiseAdagrad,
  Adam,
};

// Id i adds gradient[bag of i] * (weights[i] * factor / divisor) to its row. An id that is in no
// bag, is padding or lies outside the shard touches nothing.
struct GradientJob {
  Bags bags;
  BagRows gradient;  // all jobs of a shard have one dtype
  Reals factor;      // one value, or absent

  // The factor of every id in a bag, before its own weight.
  SHARDEMB_INLINE double bag_factor(int32_t begin, int32_t end) const {
    const double shared = factor ? factor[0] : 1.0;
    return bags.mean ? shared / bags.divisor(begin, end) : shared;
  }
};

// A touched row's slot is its rank among the shard's touched rows. Arrays by slot have room for
// min(entries, rows); slots past the last are left as they are. The void pointers are to Sum<T>.
struct ReduceShard {
  Shard shard;
  int32_t first_job, jobs;
  int32_t entries;  // ids in all its jobs
  int32_t table_width;
  int64_t first_column;
  uint64_t seed;
  const int64_t* step;  // this step's number, from 1; for the optimizers
  void* first_state;    // Adagrad and Adam: one an element. RowwiseAdagrad: one a row
  void* second_state;   // Adam
  const void* squares;  // RowwiseAdagrad: by slot, the whole row's sum of g * g. Null: the shard's
  void* out_values;
  int64_t* out_rows;
  int64_t* out_count;  // Coalesce: the number of touched rows
};

struct ReduceOptions {
  Ending ending;
  double scale;
  double weight_decay;
  double power;
  double lr;
  Reals lr_on_device;  // if present, replaces lr
  double eps, beta1, beta2;
  double log_beta1, log_beta2;
  const int64_t* skip;  // if present and not zero, the call does nothing

  SHARDEMB_INLINE bool needs_slots(const ReduceShard& shard) const {
    return ending == Ending::Coalesce || ending == Ending::Norms || shard.squares != nullptr;
  }
};

}  // namespace shardemb
