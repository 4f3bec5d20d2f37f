// Gather-reduce.
//
// A thread owns one pack of columns: with `lanes` packs in a row, thread t of a job has pack
// t % lanes of team t / lanes. Threads share nothing, so `lanes` is whatever the shard's width
// makes it, and no lane idles beside a narrow shard. To keep several rows in flight, a team takes
// four short bags at once, or one long bag eight rows at a time.
#include "cuda/lookup.h"

namespace shardemb::gpu {
namespace {

// Adds to each of kBags sums the next kRows rows of its bag, whose ids start at `next`.
template <class T, int N, int kBags, int kRows>
SHARDEMB_DEVICE void add_rows(const LookupJob& job, int32_t column,
                              const Array<uint32_t, kBags>& next, const Array<uint32_t, kBags>& end,
                              Array<Array<Sum<T>, N>, kBags>& sums) {
  using S = Sum<T>;
  constexpr int kLoads = kBags * kRows;
  const auto in_bag = [&](int k) { return next[k / kRows] + k % kRows < end[k / kRows]; };

  Array<int32_t, kLoads> positions;
#pragma unroll
  for (int k = 0; k < kLoads; ++k) positions[k] = in_bag(k) ? next[k / kRows] + k % kRows : 0;
  Array<int64_t, kLoads> ids;
  if (job.bags.ids) {
    ids = gather<int64_t>(job.bags.ids, positions);
  } else {
#pragma unroll
    for (int k = 0; k < kLoads; ++k) ids[k] = positions[k];
  }

  const Shard shard = job.shard;
  const int64_t padding = job.bags.padding, stride = job.stride * sizeof(T);
  Array<Pack<T, N>, kLoads> packs{};
  Array<S, kLoads> weights;
#pragma unroll
  for (int k = 0; k < kLoads; ++k) {
    const char* const row = shard.address_of(ids[k], padding, stride);
    const bool counts = in_bag(k) && row;
    if (counts) packs[k] = Pack<T, N>::load(reinterpret_cast<const T*>(row) + column);
    weights[k] = counts ? 1 : 0;
  }
  if (job.bags.weights) {
    const auto given = gather<S>(job.bags.weights, positions);
#pragma unroll
    for (int k = 0; k < kLoads; ++k) weights[k] = weights[k] != 0 ? given[k] : 0;
  }

#pragma unroll
  for (int k = 0; k < kLoads; ++k) {
    const auto values = packs[k].template as<S>();
#pragma unroll
    for (int i = 0; i < N; ++i) sums[k / kRows][i] += weights[k] * values[i];
  }
}

template <class S, int N>
SHARDEMB_DEVICE void write_sum(const PlannedLookup& job, int32_t bag, int32_t column,
                               const Array<S, N>& sum) {
  with_float_type(job.out.dtype, [&](auto type) {
    using Out = decltype(type);
    Out* out = static_cast<Out*>(job.out.data) + bag * job.out.stride + column;
    if (job.out_holds_packs) return Pack<Out, N>::of(sum).store(out);
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] = convert<Out>(sum[i]);
  });
}

template <class T, int N, int kBags, int kRows>
SHARDEMB_DEVICE void look_up_bags(const PlannedLookup& job, uint64_t thread) {
  using S = Sum<T>;
  const Bags& bags = job.bags;
  const uint32_t lanes = static_cast<uint32_t>(job.shard.width) / N;
  const uint64_t team = thread / lanes;
  if (team >= static_cast<uint64_t>(job.teams)) return;
  const auto column = static_cast<int32_t>(thread - team * lanes) * N;
  // Neighbouring teams take neighbouring bags, whose ids and outputs are neighbours too.
  const auto bag_at = [&](int b) { return static_cast<uint32_t>(team) + b * uint32_t(job.teams); };
  const auto size = static_cast<uint32_t>(bags.size);

  Array<int32_t, 2 * kBags> bounds;
#pragma unroll
  for (int i = 0; i < 2 * kBags; ++i) bounds[i] = smaller(bag_at(i / 2) + i % 2, size);
  if (bags.offsets) {
    const auto offsets = gather<int64_t>(bags.offsets, bounds);
#pragma unroll
    for (int i = 0; i < 2 * kBags; ++i) {
      bounds[i] = static_cast<int32_t>(clamped<int64_t>(offsets[i], 0, bags.id_count));
    }
  }

  Array<uint32_t, kBags> next, end;
  int32_t longest = 0;
#pragma unroll
  for (int b = 0; b < kBags; ++b) {
    next[b] = bounds[2 * b];
    end[b] = bounds[2 * b + 1];
    longest = larger(longest, bounds[2 * b + 1] - bounds[2 * b]);
  }
  Array<Array<S, N>, kBags> sums{};
#pragma unroll 1
  for (; longest > 0; longest -= kRows) {
    add_rows<T, N, kBags, kRows>(job, column, next, end, sums);
#pragma unroll
    for (int b = 0; b < kBags; ++b) next[b] += kRows;
  }

#pragma unroll
  for (int b = 0; b < kBags; ++b) {
    if (bag_at(b) >= size) break;
    if (bags.mean) {
      const auto divisor = static_cast<S>(bags.divisor(bags.bound(bag_at(b)), end[b]));
#pragma unroll
      for (int i = 0; i < N; ++i) sums[b][i] /= divisor;
    }
    write_sum(job, bag_at(b), column, sums[b]);
  }
}

template <class T, int N>
SHARDEMB_DEVICE void look_up(const PlannedLookup& job, uint64_t thread) {
  if (job.short_bags) return look_up_bags<T, N, short_bags_at_once(N), 1>(job, thread);
  look_up_bags<T, N, 1, kLongBagRowsAtOnce>(job, thread);
}

// A launch serves the jobs of one dtype, and passes over the others.
template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    lookup_kernel(DeviceJobs<PlannedLookup> jobs, DType type) {
  constexpr int kWidest = kWidestAccess / sizeof(T);
  jobs.for_each_block([&](const PlannedLookup& job, int64_t block) {
    if (job.type != type) return;
    const uint64_t thread = thread_index(block);
    if (job.pack == kWidest) return look_up<T, kWidest>(job, thread);
    if constexpr (is_16_bit_float<T>) {
      if (job.pack == kWidest / 2) return look_up<T, kWidest / 2>(job, thread);
    }
    look_up<T, 1>(job, thread);
  });
}

}  // namespace

void launch_alone(Context& context, const JobLaunch<PlannedLookup>& step) {
  for (const DType type : {DType::F32, DType::F64, DType::F16, DType::BF16}) {
    if (!step.types.has(type)) continue;
    with_float_type(type, [&](auto value) {
      launch(context, lookup_kernel<decltype(value)>, step.grid, step.jobs, type);
    });
  }
}

}  // namespace shardemb::gpu
