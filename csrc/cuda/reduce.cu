// Sort and reduce: sort_entries.h, then sum_chunks.cu, then the kernel here.
//
// Each touched row has a group of lanes, however often its id repeats. The group sums the row's run
// and applies the epilogue. A row has one writer, so nothing is atomic.
#include "common/rules.h"
#include "cuda/cache.h"
#include "cuda/plan_runs.h"

namespace shardemb::gpu {
namespace {

// One touched row, as a lane of its group sees it.
template <class S, int N>
struct TouchedRow {
  using Values = typename Slice<S, N>::Values;

  const PlannedShard& job;
  const ReduceOptions& options;
  const DType& type;  // in shared memory, where it takes no register
  const Group& group;
  const uint32_t row, ordinal;

  SHARDEMB_DEVICE bool updates() const { return options.epilogue >= Epilogue::Add; }

  // Worked out at each use, since registers for them would spill.
  SHARDEMB_DEVICE char* address(int array, void* first_row, uint32_t row_bytes) const {
    if (job.addresses) return job.addresses[ordinal].of[array];
    return static_cast<char*>(first_row) + uint64_t{row} * row_bytes;
  }
  SHARDEMB_DEVICE char* values_row() const {
    return address(0, job.shard.values, job.shard.width * size_of(type));
  }
  SHARDEMB_DEVICE S* first_state(int32_t width) const {
    return reinterpret_cast<S*>(address(1, job.first_state, width * sizeof(S)));
  }
  SHARDEMB_DEVICE S* second_state() const {
    return reinterpret_cast<S*>(address(2, job.second_state, job.shard.width * sizeof(S)));
  }

  // The row and its state come from DRAM while its run is summed.
  SHARDEMB_DEVICE void prefetch_row() const {
    const Slice<S, N> slice(group, job.shard.width, 0);
    const Epilogue epilogue = options.epilogue;
    if (updates()) slice.prefetch(values_row(), size_of(type));
    if (is_rowwise(epilogue)) prefetch(first_state(1));
    if (is_elementwise(epilogue)) slice.prefetch(first_state(job.shard.width), sizeof(S));
    if (has_second_state(epilogue)) slice.prefetch(second_state(), sizeof(S));
  }

  SHARDEMB_DEVICE S rowwise_rate(const Rule<S>& rule, S squares) const {
    S rate = 0;
    if (group.lane == 0) {
      rate = rule.rowwise_rate(options.epilogue == Epilogue::RowwiseAdam, squares, job.table_width,
                               *first_state(1));
    }
    return group.from_first_lane(rate);
  }

  SHARDEMB_DEVICE void update(const Rule<S>& rule, const Slice<S, N>& slice, const Values& g,
                              S rate, Values& v) const {
    if (options.epilogue == Epilogue::RowwiseAdagrad) {
      slice.each([&](int k, int i) { v[k][i] = rule.rowwise(v[k][i], g[k][i], rate); });
    } else if (options.epilogue == Epilogue::RowwiseAdam) {
      Values mean = slice.load(second_state());
      slice.each([&](int k, int i) {
        mean[k][i] = rule.averaged(mean[k][i], g[k][i]);
        v[k][i] = rule.rowwise(v[k][i], mean[k][i], rate);
      });
      slice.store(second_state(), mean);
    } else if (options.epilogue == Epilogue::Renorm) {
      slice.each([&](int k, int i) { v[k][i] *= rate; });
    } else if (options.epilogue == Epilogue::Sgd) {
      slice.each([&](int k, int i) { v[k][i] = rule.sgd(v[k][i], g[k][i]); });
    } else if (options.epilogue == Epilogue::Store) {
      v = g;
    } else if (options.epilogue == Epilogue::Add) {
      slice.each([&](int k, int i) { v[k][i] += g[k][i]; });
      if (job.first_state && group.lane == 0) static_cast<S*>(job.first_state)[row] = 1;
    } else if (options.epilogue == Epilogue::Adagrad) {
      Values sum = slice.load(first_state(job.shard.width));
      slice.each([&](int k, int i) {
        if (slice.has(k)) v[k][i] = rule.adagrad(v[k][i], g[k][i], sum[k][i]);
      });
      slice.store(first_state(job.shard.width), sum);
    } else {
      Values first = slice.load(first_state(job.shard.width));
      Values second = slice.load(second_state());
      if (options.epilogue == Epilogue::Adam) {
        slice.each([&](int k, int i) {
          if (slice.has(k)) v[k][i] = rule.adam(v[k][i], g[k][i], first[k][i], second[k][i]);
        });
      } else {
        slice.each([&](int k, int i) {
          if (slice.has(k)) v[k][i] = rule.ftrl(v[k][i], g[k][i], first[k][i], second[k][i]);
        });
      }
      slice.store(first_state(job.shard.width), first);
      slice.store(second_state(), second);
    }
  }

  template <class T>
  SHARDEMB_DEVICE void write(const Slice<S, N>& slice, Values& values, T* to) const {
    if (options.epilogue >= Epilogue::Sgd) round_updated<T>(job, row, slice, values);
    slice.store(to, values);
  }

  SHARDEMB_DEVICE S fold(const Slice<S, N>& slice, const Values& g, S folded) const {
    if (options.epilogue != Epilogue::Norms || options.power == 2) {
      slice.each([&](int k, int i) { folded += slice.has(k) ? g[k][i] * g[k][i] : 0; });
      return folded;
    }
    const auto power = static_cast<S>(options.power);
    slice.each([&](int k, int i) {
      if (slice.has(k)) folded = norm_join(folded, norm_term(g[k][i], power), power);
    });
    return folded;
  }

