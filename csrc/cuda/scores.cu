// The softmax and the ranking of a block of scores, which the product before has left in L2.
//
// A block of threads takes one query's line, in passes of 16 KB: each thread has four loads of 16
// bytes in flight. Every score is read once, and no kernel has atomics.
#include "common/scores.h"
#include "cuda/device.h"
#include "cuda/pack.h"

namespace shardemb::gpu {
namespace {

constexpr int kWarps = kThreads / kWarp;
constexpr int kPacksPerPass = 4;

// A thread's scores in one pass. Its packs lie a block's width apart, so a warp reads 512 bytes in
// one piece. Past the line's end they hold anything.
template <class T>
struct Part {
  using S = Sum<T>;
  static constexpr int kPack = kWidestAccess / sizeof(T), kValues = kPacksPerPass * kPack;
  static constexpr int kPassRows = kThreads * kValues;

  int32_t first, rows;
  Array<Array<S, kPack>, kPacksPerPass> packs;

  SHARDEMB_DEVICE Part(const Scores& scores, int32_t query, int32_t pass_start)
      : first(pass_start + threadIdx.x * kPack), rows(scores.rows) {
    const T* const line = scores.line<T>(query);
    Array<Pack<T, kPack>, kPacksPerPass> loaded{};
#pragma unroll
    for (int k = 0; k < kPacksPerPass; ++k) {
      if (place(k * kPack) < rows) loaded[k] = Pack<T, kPack>::load(line + place(k * kPack));
    }
#pragma unroll
    for (int k = 0; k < kPacksPerPass; ++k) packs[k] = loaded[k].template as<S>();
  }

  // Of value i, in the line.
  SHARDEMB_DEVICE int32_t place(int i) const {
    return first + i / kPack * (kThreads * kPack) + i % kPack;
  }

  // Calls body(value, i) for each value within the line.
  template <class Body>
  SHARDEMB_DEVICE void each(Body body) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (place(i) < rows) body(packs[i / kPack][i % kPack], i);
    }
  }

  SHARDEMB_DEVICE void store(T* line) const {
#pragma unroll
    for (int k = 0; k < kPacksPerPass; ++k) {
      if (place(k * kPack) < rows) Pack<T, kPack>::of(packs[k]).store(line + place(k * kPack));
    }
  }
};

// For floats, a multiplication and one instruction of the special function unit. Its error grows
// with -x, but there the result hardly counts in a softmax.
template <class S>
SHARDEMB_DEVICE S exponential(S x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(S) == 4) return __expf(x);
#endif
  return std::exp(x);
}

// Joins all threads' values in a fixed order, and gives each thread the result.
template <class V, class Join>
SHARDEMB_DEVICE V fold_block(V value, Join join) {
  __shared__ V of_warps[kWarps];
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = join(value, __shfl_xor_sync(~0u, value, distance));
  }
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warps[0];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) value = join(value, of_warps[warp]);
  __syncthreads();
  return value;
}

template <class V>
SHARDEMB_DEVICE V sum_block(V value) {
  return fold_block(value, [](V a, V b) { return a + b; });
}

template <class T, class S = Sum<T>>
__global__ void __launch_bounds__(kThreads, 2) sum_softmax_kernel(SoftmaxJob job) {
  const int32_t query = blockIdx.x, rows = job.scores.rows;
  S largest = kLowest<S>, exponentials = 0, scores = 0;
  const S cap = job.cap, inverse = cap != 0 ? 1 / cap : 0;
  for (int32_t start = 0; start < rows; start += Part<T>::kPassRows) {
    Part<T> part(job.scores, query, start);
    if (cap != 0) part.each([&](S& score, int) { score = cap * std::tanh(score * inverse); });
    const S before = largest;
    part.each([&](S score, int) { largest = larger(largest, score), scores += score; });
    const S shift = shift_for(largest);
    exponentials *= exponential(before - shift);
    part.each([&](S score, int) { exponentials += exponential(score - shift); });
  }
  const S joint = fold_block(largest, [](S a, S b) { return larger(a, b); });
  exponentials = sum_block(exponentials * exponential(largest - shift_for(joint)));
  scores = sum_block(scores);
  if (threadIdx.x != 0) return;
  job.sums[query].add(joint, exponentials, scores);
  const int32_t target = job.scores.place_of(job.targets[query]);
  if (target >= 0 && target < rows) {
    const S score = convert<S>(job.scores.line<T>(query)[target]);
    job.sums[query].target = cap != 0 ? cap * std::tanh(score * inverse) : score;
  }
}

// Nothing is summed here, so each pass has a block of its own.
template <class T, class S = Sum<T>>
__global__ void __launch_bounds__(kThreads, 2) softmax_gradient_kernel(SoftmaxGradientJob job) {
  const int32_t query = blockIdx.x % job.scores.queries, pass = blockIdx.x / job.scores.queries;
  Part<T> part(job.scores, query, pass * Part<T>::kPassRows);
  const SoftmaxTerms terms = job.terms[query];
  const S largest = terms.largest, factor = terms.factor, uniform = terms.uniform;
  const S of_target = terms.target;
  const int32_t target = job.scores.place_of(job.targets[query]);
  const auto gradient = [&](S score, int i) {
    const S share = exponential(score - largest) * factor - uniform;
    return part.place(i) == target ? share - of_target : share;
  };
  if (job.cap == 0) {
    part.each([&](S& score, int i) { score = gradient(score, i); });
  } else {
    const S cap = job.cap, inverse = 1 / cap;
    part.each([&](S& score, int i) {
      const S t = std::tanh(score * inverse);
      score = gradient(cap * t, i) * (1 - t * t);
    });
  }
  part.store(job.scores.line<T>(query));
}

