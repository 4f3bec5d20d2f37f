// Sort and reduce: sum the gradients of each touched row, and then run an epilogue on the sum.
//
// An *entry* is one id's share of a gradient. A touched row's *ordinal* is its place among the
// touched rows of its shard, by rising row.
#pragma once

#include "common/offload.h"
#include "common/random.h"

namespace shardemb {

// With g = scale * (the row's sum) + weight_decay * (the row's values):
enum class Epilogue : uint8_t {
  None,      // only sort
  Coalesce,  // out_rows[ordinal] = the row's id, out_values[ordinal] = g
  Norms,     // norms[ordinal] = the sum of |g|^power; for an infinite power, the largest |g|
  CopyOut,   // sums nothing, and copies touched rows and their state for a rule written in Python
  Store,     // values = g, rounded to the nearest
  Add,       // values += g, rounded to the nearest; first_state[row] = 1, if there is one
  Renorm,    // values shrink to the norm `limit`, from what Norms gave for the same power
  Sgd,       // the rules of rules.h; 16-bit values are rounded stochastically
  Adagrad,
  RowwiseAdagrad,
  Adam,
  RowwiseAdam,
  Ftrl,
  CopyBack,  // the reverse of CopyOut
};

SHARDEMB_INLINE bool copies_rows(Epilogue e) {
  return e == Epilogue::CopyOut || e == Epilogue::CopyBack;
}

// Such a rule needs a whole row's sum of g * g, and its first state has one value per row.
SHARDEMB_INLINE bool is_rowwise(Epilogue e) {
  return e == Epilogue::RowwiseAdagrad || e == Epilogue::RowwiseAdam;
}

// Whether the first state has a value per element. The second always has.
SHARDEMB_INLINE bool is_elementwise(Epilogue e) {
  return e == Epilogue::Adagrad || e == Epilogue::Adam || e == Epilogue::Ftrl;
}

SHARDEMB_INLINE bool has_second_state(Epilogue e) {
  return e >= Epilogue::Adam && e <= Epilogue::Ftrl;
}

// Id i adds gradient[bag of i] * weights[i] / divisor to its row. An id that is in no bag, is
// padding or lies outside the shard touches nothing.
struct GradientJob {
  int32_t shard;
  Bags bags;
  BagRows gradient;
  Reals touched;  // only without offsets, one per id: an id whose value is 0 touches nothing
};

// What an entry adds to its row: a row of gradients, times a factor. Where a shard's gradients
// differ in type, as when a float32 sum meets a fresh bfloat16 one, the address's top byte has it.
struct alignas(16) Term {
  static constexpr int kTypeShift = 56;

  uintptr_t address;
  double factor;

  SHARDEMB_INLINE static uintptr_t address_of(const BagRows& rows, bool mixed) {
    const uintptr_t type = mixed ? static_cast<uintptr_t>(rows.dtype) : 0;
    return reinterpret_cast<uintptr_t>(rows.data) | type << kTypeShift;
  }
  SHARDEMB_INLINE DType mixed_type() const { return static_cast<DType>(address >> kTypeShift); }
  SHARDEMB_INLINE uintptr_t mixed_address() const { return address << 8 >> 8; }
};

// One of this rank's rectangles. It is the same for every batch.
struct ShardInfo {
  int64_t at, state_at;  // in its table's Parameter, and in state that has one value per row
  int64_t first_row;
  int64_t first_key;  // the rows of all shards before it
  uint32_t rows;
  int32_t table, width, table_width, first_column;
  DType type;
};

// A table's tensors in one call. With null `values` the table is left out.
struct ReduceTable {
  void* values;
  void* first_state;
  void* second_state;
  int64_t* step;  // for the optimizers, which add 1 to it first
};

// For each row of a table, the period in which it last changed. Null if that is not tracked.
struct Stamps {
  int32_t* by_row;
  const int32_t* period;  // the present one
};

// Where a shard's results by ordinal go, or where a row-wise rule finds its rows' sums of g * g.
struct TouchedArrays {
  void* values;  // Coalesce: of the sums' type. Otherwise of the type of `Reduction::norms`
  int64_t* rows;
  int64_t room;
};

// A shard's values or one kind of its state, and the copies of some of those rows.
struct CopiedArray {
  void* rows;
  void* copies;  // of the sums' type, one after another
  int32_t width;
  DType type;
};

// What CopyOut and CopyBack move of a shard: `count` touched rows, from the ordinal `first` on.
struct CopiedRows {
  const int64_t* ids;
  int32_t first, count;
  int32_t first_array, arrays;  // in `Reduction::copied_arrays`. The first is the values
};

// From what a table's rounding noise is drawn. The count is the table's own, so that the noise
// doesn't start again with each new optimizer.
struct Noise {
  uint64_t seed;
  int64_t updates;
};

struct ReduceOptions {
  Epilogue epilogue;
  double scale;
  double weight_decay;
  double power, limit;
  double lr;
  Reals lr_on_device;  // if present, replaces lr
  double eps, beta1, beta2;
  double log_beta1, log_beta2;
  double initial_sum, l1, l2;
};

// All that a kernel needs of a shard. The void pointers to state and sums are to Sum<T>.
struct ReduceShard {
  Shard shard;
  DType type;
  int32_t table_width, first_column;
  double scale;
  Noise noise;
  int64_t step;
  void* first_state;
  void* second_state;
  Reals
      norms;  // by ordinal. A row-wise rule reads them where the shard has only a part of each row
  void* out_values;
  int64_t* out_rows;
  const int64_t* keys;
  int32_t* stamps;  // or null
  int32_t period;
  const CopiedRows* copied;