  // Worked out at each use, since a register for it would spill on an A100.
  SHARDEMB_DEVICE uint32_t passes() const { return Slice<S, N>::passes(job.shard.width); }

  // Norms and the row-wise rules fold the whole row before they write. If it takes several passes,
  // the last is written at once, and the others are then summed again.
  SHARDEMB_DEVICE void reduce(const Entries& entries) const {
    const bool norms = options.epilogue == Epilogue::Norms;
    const bool rowwise = is_rowwise(options.epilogue);
    const bool folds = norms || (rowwise && !job.norms);
    S folded = 0, rate = 0;

#pragma unroll 1
    for (uint32_t turn = 0; turn < (folds ? 2 * passes() - 1 : passes()); ++turn) {
      const Slice<S, N> slice(group, job.shard.width, turn < passes() ? turn : turn - passes());
      RunSum<S, N> total{entries, job.runs, slice};
      // Read again in each turn, the run's bounds take no registers in between.
      const uint32_t* const bounds = entries.run_starts + job.first_run + ordinal;
      total.add_run(bounds[0] - job.runs.first_entry, bounds[1] - job.runs.first_entry);
      Values& g = total.sum;
      Values values{};
      if (updates() || options.weight_decay != 0) {
        with_row<S>(values_row(), type, [&](const auto* from) { values = slice.load(from); });
      }
      const Rule<S> rule(options, job);  // made this late, it leaves its registers to the sum
      slice.each([&](int k, int i) { g[k][i] *= rule.scale; });
      if (rule.weight_decay != 0) {
        slice.each([&](int k, int i) { g[k][i] = rule.decayed(g[k][i], values[k][i]); });
      }

      if (folds && turn < passes()) {
        folded = fold(slice, g, folded);
        if (turn + 1 < passes()) continue;
        const S power = norms ? static_cast<S>(options.power) : 2;
        folded = group.fold(folded, [&](S a, S b) { return norm_join(a, b, power); });
        if (norms) {
          if (group.lane == 0) job.norms.set(ordinal, folded);
          return;
        }
        rate = rowwise_rate(rule, folded);
      } else if (rowwise && turn == 0) {
        rate = rowwise_rate(rule, static_cast<S>(job.norms[ordinal]));
      } else if (options.epilogue == Epilogue::Renorm) {
        rate = renorm_factor(static_cast<S>(job.norms[ordinal]), static_cast<S>(options.power),
                             static_cast<S>(options.limit));
      }

      if (options.epilogue == Epilogue::Coalesce) {
        slice.store(static_cast<S*>(job.out_values) + int64_t{ordinal} * job.shard.width, g);
        continue;
      }
      update(rule, slice, g, rate, values);
      with_row<S>(values_row(), type, [&](auto* to) { write(slice, values, to); });
    }
  }
};

template <class S, int N>
SHARDEMB_DEVICE void reduce_run(const PlannedShard& job, const Entries& entries,
                                const ReduceOptions& options, const Group& group) {
  const auto ordinal = static_cast<uint32_t>(group.index);
  const uint32_t run = job.first_run + ordinal, row = entries.run_keys[run] - job.first_key;
  if (entries.touched && !entries.touched[run]) return;
  if (job.out_rows && group.lane == 0) job.out_rows[ordinal] = job.shard.first_row + row;
  if (job.stamps && group.lane == 0) job.stamps[row] = job.period;
  const TouchedRow<S, N> touched{job, options, job.type, group, row, ordinal};
  touched.prefetch_row();
  touched.reduce(entries);
}

template <class S>
__global__ void __launch_bounds__(kThreads, sizeof(S) == 4 ? kBlocksAtOnce : 2)
    reduce_kernel(DeviceJobs<PlannedShard> jobs, const ReduceOptions __grid_constant__ options,
                  const Entries __grid_constant__ entries) {
  jobs.for_each_block([&](const PlannedShard& job, int64_t block) {
    const Group group(job.runs.shape, block);
    if (!is_summed_in<S>(job.type) || group.index >= job.run_count) return;
    if (job.runs.shape.packed) return reduce_run<S, kSumPack<S>>(job, entries, options, group);
    reduce_run<S, 1>(job, entries, options, group);
  });
}

}  // namespace

void launch_alone(Context& context, const ReduceRuns& step) {
  const RunLimits& most = step.most;
  const PlannedRuns& planned = step.planned;
  const GroupShape widest = GroupShape::for_rows(most.width, 4, true);
  const auto grid = [&](int64_t groups) { return grid_for(planned.count, widest.blocks(groups)); };
  const bool copies = copies_rows(step.options.epilogue);
  for (int level = 1; !copies && level <= count_levels(most.entries); ++level) {
    sum_chunks(context, planned.jobs(level), grid(most.entries >> kChunkLog2 * level), step.entries,
               most.types, level);
  }
  const auto disk = step.addresses
                        ? find_touched_rows(context, *step.call, step.entries, step.addresses)
                        : nullptr;
  if (copies) {
    copy_rows(context, step, grid(most.runs));
  } else {
    for_each_sum_type(most.types, [&](auto sum) {
      launch(context, reduce_kernel<decltype(sum)>, grid(most.runs), planned.jobs(0), step.options,
             step.entries);
    });
  }
  if (disk) disk->write_back();
}

}  // namespace shardemb::gpu