SHARDEMB_DEVICE int32_t count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// How many of `count` rows, which are in order, precede `row`.
SHARDEMB_DEVICE int32_t count_preceding(const Ranked* sorted, int32_t count, const Ranked& row) {
  int32_t low = 0;
  while (low < count) {
    const int32_t middle = low + (count - low) / 2;
    if (sorted[middle].precedes(row)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// Merges the threads' offers, of which at least one is made, into the `k` rows of `best`. Those are
// in order, and a row's new place is the number of old and of offered rows that precede it.
SHARDEMB_DEVICE void merge(Ranked* best, int32_t k, bool offers, const Ranked& offer) {
  __shared__ Ranked offered[kThreads];
  __shared__ int32_t of_warps[kWarps];
  const uint32_t lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const uint32_t offering = __ballot_sync(~0u, offers);
  if (lane == 0) of_warps[warp] = count_bits(offering);
  __syncthreads();
  int32_t count = 0, place = count_bits(offering & ((1u << lane) - 1));
#pragma unroll
  for (uint32_t other = 0; other < kWarps; ++other) {
    count += of_warps[other];
    place += other < warp ? of_warps[other] : 0;
  }
  if (offers) offered[place] = offer;
  __syncthreads();
  int32_t among_offers = 0;
  for (int32_t i = 0; offers && i < count; ++i) among_offers += offered[i].precedes(offer);
  const int32_t among_old = offers ? count_preceding(best, k, offer) : k;
  __syncthreads();
  if (offers) offered[among_offers] = offer;
  __syncthreads();
  // Old rows only move back, so the last go first. Those above every offer stay where they are.
  for (int32_t end = k; end > 0; end -= kThreads) {
    const int32_t at = end - 1 - static_cast<int32_t>(threadIdx.x);
    const Ranked old = best[larger(at, 0)];
    const int32_t steps = at < 0 ? 0 : count_preceding(offered, count, old);
    if (!__syncthreads_or(steps)) break;
    if (steps > 0 && steps < k - at) best[at + steps] = old;
  }
  if (among_offers < k - among_old) best[among_old + among_offers] = offer;
  __syncthreads();
}

// Once the first rows have set a limit, few passes have a score above it, and the others cost one
// barrier. Otherwise each thread offers its best score, round after round, while the limit rises.
template <class T, class S = Sum<T>>
__global__ void __launch_bounds__(kThreads, 2) select_best_kernel(SelectJob job) {
  const int32_t query = blockIdx.x;
  Ranked* const best = job.best + int64_t{query} * job.k;
  Ranked worst = best[job.k - 1];
  for (int32_t start = 0; start < job.scores.rows; start += Part<T>::kPassRows) {
    Part<T> part(job.scores, query, start);
    const S limit = static_cast<S>(worst.score());
    uint32_t left = 0;  // a bit for each value that may still be among the best
    part.each([&](S score, int i) { left |= uint32_t{!(score <= limit)} << i; });
    while (true) {
      Ranked offer{};
      bool offers = false;
      while (left && !offers) {
        S top = 0;
        int chosen = -1;
        part.each([&](S score, int i) {
          const bool better = chosen < 0 || (top == top && !(score <= top));
          if ((left >> i & 1) && better) top = score, chosen = i;
        });
        offer = Ranked::of(top, job.scores.first_row + part.place(chosen));
        const bool enters = offer.precedes(worst);
        left = enters ? left & ~(1u << chosen) : 0;
        offers = enters && !job.exclusions.has(query, offer.id);
      }
      if (!__syncthreads_or(offers)) break;
      merge(best, job.k, offers, offer);
      worst = best[job.k - 1];
    }
  }
}

template <class T, class S = Sum<T>>
__global__ void __launch_bounds__(kThreads, 2) count_better_kernel(CountJob job) {
  const int32_t query = blockIdx.x;
  const Target<S> target(job, query);
  int32_t count = -target.template count_excluded<T>(job, query, threadIdx.x, kThreads);
  for (int32_t start = 0; start < job.scores.rows; start += Part<T>::kPassRows) {
    Part<T> part(job.scores, query, start);
    part.each([&](S score, int i) { count += target.follows(score, part.place(i)); });
  }
  count = sum_block(count);
  if (threadIdx.x == 0) job.counts[query] += count;
}

}  // namespace

void Gpu::sum_softmax(Context& context, const SoftmaxJob& job) {
  with_float_type(job.scores.dtype, [&](auto type) {
    launch(context, sum_softmax_kernel<decltype(type)>, job.scores.queries, job);
  });
}

void Gpu::softmax_gradient(Context& context, const SoftmaxGradientJob& job) {
  with_float_type(job.scores.dtype, [&](auto type) {
    const int64_t passes = ceil_div(job.scores.rows, Part<decltype(type)>::kPassRows);
    launch(context, softmax_gradient_kernel<decltype(type)>, passes * job.scores.queries, job);
  });
}

void Gpu::select_best(Context& context, const SelectJob& job) {
  with_float_type(job.scores.dtype, [&](auto type) {
    launch(context, select_best_kernel<decltype(type)>, job.scores.queries, job);
  });
}

void Gpu::count_better(Context& context, const CountJob& job) {
  with_float_type(job.scores.dtype, [&](auto type) {
    launch(context, count_better_kernel<decltype(type)>, job.scores.queries, job);
  });
}

}  // namespace shardemb::gpu
