// Sort and segment-reduce: sort_entries.cu, then sum_chunks.cu, then the kernel here.
//
// Each sorted entry has a group of lanes. The group at the start of a run sums the run and ends it
// as the options say; all others leave at once. A row has one writer, so nothing is atomic.
#include "common/random.h"
#include "common/rules.h"
#include "cuda/job_list.h"
#include "cuda/ops.h"
#include "cuda/runs.h"

namespace shardemb::gpu {
namespace {

struct PlannedShard : ReduceShard {
  Runs runs;
};

// By steps that double and then halve: most runs are short, and a few are very long.
SHARDEMB_DEVICE uint32_t end_of_run(const uint32_t* keys, uint32_t count, uint32_t begin) {
  uint32_t last = begin, step = 1;
  const auto reaches = [&] { return step < count - last && keys[last + step] == keys[begin]; };
  for (; reaches(); step *= 2) last += step;
  for (step /= 2; step > 0; step /= 2) last += reaches() ? step : 0;
  return last + 1;
}

// One touched row, as a lane of its group sees it.
template <class S, int N>
struct TouchedRow {
  using Values = typename Slice<S, N>::Values;

  const PlannedShard& job;
  const ReduceOptions& options;
  const DType type;
  const Group& group;
  const uint32_t row, slot;

  SHARDEMB_DEVICE bool updates() const { return options.ending >= Ending::Add; }

  SHARDEMB_DEVICE S* row_in(void* array, uint32_t index) const {
    return static_cast<S*>(array) + int64_t{index} * job.shard.width;
  }

  // The row and its state come from DRAM while its run is summed.
  SHARDEMB_DEVICE void prefetch_row() const {
    const Slice<S, N> slice(group, job.shard.width, 0);
    const Ending ending = options.ending;
    if (updates()) slice.prefetch(job.shard.values, row, size_of(type));
    if (ending == Ending::RowwiseAdagrad) prefetch(static_cast<S*>(job.first_state) + row);
    if (ending == Ending::Adagrad || ending == Ending::Adam) {
      slice.prefetch(job.first_state, row, sizeof(S));
    }
    if (ending == Ending::Adam) slice.prefetch(job.second_state, row, sizeof(S));
  }

  SHARDEMB_DEVICE S rowwise_rate(const Rule<S>& rule, S squares) const {
    S rate = 0;
    if (group.lane == 0) {
      rate = rule.rowwise_rate(squares, job.table_width, static_cast<S*>(job.first_state)[row]);
    }
    return group.from_first_lane(rate);
  }

  SHARDEMB_DEVICE void update(const Rule<S>& rule, const Slice<S, N>& slice, const Values& g,
                              S rate, Values& v) const {
    if (options.ending == Ending::RowwiseAdagrad) {
      slice.each([&](int k, int i) { v[k][i] = rule.rowwise(v[k][i], g[k][i], rate); });
    } else if (options.ending == Ending::Sgd) {
      slice.each([&](int k, int i) { v[k][i] = rule.sgd(v[k][i], g[k][i]); });
    } else if (options.ending == Ending::Add) {
      slice.each([&](int k, int i) { v[k][i] += g[k][i]; });
    } else if (options.ending == Ending::Adagrad) {
      Values sum = slice.load(row_in(job.first_state, row));
      slice.each([&](int k, int i) {
        if (slice.has(k)) v[k][i] = rule.adagrad(v[k][i], g[k][i], sum[k][i]);
      });
      slice.store(row_in(job.first_state, row), sum);
    } else {
      Values mean = slice.load(row_in(job.first_state, row));
      Values square = slice.load(row_in(job.second_state, row));
      slice.each([&](int k, int i) {
        if (slice.has(k)) v[k][i] = rule.adam(v[k][i], g[k][i], mean[k][i], square[k][i]);
      });
      slice.store(row_in(job.first_state, row), mean);
      slice.store(row_in(job.second_state, row), square);
    }
  }

  template <class T>
  SHARDEMB_DEVICE void write(const Slice<S, N>& slice, Values& values, T* to) const {
    if constexpr (is_16_bit_float<T>) {
      if (options.ending != Ending::Add) {
        const uint64_t key = row_key(job.seed, *job.step, job.shard.first_row + row);
        slice.each([&](int k, int i) {
          const auto column = static_cast<uint32_t>(job.first_column + slice.column(k) + i);
          values[k][i] = round_stochastically<T>(values[k][i], random_bits(key, column));
        });
      }
    }
    slice.store(to, values);
  }

  SHARDEMB_DEVICE S fold(const Slice<S, N>& slice, const Values& g, S folded) const {
    if (options.ending != Ending::Norms || options.power == 2) {
      slice.each([&](int k, int i) { folded += slice.has(k) ? g[k][i] * g[k][i] : 0; });
      return folded;
    }
    const auto power = static_cast<S>(options.power);
    slice.each([&](int k, int i) {
      if (slice.has(k)) folded = norm_join(folded, norm_term(g[k][i], power), power);
    });
    return folded;
  }