  // What a row's rounding noise is drawn from.
  SHARDEMB_INLINE uint64_t noise_key(uint32_t row) const {
    return row_key(noise.seed, noise.updates, keys ? keys[row] : shard.first_row + row);
  }
};

// The jobs of one backward pass.
struct Gradient {
  const GradientJob* jobs;
  int32_t first_job, count;  // among the jobs of all gradients
  bool is_repeat;  // an earlier gradient has the same uses of its keys, so they don't count again
};

struct Reduction {
  const ShardInfo* shards;
  int32_t shard_count, table_count;
  int64_t total_rows;
  int32_t widest;
  TypeSet types;

  const Gradient* gradients;
  int32_t gradient_count, job_count;
  const uint8_t* dropped;  // [gradient][table], or null: such jobs are left out
  int32_t most_entries;
  bool padded;  // far fewer entries are expected

  void* sorted;  // where the sorted entries are kept for later calls, or null
  bool is_sorted;
  // Only on a GPU. The sort is of jobs that have ids but no gradients yet, and later calls bring
  // the same jobs with their gradients. A row whose ids then touch nothing keeps its ordinal.
  bool ahead;
  int64_t* out_counts;  // each shard's touched rows, or null. They start as 0

  const ReduceTable* tables;
  const int64_t* const* keys;       // for each table, those of its rows; null if none is keyed
  const TouchedArrays* by_ordinal;  // for each shard, or null
  Reals norms;                      // without `by_ordinal`, a shard's start where its entries do
  const CopiedRows* copied;         // for each shard, or null
  const CopiedArray* copied_arrays;
  Noise* noise;           // for each table
  const Stamps* stamps;   // for each table, or null
  const double* factors;  // for each table, or null: what clipping and unscaling multiplied by
  const int64_t* skip;    // if present and not zero, the call changes nothing
  bool into_sums;         // `tables` are not the tables, but buffers of the type of `norms`
  Offloaded offloaded;
  ReduceOptions options;

  bool is_empty() const { return shard_count == 0 || most_entries == 0; }

  bool reads_offloaded_rows() const {
    return offloaded.count && (options.epilogue >= Epilogue::CopyOut || options.weight_decay != 0);
  }

  // Null for a job without entries.
  SHARDEMB_INLINE const GradientJob* job(int32_t gradient, int32_t number) const {
    const GradientJob* found = gradients[gradient].jobs + number;
    if (found->bags.id_count == 0) return nullptr;
    const int64_t table = shards[found->shard].table;
    return dropped && dropped[gradient * int64_t{table_count} + table] ? nullptr : found;
  }

  SHARDEMB_INLINE bool reduces(int32_t shard) const {
    if (options.epilogue == Epilogue::None || (skip && *skip)) return false;
    if (copied) return copied[shard].count;
    const bool has_room =
        options.epilogue >= Epilogue::Sgd || !by_ordinal || by_ordinal[shard].room;
    return has_room && tables[shards[shard].table].values;
  }

  SHARDEMB_INLINE ReduceShard resolve(int32_t number, int64_t first_entry) const {
    const ShardInfo& info = shards[number];
    const ReduceTable& table = tables[info.table];
    ReduceShard own{};
    own.type = !into_sums ? info.type : norms.wide ? DType::F64 : DType::F32;
    own.shard = {static_cast<char*>(table.values) + info.at * size_of(own.type), info.first_row,
                 info.rows, info.width};
    own.table_width = info.table_width;
    own.first_column = info.first_column;
    own.scale = factors ? options.scale * factors[info.table] : options.scale;
    if (table.step) own.step = *table.step;
    if (noise) own.noise = noise[info.table];
    if (keys) own.keys = keys[info.table];
    if (copied) own.copied = copied + number;
    if (stamps && stamps[info.table].by_row) {
      own.stamps = stamps[info.table].by_row + info.state_at;
      own.period = *stamps[info.table].period;
    }
    const auto part = [&](void* state, int64_t at) -> void* {
      return state ? static_cast<char*>(state) + at * (own.type == DType::F64 ? 8 : 4) : nullptr;
    };
    own.first_state =
        part(table.first_state, is_elementwise(options.epilogue) ? info.at : info.state_at);
    own.second_state = part(table.second_state, info.at);
    if (options.epilogue == Epilogue::Coalesce) {
      own.out_values = by_ordinal[number].values;
      own.out_rows = by_ordinal[number].rows;
    } else if (by_ordinal) {
      own.norms = {by_ordinal[number].values, norms.wide};
    } else if (options.epilogue == Epilogue::Norms) {
      own.norms = norms.from(first_entry);
    }
    return own;
  }
};

}  // namespace shardemb