  // Norms and row-wise Adagrad fold the whole row before they write. If it takes several passes,
  // the last is written at once, and the others are then summed again.
  SHARDEMB_DEVICE void reduce(const Entries& entries, uint32_t begin, uint32_t end) const {
    const bool norms = options.ending == Ending::Norms;
    const bool rowwise = options.ending == Ending::RowwiseAdagrad;
    const bool folds = norms || (rowwise && !job.squares);
    const uint32_t passes = Slice<S, N>::passes(job.shard.width);
    S folded = 0, rate = 0;

#pragma unroll 1
    for (uint32_t turn = 0; turn < (folds ? 2 * passes - 1 : passes); ++turn) {
      const Slice<S, N> slice(group, job.shard.width, turn < passes ? turn : turn - passes);
      RunSum<S, N> total{entries, job.runs, slice};
      total.add_run(begin, end);
      Values& g = total.sum;
      Values values{};
      if (updates() || options.weight_decay != 0) {
        with_row<S>(job.shard, type, row, [&](const auto* from) { values = slice.load(from); });
      }
      const Rule<S> rule(options, job);  // made this late, it leaves its registers to the sum
      slice.each([&](int k, int i) { g[k][i] *= rule.scale; });
      if (rule.weight_decay != 0) {
        slice.each([&](int k, int i) { g[k][i] = rule.decayed(g[k][i], values[k][i]); });
      }

      if (folds && turn < passes) {
        folded = fold(slice, g, folded);
        if (turn + 1 < passes) continue;
        const S power = norms ? static_cast<S>(options.power) : 2;
        folded = group.fold(folded, [&](S a, S b) { return norm_join(a, b, power); });
        if (norms) {
          if (group.lane == 0) static_cast<S*>(job.out_values)[slot] = folded;
          return;
        }
        rate = rowwise_rate(rule, folded);
      } else if (rowwise && turn == 0) {
        rate = rowwise_rate(rule, static_cast<const S*>(job.squares)[slot]);
      }

      if (updates()) {
        update(rule, slice, g, rate, values);
        with_row<S>(job.shard, type, row, [&](auto* to) { write(slice, values, to); });
      } else {
        slice.store(row_in(job.out_values, slot), g);
      }
    }
  }
};

template <class S, int N>
SHARDEMB_DEVICE void reduce_entry(const PlannedShard& job, const Entries& entries,
                                  const ReduceOptions& options, DType type, const Group& group) {
  const Runs& runs = job.runs;
  const auto entry = static_cast<uint32_t>(group.index);
  const uint32_t* keys = entries.keys + runs.first_entry;
  const uint32_t key = keys[entry], key_before = keys[entry - (entry > 0)];
  const uint32_t row = key - runs.first_key;
  const bool touches = row < job.shard.rows;
  uint32_t slot = 0;
  if (options.needs_slots(job)) {
    slot = entries.run_numbers[runs.first_entry + entry] - entries.run_numbers[runs.first_entry];
  }
  const bool lists_rows = options.ending == Ending::Coalesce && group.lane == 0;
  // In a skipped call no entry touches a row, so only the count needs a test of its own.
  if (lists_rows && entry + 1 == runs.entries && !(options.skip && *options.skip)) {
    *job.out_count = slot + touches;
  }
  if (!touches || (entry > 0 && key == key_before)) return;
  if (lists_rows) job.out_rows[slot] = job.shard.first_row + row;

  const TouchedRow<S, N> touched{job, options, type, group, row, slot};
  touched.prefetch_row();
  touched.reduce(entries, entry, end_of_run(keys, runs.entries, entry));
}

template <class List, class S>
__global__ void __launch_bounds__(kThreads, sizeof(S) == 4 ? 3 : 2)
    reduce_kernel(const List __grid_constant__ jobs, const ReduceOptions __grid_constant__ options,
                  Entries entries, DType type) {
  const auto& share = jobs.share();
  const PlannedShard& job = share.job;
  const Group group(job.runs.shape, share.block);
  if (group.index >= job.runs.entries) return;
  if (job.runs.shape.packed)
    return reduce_entry<S, kSumPack<S>>(job, entries, options, type, group);
  reduce_entry<S, 1>(job, entries, options, type, group);
}

GroupShape choose_shape(const ReduceShard& shard, const std::vector<GradientJob>& jobs, DType type,
                        Ending ending) {
  const int pack = sum_pack(type);
  const auto holds_sums = [](const void* array) {
    return reinterpret_cast<uintptr_t>(array) % kWidestAccess == 0;
  };
  bool aligned = holds_packs(shard.shard.values, 0, type, pack);
  if (ending == Ending::Coalesce) aligned &= holds_sums(shard.out_values);
  if (ending == Ending::Adagrad || ending == Ending::Adam) aligned &= holds_sums(shard.first_state);
  if (ending == Ending::Adam) aligned &= holds_sums(shard.second_state);
  for (int32_t j = shard.first_job; j < shard.first_job + shard.jobs; ++j) {
    const BagRows& gradient = jobs[j].gradient;
    aligned &= holds_packs(gradient.data, gradient.stride, gradient.dtype, pack);
  }
  return GroupShape::for_rows(shard.shard.width, pack, aligned);
}

}  // namespace

void reduce(Context& context, DType type, const std::vector<ReduceShard>& shards,
            const std::vector<GradientJob>& jobs, const ReduceOptions& options) {
  std::vector<Runs> runs(shards.size());
  for (size_t s = 0; s < shards.size(); ++s) {
    runs[s].gradient_type = jobs[shards[s].first_job].gradient.dtype;
    runs[s].shape = choose_shape(shards[s], jobs, type, options.ending);
  }
  const Entries entries = sort_entries(context, shards, jobs, options, runs);
  sum_chunks(context, type, shards, entries, runs);

  Schedule<PlannedShard> schedule;
  for (size_t s = 0; s < shards.size(); ++s) {
    schedule.add({shards[s], runs[s]}, runs[s].shape.blocks(runs[s].entries));
  }
  with_sum_type(type, [&](auto sum) {
    using S = decltype(sum);
    schedule.launch(context, SHARDEMB_KERNEL(reduce_kernel, S), options, entries, type);
  });
}

}  // namespace shardemb::gpu
